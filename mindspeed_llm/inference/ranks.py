"""The ranks that hold one copy of the model, and how they and the other copies exchange what lies on the host."""

import datetime
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from numpy.typing import NDArray
from torch import Tensor

from mindspeed_llm import device

# A rank may wait for a person to type. One that dies ends the wait at once, by closing its connections.
_PATIENCE = datetime.timedelta(days=365)
_GATHERED_AT_ONCE = 2**24  # Numbers, from all copies together.


class Ranks:
    """Each copy's last rank chooses its tokens. Copy 0 is that of the last rank of all, which does the printing."""

    def __init__(self) -> None:
        self.last = dist.get_world_size() - 1
        self._world: Any = dist.new_group(backend="gloo", timeout=_PATIENCE) if self.last else None
        own = sorted(dist.get_process_group_ranks(parallel_state.get_model_parallel_group()))
        copies = sorted({tuple(members) for members in self.from_all(own)}, key=max, reverse=True)
        self.copies, self.copy = len(copies), copies.index(tuple(own))
        self._decider, self.decides = own[-1], own[-1] == dist.get_rank()
        groups = [dist.new_group(each, _PATIENCE, "gloo") if len(each) > 1 else None for each in copies]
        self._group: Any = groups[self.copy]

    def start_sharing(self, decision: Tensor) -> Any:
        """From the rank that decides to the rest of its copy. Returns what to wait for, if anything."""
        return self._group and dist.broadcast(decision, self._decider, self._group, async_op=True)

    def from_all[Value](self, value: Value) -> list[Value]:
        if self._world is None:
            return [value]
        values: list[Any] = [None] * (self.last + 1)
        dist.all_gather_object(values, value, self._world)
        return values

    def from_all_copies(self, own: NDArray[np.int32]) -> Sequence[NDArray[np.int32]]:
        """Each copy's array, padded to the longest, over the devices' links. All ranks of a copy give the same."""
        if self.copies == 1:
            return [own]
        # On the host, where the wait for the slowest copy has no time-out.
        dist.all_reduce(longest := torch.tensor([len(own)]), dist.ReduceOp.MAX, self._world)
        padded = torch.from_numpy(np.pad(own, (0, int(longest) - len(own))))
        found, size = padded.new_empty(self.copies, len(padded)), max(1, _GATHERED_AT_ONCE // self.copies)
        for piece, target in zip(padded.split(size), found.split(size, 1), strict=True):
            piece = device.current().upload(piece)
            dist.all_gather_into_tensor(gathered := piece.new_empty(target.numel()), piece, _across_copies())
            target.copy_(gathered.view(target.shape).cpu())
        return list(found.numpy())

    def from_last(self, value: Any) -> Any:
        values = [value]
        if self._world is not None:
            dist.broadcast_object_list(values, self.last, self._world)
        return values[0]

    @staticmethod
    def in_any_copy(is_true: bool) -> bool:
        """Among the ranks that hold the same stage."""
        count = device.current().upload(torch.tensor([int(is_true)]))
        dist.all_reduce(count, group=_across_copies())
        return bool(count)


class Decision:
    """Tokens and scores on their way to the host. With `ranks`, from the rank that decides to the rest of its copy."""

    def __init__(self, ranks: Ranks | None, made: Tensor | None, shape: Sequence[int]) -> None:
        self._values = torch.empty(shape) if made is None else made.cpu()
        self._sharing = None if ranks is None else ranks.start_sharing(self._values)

    def result(self) -> Tensor:
        if self._sharing is not None:
            self._sharing.wait()
        return self._values


def _across_copies() -> dist.ProcessGroup:
    """A context-parallel rank has all of its stage's weights, so it generates as part of a copy of its own."""
    return parallel_state.get_data_parallel_group(with_context_parallel=True)


def current_ranks() -> Ranks:
    """The first call in each layout is a collective of all ranks."""
    return _ranks_in(parallel_state.get_model_parallel_group())


@functools.cache
def _ranks_in(layout: dist.ProcessGroup) -> Ranks:
    """A program's jobs may each have another."""
    return Ranks()
