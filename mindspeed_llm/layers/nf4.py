"""4-bit NormalFloat weights, in bitsandbytes' format and through its kernels."""

import copy
import functools
import json
import logging
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_llm import device

BLOCK = 64
STATE_KEY = "quant_state.bitsandbytes__nf4"
_KEYS = ("absmax", "quant_map", STATE_KEY)
_NESTED_KEYS = ("nested_absmax", "nested_quant_map")


@functools.cache
def _bitsandbytes() -> Any:
    # On some CPUs, importing it downloads and runs a kernel from the hub, unless `kernels` cannot be imported.
    logger, kernels = logging.getLogger("bitsandbytes.backends.cpu.ops"), sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    logger.disabled = True
    try:
        import bitsandbytes
    finally:
        logger.disabled = False
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels
    return bitsandbytes


def is_quantized(weight: Tensor) -> bool:
    return getattr(weight, "quant_state", None) is not None


def quantize(dense: Tensor, *, double: bool = False) -> torch.nn.Parameter:
    """A frozen `Params4bit`. With `double`, the scales are quantised too."""
    if not dense.isfinite().all():
        raise ValueError("cannot quantise a weight that holds NaN or infinity: it would spoil its neighbours")
    bnb = _bitsandbytes()
    codes, state = bnb.functional.quantize_4bit(
        dense.detach().contiguous(), blocksize=BLOCK, compress_statistics=double, quant_type="nf4"
    )
    return bnb.nn.Params4bit(codes, quant_state=state, compress_statistics=double, quant_type="nf4", bnb_quantized=True)


def dequantize(weight: Any, dtype: torch.dtype | None = None) -> Tensor:
    """The dense weight, in the type that it was quantised from unless `dtype` says otherwise."""
    # As one row of whole blocks: bitsandbytes' AVX-512 kernel misreads rows of 32, 96 or 160, without an error.
    state = copy.copy(weight.quant_state)
    shape, codes = torch.Size(state.shape), weight.data.reshape(-1).view(torch.uint8)
    padded = shape.numel() + -shape.numel() % state.blocksize
    if 2 * len(codes) < padded:
        codes = F.pad(codes, (0, padded // 2 - len(codes)))
    state.shape = torch.Size((1, padded))
    flat = _bitsandbytes().functional.dequantize_4bit(codes[:, None], state).reshape(-1)
    return flat[: shape.numel()].view(shape).to(dtype or flat.dtype)


def dequantize_codes(codes: Tensor, scales: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    functional = _bitsandbytes().functional
    table = functional.get_4bit_type("nf4", device=codes.device)
    state = functional.QuantState(scales, torch.Size(shape), table, BLOCK, "nf4", dtype)
    return dequantize(types.SimpleNamespace(data=codes, quant_state=state))


def described_by(state: Tensor) -> tuple[tuple[int, ...], torch.dtype, int]:
    """The dense weight's shape and type, and the size of a block, from what is stored under `STATE_KEY`."""
    fields = json.loads(state.numpy().tobytes())
    return tuple(fields["shape"]), getattr(torch, fields["dtype"]), fields["blocksize"]


def concatenate(weights: Sequence[Any]) -> Any:
    """One weight with the rows of all, which must be alike, in whole blocks, and without quantised scales."""
    state = copy.copy(weights[0].quant_state)
    state.absmax = torch.cat([weight.quant_state.absmax for weight in weights])
    state.shape = torch.Size((len(weights) * state.shape[0], state.shape[1]))
    codes = torch.cat([weight.data for weight in weights])
    return _bitsandbytes().nn.Params4bit(codes, quant_state=state, quant_type="nf4", bnb_quantized=True)


def statistics(weight: Any) -> dict[str, Tensor]:
    """What is stored beside the codes, keyed by what follows `weight.` in a state dict."""
    return weight.quant_state.as_dict(packed=True)


def missing_statistics(stored: Mapping[str, Tensor]) -> list[str]:
    nested = any(key in stored for key in _NESTED_KEYS) or getattr(stored.get("absmax"), "dtype", None) == torch.uint8
    return [key for key in _KEYS + (_NESTED_KEYS if nested else ()) if key not in stored]


def restore(codes: Tensor, stored: Mapping[str, Tensor], where: torch.device) -> Any:
    copies = {key: stored[key].clone() for key in _KEYS + _NESTED_KEYS if key in stored}
    return _bitsandbytes().nn.Params4bit.from_prequantized(codes.clone(), copies, device=where)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return _Linear.apply(x, weight)


class _Linear(torch.autograd.Function):
    """Dequantises again in backward, so that no dense weight outlives a product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return _times(x, dequantize(weight, x.dtype).t())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _times(grad, dequantize(ctx.weight, grad.dtype)), None


def _times(x: Tensor, matrix: Tensor) -> Tensor:
    output = x.new_empty(*x.shape[:-1], matrix.size(1))
    device.current().matmul(x.reshape(-1, x.size(-1)), matrix, out=output.view(-1, matrix.size(1)))
    return output
