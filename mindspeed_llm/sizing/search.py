"""Ranking the layouts that fit a device."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from mindspeed_llm.models.architecture import Architecture
from mindspeed_llm.models.blocks.base import Split
from mindspeed_llm.models.settings import Settings
from mindspeed_llm.models.stages import balanced_split, costs
from mindspeed_llm.sizing.layout import Layout

_DEVICES_PER_HOST = 8  # Tensor parallelism between hosts is too slow to be worth a place.
_MOST_CONTEXT_RANKS = 64
# Rules of thumb, not measurements: what each doubling adds to a step.
_TENSOR_COST, _CONTEXT_COST, _EXPERT_COST = 0.05, 0.04, 0.02
_RECOMPUTE_COST = 4 / 3


class Choice(NamedTuple):
    layout: Layout
    peak: float
    speed: float  # As a share of what the devices would do with no waiting.


def ranked(
    settings: Settings, given: Layout, peak_of: Callable[[Layout], float | None], limit: float, *, trains: bool
) -> list[Choice]:
    """The best for each split of the layers, fastest first. `peak_of` gives None for a layout that would be refused."""
    embedding, layers, head = costs(settings, settings["seq_length"], 1, updates_weights=False)
    experts = math.gcd(*(each.size for each in Architecture.of(settings).split_sizes(Split.EP))) or 1
    can_shard = settings["optimizer"] == "adam" or (settings["optimizer"] == "muon" and settings["bf16"])

    def speed_of(layout: Layout) -> float:
        times = [sum(layers[layer] for layer in chunk) for (chunk,) in layout.chunks]
        times[-1] += head
        step = (layout.micro_batches - 1) * max(times) + sum(times)
        sizes = (layout.tensor, _TENSOR_COST), (layout.context, _CONTEXT_COST), (layout.expert, _EXPERT_COST)
        step *= math.prod(1 + cost * math.log2(size) for size, cost in sizes)
        return layout.micro_batches * sum(times) / layout.stages / step / (_RECOMPUTE_COST if layout.recompute else 1)

    @functools.cache
    def chunks_of(stages: int) -> tuple[tuple[range], ...]:
        edges = itertools.accumulate(balanced_split(embedding, layers, head, stages), initial=0)
        return tuple((range(*pair),) for pair in itertools.pairwise(edges))

    choices = []
    for tensor, stages, context in _splits(given.world, len(layers), trains=trains):
        layout = replace(given, tensor=tensor, context=context, chunks=chunks_of(stages), expert_tensor=1)
        layout = replace(layout, sequence_parallel=trains and tensor > 1)
        variations = _variations(layout, experts, trains=trains, can_shard=can_shard)
        for each in sorted(variations, key=speed_of, reverse=True):
            if (peak := peak_of(each)) is not None and peak <= limit:
                choices.append(Choice(each, peak, speed_of(each)))
                break
    return sorted(choices, key=lambda choice: (-choice.speed, choice.peak))


def _divisors(number: int, most: int) -> list[int]:
    return [each for each in range(1, min(number, most) + 1) if number % each == 0]


def _splits(world: int, layers: int, *, trains: bool) -> Iterator[tuple[int, int, int]]:
    for tensor in _divisors(world, _DEVICES_PER_HOST):
        for stages in _divisors(world // tensor, layers):
            for context in _divisors(world // tensor // stages, _MOST_CONTEXT_RANKS if trains else 1):
                yield tensor, stages, context


def _variations(layout: Layout, experts: int, *, trains: bool, can_shard: bool) -> Iterator[Layout]:
    is_sharded = trains and can_shard and layout.world > layout.stages * layout.tensor
    layout = replace(layout, shards=frozenset(["optimizer"] * is_sharded), is_fsdp=False, recomputed_layers=1)
    sizes = _divisors(math.gcd(layout.world // layout.stages, experts), layout.world)
    for expert, recompute in itertools.product(sizes, (None, "uniform") if trains else (None,)):
        yield replace(layout, expert=expert, recompute=recompute)
