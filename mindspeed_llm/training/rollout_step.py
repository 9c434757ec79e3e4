"""The forward step on answers that the model has just written to the data's prompts."""

from collections.abc import Iterator, Sequence
from typing import Unpack, cast

import numpy as np
from megatron.core.datasets.utils import Split
from megatron.training.config import PretrainConfigContainer
from torch import Tensor
from torch.nn import Module

from mindspeed_llm.training.batch import Side
from mindspeed_llm.training.loaders import Schedule, draw, with_batches
from mindspeed_llm.training.providers import SampleData
from mindspeed_llm.training.sample_step import Layout, SampleStep
from mindspeed_llm.training.sampler import Sampler
from mindspeed_llm.training.step import ForwardStep, Report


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
        split, first, rows = self._rows_of_step(draw(options))
        if split != Split.train:  # Each validation has the same draws, whatever its batches are.
            first = int(rows[0]) if len(rows) else 0
        prompts, models = self._prompts(split, rows), cast(list[Module], options["model"])
        answers = self._sampler.complete(models, split, prompts, group_size=1, first=first)
        self._sides = [side_of(prompt, each.token_ids) for prompt, each in zip(prompts, answers, strict=True)]
        return self._run_on(self._micro_batches(np.arange(len(rows)), split, rows), schedule, options)

    def _prompts(self, split: Split, rows: np.ndarray) -> list[list[int]]:
        return [self._data.rows[split].sides(row)[0][0][:-1].tolist() for row in rows.tolist()]

    def _micro_batches(self, chosen: np.ndarray, split: Split, rows: np.ndarray) -> list[np.ndarray]:
        """This rank's. `rows` has the prompt of each chosen side."""
        sizes = np.array([len(self._sides[each][0]) - 1 for each in chosen.tolist()], dtype=np.int64)
        return [chosen[batch] for batch in self._dealt(split, rows, sizes, sizes**2)]

    def _run_on(self, batches: list[np.ndarray], schedule: Schedule, options: dict[str, object]) -> list[Report]:
        return ForwardStep.run_schedule(self, schedule, **with_batches(options, batches))

    def _next_sides(self, samples: Iterator[Tensor | np.ndarray]) -> list[Side]:
        return [self._sides[each] for each in next(samples).tolist()]
