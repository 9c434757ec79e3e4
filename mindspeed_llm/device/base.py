"""What a device provides, with a portable version of every kernel."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable


class Device(ABC):
    name: str
    distributed_backend: str
    compiles_small_functions: bool
    runs_cuda_extensions: bool
    data_workers: int
    # The size of one slice of logits: large enough to fill the device, small enough for its caches.
    piece_bytes: int

    @abstractmethod
    def is_available(self) -> bool: ...

    @abstractmethod
    def max_local_ranks(self) -> int | None:
        """How many ranks this machine can hold; None for any number."""

    @abstractmethod
    def prepare(self) -> None:
        """Make Megatron's CUDA calls work on this device. Runs before Megatron's first import."""

    @abstractmethod
    def torch_device(self) -> torch.device: ...

    @abstractmethod
    def set_rng_state(self, state: Tensor) -> None:
        """Switch the generator that this device's random operations draw from."""

    @abstractmethod
    def peak_memory_mib(self) -> float: ...

    def product_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type in which matrices of `dtype` are multiplied fastest, with no loss of precision."""
        return dtype

    def matmul(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        """`a @ b` for matrices, written to `out` if given, and otherwise returned in the product type."""
        dtype = self.product_dtype(a.dtype)
        a, b = a.to(dtype), b.to(dtype)
        if out is None:
            return torch.mm(a, b)
        return torch.mm(a, b, out=out) if out.dtype == dtype else out.copy_(torch.mm(a, b))

    def add_matmul(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        """`total += a @ b`, where `total` may be of another type."""
        dtype = self.product_dtype(a.dtype)
        if total.dtype == dtype:
            total.addmm_(a.to(dtype), b.to(dtype))
        elif total.itemsize < dtype.itemsize:
            total.copy_(total.to(dtype).addmm_(a.to(dtype), b.to(dtype)))
        else:
            total.add_(self.matmul(a, b))

    def scaled_matmul(self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
        """`(a * a_scale) @ (b * b_scale)` for fp8 matrices with one scale each."""
        return (torch.mm(a.float(), b.float()) * (a_scale * b_scale)).to(dtype)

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
        """Attention over [batch, heads, sequence, width] tensors; keys and values may have fewer heads."""
        return F.scaled_dot_product_attention(
            query, key, value, visible, dropout, causal, scale=scale, enable_gqa=query.size(1) != key.size(1)
        )

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, eps)

    def swiglu(self, gate_and_up: Tensor) -> Tensor:
        """`silu(gate) * up`, for the two halves of the last dimension."""
        return _SwiGLU.apply(gate_and_up)

    def l2_norm(self, tensors: Sequence[Tensor]) -> Tensor:
        """The norm of all of the tensors as one vector, in fp32."""
        norms = [torch.linalg.vector_norm(tensor, dtype=torch.float32) for tensor in tensors]
        return torch.linalg.vector_norm(torch.stack(norms))


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_and_up)
        gate, up = gate_and_up.chunk(2, -1)
        return F.silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (gate_and_up,) = ctx.saved_tensors
        result = torch.empty_like(gate_and_up)
        (gate, up), (grad_gate, grad_up) = gate_and_up.chunk(2, -1), result.chunk(2, -1)
        torch.ops.aten.silu_backward(grad * up, gate, grad_input=grad_gate)
        torch.mul(F.silu(gate), grad, out=grad_up)
        return result
