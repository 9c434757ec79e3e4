"""Ending a failed command with one message, the first cause, however many ranks fail."""

import contextlib
import json
import os
import re
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from mindspeed_llm import logs
from mindspeed_llm.cluster.cause import Cause
from mindspeed_llm.errors import OrderlyInterrupt, UserError, lack_of_space
from mindspeed_llm.patching import PatchError

if TYPE_CHECKING:
    from mindspeed_llm.cluster.host_group import HostGroup

MARKER = "failure-reported"

INTERRUPTED = 130
_SECONDS_TO_CLEAN_UP = 3
# What a rank gets in a collective when another has gone.
_LOST_CONTACT = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited|Failed to recv|Read error")

_host_group: "HostGroup | None" = None
_announcing = threading.Lock()
_has_announced = _with_traceback = False


def show_tracebacks(*, enabled: bool) -> None:
    """Inside `reported`, once a file has said so."""
    global _with_traceback
    _with_traceback = enabled


@contextlib.contextmanager
def ending_together(host_group: "HostGroup") -> Iterator[None]:
    """Inside `reported`: a failure on any rank ends this one too, whatever it is doing."""
    global _host_group
    _host_group = host_group
    host_group.tree.watch(_end_with)
    try:
        yield
    except SystemExit as stop:
        if stop.code == 0:
            host_group.leave()
        raise
    except OrderlyInterrupt:
        host_group.leave()
        sys.exit(INTERRUPTED)  # The run has said how to go on.
    host_group.leave()


@contextlib.contextmanager
def reported(*, with_traceback: bool) -> Iterator[None]:
    global _host_group, _has_announced
    _host_group, _has_announced = None, False  # A program may run several commands.
    show_tracebacks(enabled=with_traceback)
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        cause = _cause_of(error, with_traceback=_with_traceback)
        if _host_group is not None and _host_group.size > 1:
            may_follow = bool(_LOST_CONTACT.search(f"{error} {error.__cause__}"))
            cause = _host_group.tree.first_cause(cause, may_follow_another=may_follow)
        with logs.on_standard_streams(warns=False):  # Or a last flush to a full disk would change the status.
            _announce(cause)
        sys.exit(cause.status)


def _cause_of(error: BaseException, *, with_traceback: bool) -> Cause:
    rank = int(os.environ.get("RANK", 0))
    if isinstance(error, KeyboardInterrupt):
        return Cause(rank, INTERRUPTED, "interrupted")
    if isinstance(error, UserError | PatchError):
        return Cause(rank, 2, str(error), traceback.format_exc() if with_traceback else "")
    if problem := lack_of_space(error):
        what = getattr(error, "filename", None) or "the output"
        message = f"{what} cannot be written ({problem}). Make room, and run the same command again."
        return Cause(rank, 2, message, traceback.format_exc() if with_traceback else "")
    return Cause(rank, 1, "", traceback.format_exc())


def _end_with(cause: Cause) -> None:
    _announce(cause)
    time.sleep(_SECONDS_TO_CLEAN_UP)
    os._exit(cause.status)


def _announce(cause: Cause) -> None:
    global _has_announced
    with _announcing:
        if _has_announced:
            return
        _has_announced, text = True, _text_of(cause)
        _leave_for_torchrun(text)
        if text and _is_first_on_this_machine():
            sys.stderr.write(text)
            sys.stderr.flush()


def _text_of(cause: Cause) -> str:
    if cause.status == INTERRUPTED:  # A launcher says so itself.
        return "" if "TORCHELASTIC_ERROR_FILE" in os.environ else "\ninterrupted\n"
    if not cause.message:
        return (f"rank {cause.rank} failed:\n" if _host_group and _host_group.size > 1 else "") + cause.traceback
    is_far = _host_group is not None and len(_host_group.host_leaders) > 1 and cause.status == 2
    return f"{cause.traceback}error: {f'on rank {cause.rank}: ' if is_far else ''}{cause.message}\n"


def _leave_for_torchrun(text: str) -> None:
    """Its report comes last, and quotes this file."""
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": text, "timestamp": str(int(time.time()))}
        with contextlib.suppress(OSError):
            Path(error_file).write_text(json.dumps({"message": {"message": text, "extraInfo": details}}))


def _is_first_on_this_machine() -> bool:
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        marker = Path(error_file).parent.parent / MARKER  # Each rank has a folder inside one for the attempt.
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        step = "-".join(os.environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "RESTART_COUNT", "STEP_ID"))
        marker = Path(tempfile.gettempdir()) / f"mindspeed-llm-{step}-{MARKER}"
    else:
        return True
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    except OSError:
        pass
    return True
