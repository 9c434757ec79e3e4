"""What blocks make their one-token steps from. A step takes [row, width] states, and runs without autograd."""

import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor
from torch.nn import Module

from mindspeed_llm import device
from mindspeed_llm.layers.parallel_linear import FastColumnParallelLinear, FastRowParallelLinear
from mindspeed_llm.models.blocks.cache import CacheStep
from mindspeed_llm.peft import dora
from mindspeed_llm.peft.linears import AdaptedColumnParallelLinear, AdaptedRowParallelLinear

type Rotation = tuple[Tensor, Tensor] | None  # The cosines and sines of each row's rope angles.
type Step = Callable[[Tensor], Tensor]
type MixerStep = Callable[[Tensor, Rotation, CacheStep], Tensor]

_COLUMNS = (FastColumnParallelLinear, AdaptedColumnParallelLinear)
_ROWS = (FastRowParallelLinear, AdaptedRowParallelLinear)
_DERIVED = weakref.WeakKeyDictionary[Module, dict[str, weakref.ref[torch.UntypedStorage]]]()


def forward_step(module: Module) -> Step:
    """Through the module's own forward."""

    def step(x: Tensor) -> Tensor:
        output, bias = module(x.unsqueeze(1))
        return (output if bias is None else output + bias).squeeze(1)

    return step


def has_only_our_linears(layer: Module) -> bool:
    linears = (each for each in layer.modules() if isinstance(each, ColumnParallelLinear | RowParallelLinear))
    return all(type(each) in (*_COLUMNS, *_ROWS) for each in linears)


def _in_the_same_place(module: Module, name: str, values: Tensor) -> Tensor:
    """Where a graph still holds what was derived from the module's earlier weights, it gets the new values."""
    known = _DERIVED.setdefault(module, {})
    if name in known and (storage := known[name]()) is not None and storage.nbytes() == values.nbytes:
        return values.new_empty(0).set_(storage).view(values.shape).copy_(values)
    values = values.clone(memory_format=torch.contiguous_format)
    known[name] = weakref.ref(values.untyped_storage())
    return values


def linear_step(module: ColumnParallelLinear | RowParallelLinear) -> Step:
    if type(module) not in (*_COLUMNS, *_ROWS):
        return forward_step(module)
    linear, weight, bias, group = device.current().few_rows_linear, module.weight, module.bias, module.tp_group
    is_partial = type(module) in _ROWS and group.size() > 1
    quantized, adapter = getattr(module, "quantized", None), getattr(module, "adapter", None)
    factors = adapter and adapter(weight)  # Without dropout they do not depend on the input.
    down, up = factors.matrices() if factors else (None, None)
    if factors and factors.slots and down is not None and up is not None:
        down, up = _in_the_same_place(module, "down", down), _in_the_same_place(module, "up", up)
    scale = factors.scale if factors else 1.0
    gains = None
    if factors and (magnitudes := factors.magnitudes):
        gains = dora.gains(magnitudes, dora.inverse_norms(factors, magnitudes, module.dense(), module.column_group))
        gains = _in_the_same_place(module, "gains", gains)

    def step(x: Tensor) -> Tensor:
        output = linear(x, weight if quantized is None else quantized.dense().type_as(x))
        if down is not None and up is not None:
            output.addmm_(x @ down.t(), up.t(), alpha=scale)
        if gains is not None:
            output.mul_(gains)
        if is_partial:
            dist.all_reduce(output, group=group)
        return output if bias is None else output.add_(bias)

    return step
