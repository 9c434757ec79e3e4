"""The forward steps whose loss is a mean over a step's samples or pairs, and not over their tokens."""

import itertools
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Unpack, cast

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core.datasets.utils import Split
from megatron.core.models.gpt import GPTModel
from megatron.training.config import PretrainConfigContainer
from torch import Tensor
from torch.nn import Module

from mindspeed_llm import device
from mindspeed_llm.models.gpt import stage_of
from mindspeed_llm.objectives import preference_prompts
from mindspeed_llm.patches.head import fuses_loss
from mindspeed_llm.training.batch import Batch, HostBatch, Side
from mindspeed_llm.training.loaders import Schedule, draw, with_batches
from mindspeed_llm.training.providers import SampleData
from mindspeed_llm.training.sample_step import Layout, Loss, Output, SampleStep
from mindspeed_llm.training.step import Report


class MicroBatch(NamedTuple):
    """
    Attributes:
        answers: On the device, which tokens of the whole rows belong to answers.
        rows: Their numbers in the split, as are `samples`.
    """

    sequences: int
    batch: Batch
    answers: Tensor
    rows: np.ndarray = np.empty(0, int)
    samples: np.ndarray = np.empty(0, int)


class PreferenceStep(SampleStep, ABC):
    """
    Attributes:
        _use: The split that the current step reads.
        _samples: The numbers of that step's samples, of all ranks and in order.
    """

    def __init__(
        self, args: Namespace, run_config: PretrainConfigContainer, data: SampleData, **layout: Unpack[Layout]
    ) -> None:
        super().__init__(run_config, data, **layout)
        self._args, self._use, self._samples = args, Split.train, np.empty(0, int)
        self._sides = next(iter(data.rows.values())).samples.spans.shape[1]
        self._shares = self._sides == 2 and self._end_to_end and preference_prompts.can_share(args, self._config)

    def run_schedule(self, schedule: Schedule, **options: object) -> list[Report]:
        self._use, _, rows = self._rows_of_step(drawn := draw(options))
        self._samples = self._data.rows[self._use].members(rows)
        return self._step(schedule, with_batches(options, drawn))

    def _step(self, schedule: Schedule, options: dict[str, object]) -> list[Report]:
        return super().run_schedule(schedule, **options)

    def _sets(self, split: Split) -> list[np.ndarray]:
        """The samples of each held-out set. What training takes over a step, a validation takes over a whole set."""
        rows = self._data.rows[split]
        edges = rows.parts.edges if rows.parts else (0, len(rows))
        return [rows.members(np.arange(start, stop)) for start, stop in itertools.pairwise(edges)]

    def _set_of(self, work: MicroBatch) -> int:
        """In training there is one, the step."""
        sets = self._data.sets.get(self._use)
        return int(sets.owners(work.rows.max(keepdims=True))[0]) if sets and len(work.samples) else 0

    def _divisor(self, host: HostBatch) -> int:
        return len(host.lengths) // self._sides

    def __call__(self, samples: object, model: Module) -> Output:
        return self._output(model, self._next(cast(Iterator[Tensor], samples), stage_of(model)))

    @abstractmethod
    def _output(self, model: Module, work: MicroBatch) -> Output:
        """What the stage sends on, or on the last one what its loss function takes."""

    def _next(self, loader: Iterator[Tensor | np.ndarray], stage: GPTModel) -> MicroBatch:
        rows = self._data.rows[self._use]
        numbers = np.array([row for _, row, *_ in next(loader).tolist()], dtype=np.int64)
        samples = rows.members(numbers)
        work = self._uploaded([side for index in samples for side in rows.samples[index]], stage)
        return work._replace(rows=numbers, samples=samples)

    def _uploaded(self, sides: Sequence[Side], stage: GPTModel) -> MicroBatch:
        upload, shared = device.current().upload, preference_prompts.SharedPrompts.of(sides) if self._shares else None
        own = shared.stored(sides) if shared else sides
        host = self._laid_out(scored := self._scored(own), stage)
        host = shared.restored(host) if shared else host
        values = upload(host.values)
        batch, answers = self._unpacked(host, values, stage), host.table(values)[2]
        if shared and batch.lengths:
            batch.lengths.shared = shared.tokens(host)
        if scored is not own:
            plain = self._laid_out(own, stage)
            answers = upload(plain.table(plain.values)[2])
        return MicroBatch(len(sides), batch, answers)

    def _scored(self, sides: Sequence[Side]) -> Sequence[Side]:
        """With the tokens marked whose losses are needed."""
        return sides

    def _forward(self, model: Module, work: MicroBatch) -> Tensor:
        """The last stage gives each token's cross-entropy."""
        processor = self._token_losses if fuses_loss(stage_of(model)) else None
        return model(**work.batch.inputs(), output_processor=processor)

    def _sums(self, values: Tensor, work: MicroBatch, stage: GPTModel) -> Tensor:
        """From [row, token, ...] to [sequence, ...]. Those of a blank micro-batch are still joined to the graph."""
        return self._by_sequence(values.flatten(0, 1), work.batch, work.sequences, stage)[: work.sequences]

    def _means(self, losses: Tensor, work: MicroBatch, stage: GPTModel) -> Tensor:
        """[pair, side]: each reply's mean log-probability."""
        weights = self._split().own(work.answers).float()
        sums, counts = self._sums(torch.stack([losses * weights, weights], -1), work, stage).unbind(-1)
        return (-sums / counts.clamp(min=1)).view(-1, 2)

    def _mean_loss(
        self, work: MicroBatch, is_training: bool, losses: Tensor, figures: Mapping[str, tuple[Tensor, int]]
    ) -> Loss:
        """`losses` has one for each sample, and `figures` a sum and a count for each metric."""
        loss, _, of_tokens = self._report(work.answers, is_training, total := losses.sum())
        reported = {
            name: torch.stack([value.detach().float(), loss.new_full((), count)])
            for name, (value, count) in {"lm loss": (total, len(losses)), **figures}.items()
        }
        # Megatron sums the counts over the context-parallel ranks, which all have the same samples.
        is_repeat = self._split().rank > 0 and self._config.calculate_per_token_loss
        return loss, loss.new_full((), 0 if is_repeat else len(losses), dtype=torch.int32), of_tokens | reported


def margin_figures(margins: Tensor) -> dict[str, tuple[Tensor, int]]:
    return {"rewards/accuracies": ((margins > 0).sum(), len(margins)), "rewards/margins": (margins.sum(), len(margins))}


def sigmoid_losses(margins: Tensor, smoothing: float) -> Tensor:
    return -F.logsigmoid(margins) * (1 - smoothing) - F.logsigmoid(-margins) * smoothing
