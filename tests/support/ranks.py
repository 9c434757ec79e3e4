"""Running a function on several ranks, forked from the warm test process."""

import contextlib
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig

TIMEOUT_SECONDS = 150


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str


def fork_ranks(function, ranks):
    """As under torchrun, the first rank to fail ends the others."""
    with tempfile.TemporaryDirectory() as name, socket.socket() as probe:
        folder = Path(name)
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        children = []
        for rank in range(ranks):
            if (child := os.fork()) == 0:
                _be_a_rank(function, rank, ranks, port, folder)
            children.append(child)
        status = _wait_for(children)
        return Outcome(status, (folder / "stdout").read_text(), (folder / "stderr").read_text())


def _be_a_rank(function, rank, ranks, port, folder):
    status = 1
    try:
        for number, name in ((1, "stdout"), (2, "stderr")):
            os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
            setattr(sys, name, os.fdopen(number, "w", buffering=1, closefd=False))
        os.environ.update(
            RANK=str(rank),
            LOCAL_RANK=str(rank),
            WORLD_SIZE=str(ranks),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=str(port),
            TORCHELASTIC_ERROR_FILE=str(folder / str(rank) / "error.json"),
        )
        function()
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def _wait_for(children):
    deadline, failure = time.monotonic() + TIMEOUT_SECONDS, 0
    try:
        while children and time.monotonic() < deadline:
            for child in list(children):
                done, status = os.waitpid(child, os.WNOHANG)
                if done:
                    children.remove(child)
                    if status and not failure:
                        failure, deadline = os.waitstatus_to_exitcode(status), time.monotonic() + 1
            time.sleep(0.01)
        return failure or (-signal.SIGALRM if children else 0)
    finally:
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def on_ranks(function, tensor=1):
    """Run a function that asserts things inside Megatron's process groups."""

    def run():
        dist.init_process_group("gloo")
        parallel_state.initialize_model_parallel(tensor)
        torch.manual_seed(0)
        tensor_parallel.model_parallel_cuda_manual_seed(7)
        function()
        dist.barrier()

    outcome = fork_ranks(run, tensor)
    assert outcome.status == 0, outcome.stderr


def config(**settings):
    """A small config for this rank. Our settings are plain attributes."""
    fields = TransformerConfig.__dataclass_fields__
    defaults = {
        "num_layers": 1,
        "hidden_size": 16,
        "num_attention_heads": 2,
        "hidden_dropout": 0,
        "attention_dropout": 0,
    }
    defaults["tensor_model_parallel_size"] = parallel_state.get_tensor_model_parallel_world_size()
    result = TransformerConfig(**defaults | {name: value for name, value in settings.items() if name in fields})
    vars(result).update({name: value for name, value in settings.items() if name not in fields})
    return result


def my_shard(tensor, dim=0):
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def from_all_ranks(tensor):
    gathered = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, tensor.detach().contiguous())
    return gathered


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def relative_error(actual, expected):
    return float((actual.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm())


@contextlib.contextmanager
def counting_collectives():
    """Yields a list that afterwards holds the name of each collective that ran."""
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    names.extend(event.name for event in profile.events() if event.name.startswith("c10d::") and not _nested(event))


def _nested(event):
    parent = event.cpu_parent
    return parent is not None and (parent.name.startswith("c10d::") or _nested(parent))
