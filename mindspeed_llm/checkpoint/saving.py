"""Saving so that a checkpoint is complete or invisible, at once or while training goes on."""

import contextlib
import functools
import io
import itertools
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from megatron.core.utils import to_local_if_dtensor
from megatron.training.callbacks import Callback

from mindspeed_llm.checkpoint import checksums, state
from mindspeed_llm.checkpoint.ranking import Ranking
from mindspeed_llm.checkpoint.record import name_of
from mindspeed_llm.checkpoint.save_folder import SaveFolder
from mindspeed_llm.cluster.storage import Storage, sync
from mindspeed_llm.errors import UserError
from mindspeed_llm.patches import saving as hooks

_SHARD = re.compile(r"__(\d+)_\d+\.distcp")


def write_failure(folder: Path | str, reason: str) -> UserError:
    return UserError(
        f"--save {folder}: the checkpoint could not be written: {reason}. Earlier ones are unchanged; check the free "
        "space, and run the same command again."
    )


@dataclass(frozen=True, kw_only=True)
class SavePolicy:
    """
    Attributes:
        overlaps: The shards go to memory first, and a thread does the rest.
        retain_interval: Multiples of it are never deleted. Without `keep_last`, each save deletes the one before.
    """

    overlaps: bool
    keep_last: int | None
    retain_interval: int | None

    @property
    def deletes_previous(self) -> bool:
        return bool(self.retain_interval) and self.keep_last is None

    def doomed(
        self, saved: list[int], previous: int, kept: Collection[int] = (), only_as_best: Collection[int] = ()
    ) -> list[int]:
        """The last of `saved` is the new one. Those that are there `only_as_best` push no other out."""
        candidates = {*only_as_best, *([previous] if self.deletes_previous else [])}
        if self.keep_last is not None:
            candidates.update([each for each in saved if each not in candidates][: -self.keep_last])
        doomed = (each for each in saved[:-1] if each in candidates and each not in kept)
        return [each for each in doomed if not (self.retain_interval and each % self.retain_interval == 0)]


class Saver(Callback):
    def __init__(
        self, storage: Storage, policy: SavePolicy, more_files: Mapping[str, bytes], ranking: Ranking | None = None
    ) -> None:
        """This rank adds `more_files` to each checkpoint, by their paths in it."""
        self._ranking = ranking or Ranking()
        self._more_files = more_files
        self._storage, self._host_group, self._policy = storage, storage.host_group, policy
        self._folder = SaveFolder(storage.folder)
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._on_saved: Callable[[], None] | None = None

    @contextlib.contextmanager
    def in_charge(self, stateful: Sequence[state.Stateful]) -> Iterator[None]:
        """Around training. A save that is under way is finished, unless a rank may have gone."""
        self._stateful = stateful
        try:
            with hooks.saving_through(self._save):
                yield
        except (SystemExit, UserError):
            self._wait()
            raise
        self._wait()

    def on_train_start(self, context: Any) -> None:
        self._optimizer, self._last_own = context.optimizer, context.train_state.iteration

    def on_train_step_start(self, context: Any) -> None:
        if self._thread is not None and not self._thread.is_alive():
            self._wait()

    def _save(
        self, write: Callable[..., None], iteration: int, model: Any, on_saved: Callable[[], None] | None
    ) -> None:
        self._wait()
        if not all(self._host_group.from_all(_has_finite_weights(model, self._optimizer))):
            raise UserError(
                f"step {iteration} made some weights NaN or infinite, so they were not saved. Lower --lr, or use "
                "--bf16 in place of --fp16."
            )
        with self._tidying_up():
            self._on_keepers(self._folder.start_staging)
            with hooks.holding_shards(enabled=self._policy.overlaps) as held:
                write(save=str(self._folder.staging))
        staged = self._folder.staging / name_of(iteration)
        more = {**self._more_files, **state.files_of(self._stateful)}
        held |= {staged / name: io.BytesIO(content) for name, content in more.items()}
        self._on_saved = on_saved
        # As they are now: by the time that the thread deletes, there may be a better one that is not saved yet.
        self._kept, self._only_as_best = self._ranking.kept(), set(self._ranking.only_as_best)
        self._thread = threading.Thread(target=self._finish, args=(iteration, held, list(more)), daemon=True)
        self._thread.start()
        if not self._policy.overlaps:
            self._wait()

    def _wait(self) -> None:
        if self._thread is None:
            return
        self._thread.join()
        self._thread = None
        if self._failure is not None:
            raise self._failure
        if self._on_saved is not None:
            self._on_saved()

    def _finish(self, iteration: int, held: dict[Path, io.BytesIO], added: list[str]) -> None:
        staged = self._folder.staging / name_of(iteration)
        try:
            with self._tidying_up():
                self._host_group.together(functools.partial(_write_out, held))
                holders = self._holders(staged, added)
                own = [name for name, rank in holders.items() if rank == self._host_group.rank]
                parts = self._host_group.together(lambda: {name: _secured(staged / name) for name in own})
                entries = {name: entry for part in parts for name, entry in part.items()}
                self._storage.spread(staged, {name: (entries[name]["bytes"], rank) for name, rank in holders.items()})
                previous, self._last_own = self._last_own, iteration
                self._on_keepers(lambda: self._publish(iteration, entries, previous))
                self._on_keepers(lambda: self._prune(previous))
        except Exception as error:
            self._failure = error

    def _holders(self, staged: Path, added: list[str]) -> dict[str, int]:
        """For each file, the rank that reads it back: its writer where that is known, or else the first to see it."""

        def seen() -> list[str]:
            numbered = (staged / f"__{self._host_group.rank}_{number}.distcp" for number in itertools.count())
            paths = list(itertools.takewhile(Path.is_file, numbered))
            if self._storage.is_keeper:  # A listing on every rank would grow with the square of their number.
                paths += [path for path in staged.rglob("*") if not _SHARD.fullmatch(path.name) and path.is_file()]
            names = (path.relative_to(staged).as_posix() for path in paths)
            return [*added, *(name for name in names if not name.startswith(f"{state.FOLDER}/"))]

        return {
            name: rank for rank, names in reversed(list(enumerate(self._host_group.together(seen)))) for name in names
        }

    def _publish(self, iteration: int, entries: dict[str, Any], previous: int) -> None:
        checksums.write(staged := self._folder.staging / name_of(iteration), entries)
        sync(staged / checksums.FILE)
        for each in self._folder.iterations():
            if each > previous:  # The run went back past it, and must never count it as its own.
                self._folder.set_aside(each, "abandoned")
        self._folder.publish(iteration)

    def _prune(self, previous: int) -> None:
        for each in self._policy.doomed(self._folder.iterations(), previous, self._kept, self._only_as_best):
            self._folder.delete(each)
        self._folder.clear_staging()

    def _on_keepers(self, action: Callable[[], None]) -> None:
        self._host_group.together(action if self._storage.is_keeper else lambda: None)

    @contextlib.contextmanager
    def _tidying_up(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._storage.is_keeper:  # What is left of it would keep the disk full.
                self._folder.clear_staging()
            if isinstance(error, OSError):
                raise write_failure(self._folder.path, error.strerror or str(error)) from error
            raise


@torch.no_grad()
def _has_finite_weights(stages: Sequence[Any], optimizer: Any) -> bool:
    trained = [each for stage in stages for each in stage.parameters() if each.requires_grad]
    shards = map(to_local_if_dtensor, (*trained, *optimizer.get_parameters()))
    weights = [each for each in shards if each.untyped_storage().size()]  # FSDP frees the memory under its tensors.
    # A maximum keeps NaN, and unlike `isfinite` needs no copy of the tensor.
    ends = [end for weight in weights if weight.numel() for end in weight.aminmax()]
    return not ends or bool(torch.stack(ends).isfinite().all())


def _write_out(held: dict[Path, io.BytesIO]) -> None:
    while held:
        path, content = held.popitem()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.getbuffer())


def _secured(path: Path) -> dict[str, Any]:
    sync(path)
    return checksums.entry_of(path)
