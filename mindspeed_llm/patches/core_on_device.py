"""The places where `megatron.core` assumes CUDA in a way that the device layer cannot reach."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.patching import Patch


def _set_rng_state(new_state: Tensor, device_index: Any = -1, graph_safe: bool = False, **_: Any) -> None:
    device.current().set_rng_state(new_state)


def _to_host(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    if not isinstance(tensor, Tensor):
        return tensor
    return tensor.cpu().numpy() if as_numpy else tensor.cpu()


def _with_tables_on_host(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(original).bind(self, *args, **kwargs)
        bound.arguments["use_cpu_initialization"] = True
        original(*bound.args, **bound.kwargs)

    return init


PATCHES = (
    Patch(
        name="yarn-on-host",
        target="megatron.core.models.common.embeddings.yarn_rotary_pos_embedding:YarnRotaryEmbedding.__init__",
        action="wrap",
        using=_with_tables_on_host,
        signature="self, kv_channels, ...",
        why="It enters torch.device(0), which a CPU-only build of torch refuses.",
        until="Megatron names the device's type.",
        devices=("cpu",),
    ),
    Patch(
        name="random-streams",
        target="megatron.core.tensor_parallel.random:_set_cuda_rng_state",
        action="replace",
        using=_set_rng_state,
        signature="new_state, device, graph_safe",
        why="Megatron queues the switch until CUDA starts, which is never, so replicated weights drift apart "
        "under dropout. Silent.",
        until="Megatron switches streams through torch.accelerator.",
        devices=("cpu", "npu"),
    ),
    Patch(
        name="expert-split-sizes",
        target="megatron.core.transformer.moe.moe_utils:maybe_move_tensor_to_cpu",
        action="replace",
        using=_to_host,
        signature="tensor, as_numpy, record_stream",
        why="Only CUDA tensors are converted to the sizes that the experts' all-to-all needs.",
        until="Megatron converts tensors on any device.",
        devices=("cpu", "npu"),
    ),
)
