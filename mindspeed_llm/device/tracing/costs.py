"""The bytes and FLOPs of one kernel. An element that a kernel reads several times counts once."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, cast

from torch import Tensor
from torch._ops import OpOverload

type Kind = Literal["matmul", "attention", "elementwise", "optimizer"]

_ONLY_WRITE_THE_FIRST = {"copy_", "zero_", "fill_", "_foreach_copy_", "_foreach_zero_"}
_GATHERS = {"embedding", "index", "index_select", "gather"}
# Of each Triton kernel, the arguments that it changes in place.
_READ_AND_WRITTEN = {"_to_gradient": ("piece",), "_adamw": ("master", "exp_avg", "exp_avg_sq")}


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: Kind
    bytes: int
    flops: int = 0


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def on_device(value: object) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.is_meta]


def bytes_of(value: object) -> int:
    """A broadcast dimension takes no memory."""
    return sum(
        tensor.itemsize * math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        for tensor in on_device(value)
    )


def attention_flops(query: Tensor, length: int, *, backward: bool, causal: bool = True) -> int:
    """Two matmuls forward and five backward, of which a causal mask spares half."""
    return (5 if backward else 2) * query.numel() * length * (1 if causal else 2)


def of_operator(operator: OpOverload, args: Sequence[object], kwargs: Mapping[str, object], result: object) -> Kernel:
    name, declared = operator.overloadpacket.__name__, operator._schema.arguments
    named = dict(zip((each.name for each in declared), args, strict=False)) | dict(kwargs)
    written = [named.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
    moved = bytes_of(args) + bytes_of(result if isinstance(result, Tensor) or result else written)
    if name in _ONLY_WRITE_THE_FIRST or name.endswith("_like") or name.startswith("new_") or named.get("beta") == 0:
        moved -= bytes_of(args[0])
    elif name in _GATHERS:
        moved = 2 * bytes_of(result)
    elif name in ("index_add_", "index_copy_"):
        moved = 3 * bytes_of(args[3])
    elif name.startswith("_fused_adam"):  # Declared as written, which they are only under a loss scale.
        moved -= bytes_of(args[1])
    tensors = list(tensors_in(args))
    if name.strip("_") in ("mm", "addmm", "bmm", "baddbmm", "grouped_mm", "scaled_mm"):
        left, right = tensors[1:3] if "add" in name else tensors[:2]
        return Kernel(name, "matmul", moved, 2 * left.numel() * right.size(-1))
    if name == "gemm_4bit":
        return Kernel(name, "matmul", moved, 2 * cast(Tensor, result).numel() * tensors[0].size(-1))
    if "attention" in name:
        query = cast(Tensor, named["query"])
        # A packed row counts as samples that are all as long as its longest.
        length = cast(int, named.get("max_k") or cast(Tensor, named["key"]).size(2))
        causal = bool(named.get("is_causal"))
        return Kernel(
            name, "attention", moved, attention_flops(query, length, backward="backward" in name, causal=causal)
        )
    return Kernel(name, "elementwise", moved)


def of_triton_kernel(name: str, arguments: Mapping[str, object]) -> Kernel:
    if name == "_grouped_weight_grads":
        left, totals = cast(Tensor, arguments["left"]), cast(Tensor, arguments["totals"])
        moved = bytes_of(dict(arguments)) + (0 if arguments["OVERWRITE"] else bytes_of(totals))
        return Kernel(name, "matmul", moved, 2 * left.numel() * totals.size(2))
    if name == "_attend_to_cache":  # As if every row had filled its columns.
        query, keys, values = (cast(Tensor, arguments[each]) for each in ("query", "keys", "values"))
        flops = 2 * query.shape[:3].numel() * keys.size(2) * (keys.size(3) + values.size(3))
        return Kernel(name, "attention", bytes_of(dict(arguments)), flops)
    moved = bytes_of(dict(arguments)) + bytes_of([arguments[each] for each in _READ_AND_WRITTEN.get(name, ())])
    return Kernel(name, "elementwise", moved)
