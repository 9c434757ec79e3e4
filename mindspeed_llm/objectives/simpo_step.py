"""SimPO's forward step."""

import functools

from torch import Tensor
from torch.nn import Module

from mindspeed_llm.models.gpt import stage_of
from mindspeed_llm.objectives.preference_step import (
    Loss,
    MicroBatch,
    Output,
    PreferenceStep,
    margin_figures,
    sigmoid_losses,
)
from mindspeed_llm.objectives.simpo import SimpoOptions


class SimpoStep(PreferenceStep):
    def _output(self, model: Module, work: MicroBatch) -> Output:
        stage = stage_of(model)
        output = self._forward(model, work)
        if not stage.post_process:
            return output, None
        return self._means(output, work, stage), functools.partial(self._loss, work, stage.training)

    def _loss(self, work: MicroBatch, is_training: bool, means: Tensor) -> Loss:
        own = SimpoOptions.of(self._args)
        margins = own.simpo_beta * (means[:, 0] - means[:, 1])
        losses = sigmoid_losses(margins - own.simpo_gamma, own.simpo_label_smoothing)
        return self._mean_loss(work, is_training, losses, margin_figures(margins))
