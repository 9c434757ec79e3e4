"""The job's end of a tracker's process. Only `end` ever waits."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict

from mindspeed_llm import console
from mindspeed_llm.training.trackers.protocol import Run

_MOST_UNSENT_BYTES = 2**24


class Channel:
    def __init__(self, run: Run) -> None:
        self.tracker, self._unsent, self._has_warned = run.tracker, bytearray(), False
        reading, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        try:
            self._process: subprocess.Popen[bytes] | None = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker"],
                stdin=reading,
                stdout=2,  # Standard output may be reserved for JSON.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Out of reach of Ctrl-C, after which the job still reports.
            )
        except OSError as error:
            self._process = None
            self._warn_once(f"could not start ({error.strerror})")
        finally:
            os.close(reading)
        self.send(asdict(run))

    def send(self, message: Mapping[str, object]) -> None:
        if len(self._unsent) < _MOST_UNSENT_BYTES:
            self._unsent += f"{json.dumps(message)}\n".encode()
        else:
            self._warn_once("has fallen too far behind")
        self._write()

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._pipe, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
            self._note_death()

    def _note_death(self) -> None:
        """A process that gives up says why, and ends with 0."""
        if self._process and self._process.poll():
            self._warn_once(f"has stopped, with status {self._process.returncode}")

    def _warn_once(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            console.aside(f"warning: {self.tracker} {problem}, so that log will be incomplete.")

    def end(self, deadline: float) -> None:
        """`deadline` is by `time.monotonic`."""
        writable = select.poll()
        writable.register(self._pipe, select.POLLOUT)
        while self._unsent and writable.poll(1000 * max(0, deadline - time.monotonic())):
            self._write()
        os.close(self._pipe)
        if self._process is None:
            return
        try:
            self._process.wait(max(0, deadline - time.monotonic()))
            self._note_death()
        except subprocess.TimeoutExpired:
            self._warn_once("did not finish sending in time")
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck on a network disk.
                self._process.wait(1)
