"""Starting a new token's rows of the embedding and the head: each is the mean of the rows of its text's old tokens."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from mindspeed_llm.layers.placement import Region
from mindspeed_llm.models.shards import Shard

type NewRows = Mapping[int, Sequence[int]]  # From a new id to the old ones.

_KEY = "new_rows"


class HasPieces(Protocol):
    def pieces(self, name: str, region: Region) -> Iterator[Tensor]: ...


def as_reference(rows: NewRows) -> dict[str, str]:
    """For a checkpoint's note of its base, which lacks them."""
    return {_KEY: json.dumps(list(rows.items()), separators=(",", ":"))} if rows else {}


def in_reference(reference: Mapping[str, str]) -> NewRows:
    return dict(json.loads(reference.get(_KEY, "[]")))


def start(shard: Shard, source: HasPieces, rows: NewRows) -> None:
    (own,) = shard.region.rows
    if not (rows := {id: pieces for id, pieces in rows.items() if id in own and pieces}):
        return
    old = read_rows(source, shard.name, [piece for pieces in rows.values() for piece in pieces])
    means = torch.stack([each.mean(0) for each in old.split(list(map(len, rows.values())))])
    places = torch.tensor([id - own.start for id in rows], device=shard.values.device)
    shard.values.index_copy_(0, places, means.to(shard.values))


def read_rows(source: HasPieces, name: str, rows: Sequence[int]) -> Tensor:
    """In fp32. Only those are read."""
    places = {row: place for place, row in enumerate(sorted(set(rows)))}
    values = torch.cat([piece.float() for piece in source.pieces(name, Region(list(_runs(places))))])
    return values[[places[row] for row in rows]]


def _runs(rows: Iterable[int]) -> Iterator[range]:
    for _, group in itertools.groupby(enumerate(rows), lambda each: each[1] - each[0]):
        run = [row for _, row in group]
        yield range(run[0], run[-1] + 1)
