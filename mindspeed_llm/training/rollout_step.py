"""The forward step on answers that the model has just written to the data's prompts."""

from collections.abc import Callable, Iterator, Sequence
from typing import Unpack, cast

import numpy as np
from megatron.core import parallel_state
from megatron.core.datasets.utils import Split
from megatron.training.config import PretrainConfigContainer
from torch import Tensor
from torch.nn import Module

from mindspeed_llm.data.micro_batches import Joining
from mindspeed_llm.data.samples import BLANK_ROW
from mindspeed_llm.training.batch import Side
from mindspeed_llm.training.providers import SampleData
from mindspeed_llm.training.sample_step import _TOKENS_PER_HIDDEN_UNIT, Layout, SampleStep
from mindspeed_llm.training.sampler import Sampler
from mindspeed_llm.training.step import ForwardStep, Report

type Schedule = Callable[..., list[Report]]


def side_of(prompt: Sequence[int], answer: np.ndarray) -> Side:
    """The sampled ids themselves. Their text might tokenise otherwise."""
    return np.concatenate([prompt, answer]).astype(np.int64), np.arange(len(prompt) + len(answer)) >= len(prompt)


class RolloutStep(SampleStep):
    """By itself, it takes one answer to each of a batch's prompts, and has `SampleStep`'s loss on them.

    A micro-batch is an array of indices into `_sides`.
    """

    def __init__(
        self, run_config: PretrainConfigContainer, data: SampleData, *, sampler: Sampler, **layout: Unpack[Layout]
    ) -> None:
        super().__init__(run_config, data, **layout)
        self._sampler = sampler
        self._sides: Sequence[Side] = []

    def run_schedule(self, schedule: Schedule, **options: object) -> list[Report]:
        split, first, count = self._drawn(options)
        order = self._data.orders[split]
        rows = order.rows(first, count)
        rows = rows[rows != BLANK_ROW]
        if split != Split.train:  # Each validation has the same draws, whatever its batches are.
            first = int(rows[0]) if len(rows) else 0
        prompts, models = self._prompts(split, rows), cast(list[Module], options["model"])
        answers = self._sampler.complete(models, split, prompts, group_size=1, first=first)
        self._sides = [side_of(prompt, each.token_ids) for prompt, each in zip(prompts, answers, strict=True)]
        sets = self._data.sets.get(split)
        batches = self._micro_batches(np.arange(len(rows)), sets.owners(rows).tolist() if sets else None)
        if sets:
            self.set_losses.expect([rows[batch[0]] if len(batch) else BLANK_ROW for batch in batches])
        return self._run_on(batches, schedule, options)

    def _drawn(self, options: dict[str, object]) -> tuple[Split, int, int]:
        """The batch that Megatron's loaders are at: its split, its place in the order, and its size over all ranks."""
        given, count = options["data_iterator"], cast(int, options["num_microbatches"])
        loaders = cast(list[Iterator[Tensor]], given if isinstance(given, list) else [given])
        own = [[next(loader) for _ in range(count)] for loader in loaders][0][0]  # noqa: RUF015
        (split, _, index), ranks = own[0].tolist(), parallel_state.get_data_parallel_world_size()
        return Split(split), index - parallel_state.get_data_parallel_rank() * len(own), count * len(own) * ranks

    def _prompts(self, split: Split, rows: np.ndarray) -> list[list[int]]:
        return [self._data.rows[split].sides(row)[0][0][:-1].tolist() for row in rows.tolist()]

    def _micro_batches(self, chosen: np.ndarray, sets: Sequence[int] | None = None) -> list[np.ndarray]:
        """This rank's."""
        sizes = np.array([len(self._sides[each][0]) - 1 for each in chosen.tolist()], dtype=np.int64)
        costs = sizes + sizes**2 / (_TOKENS_PER_HIDDEN_UNIT * self._config.hidden_size)
        joining, rank = cast(Joining, self._joining), parallel_state.get_data_parallel_rank()
        return [chosen[batch] for batch in joining.plan(sizes.tolist(), costs.tolist(), rank, sets)]

    def _run_on(self, batches: list[np.ndarray], schedule: Schedule, options: dict[str, object]) -> list[Report]:
        given = options["data_iterator"]
        iterators = [iter(batches) for _ in given] if isinstance(given, list) else iter(batches)
        own = {"data_iterator": iterators, "num_microbatches": len(batches)}
        return ForwardStep.run_schedule(self, schedule, **options | own)

    def _next_sides(self, samples: Iterator[Tensor | np.ndarray]) -> list[Side]:
        return [self._sides[each] for each in next(samples).tolist()]
