"""Elementwise steps as Triton kernels. Under `torch.compile` they took half a minute to build, and longer to launch."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

_BLOCK, _VOCABULARY_BLOCK = 1024, 8192


@triton.jit
def _logits(
    products: tl.tensor, bias: tl.tensor, columns: tl.tensor, width: tl.tensor, multiplier: tl.tensor, cap: tl.tensor
) -> tl.tensor:
    values = tl.load(products + columns, columns < width, 0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, columns < width, 0.0).to(tl.float32)
    values *= multiplier
    if cap is not None:
        values = cap * (2 * tl.sigmoid(2 * values / cap) - 1)
    return values


@triton.jit
def _exponentiate(
    products: tl.tensor,
    bias: tl.tensor,
    index: tl.tensor,
    piece: tl.tensor,
    results: tl.tensor,
    width: tl.tensor,
    multiplier: tl.tensor,
    cap: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    products += row * width
    label = tl.load(index + row)
    peaks, picked = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = _logits(products, bias, columns, width, multiplier, cap)
        peaks = tl.maximum(peaks, tl.where(columns < width, logits, float("-inf")))
        picked = tl.where(columns == label, logits, picked)
    peak, totals = tl.max(peaks), tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = _logits(products, bias, columns, width, multiplier, cap)
        exponentials = tl.where(columns < width, tl.exp(logits - peak), 0.0)
        totals += exponentials
        if piece is not None:
            if cap is not None:
                exponentials *= 1 - (logits / cap) * (logits / cap)
            tl.store(piece + row * width + columns, exponentials, columns < width)
    tl.store(results + 3 * row, peak)
    tl.store(results + 3 * row + 1, tl.sum(totals))
    tl.store(results + 3 * row + 2, tl.sum(picked))


def exponentiate(
    products: Tensor, bias: Tensor | None, index: Tensor, piece: Tensor | None, multiplier: float, cap: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    results = products.new_empty(len(products), 3, dtype=torch.float32)
    settings = products.size(1), float(multiplier), float(cap) if cap else None, _VOCABULARY_BLOCK
    _exponentiate[(len(products),)](products, bias, index, piece, results, *settings, num_warps=16)
    return results[:, :1], results[:, 1:2], results[:, 2]


@triton.jit
def _to_gradient(
    piece: tl.tensor,
    factor: tl.tensor,
    index: tl.tensor,
    inside: tl.tensor,
    at_label: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = piece + row * width + columns
    values = tl.load(places, columns < width).to(tl.float32) * tl.load(factor + row)
    is_label = (columns == tl.load(index + row)) & (tl.load(inside + row) != 0)
    tl.store(places, tl.where(is_label, tl.load(at_label + row), values), columns < width)


def to_gradient(piece: Tensor, factor: Tensor, index: Tensor, inside: Tensor, at_label: Tensor) -> None:
    rows, width = piece.shape
    grid = rows, triton.cdiv(width, _VOCABULARY_BLOCK)
    _to_gradient[grid](piece, factor, index, inside, at_label, width, _VOCABULARY_BLOCK, num_warps=8)


@triton.jit
def _swiglu(both: tl.tensor, grad: tl.tensor, output: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    """The activation, or with `grad` the gradient of both halves."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_real, first = columns < width, 2 * row * width + columns
    gate, up = tl.load(both + first, is_real).to(tl.float32), tl.load(both + first + width, is_real).to(tl.float32)
    opening = tl.sigmoid(gate)
    if grad is None:
        tl.store(output + row * width + columns, gate * opening * up, is_real)
    else:
        given = tl.load(grad + row * width + columns, is_real).to(tl.float32) * opening
        tl.store(output + first, given * up * (1 + gate * (1 - opening)), is_real)
        tl.store(output + first + width, given * gate, is_real)


def _launch_swiglu(both: Tensor, grad: Tensor | None, output: Tensor) -> Tensor:
    width = both.size(-1) // 2
    _swiglu[both.numel() // both.size(-1), triton.cdiv(width, _BLOCK)](both, grad, output, width, _BLOCK)
    return output


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        return _launch_swiglu(both, None, both.new_empty(*both.shape[:-1], both.size(-1) // 2))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (both,) = ctx.saved_tensors
        return _launch_swiglu(both, grad.contiguous(), torch.empty_like(both))


@triton.jit
def _rotate(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    output: tl.tensor,
    batch: tl.tensor,
    position_stride: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    DIRECTION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, pairs = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position, head, pair = token // batch, pairs // (WIDTH // 2), pairs % (WIDTH // 2)
    first = 2 * pair if INTERLEAVED else pair
    second = first + (1 if INTERLEAVED else WIDTH // 2)
    x += position * position_stride + token % batch * batch_stride + head * head_stride
    output += (token * HEADS + head) * WIDTH
    a, b = tl.load(x + first, head < HEADS).to(tl.float32), tl.load(x + second, head < HEADS).to(tl.float32)
    along = tl.load(cos + position * WIDTH + first).to(tl.float32)
    across = tl.load(sin + position * WIDTH + first).to(tl.float32) * DIRECTION
    tl.store(output + first, a * along - b * across, head < HEADS)
    tl.store(output + second, b * along + a * across, head < HEADS)


def _launch_rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, direction: int) -> Tensor:
    x = x if x.stride(3) == 1 else x.contiguous()
    output, (length, batch, heads, width) = x.new_empty(x.shape), x.shape
    grid = length * batch, triton.cdiv(heads * width // 2, _BLOCK)
    _rotate[grid](x, cos, sin, output, batch, *x.stride()[:3], heads, width, interleaved, direction, _BLOCK)
    return output


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        cos, sin = cos.contiguous(), sin.contiguous()
        ctx.turn = cos, sin, interleaved
        return _launch_rotate(x, cos, sin, interleaved, direction=1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, interleaved = ctx.turn
        return _launch_rotate(grad, cos, sin, interleaved, direction=-1), None, None, None
