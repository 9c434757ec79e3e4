"""A linear map whose three products run in fp8, each tensor scaled by its own current maximum."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_llm import device

_GRADIENT_DTYPES = {"e4m3": torch.float8_e4m3fn, "hybrid": torch.float8_e5m2}


def linear(x: Tensor, weight: Tensor, fp8_format: str) -> Tensor:
    output = _Linear.apply(x.reshape(-1, x.size(-1)), weight, _GRADIENT_DTYPES[fp8_format])
    return output.reshape(*x.shape[:-1], weight.size(0))


def _to_fp8(tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    wide, limit = tensor.float(), torch.finfo(dtype).max
    peak = wide.abs().amax() if wide.numel() else wide.new_zeros(())
    # An infinite peak makes the product NaN. A plain cast would saturate and hide the overflow.
    scale = (peak / limit).clamp_min(torch.finfo(torch.float32).tiny)
    return (wide / scale).clamp_(-limit, limit).to(dtype), scale


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, gradient_dtype: torch.dtype) -> Tensor:
        (x8, x_scale), (weight8, weight_scale) = (_to_fp8(tensor, torch.float8_e4m3fn) for tensor in (x, weight))
        ctx.save_for_backward(x8, x_scale, weight8, weight_scale)
        ctx.gradient_dtype = gradient_dtype
        return device.current().scaled_matmul(x8, x_scale, weight8.t(), weight_scale, x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x8, x_scale, weight8, weight_scale = ctx.saved_tensors
        grad8, scale = _to_fp8(grad, ctx.gradient_dtype)
        multiply = device.current().scaled_matmul
        grad_x = multiply(grad8, scale, weight8, weight_scale, grad.dtype) if ctx.needs_input_grad[0] else None
        grad_weight = multiply(grad8.t(), scale, x8, x_scale, grad.dtype) if ctx.needs_input_grad[1] else None
        return grad_x, grad_weight, None
