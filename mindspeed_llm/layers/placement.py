"""How a parameter is divided among tensor-parallel ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor


def shard_ranges(length: int, rank: int, ranks: int, stride: int = 1) -> list[range]:
    """A rank's indices along a split axis. With a stride, it has a share of each of that many equal blocks."""
    share = length // (ranks * stride)
    return [range((block * ranks + rank) * share, (block * ranks + rank + 1) * share) for block in range(stride)]


class Region(NamedTuple):
    """A part of a whole tensor. `columns` is None for all of them, and for a vector."""

    rows: list[range]
    columns: slice | None = None

    def of(self, whole: Tensor) -> Tensor:
        """Rows past the tensor's end are vocabulary padding, and are zero."""
        whole = whole if self.columns is None else whole[:, self.columns]
        parts = [whole[rows.start : rows.stop] for rows in self.rows]
        missing = sum(map(len, self.rows)) - sum(map(len, parts))
        return torch.cat([*parts, whole.new_zeros(missing, *whole.shape[1:])])


@dataclass(frozen=True)
class Placement:
    shape: tuple[int, ...]  # Of the whole.
    axis: int | None
    stride: int = 1

    @classmethod
    def of(cls, parameter: Any, ranks: int) -> Self:
        """From the marks that Megatron reduces gradients by, so that the two cannot disagree."""
        if not getattr(parameter, "tensor_model_parallel", False):
            return cls(tuple(parameter.shape), None)
        axis = parameter.partition_dim
        shape = tuple(size * ranks if index == axis else size for index, size in enumerate(parameter.shape))
        return cls(shape, axis, parameter.partition_stride)

    def of_one_expert(self) -> "Placement":
        """For a parameter that stacks experts along its first axis."""
        return Placement(self.shape[1:], None if self.axis is None else self.axis - 1, self.stride)

    def ranges(self, rank: int, ranks: int) -> Sequence[range]:
        """Along the split axis."""
        if self.axis is None:
            return [range(self.shape[0])]
        return shard_ranges(self.shape[self.axis], rank, ranks, self.stride)

    def region(self, rank: int, ranks: int) -> Region:
        ranges = self.ranges(rank, ranks)
        if self.axis == 1:
            return Region([range(self.shape[0])], slice(ranges[0].start, ranges[0].stop))
        return Region(list(ranges))
