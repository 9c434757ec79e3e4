"""Megatron's loop without its many small waits for the device, for a job that reads each step's results itself."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType

import torch
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.training import training
from megatron.training.dist_signal_handler import DistributedSignalHandler
from megatron.training.global_vars import get_run_config
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.patching import Patch


@dataclass
class Signals:
    """What a step's own all-reduce learns of them.

    Attributes:
        is_pressed: This rank has had Ctrl-C.
        all_quiet: No rank had a signal when the step read its results, so Megatron's next check need not ask.
    """

    is_pressed: bool = False
    all_quiet: bool = False


def signals_of(handler: DistributedSignalHandler) -> Signals:
    return vars(handler).setdefault("signals", Signals())


def _is_wanted() -> bool:
    return getattr(get_run_config().model.transformer, "reads_back_once", False)


def _counting_on_the_host(original: Callable[..., int]) -> Callable[..., int]:
    @functools.wraps(original)
    def samples_seen(*args: object) -> int:
        if not _is_wanted():
            return original(*args)
        run = get_run_config()
        return get_num_microbatches() * run.train.micro_batch_size * run.get_batch_parallel_size()

    return samples_seen


class _TorchOnTheHost(ModuleType):
    def __getattr__(self, name: str) -> object:
        return getattr(torch, name)

    @staticmethod
    def tensor(data: Sequence[float], *, dtype: torch.dtype, device: str) -> Tensor:
        return torch.tensor(data, dtype=dtype)


class _TorchThatUploads(_TorchOnTheHost):
    @staticmethod
    def tensor(data: Sequence[float], *, dtype: torch.dtype, device: str) -> Tensor:
        return _upload(torch.tensor(data, dtype=dtype))


def _upload(tensor: Tensor) -> Tensor:
    return device.current().upload(tensor)


def _logging_on_the_host(original: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(original)
    def training_log(*args: object, **kwargs: object) -> bool:
        if not _is_wanted():
            return original(*args, **kwargs)
        # The learning rate is the same on every rank that has one.
        names: dict[str, object] = {"reduce_max_stat_across_model_parallel_group": lambda rate, group: rate}
        has_experts = get_run_config().model.transformer.num_moe_experts  # Their losses join the sums on the device.
        names["torch"] = (_TorchThatUploads if has_experts else _TorchOnTheHost)("torch")
        before = {name: getattr(training, name) for name in names}
        vars(training).update(names)
        try:
            return original(*args, **kwargs)
        finally:
            vars(training).update(before)

    return training_log


def _only_after_a_signal(original: Callable[..., list[int]]) -> Callable[..., list[int]]:
    @functools.wraps(original)
    def signals_received(self: DistributedSignalHandler) -> list[int]:
        if not (signals := signals_of(self)).all_quiet:
            return original(self)
        signals.all_quiet = False
        # One that has come since then must wait for the next step, unless there is no other rank to tell.
        return [self._signal_received if torch.distributed.get_world_size() == 1 else 0]

    return signals_received


def _through_the_step(original: Callable[..., Callable[..., object]]) -> Callable[..., Callable[..., object]]:
    @functools.wraps(original)
    def get_forward_backward_func(*args: object, **kwargs: object) -> Callable[..., object]:
        schedule = original(*args, **kwargs)

        @functools.wraps(schedule)
        def forward_backward(**options: object) -> object:
            run = getattr(options["forward_step_func"], "run_schedule", None)
            return schedule(**options) if run is None else run(schedule, **options)

        return forward_backward

    return get_forward_backward_func


PATCHES = (
    Patch(
        name="step-schedule",
        target="megatron.training.training:get_forward_backward_func",
        action="wrap",
        using=_through_the_step,
        signature=None,
        why="A forward step with a `run_schedule` method may regroup a step's samples, and takes its losses.",
        until="A callback can wrap the schedule.",
    ),
    Patch(
        name="samples-seen",
        target="megatron.training.training:_get_samples_seen_in_iteration",
        action="wrap",
        using=_counting_on_the_host,
        signature="losses_reduced, args, pg_collection",
        why="The host waits for the device twice a step, to learn that no micro-batch reported a count.",
        until="Megatron skips that when no step reports one.",
    ),
    Patch(
        name="log-on-host",
        target="megatron.training.training:training_log",
        action="wrap",
        using=_logging_on_the_host,
        signature="loss_dict, total_loss_dict, learning_rate, ...",
        why="It sums the losses and agrees on the learning rate on the device, with six waits a step.",
        until="Megatron sums them wherever they are.",
    ),
    Patch(
        name="signals-with-the-step",
        target="megatron.training.dist_signal_handler:DistributedSignalHandler.signals_received",
        action="wrap",
        using=_only_after_a_signal,
        signature="self",
        why="After every step it gathers each rank's flag, and the host waits for the device once for each rank.",
        until="Megatron agrees on signals without waiting for the device.",
    ),
)
