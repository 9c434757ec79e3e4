"""Operations that torch does wastefully or inaccurately on a CPU."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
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


def weight_first_linear(x: Tensor, weight: Tensor) -> Tensor:
    """With the weight on the left, in a part for each thread. BLAS would repack it, or leave it to one thread."""
    parts = math.gcd(torch.get_num_threads(), len(weight))
    products = torch.bmm(weight.view(parts, -1, weight.size(1)), x.t().expand(parts, -1, -1))
    return products.view(len(weight), -1).t().contiguous()


def one_row_linear(x: Tensor, weight: Tensor) -> Tensor:
    """With torch's own 16-bit kernel. oneDNN would take it over, repack the weight, and be twice as slow."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        return F.linear(x, weight)
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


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
