"""Changes to a `--save` folder, each of which is whole or has not happened, whenever the process dies."""

import errno
import fcntl
import shutil
import time
import uuid
from pathlib import Path
from typing import TextIO

from mindspeed_llm.checkpoint.record import RUN_CONFIG, TRACKER, iterations_in, name_of
from mindspeed_llm.cluster.storage import sync

_SECONDS_FOR_THE_LOCK = 5


class SaveFolder:
    """Checkpoints are written in `staging`, and go there to be deleted. Only one rank changes each folder."""

    def __init__(self, path: Path) -> None:
        self.path, self.staging = path, path / ".unfinished"
        self._lock_file: TextIO | None = None

    def lock(self) -> bool:
        """Until `unlock`, or the end of the process. False if another job has it."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock_file, deadline = (self.path / ".lock").open("a"), time.monotonic() + _SECONDS_FOR_THE_LOCK
        while time.monotonic() < deadline:
            try:
                fcntl.lockf(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    return True  # The file system has no locks.
                time.sleep(0.1)
        return False

    def unlock(self) -> None:
        if self._lock_file is not None:
            self._lock_file.close()

    def newest(self) -> int:
        """What the tracker names, or 0. Later folders are from before the user went back, or never became complete."""
        tracker = self.path / TRACKER
        if not tracker.is_file():  # Starting again would write over them.
            return max(
                (each for each in self.iterations() if (self.path / name_of(each) / RUN_CONFIG).is_file()),
                default=0,
            )
        text = tracker.read_text(errors="replace").strip()
        return int(text) if text.isdecimal() else 0

    def iterations(self) -> list[int]:
        return iterations_in(self.path)

    def clear_staging(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)

    def start_staging(self) -> None:
        self.clear_staging()
        self.staging.mkdir(parents=True, exist_ok=True)

    def move_in(self, iteration: int) -> None:
        """From staging, if it is there."""
        if (staged := self.staging / name_of(iteration)).exists():
            for folder in (*(path for path in staged.rglob("*") if path.is_dir()), staged):
                sync(folder)
            self.set_aside(iteration, "abandoned")
            staged.rename(self.path / name_of(iteration))
            sync(self.path)

    def publish(self, iteration: int) -> None:
        """Move it in, and make it the newest."""
        tracker = self.staging / TRACKER
        tracker.write_text(str(iteration))
        sync(tracker)
        self.move_in(iteration)
        # Megatron would believe this file before the tracker, and two files cannot change as one.
        (self.path / "latest_train_state.pt").unlink(missing_ok=True)
        tracker.replace(self.path / TRACKER)
        sync(self.path)

    def delete(self, iteration: int) -> None:
        """A link is the user's way of keeping it."""
        if not (path := self.path / name_of(iteration)).is_symlink():
            path.rename(self.staging / f"old_{path.name}")

    def set_aside(self, iteration: int, reason: str = "damaged") -> None:
        if (path := self.path / name_of(iteration)).exists():
            path.rename(self.path / f"{reason}_{path.name}_{uuid.uuid4().hex[:6]}")
