"""Fine-tuning samples: cutting them to length, packing them into rows, and the order of the rows."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from megatron.core.datasets.utils import Split

from mindspeed_llm.data.datasets import ENDLESS, EpochOrder, consecutive_windows, positions_in
from mindspeed_llm.data.mixing import Mix
from mindspeed_llm.data.parts import BLANK, Parts
from mindspeed_llm.data.tokens import TokenFile

BLANK_ROW = BLANK


@dataclass(frozen=True)
class Samples:
    """
    Attributes:
        spans: [sample, side, (file, start, stop)]. A pair has two sides, the chosen one first; other samples have one.
        skipped: Records whose answer begins past the length limit.
        truncated: Records that lost the end of their answer.
        packs: If any were packed ahead of time, a number for each sample, which those of one row share.
        equal: Pairs that were skipped because, within the length limit, the two sides are the same.
        labels: Of labelled samples, whether each is desirable.
        replies: For those, [sample, (start, stop)] of all that follows the prompt, before any truncation.
    """

    files: Sequence[TokenFile]
    spans: np.ndarray
    skipped: int
    truncated: int
    packs: np.ndarray | None = None
    equal: int = 0
    labels: np.ndarray | None = None
    replies: np.ndarray | None = None

    @classmethod
    def of(cls, files: Sequence[TokenFile], length: int, *, pairs: bool) -> Self:
        parts, packs, skipped, truncated, equal = [], [], 0, 0, 0
        labels, replies, is_labelled = [], [], files[0].kind == "labelled"
        for number, file in enumerate(files):
            offsets = file.record_offsets()
            starts, stops, prompts = (
                values.reshape(-1, 2 if pairs else 1)
                for values in (offsets[:-1], offsets[1:], file.first_sequence_lengths())
            )
            # Running text has no prompt. It goes on in the next sample instead of being cut off.
            running = (prompts[:, 0] == 0) & (not pairs and not is_labelled)
            sizes = np.where(running[:, None], stops - starts, np.minimum(stops - starts, length))
            usable = (np.maximum(prompts, 1) < sizes).all(1)
            skipped += int((~usable).sum())
            if file.shared is not None:
                is_equal = usable & (sizes.max(1) <= file.shared)
                equal, usable = equal + int(is_equal.sum()), usable & ~is_equal
            truncated += int((usable & (sizes < stops - starts).any(1)).sum())
            if is_labelled:
                labels.append(file.last_sequence_lengths()[usable] > 0)
                replies.append(np.concatenate([starts + prompts, stops], 1)[usable])
            starts, stops = starts[usable], (starts + sizes)[usable]
            if not pairs and not is_labelled:
                starts, stops = (ends[:, None] for ends in consecutive_windows(starts[:, 0], stops[:, 0], length))
            parts.append(np.stack([np.full_like(starts, number), starts, stops], axis=-1))
            rows = np.arange(len(starts)) if file.packs is None else file.packs[usable]
            packs.append(rows * len(files) + number)
        has_packs = any(file.packs is not None for file in files)
        found = cls(
            files, np.concatenate(parts), skipped, truncated, np.concatenate(packs) if has_packs else None, equal
        )
        return replace(found, labels=np.concatenate(labels), replies=np.concatenate(replies)) if is_labelled else found

    def __len__(self) -> int:
        return len(self.spans)

    def take(self, chosen: np.ndarray) -> Self:
        """`chosen` are ascending indices."""
        is_one_run = len(chosen) and chosen[-1] - chosen[0] + 1 == len(chosen)
        own = slice(chosen[0], chosen[-1] + 1) if is_one_run else chosen  # A slice makes no copy.
        packs, labels, replies = (
            None if each is None else each[own] for each in (self.packs, self.labels, self.replies)
        )
        return replace(self, spans=self.spans[own], packs=packs, labels=labels, replies=replies)

    def positions(self) -> np.ndarray:
        """Where each starts, were the files joined."""
        return positions_in(self.files, self.spans[:, 0, 0], self.spans[:, 0, 1])

    def record_positions(self) -> np.ndarray:
        """The same of the files' records, with those that gave no sample."""
        each = (file.record_offsets()[: -1 : self.spans.shape[1]] for file in self.files)
        firsts = itertools.accumulate((file.total for file in self.files), initial=0)
        return np.concatenate([first + starts for first, starts in zip(firsts, each, strict=False)])

    def sizes(self) -> np.ndarray:
        """How many tokens each sample puts through the model. Its last is only predicted."""
        return (self.spans[..., 2] - self.spans[..., 1] - 1).sum(1)

    def spans_by_file(self) -> list[np.ndarray]:
        edges = np.searchsorted(self.spans[:, 0, 0], np.arange(len(self.files) + 1))
        return [self.spans[start:stop] for start, stop in itertools.pairwise(edges)]

    def trained_tokens(self) -> int:
        return sum(self.trained_tokens_by_file())

    def trained_tokens_by_file(self) -> list[int]:
        counts = []
        for file, spans in zip(self.files, self.spans_by_file(), strict=True):
            _, starts, stops = spans.reshape(-1, 3).T
            counts.append(int((file.trained_before(stops) - file.trained_before(starts + 1)).sum()))
        return counts

    def __getitem__(self, index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each side's tokens, and which of them are trained."""
        return [self.stretch(*span) for span in self.spans[index]]

    def stretch(self, file: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        return self.files[file].tokens[start:stop].astype(np.int64), self.files[file].is_trained(start, stop)


def pack(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Best fit, longest first. A sample over the capacity gets a row to itself."""
    rows: list[list[int]] = []
    rooms: list[int] = []  # Sorted, each once.
    rows_with: dict[int, list[list[int]]] = {}
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        place = bisect.bisect_left(rooms, sizes[index])
        if place == len(rooms):
            row: list[int] = []
            room = capacity
            rows.append(row)
        else:
            room = rooms[place]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rows_with[rooms.pop(place)]
        row.append(index)
        room -= sizes[index]
        if room not in rows_with:
            bisect.insort(rooms, room)
        rows_with.setdefault(room, []).append(row)
    return rows


class Rows:
    """What a batch size counts: single samples, or as many as fit in `capacity` tokens.

    Args:
        parts: With their sizes in samples. No row holds samples of two. The attribute counts rows.
    """

    def __init__(self, samples: Samples, capacity: int | None, parts: Parts | None = None) -> None:
        self.samples = samples
        self._members, self._edges = np.arange(len(samples)), np.arange(len(samples) + 1)
        if samples.packs is not None:
            self._edges = np.flatnonzero(np.diff(samples.packs, prepend=-1, append=-1))
        elif capacity is not None:
            sizes, lengths = samples.sizes(), [0]
            for start, stop in itertools.pairwise(parts.edges if parts else (0, len(samples))):
                rows = pack(sizes[start:stop].tolist(), capacity)
                self._members[start:stop] = start + np.fromiter(itertools.chain.from_iterable(rows), dtype=np.int64)
                lengths += map(len, rows)
            self._edges = np.cumsum(lengths)
        self.parts = parts and replace(parts, sizes=np.diff(np.searchsorted(self._edges, parts.edges)).tolist())

    def __len__(self) -> int:
        return len(self._edges) - 1

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return self._by_row(self.samples.sizes())

    @functools.cached_property
    def attention_sizes(self) -> np.ndarray:
        """The sum of the squares of each row's sequences' lengths."""
        return self._by_row((np.diff(self.samples.spans[..., 1:]).astype(np.float64) ** 2).sum((1, 2)))

    def _by_row(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values[self._members], self._edges[:-1])

    def longest(self) -> int:
        return int(self.sizes.max())

    def members(self, rows: np.ndarray) -> np.ndarray:
        """The numbers of these rows' samples, in order."""
        rows = rows[rows != BLANK_ROW]
        counts = self._edges[rows + 1] - self._edges[rows]
        return self._members[np.arange(counts.sum()) + np.repeat(self._edges[rows + 1] - counts.cumsum(), counts)]

    def sides(self, row: int) -> list[tuple[np.ndarray, np.ndarray]]:
        if row == BLANK_ROW:
            return []
        members = self._members[self._edges[row] : self._edges[row + 1]].tolist()
        return [side for index in members for side in self.samples[index]]


class RowOrder:
    """A dataset of (split, row, index) numbers: each row once, then blank ones up to `period`, over and over.

    With a period of whole batches, each epoch or validation sees each row once, however they fall on the ranks.

    Args:
        tops_up: In training, an epoch's first rows come again in place of the blank ones.
        places: For held-out rows, their numbers in turn, with blanks among them. `count` counts those too.
        mix: Gives the rows in place of all that, with no blank ones.
    """

    def __init__(
        self,
        split: Split,
        count: int,
        period: int,
        seed: int,
        *,
        shuffles: bool = True,
        tops_up: bool = False,
        places: np.ndarray | None = None,
        mix: Mix | None = None,
    ) -> None:
        self.index_split, self._count, self._period = split, count, period
        self._places, self._mix = places, mix
        self._shuffles, self._tops_up = (wish and split == Split.train for wish in (shuffles, tops_up))
        self._order = EpochOrder(count, seed)

    def __len__(self) -> int:
        return ENDLESS

    def __getitem__(self, index: int) -> np.ndarray:
        return np.array([self.index_split.value, self.rows(int(index), 1)[0], index])

    def rows(self, start: int, count: int) -> np.ndarray:
        if self._mix is not None:
            return self._mix.items(start, count)
        epochs, rows = np.divmod(np.arange(start, start + count), self._period)
        if self._tops_up:
            rows %= self._count
        rows[rows >= self._count] = BLANK_ROW
        for epoch in range(epochs[0], epochs[-1] + 1) if self._shuffles else ():
            chosen = (epochs == epoch) & (rows != BLANK_ROW)
            rows[chosen] = self._order.of(epoch)[rows[chosen]]
        return rows if self._places is None else np.where(rows == BLANK_ROW, rows, self._places[rows])
