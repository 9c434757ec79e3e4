"""Training, comparing, exporting and loading models from Python.

Each function takes its command's flags, as keywords or as words: `load(hf_model=name, bf16=True)`. Under torchrun every
rank makes each call. Bad input raises `UserError`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mindspeed_llm import device, libraries, quiet
from mindspeed_llm.compat.libraries import choose
from mindspeed_llm.errors import UserError
from mindspeed_llm.job.entries import Entry, gather
from mindspeed_llm.job.flags import export_parser, prepare_process
from mindspeed_llm.job.options import LaunchOptions
from mindspeed_llm.job.parsing import parse
from mindspeed_llm.rewards import finding

if TYPE_CHECKING:
    from mindspeed_llm.inference.model import LanguageModel

__all__ = ["Result", "compare", "export", "finetune", "load", "pretrain"]

type Records = Iterable[Mapping[str, object] | str]

# At once, because a program imports Megatron before its first job if it has a callback.
libraries.hide()


@dataclass(frozen=True)
class Result:
    """
    Attributes:
        metrics: The rows that `--json` prints, on every rank.
        checkpoint: The folder that was written: `save`, or `export`'s `output`. None if nothing is saved.
    """

    metrics: list[dict[str, object]]
    checkpoint: Path | None


def pretrain(
    *flags: object,
    data: Records | None = None,
    valid_data: Records | None = None,
    callbacks: Sequence[object] = (),
    **options: object,
) -> Result:
    """`data` and `valid_data` take the place of files. A callback is a function of a row of metrics, or Megatron's."""
    return _train("pretrain", flags, options, {"data": data, "valid_data": valid_data}, callbacks)


def finetune(
    *flags: object,
    data: Records | None = None,
    valid_data: Records | None = None,
    callbacks: Sequence[object] = (),
    **options: object,
) -> Result:
    """As `pretrain`, on answers, preferences or rewards. `reward` may be a callable, or a list with some."""
    return _train("finetune", flags, options, {"data": data, "valid_data": valid_data}, callbacks)


def compare(*flags: object, data: Records | None = None, **options: object) -> Result:
    """A fine-tune beside its base, on `data`, or else on what its run held out. The result has only `metrics`."""
    records, entries = _with_records(flags, options, {"data": data})
    with quiet.prints_held_back(enabled=not _prepare("compare", entries).verbose):
        from mindspeed_llm.compat.dialect import config_of
        from mindspeed_llm.job import in_process

        return Result(in_process.compare(config_of("compare", entries), records), None)


def export(*flags: object, **options: object) -> Result:
    config = parse("export", _entries(flags, options), export_parser())
    with quiet.prints_held_back(enabled="verbose" not in config.given):
        from mindspeed_llm.job import in_process

        return Result([], in_process.export_model(config))


def load(*flags: object, **options: object) -> "LanguageModel":
    """Takes the model and layout flags of `generate`. All of a process's loaded models share one layout."""
    entries = _entries(flags, options)
    with quiet.prints_held_back(enabled=not _prepare("load", entries).verbose):
        from mindspeed_llm.compat.dialect import config_of
        from mindspeed_llm.job import in_process

        return in_process.load(config_of("load", entries))


def _train(
    command: str,
    flags: Sequence[object],
    options: Mapping[str, object],
    data: Mapping[str, Records | None],
    callbacks: Sequence[object],
) -> Result:
    if not isinstance(callbacks, list | tuple):
        raise UserError("callbacks takes a list. Put brackets round it.")
    with finding.named(options.get("reward")) as reward:
        records, entries = _with_records(flags, {**options, **({"reward": reward} if reward else {})}, data)
        with quiet.prints_held_back(enabled=not _prepare(command, entries).verbose):
            from mindspeed_llm.compat.dialect import config_of
            from mindspeed_llm.job import in_process

            return Result(*in_process.train(config_of(command, entries), records, callbacks))


def _with_records(
    flags: Sequence[object], options: Mapping[str, object], data: Mapping[str, Records | None]
) -> tuple[dict[str, Records], list[Entry]]:
    records = {name: each for name, each in data.items() if each is not None}
    places = {f"{name}_path": ["records"] for name in records}  # For now, so that they override a file's.
    entries = _entries(flags, {**options, **places})
    for name in records:
        flag = f"--{name.replace('_', '-')}-path"
        if options.get(f"{name}_path") is not None or any(each.name == flag for each in entries):
            raise UserError(f"{name} and {name}_path both name the data. Leave one out.")
    return records, entries


def _entries(flags: Sequence[object], options: Mapping[str, object]) -> list[Entry]:
    return gather([str(flag) for flag in flags], options)


def _prepare(command: str, entries: Sequence[Entry]) -> LaunchOptions:
    options = prepare_process(entries)
    if (options.nproc or 1) > 1:
        raise UserError("a program cannot start further ranks of itself. Leave out nproc, and run it with torchrun.")
    if options.help_megatron:
        raise UserError("help_megatron is for the command line. Run `mindspeed-llm pretrain --help-megatron`.")
    device.select(options.device)
    choose(command, entries)
    return options
