"""Which rows of which stored tensors make up one rank's shard of a fused parameter."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Run(NamedTuple):
    """Consecutive rows of one source tensor, and the row of the shard at which they begin."""

    source: int
    start: int
    stop: int
    offset: int


def row_runs(source_rows: Sequence[int], groups: int, wanted: Sequence[range]) -> list[Run]:
    """Locate rows of the tensor that holds, for each group in turn, that group's share of each source.

    Wanted rows past its end are padding, and are in no run.
    """
    runs, offset = [], 0
    for rows in wanted:
        position = 0
        for group in range(groups):
            for source, total in enumerate(source_rows):
                share = total // groups
                first, last = max(rows.start, position), min(rows.stop, position + share)
                if first < last:
                    start = group * share + first - position
                    runs.append(Run(source, start, start + last - first, offset + first - rows.start))
                position += share
        offset += len(rows)
    return runs


def batched_runs(runs: Sequence[Run], most_rows: int) -> Iterator[list[Run]]:
    """The same rows in the same order, cut and gathered into batches of that many."""
    batch, room = [], most_rows
    for source, start, stop, offset in runs:
        while start < stop:
            taken = min(room, stop - start)
            batch.append(Run(source, start, start + taken, offset))
            start, offset, room = start + taken, offset + taken, room - taken
            if not room:
                yield batch
                batch, room = [], most_rows
    if batch:
        yield batch
