"""Attention on a CPU, in fp32, with only the inputs' own type kept for backward.

Torch's flash kernel takes 512 keys at a time, so at middling lengths a third or more of its causal work is wasted.
There, plain products over narrow tiles are faster.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_TILED_LENGTHS, _MOST_THREADS = range(384, 2049), 4  # With more threads, each tile's steps are too short to share.
_TILE_BYTES = 8 * 2**20
_LOG2_E = 1 / math.log(2)


def suits_tiles(length: int) -> bool:
    return length in _TILED_LENGTHS and torch.get_num_threads() <= _MOST_THREADS


class WidenedFlashAttention(torch.autograd.Function):
    """Torch's flash attention computed in fp32, with only the 16-bit tensors kept for backward."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> Tensor:
        output, log_sum_exp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *map(_widened, (query, key, value)), 0.0, causal, scale=scale
        )
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, log_sum_exp)
        ctx.causal, ctx.scale = causal, scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, log_sum_exp = ctx.saved_tensors
        grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *map(_widened, (grad, *tensors)), log_sum_exp, 0.0, ctx.causal, scale=ctx.scale
        )
        return *(part.to(grad.dtype) for part in grads), None, None


def _widened(tensor: Tensor) -> Tensor:
    # The raw operator silently misreads a last dimension that is not contiguous.
    return (tensor if tensor.stride(-1) == 1 else tensor.contiguous()).float()


class TiledCausalAttention(torch.autograd.Function):
    """Over [batch, heads, sequence, width] tensors. Scores are in base 2, whose exponential is the quicker."""

    @staticmethod
    @torch.autocast("cpu", enabled=False)  # Backward needs the very scores that `log_sums` came from.
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        groups = key.size(1)
        queries, keys, values = (
            _folded(query, groups).mul_(scale * _LOG2_E),
            _folded(key, groups),
            _folded(value, groups),
        )
        outputs, log_sums = torch.empty_like(queries), queries.new_empty(*queries.shape[:2], 1)
        with _fastest_products(query, key):
            for rows, seen, scores in _tiles(queries, keys):
                peaks = scores.amax(2, keepdim=True)
                sums = scores.sub_(peaks).exp2_().sum(2, keepdim=True)
                torch.div(torch.bmm(scores, values[seen]), sums, out=outputs[rows])
                torch.add(sums.log2_(), peaks, out=log_sums[rows])
        output = _unfolded(outputs, query)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.scale = scale
        return output

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        queries, keys, values, grads, outputs = (
            _folded(each, key.size(1)) for each in (query, key, value, grad, output)
        )
        queries *= ctx.scale * _LOG2_E
        along_output = outputs.mul_(grads).sum(2, keepdim=True)
        grad_queries, grad_keys, grad_values = outputs, torch.zeros_like(keys), torch.zeros_like(values)
        with _fastest_products(query, key):
            for rows, seen, scores in _tiles(queries, keys):
                weights = scores.sub_(log_sums[rows]).exp2_()
                slopes = torch.bmm(grads[rows], values[seen].mT).sub_(along_output[rows]).mul_(weights)
                grad_values[seen].add_(torch.bmm(weights.mT, grads[rows]))
                grad_keys[seen].add_(torch.bmm(slopes.mT, queries[rows]), alpha=1 / _LOG2_E)
                torch.mul(torch.bmm(slopes, keys[seen]), ctx.scale, out=grad_queries[rows])
        return _unfolded(grad_queries, query), _unfolded(grad_keys, key), _unfolded(grad_values, value), None


@functools.cache
def _blas_is_half_speed() -> bool:
    """As on Zen 5, whose whole AVX-512 units MKL leaves half idle. AMX and AVX10.2 could really round to bf16."""
    has: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    is_zen5 = has.get("avx512_bf16") and has.get("avx512_vp2intersect")
    return bool(is_zen5) and not (has.get("amx_tile") or has.get("avx10_2"))


@contextlib.contextmanager
def _fastest_products(query: Tensor, key: Tensor) -> Iterator[None]:
    """Allowing bf16 hands fp32 products to oneDNN, which keeps them in fp32. It gains only on grouped heads' tiles."""
    with contextlib.ExitStack() as restoring:
        if query.dtype == torch.bfloat16 and query.size(1) > key.size(1) and _blas_is_half_speed():
            products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
            restoring.callback(_restore_precision, products, products.fp32_precision)
            products.fp32_precision = "bf16"
        yield


def _restore_precision(products: Any, precision: str) -> None:
    products.fp32_precision = "none"  # An inherited setting reads as its parent's, and must go on following it.
    if products.fp32_precision != precision:
        products.fp32_precision = precision


def _tiles(queries: Tensor, keys: Tensor) -> Iterator[tuple[tuple[slice, slice], tuple[slice, slice], Tensor]]:
    """What each tile takes of the folded queries and of the keys, and its masked scores."""
    length, heads = keys.size(1), queries.size(1) // keys.size(1)
    size = 64 if length <= 1024 else 128
    future = keys.new_full((size, size), -math.inf).triu_(1).repeat_interleave(heads, 0)
    at_once = max(torch.get_num_threads(), _TILE_BYTES // (4 * heads * size * length))
    for first in range(0, len(keys), at_once):
        for start in range(0, length, size):
            stop, groups = min(start + size, length), slice(first, first + at_once)
            rows, seen = (groups, slice(start * heads, stop * heads)), (groups, slice(stop))
            scores = torch.bmm(queries[rows], keys[seen].mT)
            scores[:, :, start:].add_(future[: scores.size(1), : stop - start])
            yield rows, seen, scores


def _folded(tensor: Tensor, groups: int) -> Tensor:
    """A copy in fp32, as [batch and group, token and the group's head, width], so that no key is repeated."""
    by_group = tensor.unflatten(1, (groups, -1)).transpose(2, 3)
    copy = by_group.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return copy.flatten(2, 3).flatten(0, 1)


def _unfolded(folded: Tensor, like: Tensor) -> Tensor:
    """Laid out by token, as the layers on either side want it."""
    batch, heads, length, width = like.shape
    by_token = folded.view(batch, len(folded) // batch, length, -1, width).permute(2, 0, 1, 3, 4)
    return like.new_empty(by_token.shape).copy_(by_token).view(length, batch, heads, width).permute(1, 2, 0, 3)
