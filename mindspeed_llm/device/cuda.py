"""NVIDIA GPUs. Megatron is written for them, so torch is left alone."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from mindspeed_llm.device.attention_rule import AttentionRule
from mindspeed_llm.device.base import Device, equally_wide
from mindspeed_llm.device.routing import Groups

_VARLEN_TAKES_GROUPS = "enable_gqa" in inspect.signature(varlen_attn).parameters


class Cuda(Device):
    name = "cuda"
    distributed_backend = "nccl"
    compiles_small_functions = True
    runs_cuda_extensions = True
    data_workers = 2
    piece_bytes = 128 * 2**20
    fuses_attention_dropout = True

    def is_available(self) -> bool:
        # Counting does not start the driver, which reads the variable set in `prepare` only once.
        return torch.version.cuda is not None and torch.cuda.device_count() > 0

    def max_local_ranks(self) -> int:
        return torch.cuda.device_count()

    def describe(self) -> str:
        return torch.cuda.get_device_name()

    def kernels(self) -> dict[str, str]:
        return super().kernels() | {
            "packed attention": "torch's varlen_attn in 16 bits" if _has_flash() else "the same, sample by sample",
            "RMSNorm": "torch's fused rms_norm",
            "SwiGLU": "Megatron's fused kernel",
            **dict.fromkeys(("rotary", "head and loss"), "torch.compile"),
            "expert products": "torch._grouped_mm in bf16" if _has_grouped_products() else "expert by expert",
            "fp8 product": "torch._scaled_mm" if _has_fp8_products() else "widened to fp32",
        }

    def _prepare(self) -> None:
        # Tensor parallelism overlaps its collectives with products only if kernels start in the order given.
        if not torch.cuda.is_initialized():
            os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

    def torch_device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device())

    def set_rng_state(self, state: Tensor) -> None:
        torch.cuda.set_rng_state(state)

    def peak_memory_mib(self) -> float:
        return torch.cuda.max_memory_allocated() / 2**20

    def fused[Function: Callable[..., Any]](self, function: Function) -> Function:
        return _compiled(function)

    def scaled_matmul(self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
        if self._within_limits("torch._scaled_mm", None if _has_fp8_products() else "a GPU below capability 8.9"):
            return self._aligned_scaled_matmul(a, a_scale, b, b_scale, dtype)
        return super().scaled_matmul(a, a_scale, b, b_scale, dtype)

    def grouped_matmul(self, rows: Tensor, matrices: Tensor, groups: Groups) -> Tensor:
        if not _suits_grouped_products(rows, matrices.shape[1:]):
            return super().grouped_matmul(rows, matrices, groups)
        return torch._grouped_mm(rows.contiguous(), matrices, groups.ends(torch.int32))

    def add_grouped_products(self, totals: Tensor, left: Tensor, right: Tensor, groups: Groups) -> None:
        if not _suits_grouped_products(left, totals.shape[1:]):
            return super().add_grouped_products(totals, left, right, groups)
        products = torch._grouped_mm(left.contiguous().t(), right.contiguous(), groups.ends(torch.int32))
        totals.add_(groups.zero_empty(products))
        return None

    def attention(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        batch, _, length, _ = query.shape
        is_banded = rule.is_windowed(length) and length == key.size(2) and rule.visible is None
        if not (is_banded and _suits_varlen(query, value, rule)):
            return super().attention(query, key, value, rule)
        # Only the variable-length kernel has a window.
        edges = torch.arange(0, (batch + 1) * length, length, dtype=torch.int32, device=query.device)
        query, key, value = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
        output = self.packed_attention(query, key, value, [length] * batch, edges, rule)
        return output.unflatten(0, (batch, length)).transpose(1, 2)

    def _flash_attention(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        if rule.needs_mask(query.size(2), key.size(2)) or not _suits_flash(query, value):
            # The memory-efficient kernel takes these cases, but not grouped queries.
            key, value = _ungrouped(query, key, value)
        return super()._flash_attention(query, key, value, rule)

    def packed_attention(
        self, query: Tensor, key: Tensor, value: Tensor, sizes: Sequence[int], edges: Tensor, rule: AttentionRule
    ) -> Tensor:
        if not _suits_varlen(query, value, rule):
            return super().packed_attention(query, key, value, sizes, edges, rule)
        options: dict[str, Any] = {"scale": rule.scale}
        options["window_size"] = (-1 if rule.window is None else rule.window, 0 if rule.causal else -1)
        if _VARLEN_TAKES_GROUPS:
            options["enable_gqa"] = query.size(1) != key.size(1)
        else:
            key, value = _ungrouped(query, key, value)
        longest, width = max(sizes), value.size(-1)
        query, key, value = equally_wide(query, key, value)
        return cast(Tensor, varlen_attn(query, key, value, edges, edges, longest, longest, **options))[..., :width]

    def swiglu(self, gate_and_up: Tensor) -> Tensor:
        from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl  # One compiled kernel each way.

        return bias_swiglu_impl(gate_and_up, None)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Any:
    return torch.compile(function, dynamic=True)  # Lengths change from batch to batch.


def _has_flash() -> bool:
    return torch.cuda.get_device_capability() >= (8, 0)


def _has_fp8_products() -> bool:
    return torch.cuda.get_device_capability() >= (8, 9)


def _suits_flash(query: Tensor, value: Tensor) -> bool:
    width = max(query.size(-1), value.size(-1))
    return query.dtype != torch.float32 and width <= 256 and width % 8 == 0 and _has_flash()


def _suits_varlen(query: Tensor, value: Tensor, rule: AttentionRule) -> bool:
    return _suits_flash(query, value) and not (rule.dropout or rule.changes_scores)


def _has_grouped_products() -> bool:
    return torch.cuda.get_device_capability()[0] in (9, 10)  # Elsewhere torch loops, and waits for the sizes.


def _suits_grouped_products(rows: Tensor, widths: Sequence[int]) -> bool:
    is_aligned = all(width % 8 == 0 for width in widths)
    return rows.dtype == torch.bfloat16 and len(rows) > 0 and is_aligned and _has_grouped_products()


def _ungrouped(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    if (repeats := query.size(1) // key.size(1)) == 1:
        return key, value
    return key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)


DEVICE = Cuda()
