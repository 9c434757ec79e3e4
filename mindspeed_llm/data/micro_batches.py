"""Sharing a step's rows out among the data-parallel ranks, and joining each rank's into micro-batches."""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from mindspeed_llm.data.samples import pack


def deal(costs: Sequence[float], hands: int) -> list[list[int]]:
    """Costliest first, each to the hand that has the least so far."""
    dealt: list[list[int]] = [[] for _ in range(hands)]
    loads = [(0.0, hand) for hand in range(hands)]
    for index in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, hand = loads[0]
        dealt[hand].append(index)
        heapq.heapreplace(loads, (load + costs[index], hand))
    return dealt


@dataclass(frozen=True, kw_only=True)
class Joining:
    """Every rank works out the same plan by itself.

    Attributes:
        budget: The most tokens in a micro-batch. A longer row is alone in its own.
        stages: A pipeline needs this many micro-batches to be full.
        multiple: An interleaved one needs a multiple of this.
        in_lockstep: The ranks meet in every micro-batch, so all need the same number.
    """

    budget: int
    ranks: int
    stages: int = 1
    multiple: int = 1
    in_lockstep: bool = False

    def plan(
        self, sizes: Sequence[int], costs: Sequence[float], rank: int, sets: Sequence[int] | None = None
    ) -> list[list[int]]:
        """For each of this rank's micro-batches, the indices of its rows. One may have none. `sets` stay apart."""
        hands = deal(costs, self.ranks)
        batches = self._joined(hands[rank], sizes, sets)
        others = [self._joined(hand, sizes, sets) for hand in hands] if self.in_lockstep else []
        count = max(1, *map(len, [batches, *others]), min(self.stages, -(-len(sizes) // self.ranks)))
        while len(batches) < count + -count % self.multiple:
            _split_one(batches, costs)
        return [sorted(batch) for batch in batches]

    def _joined(self, hand: list[int], sizes: Sequence[int], sets: Sequence[int] | None = None) -> list[list[int]]:
        if sets is not None:
            groups = itertools.groupby(sorted(hand, key=sets.__getitem__), sets.__getitem__)
            return [batch for _, own in groups for batch in self._joined(list(own), sizes)]
        return [[hand[place] for place in row] for row in pack([sizes[index] for index in hand], self.budget)]


def _split_one(batches: list[list[int]], costs: Sequence[float]) -> None:
    divisible = [batch for batch in batches if len(batch) > 1]
    if not divisible:
        batches.append([])
        return
    largest = max(divisible, key=lambda batch: sum(costs[index] for index in batch))
    halves = deal([costs[index] for index in largest], 2)
    place = batches.index(largest)
    batches[place : place + 1] = [[largest[each] for each in half] for half in halves]
