"""A frozen reference's score of each sample, kept so that it need not run again."""

import functools

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from mindspeed_llm import device

_GRID = 16


def in_two_parts(losses: Tensor) -> Tensor:
    """[..., (coarse, rest)], to be summed and compared part by part.

    One fp32 sum of a long reply's losses would lose the small difference between two models, and an NPU has no fp64.
    The coarse parts add up exactly to a million, and the rest stays small.
    """
    coarse = (losses.detach() * _GRID).round() / _GRID
    return torch.stack([coarse, losses - coarse], -1)


class ReferenceScores:
    """Of one split. Every rank knows which it has. The last stage's ranks each hold them all, as any may need any."""

    def __init__(self, samples: int, sides: int) -> None:
        self._known, self._sides = np.zeros(samples, bool), sides
        self._stored: Tensor | None = None
        self._new: list[tuple[np.ndarray, Tensor]] = []

    @functools.cached_property
    def _table(self) -> Tensor:
        here = device.current()
        if self._stored is None:
            return torch.zeros(len(self._known), 2 * self._sides, device=here.torch_device())
        return here.upload(self._stored)

    def has(self, samples: np.ndarray) -> bool:
        return bool(self._known[samples].all())

    def of(self, samples: np.ndarray) -> Tensor:
        """[sequence, part]."""
        return self._table.index_select(0, _on_device(samples)).view(-1, 2)

    def add(self, samples: np.ndarray, sums: Tensor) -> None:
        """One micro-batch's."""
        self._new.append((samples, sums.view(len(samples), 2 * self._sides)))

    def share(self, of_step: np.ndarray) -> None:
        """After a step that scored these samples, on all ranks together. It makes one small all-reduce, and no wait."""
        distinct = np.unique(of_step)
        self._known[distinct] = True
        if not self._new:
            return
        (samples, sums), self._new = zip(*self._new, strict=True), []
        own = torch.nn.functional.pad(torch.cat(sums), (0, 1), value=1.0)  # A step may have a sample twice.
        slots = _on_device(distinct.searchsorted(np.concatenate(samples)))
        totals = own.new_zeros(len(distinct), own.size(1)).index_add_(0, slots, own)
        if (group := parallel_state.get_data_parallel_group()).size() > 1:
            dist.all_reduce(totals, group=group)
        self._table.index_copy_(0, _on_device(distinct), totals[:, :-1] / totals[:, -1:])

    def state(self) -> dict[str, Tensor]:
        """On the last stage."""
        return {"known": torch.from_numpy(self._known), "scores": self._table}

    def restore(self, state: dict[str, Tensor]) -> None:
        self._known, self._stored = state["known"].numpy(), state["scores"]


def _on_device(numbers: np.ndarray) -> Tensor:
    return device.current().upload(torch.from_numpy(numbers))
