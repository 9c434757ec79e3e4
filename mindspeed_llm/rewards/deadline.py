"""Ending a user's function that takes too long. It stays in the main thread, since verifiers set alarms there."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator

_TICK, _GRACE = 0.5, 10


class Overdue(BaseException):
    """Not an `Exception`, which the function might catch."""


@contextlib.contextmanager
def deadline(seconds: float, last_words: str) -> Iterator[None]:
    """Raises `Overdue` inside it. If the code does not give way, the process ends with `last_words`."""
    end, done = time.monotonic() + seconds, threading.Event()
    is_main = threading.current_thread() is threading.main_thread()

    def interrupt(*_: object) -> None:
        if time.monotonic() >= end and not done.is_set():
            raise Overdue

    def watch() -> None:
        while not done.wait(max(_TICK, end - time.monotonic())):
            if time.monotonic() > end + _GRACE:
                print(f"error: {last_words}", file=sys.stderr, flush=True)
                os._exit(2)
            if is_main:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)

    watcher = threading.Thread(target=watch, daemon=True)
    with contextlib.ExitStack() as restoring:
        # The thread wakes code that waits. The timer reaches code that computes and holds the interpreter's lock.
        if is_main:
            restoring.callback(signal.signal, signal.SIGVTALRM, signal.signal(signal.SIGVTALRM, interrupt))
            restoring.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
            signal.setitimer(signal.ITIMER_VIRTUAL, _TICK, _TICK)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()
