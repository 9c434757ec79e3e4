"""What an adapter changes in one rank's part of the LM head: a low-rank update, or some of its rows."""

import bisect
import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class OwnRows(NamedTuple):
    """Ascending rows of this rank's weight, on the host and on the device."""

    listed: Sequence[int]
    places: Tensor

    def within(self, part: slice) -> slice:
        return slice(bisect.bisect_left(self.listed, part.start), bisect.bisect_left(self.listed, part.stop))


class Update(NamedTuple):
    """The logits gain `low @ up.T`, and the weight's `rows` are `values`. The tensors come first, for autograd."""

    low: Tensor | None = None
    up: Tensor | None = None
    values: Tensor | None = None
    rows: OwnRows | None = None

    @contextlib.contextmanager
    def written_into(self, weight: Tensor) -> Iterator[None]:
        """A copy of the weight would cost as much as the embedding. Going through `data` spares its version."""
        if self.rows is None or self.values is None or not self.rows.listed:
            yield
            return
        frozen, index = weight.data, self.rows.places
        original = frozen.index_select(0, index)
        frozen.index_copy_(0, index, self.values.detach())
        try:
            yield
        finally:
            frozen.index_copy_(0, index, original)


NO_UPDATE = Update()


class HeadFactors(NamedTuple):
    """What the head's adapter returns."""

    down: Tensor | None = None
    up: Tensor | None = None
    scale: float = 1.0
    dropout: float = 0.0
    values: Tensor | None = None
    rows: OwnRows | None = None

    def for_states(self, states: Tensor) -> Update:
        if self.down is None:
            return Update(values=self.values, rows=self.rows)
        seen = F.dropout(states, self.dropout) if self.dropout else states
        return Update(F.linear(seen.to(self.down.dtype), self.down) * self.scale, self.up)

    def merged_with(self, weight: Tensor) -> Tensor:
        """For where all logits are made anyway."""
        if self.down is not None and self.up is not None:
            return weight.addmm(self.up, self.down, alpha=self.scale)
        return (
            weight if self.rows is None or self.values is None else weight.index_copy(0, self.rows.places, self.values)
        )
