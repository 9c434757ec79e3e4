"""Counting parameters: the model's, and one rank's."""

import collections
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from mindspeed_llm.models.parameters import EMBEDDING, HEAD, Parameter, Settings, parameters_of
from mindspeed_llm.peft.settings import AdapterSettings
from mindspeed_llm.sizing.layout import Layout


class Holding(NamedTuple):
    """A rank's part of one kind of parameter."""

    size: int
    largest: int  # Of one tensor.
    is_trained: bool
    is_quantized: bool
    is_experts: bool


class Census:
    def __init__(self, a: Settings, adapter: AdapterSettings | None) -> None:
        self._a, self._adapter, self._known_kinds = a, adapter, functools.cache(self._kinds_on)
        # Layers have few kinds, and experts one, which keeps a search over layouts quick.
        self._by_layer: dict[int | None, collections.Counter[Parameter]] = collections.defaultdict(collections.Counter)
        for parameter in parameters_of(a):
            if not parameter.pattern.endswith("expert_bias") and not parameter.expert:
                count = 1 if parameter.expert is None else a["num_experts"]
                self._by_layer[parameter.layer][replace(parameter, layer=None)] += count

    @property
    def total(self) -> int:
        """Without padding, adapters, or a tied head's copy."""
        return sum(each.size * count for kinds in self._by_layer.values() for each, count in kinds.items())

    @property
    def trained(self) -> int:
        if self._adapter is None:
            return self.total
        return sum(self._factors(each, 1) * count for kinds in self._by_layer.values() for each, count in kinds.items())

    def _kinds_on(self, chunks: tuple[range, ...], is_first: bool, is_last: bool) -> collections.Counter[Parameter]:
        kinds: collections.Counter[Parameter] = collections.Counter()
        for layer in (layer for chunk in chunks for layer in chunk):
            kinds.update(self._by_layer[layer])
        for parameter in self._by_layer[None]:
            if is_first if parameter.name.startswith("embedding.") else is_last:
                kinds[parameter] = 1
        if is_last and not is_first:
            kinds[Parameter(HEAD, (self._a["vocab_size"],), self._a["hidden_size"])] = 1
        return kinds

    def on_rank(self, layout: Layout, stage: int, vocabulary_rows: int) -> Iterator[Holding]:
        kinds = self._known_kinds(layout.chunks[stage], stage == 0, stage == layout.stages - 1)
        for parameter, count in kinds.items():
            is_experts = parameter.expert is not None
            ranks, count = (layout.expert_tensor, count // layout.expert) if is_experts else (layout.tensor, count)
            size = vocabulary_rows * (parameter.columns or 1) if parameter.name in (EMBEDDING, HEAD) else parameter.size
            size //= ranks if _is_split(parameter) else 1
            is_quantized = bool(self._adapter and self._adapter.quantization and parameter.projections)
            stacked = self._a["num_experts"] // layout.expert if is_experts else 1
            yield Holding(size * count, size * stacked, self._adapter is None, is_quantized, is_experts)
            if factors := self._factors(parameter, ranks):
                yield Holding(factors * count, 0, True, False, is_experts)

    def _factors(self, parameter: Parameter, ranks: int) -> int:
        if self._adapter is None:
            return 0
        targets = self._adapter.targets
        rows = [rows for name, rows in zip(parameter.projections, parameter.parts, strict=False) if name in targets]
        downs = (min(1, len(rows)) if parameter.module in self._adapter.fused else len(rows)) * (parameter.columns or 0)
        shares = [ranks if parameter.split_axis == axis else 1 for axis in (0, 1)]
        return self._adapter.rank * (sum(rows) // shares[0] + downs // shares[1])


def _is_split(parameter: Parameter) -> bool:
    is_column_bias = parameter.columns is None and parameter.module in ("linear_qkv", "linear_fc1")
    return parameter.split_axis is not None or is_column_bias or parameter.name in (EMBEDDING, HEAD)
