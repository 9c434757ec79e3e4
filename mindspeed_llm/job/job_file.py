"""`job.yaml`: the resolved job beside its checkpoints, as `--config` reads it."""

import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml

from mindspeed_llm import __version__, objectives
from mindspeed_llm.errors import UserError, one_line
from mindspeed_llm.job import idle
from mindspeed_llm.job.arguments import Arguments, Source, plain
from mindspeed_llm.job.config import Given, JobConfig
from mindspeed_llm.job.entries import gather
from mindspeed_llm.job.environment import DATA_ENDINGS, exists
from mindspeed_llm.job.options import AdapterOptions, LaunchOptions
from mindspeed_llm.job.parsing import accumulates, is_path, parse
from mindspeed_llm.job.resolver import ResolvedJob
from mindspeed_llm.rewards import finding

_OPENING = "# Written by mindspeed-llm"
_TAG = "tag:yaml.org,2002:"
# Giving these the values that they have resolved to changes nothing. Others mean more when given, or have no flag.
_REPEATABLE = (
    *("seq_length", "global_batch_size", "seed", "optimizer", "lr", "min_lr", "lr_decay_style", "weight_decay"),
    *("clip_grad", "adam_beta1", "adam_beta2", "adam_eps", "sgd_momentum", "tensor_model_parallel_size"),
    *("pipeline_model_parallel_size", "context_parallel_size", "expert_model_parallel_size"),
    *("split_method", "split_seed"),
)
_LENGTHS = ("epochs", "train_iters", "train_samples")
_OF_THE_START = {"hf_model", "load", "pretrained_checkpoint", "finetune", "tokenizer_model", "stage"}.union(
    AdapterOptions.names(), ["add_tokens"]
)
_LONGEST_COMMENT = 200


def write(resolved: ResolvedJob) -> None:
    """A user's own file of that name is left alone, and that of an earlier start with other settings is kept."""
    folder = Path(resolved.arguments.args.save)
    path = path_in(folder)
    partial = folder / f".{path.name}.partial"
    partial.write_text(text_of(resolved, _carried_over(resolved, path)), encoding="utf-8", errors="backslashreplace")
    if path.exists() and _settings_in(path) != _settings_in(partial):
        earlier = (path.with_suffix(f".{number}.yaml") for number in itertools.count(1))
        path.rename(next(each for each in earlier if not each.exists()))
    partial.replace(path)


def path_in(folder: Path) -> Path:
    """Where a run's latest start wrote it, or where the first will."""
    names = itertools.chain(["job.yaml"], (f"job.resolved{'' if n == 1 else n}.yaml" for n in itertools.count(1)))
    return next(folder / name for name in names if _may_be_replaced(folder / name))


def _may_be_replaced(path: Path) -> bool:
    return not path.exists() or (path.is_file() and path.read_bytes().startswith(_OPENING.encode()))


def _settings_in(path: Path) -> list[bytes]:
    return [line for line in path.read_bytes().splitlines() if not line.startswith(b"#")]


def _carried_over(resolved: ResolvedJob, path: Path) -> dict[str, Given]:
    """What the run was started with, and a resume has left out because the checkpoint holds it."""
    arguments, config = resolved.arguments, resolved.arguments.config
    if not resolved.start.is_own_run:
        return {}
    try:
        earlier = parse(config.command, gather(["--config", str(path)]), config.parser).given
    except UserError:  # Nothing says how it began, so with another --save this job continues it.
        earlier = {"load": Given("--load", arguments.args.save, (arguments.args.save,))}
    left_out = earlier.keys() - {*config.given, *config.declined, *arguments.given_names(), *_LENGTHS}
    return {
        name: given
        for name, given in earlier.items()
        if name in left_out and (name in _OF_THE_START or arguments.source(name) is Source.CHECKPOINT)
    }


def text_of(resolved: ResolvedJob, carried: Mapping[str, Given]) -> str:
    arguments = resolved.arguments
    args, command = arguments.args, arguments.config.command
    repeated = {name: value for name, value in _repeatable(resolved).items() if name not in carried}
    ranks = f" --nproc {args.world_size}" if args.world_size > 1 else ""
    others = [
        f"#   {name}: {one_line(repr(value), _LONGEST_COMMENT)} ({arguments.source(name)})\n"
        for name, value in sorted(vars(args).items())
        if name not in (*repeated, *carried, "rank", "local_rank")
        and not name.startswith("_")
        and arguments.source(name) is not Source.USER
        and plain(value) != plain(arguments.default_of(name))
    ]
    return "".join(
        [
            f"{_OPENING} {__version__}. To run it again: mindspeed-llm {command} --config FILE{ranks}\n",
            "\n# As given\n",
            *_given(resolved),
            *(["\n# As given when the run began\n"] if carried else []),
            *(_line_of(resolved.arguments.config, name, given) for name, given in carried.items()),
            "\n# As resolved\n",
            *(_line(arguments.flag(name), str(value)) for name, value in repeated.items()),
            "\n# What follows from those. All other settings have their defaults.\n",
            *others,
        ]
    )


def _given(resolved: ResolvedJob) -> Iterator[str]:
    config = resolved.arguments.config
    for name, given in config.given.items():
        # To go back a second time would set aside what has been trained since.
        if (name in LaunchOptions.names() and name != "device") or (name == "ckpt_step" and resolved.start.is_own_run):
            continue
        yield _line_of(config, name, given)
    for name in config.declined.keys() - set(LaunchOptions.names()):
        yield _line(next(each.option_strings[0] for each in config.parser._actions if each.dest == name), "false")


def _line_of(config: JobConfig, name: str, given: Given) -> str:
    action = config.parser._option_string_actions[given.flag]
    words = [_absolute(name, word) if is_path(action) else word for word in given.words]
    words = list(map(finding.from_anywhere, words)) if name == "reward" else words
    is_list = action.nargs not in (None, "?") or accumulates(action)
    return _line(given.flag, "true" if not words else words if is_list else words[0])


def _absolute(name: str, word: str) -> str:
    """Not a name on the hub, a weight or a template."""
    is_place = exists(word, DATA_ENDINGS) or name in ("load", "pretrained_checkpoint")
    return os.path.abspath(os.path.expanduser(word)) if word and is_place else word


def _repeatable(resolved: ResolvedJob) -> dict[str, object]:
    arguments, adapter = resolved.arguments, resolved.adapter
    args, objective = arguments.args, objectives.of(arguments.args)
    values = {
        name: getattr(args, name)
        for name in (*_REPEATABLE, *objective.settings)
        if arguments.source(name) is not Source.DERIVED
    }
    values |= {"split": args.split, "stage": None if objective.reads_text else args.stage, **_length(arguments)}
    if args.step_batch_size_schedule:
        values.pop("global_batch_size", None)
    if adapter and not args.lora_load:
        values |= {"lora_r": adapter.rank, "lora_alpha": adapter.alpha, "lora_dropout": adapter.dropout}
    left_out = {*idle.switches_off(args), *arguments.config.given, *arguments.config.declined}
    left_out.update(arguments.given_names())
    return {name: value for name, value in values.items() if value is not None and name not in left_out}


def _length(arguments: Arguments) -> dict[str, object]:
    if any(map(arguments.given, _LENGTHS)):
        return {}
    inherited = {
        name: getattr(arguments.args, name) for name in _LENGTHS if arguments.source(name) is Source.CHECKPOINT
    }
    return inherited or {"epochs": 1}


def _line(flag: str, value: str | list[str]) -> str:
    key = flag.removeprefix("--") if "_" in flag else flag.removeprefix("--").replace("-", "_")
    node: yaml.Node
    if isinstance(value, list):
        node = yaml.SequenceNode(f"{_TAG}seq", [_scalar(each) for each in value], flow_style=True)
    else:
        node = _scalar(value)
    return yaml.serialize(yaml.MappingNode(f"{_TAG}map", [(_scalar(key), node)]), allow_unicode=True, width=2**20)


def _scalar(text: str) -> yaml.ScalarNode:
    """Numbers stand without quotes, and text that YAML would take for nothing within them."""
    tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, text, (True, False))
    is_plain = tag.removeprefix(_TAG) in ("int", "float", "bool")
    return yaml.ScalarNode(tag if is_plain else f"{_TAG}str", text, style=None if text.isprintable() else '"')
