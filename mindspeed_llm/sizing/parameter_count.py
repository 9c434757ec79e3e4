"""Counting parameters: the model's, and one rank's."""

import collections
import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from mindspeed_llm.models.architecture import EMBEDDING, HEAD, Architecture
from mindspeed_llm.models.blocks.parameter import Parameter
from mindspeed_llm.peft.settings import EMBED_TOKENS, LM_HEAD, AdapterSettings, place_of
from mindspeed_llm.sizing.layout import Layout


class Holding(NamedTuple):
    """A rank's part of one kind of parameter."""

    size: int
    largest: int  # Of one tensor.
    is_trained: bool
    is_quantized: bool
    is_experts: bool
    parameter: Parameter | None = None  # None for the adapters of layers.


class ParameterCount:
    def __init__(self, architecture: Architecture, adapter: AdapterSettings | None) -> None:
        self._architecture, self._adapter, self._known_kinds = architecture, adapter, functools.cache(self._kinds_on)
        self._whole = frozenset(adapter.whole if adapter else ())
        # Layers have few kinds, and experts one, which keeps a search over layouts quick.
        kinds = {layer: _kinds_of(layer.parameters()) for layer in architecture.distinct_layers}
        self._by_layer = [kinds[layer] for layer in architecture.layers]
        if adapter and (adapter.ranks or adapter.whole):  # These go by the layer.
            numbered = enumerate(self._by_layer)
            self._by_layer = [{replace(each, layer=n): count for each, count in own.items()} for n, own in numbered]
        self._all = self._kinds_on((range(len(architecture.layers)),), True, True)

    @property
    def total(self) -> int:
        """Without padding, adapters, or a tied head's copy."""
        return sum(each.size * count for each, count in self._all.items())

    @property
    def trained(self) -> int:
        if self._adapter is None:
            return sum(each.size * count for each, count in self._all.items() if not each.is_frozen)
        tied = self._of_table(LM_HEAD, self._architecture.vocab_size) * self._has_own_tied_head
        return tied + sum(self._trained(each, each.size, 1) * count for each, count in self._all.items())

    @property
    def _has_own_tied_head(self) -> bool:
        return bool(self._architecture.has_tied_head and self._adapter and self._adapter.parts_tables)

    def _kinds_on(self, chunks: tuple[range, ...], is_first: bool, is_last: bool) -> collections.Counter[Parameter]:
        kinds: collections.Counter[Parameter] = collections.Counter()
        for layer in (layer for chunk in chunks for layer in chunk):
            kinds.update(self._by_layer[layer])
        if is_first:
            kinds.update(self._architecture.embedding_parameters())
        if is_last:
            kinds.update(self._architecture.output_parameters())
        for _ in range(self._architecture.mtp_layers * is_last):
            kinds.update(_kinds_of(self._architecture.mtp_parameters()))
        if is_last and not is_first:
            needs_embedding = self._architecture.mtp_layers and not self._architecture.has_tied_head
            kinds[self._architecture.head] = 2 if needs_embedding else 1
        return kinds

    def on_rank(self, layout: Layout, stage: int, vocabulary_rows: int) -> Iterator[Holding]:
        kinds = self._known_kinds(layout.chunks[stage], stage == 0, stage == layout.stages - 1)
        for parameter, count in kinds.items():
            is_experts = parameter.expert is not None
            ranks, count = (layout.expert_tensor, count // layout.expert) if is_experts else (layout.tensor, count)
            size = vocabulary_rows * (parameter.columns or 1) if parameter.name in (EMBEDDING, HEAD) else parameter.size
            size //= ranks if parameter.is_split else 1
            is_quantized = bool(self._adapter and self._adapter.quantization and parameter.projections)
            stacked = parameter.experts // layout.expert if is_experts else 1
            is_trained = self._adapter is None and not parameter.is_frozen
            yield Holding(size * count, size * stacked, is_trained, is_quantized, is_experts, parameter)
            if factors := self._trained(parameter, size, ranks):
                is_own = parameter.name in (EMBEDDING, HEAD) or parameter.name in self._whole
                yield Holding(factors * count, 0, True, False, is_experts, parameter if is_own else None)
        if layout.stages == 1 and self._has_own_tied_head:
            size = self._of_table(LM_HEAD, vocabulary_rows // layout.tensor)
            yield Holding(size, 0, True, False, False, self._architecture.head)

    def _trained(self, parameter: Parameter, size: int, ranks: int) -> int:
        """Beside adapters, of a rank's part of that size. A whole module's base values are kept too."""
        if self._adapter is None:
            return 0
        if parameter.name in (EMBEDDING, HEAD):
            table = LM_HEAD if parameter.name == HEAD else EMBED_TOKENS
            return self._of_table(table, size // self._architecture.hidden_size)
        return size if parameter.name in self._whole else self._factors(parameter, ranks)

    def _of_table(self, table: str, rows: int) -> int:
        if (adapter := self._adapter) is None:
            return 0
        width = self._architecture.hidden_size
        if table in adapter.targets:
            return adapter.size_at(table).rank * (rows + width)
        return width * (rows if adapter.is_whole(table) else len(adapter.rows_of(table)))

    def _factors(self, parameter: Parameter, ranks: int) -> int:
        if self._adapter is None:
            return 0
        adapter, shares = self._adapter, [ranks if parameter.split_axis == axis else 1 for axis in (0, 1)]
        sizes = [
            (rows // shares[0], adapter.size_at(place_of(parameter.name, name)).rank)
            for name, rows in zip(parameter.projections, parameter.parts, strict=False)
            if name in adapter.targets
        ]
        downs = sum(rank for _, rank in sizes[: 1 if parameter.shares_a(adapter.fused) else None])
        return sum(rows * (rank + adapter.dora) for rows, rank in sizes) + downs * (parameter.columns or 0) // shares[1]


def _kinds_of(parameters: Iterable[Parameter]) -> dict[Parameter, int]:
    """The first expert's stand for all."""
    return {each: each.experts for each in parameters if not each.is_buffer and not each.expert}
