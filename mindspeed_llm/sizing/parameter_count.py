"""Counting parameters: the model's, and one rank's."""

import collections
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mindspeed_llm.models.architecture import EMBEDDING, HEAD, Architecture
from mindspeed_llm.models.blocks.parameter import Parameter
from mindspeed_llm.peft.settings import AdapterSettings
from mindspeed_llm.sizing.layout import Layout


class Holding(NamedTuple):
    """A rank's part of one kind of parameter."""

    size: int
    largest: int  # Of one tensor.
    is_trained: bool
    is_quantized: bool
    is_experts: bool
    parameter: Parameter | None = None  # None for adapters' factors.


class ParameterCount:
    def __init__(self, architecture: Architecture, adapter: AdapterSettings | None) -> None:
        self._architecture, self._adapter, self._known_kinds = architecture, adapter, functools.cache(self._kinds_on)
        # Layers have few kinds, and experts one, which keeps a search over layouts quick.
        kinds = {layer: _kinds_of(layer.parameters()) for layer in architecture.distinct_layers}
        self._by_layer = [kinds[layer] for layer in architecture.layers]
        self._all = self._kinds_on((range(len(architecture.layers)),), True, True)

    @property
    def total(self) -> int:
        """Without padding, adapters, or a tied head's copy."""
        return sum(each.size * count for each, count in self._all.items())

    @property
    def trained(self) -> int:
        if self._adapter is None:
            return sum(each.size * count for each, count in self._all.items() if not each.is_frozen)
        return sum(self._factors(each, 1) * count for each, count in self._all.items())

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
            if factors := self._factors(parameter, ranks):
                yield Holding(factors * count, 0, True, False, is_experts)

    def _factors(self, parameter: Parameter, ranks: int) -> int:
        if self._adapter is None:
            return 0
        targets = self._adapter.targets
        rows = [rows for name, rows in zip(parameter.projections, parameter.parts, strict=False) if name in targets]
        downs = (min(1, len(rows)) if parameter.shares_a(self._adapter.fused) else len(rows)) * (parameter.columns or 0)
        shares = [ranks if parameter.split_axis == axis else 1 for axis in (0, 1)]
        return self._adapter.rank * (sum(rows) // shares[0] + downs // shares[1])


def _kinds_of(parameters: Iterable[Parameter]) -> dict[Parameter, int]:
    """The first expert's stand for all."""
    return {each: each.experts for each in parameters if not each.is_buffer and not each.expert}
