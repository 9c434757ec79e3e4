"""DPO's forward step."""

import functools

import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from mindspeed_llm.models.gpt import stage_of
from mindspeed_llm.objectives.dpo import DpoOptions
from mindspeed_llm.objectives.preference_reference import ReferenceStep
from mindspeed_llm.objectives.preference_step import MicroBatch, margin_figures, sigmoid_losses
from mindspeed_llm.training.sample_step import Loss, Output


class DpoStep(ReferenceStep):
    @functools.cached_property
    def _own(self) -> DpoOptions:
        return DpoOptions.of(self._args)

    def _output(self, model: Module, work: MicroBatch) -> Output:
        stage = stage_of(model)
        rewards = self._log_ratios(model, work)
        if not stage.post_process:
            return rewards, None
        if self._own.dpo_loss_type == "ipo":  # It compares means.
            rewards = rewards / self._sums(work.batch.weights, work, stage).clamp(min=1)
        return self._own.dpo_beta * rewards, functools.partial(self._loss, work, stage.training)

    def _loss(self, work: MicroBatch, is_training: bool, rewards: Tensor) -> Loss:
        margins = rewards[0::2] - rewards[1::2]
        return self._mean_loss(work, is_training, self._losses(margins), margin_figures(margins))

    def _losses(self, margins: Tensor) -> Tensor:
        if self._own.dpo_loss_type == "hinge":
            return F.relu(1 - margins)
        if self._own.dpo_loss_type == "ipo":
            return ((margins - 0.5) / self._own.dpo_beta) ** 2
        return sigmoid_losses(margins, self._own.dpo_label_smoothing)
