"""Finding a checkpoint, and the record of its run that we store in it."""

import contextlib
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self, TypedDict

import yaml

from mindspeed_llm import digests
from mindspeed_llm.checkpoint import checksums
from mindspeed_llm.checkpoint.ranking import Ranking
from mindspeed_llm.errors import UserError

FORMAT_VERSION = 4

TRACKER = "latest_checkpointed_iteration.txt"
RUN_CONFIG = "run_config.yaml"
_MOST_LISTED = 20
_KEY = "mindspeed_llm"
_QUANTILE_BALANCING = (
    "moe_router_quantile_balancing_estimation_scope",
    "moe_router_quantile_balancing_ema",
    "moe_router_qb_num_bins",
)


def name_of(iteration: int) -> str:
    return f"iter_{iteration:07d}"


def iteration_of(path: Path) -> int | None:
    return int(found[1]) if (found := re.fullmatch(r"iter_(\d{7,})", path.name)) else None


def iterations_in(folder: Path) -> list[int]:
    return sorted(each for each in map(iteration_of, folder.glob("iter_*")) if each is not None)


def _saved_in(folder: Path) -> str:
    numbers = [str(each) for each in iterations_in(folder) if (folder / name_of(each)).is_dir()]
    if len(numbers) > _MOST_LISTED:
        numbers[_MOST_LISTED // 2 : -_MOST_LISTED // 2] = ["..."]
    return f"The saved iterations are: {', '.join(numbers) or 'none'}."


def damaged(flag: str, path: Path, problem: str) -> UserError:
    return UserError(
        f"{flag}: {path} is damaged: {problem}. Restore it, or go back to an earlier one with --ckpt-step. If you made "
        f"the change yourself, delete its {checksums.FILE}."
    )


class Run(TypedDict):
    stage: str
    data: list[str]


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """Kept in Megatron's `run_config.yaml`, which is written before a checkpoint counts as complete.

    Attributes:
        architecture: Arguments that define the model.
        defaults: Arguments that later runs inherit but may change: the tokenizer, dropout and so on.
        training: Arguments that the optimizer state and the data position depend on.
        data: Digests of the tokens, by flag.
        origin: A digest of the Hugging Face weights that the run started from.
        adapter: The `AdapterSettings`, if the weights are adapters.
        base: Where the adapters' base or DPO's reference is, and its digest.
        carried_from: The same for the Hugging Face model whose vision, audio or draft tensors an export takes.
        hf_files: The text of the Hugging Face model's config files, for export.
        terminators: The tokens that ended the answers that it was trained on.
        token_format: The manifest format of the cache entries that `data` stands for.
        keeps_equal_pairs: As runs did before format 4. Skipping them would change such a run's order of samples.
        run: A random name, the same in all of a run's checkpoints.
        command: A digest of the flags that were given.
        revisions: The commit that each name on a hub stood for, under keys such as `model owner/name`.
        started_from: The Hugging Face model that the first of `runs` began with, for the model card.
        runs: The runs that led to these weights, this one last, for the model card.
        new_rows: The tokens that `origin` lacks, each with the old ones whose rows it started from, for `compare`.
    """

    format_version: int = FORMAT_VERSION
    architecture: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    origin: str | None = None
    adapter: dict[str, Any] | None = None
    base: dict[str, str] | None = None
    carried_from: dict[str, str] | None = None
    hf_files: dict[str, str] = field(default_factory=dict)
    terminators: list[int] = field(default_factory=list)
    token_format: int = 1
    keeps_equal_pairs: bool = True
    run: str | None = None
    command: str | None = None
    revisions: dict[str, str] = field(default_factory=dict)
    started_from: str | None = None
    runs: list[Run] = field(default_factory=list)
    new_rows: dict[int, list[int]] = field(default_factory=dict)

    def as_metadata(self) -> dict[str, Any]:
        return {_KEY: asdict(self)}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    path: Path
    iteration: int
    record: RunRecord | None  # None if stock Megatron wrote it.

    @classmethod
    def find(cls, flag: str, name: str, step: int | str | None = None) -> Self | None:
        """A folder's newest complete checkpoint, the one at `step`, or its best. None if the folder has none."""
        folder = Path(name)
        if isinstance(step, str):
            newest = cls.find(flag, name)
            return newest and cls.find(flag, name, newest._best(flag))
        if not (folder / TRACKER).is_file():
            return None
        latest = (folder / TRACKER).read_text(errors="replace").strip()
        if latest != "release" and not latest.isdecimal():
            raise UserError(f"{flag} {name}: {TRACKER} is damaged. Write the number of the newest iter_* folder in it.")
        iteration = step or (0 if latest == "release" else int(latest))
        path = folder / ("release" if latest == "release" and not step else name_of(iteration))
        if not path.is_dir():
            cure = "" if flag == "--base" else " Give one to --ckpt-step." if step else f" Write one in {TRACKER}."
            raise UserError(f"{flag} {name}: {path.name} is missing. {_saved_in(folder)}{cure}")
        record = read_record(flag, path)
        if problem := checksums.damage_in(path):
            raise damaged(flag, path, problem)
        return cls(folder, path, iteration, record)

    def _best(self, flag: str) -> int:
        ranking = Ranking.of(self.path)
        if ranking and ranking.best:
            return ranking.best
        has_flag = ranking and ranking.settings.get("keep_best")
        reason = "has saved no validated step yet" if has_flag else "was trained without --keep-best"
        raise UserError(
            f"--ckpt-step best: {flag} {self.folder} {reason}. {_saved_in(self.folder)} Give one to --ckpt-step."
        )

    def last_step(self) -> int | None:
        """Where its run was to end. Unlike our record, Megatron's part knows of samples and early stops."""
        if self.record is None:
            return None
        return (_parse_yaml((self.path / RUN_CONFIG).read_bytes()).get("train") or {}).get("train_iters")

    def quantile_balancing(self) -> dict[str, object]:
        """Its settings, which decide what tensors the routers have. Only Megatron's part of the file holds them."""
        if self.record is None or "quantile_balancing" not in self.record.training["moe_router_load_balancing_type"]:
            return {}
        config = _parse_yaml((self.path / RUN_CONFIG).read_bytes())["model"]["transformer"]
        return {name: config[name] for name in _QUANTILE_BALANCING if name in config}

    def identity(self) -> list[Any]:
        listing = self.path / checksums.FILE
        return [self.iteration, digests.of_each([listing], remembers=False) if listing.exists() else None]


def _parse_yaml(content: bytes) -> Any:
    """libyaml is several times as fast, but rejects the escapes that stand for a path's bytes that are not UTF-8."""
    if hasattr(yaml, "CSafeLoader"):
        with contextlib.suppress(yaml.YAMLError):
            return yaml.load(content, yaml.CSafeLoader)
    return yaml.safe_load(content)


def read_record(flag: str, path: Path) -> RunRecord | None:
    file = path / RUN_CONFIG
    if not file.is_file():
        return None
    try:
        stored = (_parse_yaml(file.read_bytes())["model"].get("extra_checkpoint_metadata") or {}).get(_KEY)
        if stored is None:
            return None
        if stored["format_version"] > FORMAT_VERSION:
            raise UserError(f"{flag}: {path} was written by a newer mindspeed_llm. Upgrade to read it.")
        return RunRecord(**stored)
    except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{flag}: {file} is damaged. Restore it, or go back to an earlier checkpoint.") from error
