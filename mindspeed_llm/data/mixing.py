"""Drawing from several sources by weight. It sees only numbers of items, whatever those are."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from mindspeed_llm.data.datasets import EpochOrder

_WHOLE = 2**30


class Mix:
    """An endless stream of items, which are numbered source after source.

    A source gives each of its items once before it starts again, in a new order. An item follows from its position
    alone, so no index grows with the run as in Megatron's blends, and a longer run begins as a shorter one does.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int, *, shuffles: bool = True) -> None:
        self._sizes, self._firsts, self._shuffles = sizes, np.cumsum([0, *sizes]), shuffles
        self._weights = [weight / max(weights) for weight in weights]  # So that their sum is finite.
        self._orders = [EpochOrder(size, seed, source + 1) for source, size in enumerate(sizes)]

    def items(self, start: int, count: int) -> np.ndarray:
        items = np.empty(count, np.int64)
        for source, drawn, places in self._shared_out(range(len(self._sizes)), start, np.arange(count)):
            passes, own = np.divmod(np.arange(drawn, drawn + len(places)), self._sizes[source])
            for each in range(passes[0], passes[-1] + 1) if self._shuffles else ():
                own[passes == each] = self._orders[source].of(each)[own[passes == each]]
            items[places] = self._firsts[source] + own
        return items

    def counts(self, total: int) -> list[int]:
        """How many of the first `total` items each source gives."""
        return self._counts(range(len(self._sizes)), total)

    def _counts(self, sources: range, total: int) -> list[int]:
        if len(sources) == 1:
            return [total]
        first, second, share = self._halves(sources)
        own = (total * share + _WHOLE // 2) // _WHOLE
        return self._counts(first, own) + self._counts(second, total - own)

    def _shared_out(self, sources: range, drawn: int, places: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
        """Each source with its own places, and how many items it gave before them.

        The sources are halved again and again. Each halving rounds once, so a count is off by half an item for each.
        """
        if not len(places):
            return
        if len(sources) == 1:
            yield sources[0], drawn, places
            return
        first, second, share = self._halves(sources)
        own, rest = divmod(drawn * share + _WHOLE // 2, _WHOLE)
        is_first = np.diff((rest + share * np.arange(len(places) + 1)) // _WHOLE) > 0
        yield from self._shared_out(first, own, places[is_first])
        yield from self._shared_out(second, drawn - own, places[~is_first])

    def _halves(self, sources: range) -> tuple[range, range, int]:
        """With the first one's share of `_WHOLE`."""
        middle = sources.start + len(sources) // 2
        own, total = (math.fsum(self._weights[sources.start : stop]) for stop in (middle, sources.stop))
        return range(sources.start, middle), range(middle, sources.stop), round(_WHOLE * own / (total or 1))
