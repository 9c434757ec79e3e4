"""Before a job starts: the newest sound checkpoint on every host, and hosts that agree on what they will run."""

import contextlib
import hashlib
import json
import re
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mindspeed_llm import console
from mindspeed_llm.checkpoint import checksums
from mindspeed_llm.checkpoint.ranking import Ranking
from mindspeed_llm.checkpoint.record import TRACKER, damaged, name_of, read_record
from mindspeed_llm.checkpoint.save_folder import SaveFolder
from mindspeed_llm.cluster.host_group import HostGroup
from mindspeed_llm.cluster.storage import Storage
from mindspeed_llm.errors import UserError

# What a host may set for itself. What these paths hold is compared by its digest.
_LOCAL = re.compile(
    r"-(path|dir|file|workers)$|^--(local-rank|hf-model|tokenizer-model|load|save|lora-load|base|pretrained-checkpoint|"
    r"chat-template|verbose|json)$"
)


class Recovery:
    """Takes charge of `--save`. Every rank creates it.

    Attributes:
        iteration: The one to resume. None where the user has chosen, or there is nothing to choose from.
    """

    def __init__(self, args: Namespace, host_group: HostGroup, command: str) -> None:
        self._args = args
        self._host_group, self._folder = host_group, SaveFolder(Path(args.save))
        self._is_locked, self._spoilt = False, dict[int, str]()
        with self._errors_named():
            self.storage = Storage(host_group, self._folder.path)
            if len(self.storage.keepers) > 1 and not args.no_shared_storage:
                raise UserError(
                    f"--save {args.save} is another folder on rank {self.storage.keepers[1]}'s host than on rank 0's. "
                    "Use a shared file system, or add --no-shared-storage."
                )
            # Otherwise a refused run would leave a folder behind.
            if any(host_group.from_all(self._folder.path.is_dir())):
                self._lock()
            records = [each for each in host_group.from_all(self._newest_record()) if each]
            if len({run for run, _ in records if run}) > 1:
                raise UserError(
                    f"--save {args.save} holds different runs on different hosts. Move the stray ones away."
                )
            goes_back = args.ckpt_step and (args.load is None or Path(args.load).resolve() == Path(args.save).resolve())
            if goes_back and any(command == each for _, each in records):
                console.say(
                    f"note: this command has gone back to --ckpt-step {args.ckpt_step} already, so it carries on."
                )
                args.ckpt_step = goes_back = None
            self.iteration = None if goes_back else self._recover()
            if self.iteration and len(self.storage.keepers) > 1:
                self._recover_best(self.iteration)

    def claim(self) -> None:
        """Once the run is sure to start."""
        with self._errors_named():
            self._lock()
            if self._spoilt:
                self._host_group.together(self._set_spoilt_aside)

    def on_keepers(self, action: Callable[[], None]) -> None:
        """On one rank for each copy of the folder."""
        with self._errors_named():
            self._host_group.together(action if self.storage.is_keeper else lambda: None)

    def release(self) -> None:
        self._folder.unlock()

    @contextlib.contextmanager
    def _errors_named(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"--save {self._args.save} cannot be written ({error.strerror}). Choose another place."
            ) from error

    def _lock(self) -> None:
        if not (
            self._is_locked or all(self._host_group.together(lambda: not self.storage.is_keeper or self._folder.lock()))
        ):
            raise UserError(f"--save {self._args.save} is in use by a job that is running. Stop that, or use another.")
        self._is_locked = True

    def _newest_record(self) -> tuple[str | None, str | None] | None:
        """Its run and command."""
        with contextlib.suppress(UserError):  # Damage is dealt with later.
            if self.storage.is_keeper and (
                record := read_record("--save", self._folder.path / name_of(self._folder.newest()))
            ):
                return record.run, record.command
        return None

    def _recover(self) -> int | None:
        newest = self._folder.newest()
        own = (
            [*(each for each in self._folder.iterations() if each < newest), newest]
            if newest and self.storage.is_keeper
            else []
        )
        lacks_tracker = any(
            self._host_group.from_all(self.storage.is_keeper and not (self._folder.path / TRACKER).exists())
        )
        for iteration in sorted({each for part in self._host_group.from_all(own) for each in part}, reverse=True):
            problems = self._problems_by_keeper(iteration, is_complete=iteration <= newest)
            if None not in problems.values():
                self._spoilt[iteration] = next(filter(None, problems.values()))
                continue
            if lacks_tracker or any(problems.values()):
                self._mend(iteration, problems)
            for number, problem in self._spoilt.items():
                console.say(f"warning: {name_of(number)} is damaged: {problem}. {name_of(iteration)} takes its place.")
            return iteration
        if self._spoilt:
            raise damaged("--save", self._folder.path / name_of(max(self._spoilt)), self._spoilt[max(self._spoilt)])
        return None

    def _recover_best(self, newest: int) -> None:
        """Or it would be lost once each host had been replaced."""
        ranking = Ranking.of(self._folder.path / name_of(newest))
        if ranking and ranking.best and ranking.best != newest:
            problems = self._problems_by_keeper(ranking.best, is_complete=True)
            if None in problems.values() and any(problems.values()):
                self._mend(ranking.best, problems, is_newest=False)

    def _set_spoilt_aside(self) -> None:
        if self.storage.is_keeper and self.iteration:
            self._folder.start_staging()
            self._folder.publish(self.iteration)
            for number in self._spoilt:
                self._folder.set_aside(number)
            self._folder.clear_staging()

    def _problems_by_keeper(self, iteration: int, *, is_complete: bool) -> dict[int, str | None]:
        path = self._folder.path / name_of(iteration)
        own: str | None = "the folder is missing"
        if is_complete and path.is_dir():
            own = checksums.damage_in(path, reads_shards=True)
        problems: dict[int, str | None] = dict.fromkeys(self.storage.keepers)
        for keeper, problem in zip(self.storage.keeper_of, self._host_group.from_all(own), strict=True):
            problems[keeper] = problems[keeper] or problem
        return problems

    def _mend(self, iteration: int, problems: Mapping[int, str | None], *, is_newest: bool = True) -> None:
        """Put it on every host, with a copy for those whose own is missing or damaged."""
        host_group, folder, path = self._host_group, self._folder, self._folder.path / name_of(iteration)
        source = next(keeper for keeper, problem in problems.items() if problem is None)

        def prepare() -> dict[str, tuple[int, int]]:
            if self.storage.is_keeper:
                folder.start_staging()
                if problems[host_group.rank]:
                    folder.set_aside(iteration)
            files = [each for each in path.rglob("*") if each.is_file()] if host_group.rank == source else []
            return {each.relative_to(path).as_posix(): (each.stat().st_size, source) for each in files}

        def finish() -> None:
            if self.storage.is_keeper:
                (folder.publish if is_newest else folder.move_in)(iteration)
                folder.clear_staging()

        files = host_group.together(prepare)[source]
        if lacking := {keeper: problem for keeper, problem in problems.items() if problem}:
            self.storage.spread(folder.staging / path.name, files, path)
        host_group.together(finish)
        for keeper, problem in lacking.items():
            console.say(f"note: rank {keeper}'s host got a copy of {path.name}, since there {problem}.")


def check_flags_agree(host_group: HostGroup, given: Mapping[str, str], *, saves: bool) -> str:
    """Returns their digest."""
    shared = {flag: value for flag, value in given.items() if not _LOCAL.search(flag)}
    check_hosts_agree(host_group, shared | {"--save": saves})
    return _digest(shared)


def check_hosts_agree(host_group: HostGroup, facts: Mapping[str, Any]) -> None:
    """Hosts with files of their own, or a script of their own, would otherwise train on and say nothing."""
    first, *others = host_group.from_all({name: _digest(fact) for name, fact in facts.items()})
    for rank, other in enumerate(others, 1):
        if name := next((name for name in first | other if first.get(name) != other.get(name)), None):
            raise UserError(f"ranks 0 and {rank} differ in {name}. Give every host the same files and the same flags.")


def _digest(fact: Any) -> str:
    return hashlib.sha256(json.dumps(fact, sort_keys=True).encode()).hexdigest()[:16]
