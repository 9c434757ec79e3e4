"""A correction to Megatron's use of torch's FSDP."""

import functools
from collections.abc import Callable
from typing import Any

from megatron.core.distributed import TorchFullyShardedDataParallel

from mindspeed_llm.patching import Patch


def _also_for_torchs_fsdp(original: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    @functools.wraps(original)
    def scale_gradients(self: Any, scaling_factor: Any) -> None:
        if not isinstance(self, TorchFullyShardedDataParallel):
            return original(self, scaling_factor)
        factor = scaling_factor * self.process_group.size()  # The factor is meant for a sum, and FSDP has averaged.
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad.to_local().mul_(factor)
        return None

    return scale_gradients


PATCHES = (
    Patch(
        name="fsdp-loss-per-token",
        target="megatron.core.distributed.data_parallel_base:_BaseDataParallel.scale_gradients",
        action="wrap",
        using=_also_for_torchs_fsdp,
        signature="self, scaling_factor",
        why="Under torch's FSDP, --calculate-per-token-loss never divides the gradients by the tokens. Silent.",
        until="Megatron's wrapper scales them.",
    ),
)
