"""Operations that torch does wastefully or inaccurately on a CPU."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_NORM_ROW = 1024
_SMALL, _SMALL_AT_A_TIME = 2**15, 64  # Copying these costs less than a call for each.


class RMSNorm(torch.autograd.Function):
    """Keeps only its input for backward, where torch's version keeps two more copies in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        inverse_rms = wide.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, inverse_rms)
        return (wide * inverse_rms).mul_(weight.float()).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, inverse_rms = ctx.saved_tensors
        grad, wide_weight, normed = grad.float(), weight.float(), x.float() * inverse_rms
        products = grad * normed
        grad_weight = products.reshape(-1, x.size(-1)).sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        along_input = (products @ wide_weight).div_(x.size(-1)).unsqueeze(-1)
        grad_x = normed.mul_(-along_input).addcmul_(grad, wide_weight).mul_(inverse_rms)
        return grad_x.to(x.dtype), grad_weight, None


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


def l2_norm(tensors: Sequence[Tensor]) -> Tensor:
    """Sum short rows in fp32 and the rows in fp64. One long fp32 sum is 0.15% low at 28 million elements."""
    total = torch.zeros((), dtype=torch.float64)
    small = [tensor.reshape(-1) for tensor in tensors if tensor.numel() <= _SMALL]
    joined = (torch.cat(group) for group in itertools.batched(small, _SMALL_AT_A_TIME))
    for tensor in itertools.chain(joined, (tensor for tensor in tensors if tensor.numel() > _SMALL)):
        flat = tensor.reshape(-1)
        whole = flat.numel() - flat.numel() % _NORM_ROW
        rows = torch.linalg.vector_norm(flat[:whole].view(-1, _NORM_ROW), dim=1, dtype=torch.float32)
        total += torch.cat([rows, flat[whole:].float()]).double().square().sum()
    return total.sqrt().float()
