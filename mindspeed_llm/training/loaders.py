"""The micro-batches in the options of Megatron's schedule, which has a loader for each virtual stage."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

from torch import Tensor

from mindspeed_llm.training.step import Report

type Schedule = Callable[..., list[Report]]


def draw(options: Mapping[str, object]) -> list[Tensor]:
    """Takes the step's micro-batches from every loader. All give the same."""
    given, count = options["data_iterator"], cast(int, options["num_microbatches"])
    loaders = cast(list[Iterator[Tensor]], given if isinstance(given, list) else [given])
    drawn = [[next(loader) for _ in range(count)] for loader in loaders]
    return drawn[0]


def with_batches(options: Mapping[str, object], batches: Sequence[object]) -> dict[str, object]:
    """The options of a pass over these instead."""
    given = options["data_iterator"]
    iterators = [iter(batches) for _ in given] if isinstance(given, list) else iter(batches)
    return {**options, "data_iterator": iterators, "num_microbatches": len(batches)}
