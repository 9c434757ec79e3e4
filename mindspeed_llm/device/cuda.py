"""NVIDIA GPUs. Megatron is written for them, so torch is left alone."""

import os

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_llm.device.base import Device

_FP8_ALIGNMENT = 16


class Cuda(Device):
    name = "cuda"
    distributed_backend = "nccl"
    compiles_small_functions = True
    runs_cuda_extensions = True
    data_workers = 2
    piece_bytes = 128 * 2**20

    def is_available(self) -> bool:
        # Counting does not start the driver, which reads the variable set in `prepare` only once.
        return torch.version.cuda is not None and torch.cuda.device_count() > 0

    def max_local_ranks(self) -> int:
        return torch.cuda.device_count()

    def prepare(self) -> None:
        # Tensor parallelism overlaps its collectives with products only if kernels start in the order given.
        if not torch.cuda.is_initialized():
            os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

    def torch_device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device())

    def set_rng_state(self, state: Tensor) -> None:
        torch.cuda.set_rng_state(state)

    def peak_memory_mib(self) -> float:
        return torch.cuda.max_memory_allocated() / 2**20

    def scaled_matmul(self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
        if torch.cuda.get_device_capability() < (8, 9):
            return super().scaled_matmul(a, a_scale, b, b_scale, dtype)
        # cuBLAS wants aligned sizes, a row-major left side and a column-major right side.
        product = torch._scaled_mm(_aligned(a), _aligned(b.t()).t(), a_scale, b_scale, out_dtype=dtype)
        return product[: a.size(0), : b.size(1)]

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        visible: Tensor | None,
        causal: bool,
        dropout: float,
        scale: float,
    ) -> Tensor:
        flash_applies = (
            visible is None and query.dtype != torch.float32 and torch.cuda.get_device_capability() >= (8, 0)
        )
        if not flash_applies and (repeats := query.size(1) // key.size(1)) > 1:
            # The memory-efficient kernel takes these cases, but not grouped queries.
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        return super().attention(query, key, value, visible=visible, causal=causal, dropout=dropout, scale=scale)

    def swiglu(self, gate_and_up: Tensor) -> Tensor:
        from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl  # One compiled kernel each way.

        return bias_swiglu_impl(gate_and_up, None)


def _aligned(matrix: Tensor) -> Tensor:
    rows, columns = (-size % _FP8_ALIGNMENT for size in matrix.shape)
    return F.pad(matrix.view(torch.uint8), (0, columns, 0, rows)).contiguous().view(matrix.dtype)


DEVICE = Cuda()
