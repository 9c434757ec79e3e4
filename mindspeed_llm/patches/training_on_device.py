"""The places where `megatron.training` assumes CUDA in a way that the device layer cannot reach."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from mindspeed_llm import device
from mindspeed_llm.patching import Patch


def _without_cuda(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def initialize_megatron(allow_no_cuda: bool = True, *args: Any, **kwargs: Any) -> Any:
        return original(True, *args, **kwargs)

    return initialize_megatron


def _no_warm_up(*args: Any, **kwargs: Any) -> None:
    pass


def _collective_device(local_rank: int | None = None) -> torch.device:
    return device.current().torch_device()


_UNTIL = "Megatron runs without CUDA."

PATCHES = (
    Patch(
        name="signal-device",
        target="megatron.training.dist_signal_handler:get_device",
        action="replace",
        using=_collective_device,
        signature="local_rank",
        why="It knows NCCL and gloo only, so --exit-signal-handler fails under HCCL.",
        until=_UNTIL,
        devices=("npu",),
    ),
    Patch(
        name="start-without-cuda",
        target="megatron.training.initialize:initialize_megatron",
        action="wrap",
        using=_without_cuda,
        signature="allow_no_cuda, ...",
        why="pretrain() asserts that CUDA is available.",
        until=_UNTIL,
        devices=("cpu",),
    ),
    Patch(
        name="no-kernel-warm-up",
        target="megatron.training.kernel_warmup:warmup_training_kernels",
        action="replace",
        using=_no_warm_up,
        signature="model_config, tp_group, ...",
        why="Nothing is compiled, and the warm-up ends with a call that a CPU-only torch rejects.",
        until=_UNTIL,
        devices=("cpu", "npu"),
    ),
    Patch(
        name="no-fuser-warm-up",
        target="megatron.training.initialize:set_jit_fusion_options",
        action="replace",
        using=_no_warm_up,
        signature="config, ...",
        why="Nothing is compiled, so its dummy steps at full size only cost time.",
        until=_UNTIL,
        devices=("cpu", "npu"),
    ),
)
