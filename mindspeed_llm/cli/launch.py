"""`--nproc`: starting local ranks through torchrun's launcher."""

import contextlib
import logging
import os
import signal
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

import psutil
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from mindspeed_llm import device
from mindspeed_llm.cli.failure import INTERRUPTED, MARKER
from mindspeed_llm.cluster.host import allow_open_files, cores
from mindspeed_llm.cluster.presses import Presses
from mindspeed_llm.errors import UserError

_SECONDS_TO_SAVE = 600  # After SIGTERM or Ctrl-C, for the step under way and a checkpoint.


def launch(words: list[str], ranks: int) -> int:
    """Run the command in that many processes, and return its exit status."""
    here = device.current()
    if (limit := here.max_local_ranks()) is not None and ranks > limit:
        raise UserError(
            f"--nproc {ranks}: this machine has {limit} {here.name} device(s). Lower it, or use --device cpu."
        )
    allow_open_files()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores() // ranks)))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SECONDS_TO_SAVE))
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    logging.disable(logging.ERROR)  # The rank that fails says why; the launcher would bury that.
    with tempfile.TemporaryDirectory(prefix="mindspeed-llm-") as folder, _passing_on_ctrl_c():
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            signals_to_handle="SIGTERM,SIGHUP,SIGQUIT",
            logs_specs=DefaultLogsSpecs(log_dir=folder),
        )
        try:
            elastic_launch(config, sys.executable)("-u", "-m", "mindspeed_llm", *map(_escaped, words))
        except SignalException as stop:
            if stop.sigval == signal.SIGINT:
                raise KeyboardInterrupt from stop
            return 128 + stop.sigval
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            if failure.exitcode == INTERRUPTED:  # The signal went to a rank.
                raise KeyboardInterrupt from error
            if any(Path(folder).rglob(MARKER)):
                return max(1, *(failure.exitcode for failure in error.failures.values()))
            cause = f"signal {-failure.exitcode}" if failure.exitcode < 0 else f"status {failure.exitcode}"
            hint = " If memory ran out, lower --micro-batch-size or --seq-length." if failure.exitcode == -9 else ""
            raise UserError(f"rank {rank} ended with {cause}.{hint}") from error
    return 0


@contextlib.contextmanager
def _passing_on_ctrl_c() -> Iterator[None]:
    """The ranks are not in the terminal's process group. The second one ends even those that wait in a collective."""
    presses, earlier = Presses(), signal.getsignal(signal.SIGINT)
    others = psutil.Process().children()

    def on_press(number: int, frame: object) -> None:
        if not presses.is_new():
            return
        if presses.count == 1:  # The launcher passes this on, and waits.
            raise SignalException("Ctrl-C", signal.SIGINT)
        ranks = [each.pid for each in psutil.Process().children() if each not in others]
        for step in (signal.SIGSTOP, signal.SIGKILL):  # Or one might report the death of another.
            for rank in ranks:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(rank, step)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, on_press)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)


def _escaped(word: str) -> str:
    # The launcher treats each argument as a string.Template.
    return word.replace("$", "$$")
