"""Tensor-parallel linears with a frozen weight, dense or 4-bit, and an adapter that shares their collectives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.tensor_parallel import RowParallelLinear
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_llm import device
from mindspeed_llm.layers import rebuilding
from mindspeed_llm.layers.parallel_linear import Exchange, FastColumnParallelLinear
from mindspeed_llm.peft.adapter import joined


class _Adapted:
    """`adapter` and `quantized` are set once the model is built."""

    weight: Any
    config: Any
    quantized: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.config.adapter.quantization is not None:
            # Keeps the shape and gives the memory back, so that the whole 16-bit model never exists.
            self.weight.data = self.weight.new_zeros(()).expand_as(self.weight)

    def _forward_impl(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *,
        allreduce_dgrad: bool,
        sequence_parallel: bool,
        tp_group: Any = None,
        **unused: Any,
    ) -> Tensor:
        adapter = getattr(self, "adapter", None)
        down, up, kept, scale = (adapter and adapter(input)) or (None, None, None, 1.0)
        dense = weight.detach if self.quantized is None else self.quantized.dense
        frozen = _Frozen(dense, bias, scale, Exchange(tp_group, sequence_parallel, allreduce_dgrad))
        return _AdaptedLinear.apply(input, down, up, kept, frozen)


class AdaptedColumnParallelLinear(_Adapted, FastColumnParallelLinear):  # type: ignore[misc]
    pass


class AdaptedRowParallelLinear(_Adapted, RowParallelLinear):
    pass


@dataclass(frozen=True)
class _Frozen:
    dense: Callable[[], Tensor]  # Called again in backward, so that no dequantised weight is kept.
    bias: Tensor | None
    scale: float
    exchange: Exchange


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, down: Tensor | None, up: Tensor | None, kept: Tensor | None, frozen: _Frozen
    ) -> Tensor:
        kernels = device.current()
        source, ctx.rebuild = rebuilding.what_to_keep(x)
        ctx.frozen = frozen
        x = frozen.exchange.start_gathering(x)()
        rows, weight = x.reshape(-1, x.size(-1)).to(kernels.product_dtype(x.dtype)), frozen.dense().to(x.dtype)
        output = x.new_empty(*x.shape[:-1], len(weight))
        flat = output.view(-1, len(weight))
        total = kernels.matmul(rows, weight.t(), out=flat if rows.dtype == x.dtype else None)
        if down is not None and up is not None:
            if kept is not None:
                kept = frozen.exchange.start_gathering(kept.view(torch.uint8))().view(len(rows), -1, x.size(-1))
            low = joined([kernels.matmul(seen, part.t()) for seen, part in _by_mask(rows, down, kept)], 1)
            kernels.add_matmul(total, low.mul_(frozen.scale), up.t())
            ctx.save_for_backward(source, down, up, kept, low)
        if frozen.bias is not None:
            total += frozen.bias
        if total is not flat:
            flat.copy_(total)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, frozen = device.current(), ctx.frozen
        saved: Any = ctx.saved_tensors or (None,) * 5
        x, down, up, kept, low = saved
        grad_down = grad_up = None
        rows = grad.reshape(-1, grad.size(-1)).to(kernels.product_dtype(grad.dtype))
        if down is not None:
            gathered = frozen.exchange.start_gathering(ctx.rebuild(x) if ctx.rebuild else x)
            grad_low = kernels.matmul(rows, up).mul_(frozen.scale)
        reduced = None
        if ctx.needs_input_grad[0]:
            partial = kernels.matmul(rows, frozen.dense().to(grad.dtype))
            if down is not None and kept is None:
                kernels.add_matmul(partial, grad_low, down)
            elif down is not None:
                count = kept.size(1)
                for mask, part, factor in zip(kept.unbind(1), grad_low.chunk(count, 1), down.chunk(count), strict=True):
                    partial.addcmul_(kernels.matmul(part, factor), mask.to(partial.dtype))
            reduced = frozen.exchange.start_reducing(partial.to(grad.dtype).view(*grad.shape[:-1], -1))
        if down is not None:
            inputs = gathered().reshape(len(rows), -1)
            grad_down = joined([kernels.matmul(part, seen) for seen, part in _by_mask(inputs, grad_low.t(), kept)])
            grad_up = kernels.matmul(rows.t(), low)
        return reduced and reduced(), grad_down, grad_up, None, None


def _by_mask(inputs: Tensor, stacked: Tensor, kept: Tensor | None) -> list[tuple[Tensor, Tensor]]:
    """The inputs as each projection sees them, with its rows of `stacked`. Without dropout, one product serves all."""
    if kept is None:
        return [(inputs, stacked)]
    return [(inputs * mask, part) for mask, part in zip(kept.unbind(1), stacked.chunk(kept.size(1)), strict=True)]
