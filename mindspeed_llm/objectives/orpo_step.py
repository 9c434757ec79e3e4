"""ORPO's forward step."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core.datasets.utils import Split
from megatron.core.models.gpt import GPTModel
from torch import Tensor
from torch.nn import Module

from mindspeed_llm.models.gpt import stage_of
from mindspeed_llm.objectives.orpo import OrpoOptions
from mindspeed_llm.objectives.preference_step import MicroBatch, PreferenceStep, margin_figures
from mindspeed_llm.training.batch import Side
from mindspeed_llm.training.loaders import Schedule
from mindspeed_llm.training.sample_step import Loss, Output
from mindspeed_llm.training.step import Report

# A reply that the model is sure of has a mean log-probability of 0 in fp32, and infinite odds.
_SUREST = -1e-12


class OrpoStep(PreferenceStep):
    """As in TRL, the cross-entropy is a mean over the step's chosen tokens, those of the prompts included."""

    def _step(self, schedule: Schedule, options: dict[str, object]) -> list[Report]:
        is_training = self._use == Split.train
        self._mean_lengths = [self._mean_length(self._samples)] if is_training else self._of_held_out[self._use]
        return super()._step(schedule, options)

    @functools.cached_property
    def _of_held_out(self) -> dict[Split, list[float]]:
        splits = self._data.rows.keys() - {Split.train}
        return {split: [self._mean_length(each, split) for each in self._sets(split)] for split in splits}

    def _mean_length(self, samples: np.ndarray, split: Split = Split.train) -> float:
        _, starts, stops = self._data.rows[split].samples.spans[samples, 0].T
        return float((stops - starts - 1).mean()) if len(samples) else 1.0

    def _scored(self, sides: Sequence[Side]) -> list[Side]:
        return [(ids, trained | (number % 2 == 0)) for number, (ids, trained) in enumerate(sides)]

    def _output(self, model: Module, work: MicroBatch) -> Output:
        stage = stage_of(model)
        output = self._forward(model, work)
        return output, functools.partial(self._loss, work, stage) if stage.post_process else None

    def _loss(self, work: MicroBatch, stage: GPTModel, token_losses: Tensor) -> Loss:
        beta, means = OrpoOptions.of(self._args).orpo_beta, self._means(token_losses, work, stage)
        nll = self._sums(token_losses * work.batch.weights, work, stage)[0::2] / self._mean_lengths[self._set_of(work)]
        odds = means - torch.log(-torch.expm1(means.clamp(max=_SUREST)))
        figures = margin_figures(beta * (means[:, 0] - means[:, 1])) | {"nll": (nll.sum(), len(nll))}
        return self._mean_loss(work, stage.training, nll - beta * F.logsigmoid(odds[:, 0] - odds[:, 1]), figures)
