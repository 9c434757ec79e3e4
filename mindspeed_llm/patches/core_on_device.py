"""The places where `megatron.core` assumes CUDA in a way that the device layer cannot reach."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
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


def _with_uneven_gather(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(original)
    def gather(input_: Tensor, group: Any, output_split_sizes: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        if output_split_sizes is None or group.size() == 1:
            return original(input_, group, output_split_sizes, *args, **kwargs)
        whole, copies = input_.new_empty(sum(output_split_sizes), *input_.shape[1:]), [input_] * group.size()
        dist.all_to_all_single(whole, torch.cat(copies), output_split_sizes, list(map(len, copies)), group=group)
        return whole

    return gather


def _with_uneven_scatter(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(original)
    def reduce_scatter(input_: Tensor, group: Any, input_split_sizes: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        if input_split_sizes is None or group.size() == 1:
            return original(input_, group, input_split_sizes, *args, **kwargs)
        ranks, own = group.size(), input_split_sizes[group.rank()]
        parts = input_.new_empty(ranks, own, *input_.shape[1:])
        dist.all_to_all_single(parts.flatten(0, 1), input_.contiguous(), [own] * ranks, input_split_sizes, group=group)
        return parts.sum(0)

    return reduce_scatter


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
    Patch(
        name="uneven-gather",
        target="megatron.core.tensor_parallel.mappings:_gather_along_first_dim",
        action="wrap",
        using=_with_uneven_gather,
        signature="input_, group, output_split_sizes, ...",
        why="Experts under tensor parallelism gather another number of tokens from each rank, which needs NCCL.",
        until="Every back end gathers uneven parts.",
        devices=("cpu", "npu"),
    ),
    Patch(
        name="uneven-reduce-scatter",
        target="megatron.core.tensor_parallel.mappings:_reduce_scatter_along_first_dim",
        action="wrap",
        using=_with_uneven_scatter,
        signature="input_, group, input_split_sizes, ...",
        why="The way back from uneven-gather.",
        until="Every back end scatters uneven parts.",
        devices=("cpu", "npu"),
    ),
)
