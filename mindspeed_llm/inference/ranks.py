"""The ranks that hold one copy of the model, and how they and the other copies exchange what lies on the host."""

import datetime
import functools
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from mindspeed_llm import device

# A rank may wait for a person to type. One that dies ends the wait at once, by closing its connections.
_PATIENCE = datetime.timedelta(days=365)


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

    def from_last(self, value: Any) -> Any:
        values = [value]
        if self._world is not None:
            dist.broadcast_object_list(values, self.last, self._world)
        return values[0]

    @staticmethod
    def in_any_copy(is_true: bool) -> bool:
        """Among the ranks that hold the same stage."""
        count = device.current().upload(torch.tensor([int(is_true)]))
        dist.all_reduce(count, group=parallel_state.get_data_parallel_group())
        return bool(count)


def current_ranks() -> Ranks:
    """The first call in each layout is a collective of all ranks."""
    return _ranks_in(parallel_state.get_model_parallel_group())


@functools.cache
def _ranks_in(layout: dist.ProcessGroup) -> Ranks:
    """A program's jobs may each have another."""
    return Ranks()
