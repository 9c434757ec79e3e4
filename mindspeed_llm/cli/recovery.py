"""Before a job starts: the newest sound checkpoint on every host, and hosts that agree on what they will run."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mindspeed_llm import console
from mindspeed_llm.cli.arguments import Arguments
from mindspeed_llm.cluster.crew import Crew
from mindspeed_llm.cluster.storage import Storage
from mindspeed_llm.errors import UserError
from mindspeed_llm.training import checksums
from mindspeed_llm.training.checkpoints import Checkpoint, damaged, name_of
from mindspeed_llm.training.save_folder import SaveFolder


class Recovery:
    """Takes charge of `--save`. Every rank creates it."""

    def __init__(self, arguments: Arguments, crew: Crew) -> None:
        args = self._args = arguments.args
        self._crew, self._folder = crew, SaveFolder(Path(args.save))
        try:
            self.storage = Storage(crew, self._folder.path)
            if len(self.storage.keepers) > 1 and not args.no_shared_storage:
                raise UserError(
                    f"--save {args.save} is another folder on rank {self.storage.keepers[1]}'s host than on rank 0's. "
                    "Use a shared file system, or add --no-shared-storage."
                )
            self._is_locked = False
            if any(crew.from_all(self._folder.path.is_dir())):  # Otherwise a refused run would leave a folder behind.
                self.lock()
            # The user has chosen, or there is nothing to choose from.
            self.iteration = None if arguments.given("ckpt_step") and self._loads_own() else self._recover()
        except OSError as error:
            raise UserError(
                f"--save {args.save} cannot be written ({error.strerror}). Choose another place."
            ) from error

    def _loads_own(self) -> bool:
        return self._args.load is None or Path(self._args.load).resolve() == self._folder.path.resolve()

    def lock(self) -> None:
        if not (self._is_locked or all(self._crew.together(lambda: not self.storage.is_keeper or self._folder.lock()))):
            raise UserError(f"--save {self._args.save} is in use by a job that is running. Stop that, or use another.")
        self._is_locked = True

    def _recover(self) -> int | None:
        newest = self._folder.newest()
        own = [*self._folder.iterations_up_to(newest), newest] if newest and self.storage.is_keeper else []
        spoilt: dict[int, str] = {}
        for iteration in sorted({each for part in self._crew.from_all(own) for each in part}, reverse=True):
            problems = self._problems_by_keeper(iteration, is_complete=iteration <= newest)
            if None not in problems.values():
                spoilt[iteration] = next(filter(None, problems.values()))
                continue
            if spoilt or any(problems.values()):
                self._mend(iteration, problems, spoilt)
            for number, problem in spoilt.items():
                console.say(
                    f"warning: {name_of(number)} is damaged: {problem}. It is set aside, for {name_of(iteration)}."
                )
            return iteration
        if spoilt:
            raise damaged("--save", self._folder.path / name_of(max(spoilt)), spoilt[max(spoilt)])
        return None

    def _problems_by_keeper(self, iteration: int, *, is_complete: bool) -> dict[int, str | None]:
        path, sharers = self._folder.path / name_of(iteration), self.storage.sharers
        own: str | None = "the folder is missing"
        if is_complete and path.is_dir():
            own = checksums.damage_in(path, sharers.index(self._crew.rank), len(sharers))
        problems: dict[int, str | None] = dict.fromkeys(self.storage.keepers)
        for keeper, problem in zip(self.storage.keeper_of, self._crew.from_all(own), strict=True):
            problems[keeper] = problems[keeper] or problem
        return problems

    def _mend(self, iteration: int, problems: Mapping[int, str | None], spoilt: Mapping[int, str]) -> None:
        """Make it the newest on every host, with a copy for those whose own is missing or damaged."""
        crew, folder, path = self._crew, self._folder, self._folder.path / name_of(iteration)
        source = next(keeper for keeper, problem in problems.items() if problem is None)

        def prepare() -> dict[str, tuple[int, int]]:
            if self.storage.is_keeper:
                folder.start_staging()
                if problems[crew.rank]:
                    folder.set_aside(iteration)
            files = [each for each in path.rglob("*") if each.is_file()] if crew.rank == source else []
            return {each.relative_to(path).as_posix(): (each.stat().st_size, source) for each in files}

        def finish() -> None:
            if self.storage.is_keeper:
                folder.publish(iteration)
                for number in spoilt:
                    folder.set_aside(number)
                folder.clear_staging()

        files = crew.together(prepare)[source]
        if lacking := {keeper: problem for keeper, problem in problems.items() if problem}:
            self.storage.spread(folder.staging / path.name, files, path)
        crew.together(finish)
        for keeper, problem in lacking.items():
            console.say(f"note: rank {keeper}'s host got a copy of {path.name}, since there {problem}.")


def check_whole(crew: Crew, flag: str, checkpoint: Checkpoint) -> None:
    """Each host reads every file, since it may have a copy of its own. Its ranks share the work."""
    first = max(rank for rank in crew.host_leaders if rank <= crew.rank)
    count = next((rank for rank in crew.host_leaders if rank > crew.rank), crew.size) - first
    problems = crew.from_all(checksums.damage_in(checkpoint.path, crew.rank - first, count))
    if problem := next(filter(None, problems), None):
        raise damaged(flag, checkpoint.path, problem)


def check_hosts_agree(crew: Crew, facts: Mapping[str, Any]) -> None:
    """Hosts with files of their own, or a script of their own, would otherwise train on and say nothing."""
    own = {name: hashlib.sha256(json.dumps(fact, sort_keys=True).encode()).hexdigest() for name, fact in facts.items()}
    first, *others = crew.from_all(own)
    for rank, other in enumerate(others, 1):
        if name := next((name for name in first if first[name] != other[name]), None):
            raise UserError(f"ranks 0 and {rank} differ in {name}. Give every host the same files and the same flags.")
