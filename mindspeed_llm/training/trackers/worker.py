"""A tracker's process. It reads `protocol`'s lines from standard input, and leads a process group of its own."""

import contextlib
import json
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from mindspeed_llm.errors import one_line
from mindspeed_llm.training.trackers.clients import CLIENTS
from mindspeed_llm.training.trackers.protocol import GRACE_SECONDS, Row, Run
from mindspeed_llm.training.trackers.redaction import without_secrets

_MOST_WAITING = 200_000


class _Inbox:
    """Reads on while the client waits for its server."""

    def __init__(self, lines: TextIO) -> None:
        self.has_failed, self.has_dropped = True, False
        self._rows = queue.SimpleQueue[Row | None]()
        threading.Thread(target=self._read, args=[lines], daemon=True).start()

    def _read(self, lines: TextIO) -> None:
        with contextlib.suppress(ValueError):  # A job that was killed may leave half a line.
            for message in map(json.loads, lines):
                if "has_failed" in message:
                    self.has_failed = message["has_failed"]
                    break
                if self._rows.qsize() < _MOST_WAITING:
                    self._rows.put(Row(**message))
                else:
                    self.has_dropped = True
        self._rows.put(None)
        time.sleep(GRACE_SECONDS + 5)  # By then the job has ended this process, unless it is gone itself.
        os.killpg(os.getpid(), signal.SIGKILL)

    def batches(self) -> Iterator[list[Row]]:
        while True:
            rows = [self._rows.get(), *(self._rows.get() for _ in range(self._rows.qsize()))]
            yield [row for row in rows if row is not None]
            if rows[-1] is None:
                return


class _Voice:
    """The only output of this process, unless the job is verbose."""

    def __init__(self, run: Run) -> None:
        self._run, self._has_warned, self._stream = run, False, os.dup(2)
        for stream in (0,) if run.is_verbose else (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._stream, f"{without_secrets(text)}\n".encode(errors="backslashreplace"))

    def warn_once(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self.say(f"warning: {self._run.tracker} {problem}. The run goes on, and that log will be incomplete.")

    @contextlib.contextmanager
    def going_on(self, problem: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            print(without_secrets(traceback.format_exc()), file=sys.stderr)
            self.warn_once(f"{problem} ({one_line(without_secrets(str(error)), 300) or type(error).__name__})")


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # A scheduler sends it to all, and the job may yet save and report.
    lines = os.fdopen(os.dup(0), encoding="ascii")
    if not (first := lines.readline()).endswith("\n"):
        return
    run = Run(**json.loads(first))
    voice, inbox = _Voice(run), _Inbox(lines)
    client = None
    with voice.going_on("could not start"):
        Path(run.folder).mkdir(parents=True, exist_ok=True)
        client = CLIENTS[run.tracker](run)
    if client is None:
        return
    voice.say(f"{run.tracker}: logging to {client.where}")
    for rows in filter(None, inbox.batches()):
        with voice.going_on("failed"):
            client.log(rows)
        if inbox.has_dropped:
            voice.warn_once("has fallen too far behind")
    with voice.going_on("could not end its run"):
        client.finish(has_failed=inbox.has_failed)


if __name__ == "__main__":
    main()
