"""All that the host needs of a training step, fetched with one wait for the device."""

import time
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.timers import Timer
from megatron.training import get_run_config, get_signal_handler, get_timers
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.dist_signal_handler import DistributedSignalHandler
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.patches.host_waits import signals_of

TRAINED_TOKENS = "trained tokens"


class Readback(Callback):
    """Takes the losses from Megatron's loop, and hands them back on the host.

    Attributes:
        tokens: Trained on in the last step, by all ranks. Known on the last pipeline stage.
        peak_memory_mib: The highest of any rank.
    """

    tokens = peak_memory_mib = 0

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._losses: dict[str, Tensor] | None = None
        self._handler: DistributedSignalHandler | None = None

    def on_train_start(self, context: CallbackContext) -> None:
        context.model[0].config.reads_back_once = True  # For `patches.host_waits`.
        get_timers()("interval-time").__class__ = _HostTimer
        device.current().pending_checks = []
        self._handler = get_signal_handler() if get_run_config().train.exit_signal_handler else None

    def on_eval_end(self, context: CallbackContext) -> None:
        if self._handler:  # A signal may have come while it ran.
            signals_of(self._handler).all_quiet = False

    def on_train_end(self, context: CallbackContext) -> None:
        device.current().pending_checks = None

    def collect(self, reports: Sequence[Mapping[str, Tensor]]) -> None:
        """Each micro-batch has a (sum, count) pair for each loss, and its `TRAINED_TOKENS`."""
        self._sums, self._losses = {}, None
        if not reports:
            return
        names = [name for name in reports[0] if name != TRAINED_TOKENS]
        pairs = torch.stack([report[name] for report in reports for name in names]).view(len(reports), -1, 2).sum(0)
        tokens = torch.stack([report[TRAINED_TOKENS] for report in reports]).sum()
        if (group := parallel_state.get_data_parallel_group(with_context_parallel=True)).size() > 1:
            dist.all_reduce(pairs, group=group)
            dist.all_reduce(tokens, group=group)
        self._sums = dict(zip(names, pairs.unbind(), strict=True)) | {TRAINED_TOKENS: tokens}

    def add(self, name: str, pair: Tensor) -> None:
        """After `collect`: another loss's sum and count, over all ranks. It is reported where the others are."""
        if self._sums:
            self._sums[name] = pair

    def start(self, *scalars: Tensor) -> None:
        """Begin to copy the step's figures to the host, with these fp32 scalars."""
        here = device.current()
        # The peak memory, and with a handler whether there has been a signal.
        highest = torch.full((2 if self._handler else 1,), here.peak_memory_mib(), device=here.torch_device())
        if self._handler:
            highest[1:].fill_(float(self._handler._signal_received or signals_of(self._handler).is_pressed))
        if dist.get_world_size() > 1:
            dist.all_reduce(highest, dist.ReduceOp.MAX)
        self._checks, here.pending_checks = here.pending_checks or [], []
        tokens = self._sums.pop(TRAINED_TOKENS, None)
        parts = [highest, *scalars, *self._sums.values(), *(condition.float() for condition, _ in self._checks)]
        self._sizes = [1, len(highest) - 1, len(scalars), 2 * len(self._sums), len(self._checks)]
        self._floats = torch.cat([part.reshape(-1) for part in parts]).to("cpu", non_blocking=True)
        self._tokens = 0 if tokens is None else tokens.to("cpu", non_blocking=True)
        self._copied = torch.cuda.Event()
        self._copied.record()

    def wait(self) -> list[float]:
        """Returns the scalars."""
        self._copied.synchronize()
        peak, signalled, scalars, pairs, passed = self._floats.split(self._sizes)
        for (_, message), has_passed in zip(self._checks, passed.tolist(), strict=True):
            if not has_passed:
                raise RuntimeError(message)
        if self._handler:
            signals_of(self._handler).all_quiet = not float(signalled)
        self.tokens, self.peak_memory_mib = int(self._tokens), round(float(peak))
        means = torch.where(pairs[1::2] > 0, pairs[0::2] / pairs[1::2], 0)
        self._losses = dict(zip(self._sums, means.unbind(), strict=True))
        return scalars.tolist()

    def on_train_step_end(self, context: CallbackContext) -> None:
        if self._losses is None:  # Megatron's own optimizer step has run.
            self.start()
            self.wait()
        context.loss_dict.update(self._losses)


class _HostTimer(Timer):
    """Each step waits for the device once already, so reading the clock needs no wait and no barrier."""

    _elapsed: float

    def elapsed(self, reset: bool = True, barrier: bool = False) -> float:
        if self._started:
            passed = time.time() - self._start_time
            self._start_time += passed
            self._elapsed += passed
            self._active_time += passed
        elapsed = self._elapsed
        if reset:
            self._elapsed = 0.0
        return elapsed
