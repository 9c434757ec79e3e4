"""DPO's forward step."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.models.gpt import stage_of
from mindspeed_llm.patches.head import fuses_loss
from mindspeed_llm.training.batch import HostBatch
from mindspeed_llm.training.reference import as_reference
from mindspeed_llm.training.sample_step import SampleStep


class PreferenceStep(SampleStep):
    """DPO, averaged over the pairs. The reference's activations travel down the pipeline beside the policy's."""

    def __init__(self, *args: Any, beta: float, smoothing: float, kind: str = "sigmoid", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._beta, self._smoothing, self._kind = beta, smoothing, kind

    def __call__(self, samples: Any, model: Any) -> tuple[Tensor, Any]:
        stage = stage_of(model)
        host = self._laid_out(self._next_sides(samples), stage)
        values = device.current().upload(host.values)
        batch, sequences = self._unpacked(host, values, stage), len(host.lengths)
        inputs = batch.inputs() | {"output_processor": self._token_losses if fuses_loss(stage) else None}
        received: Sequence[Tensor | None] = [None, None]
        if not stage.pre_process:
            received = [half.contiguous() for half in stage.decoder.input_tensor.chunk(2, 1)]
        # The reference goes first, so that its memory is free again before the policy's activations pile up.
        stage.set_input_tensor(received[1])
        with as_reference(stage):
            reference = stage(**inputs)
        stage.set_input_tensor(received[0])
        policy = model(**inputs)
        if not stage.post_process:
            return torch.cat([policy, reference], 1), None
        # Token by token, since the two sums would cancel.
        gains = ((reference - policy) * batch.weights).flatten()
        rewards = self._by_sequence(gains, batch, sequences, stage)
        if self._kind == "ipo":  # It compares means.
            rewards = rewards / self._by_sequence(batch.weights.flatten(), batch, sequences, stage).clamp(min=1)
        return self._beta * rewards, functools.partial(
            self._report_pairs, host.table(values)[2], sequences // 2, stage.training
        )

    def _divisor(self, host: HostBatch) -> int:
        return len(host.lengths) // 2

    def _losses(self, margins: Tensor) -> Tensor:
        if self._kind == "hinge":
            return F.relu(1 - margins)
        if self._kind == "ipo":
            return ((margins - 0.5) / self._beta) ** 2
        return -F.logsigmoid(margins) * (1 - self._smoothing) - F.logsigmoid(-margins) * self._smoothing

    def _report_pairs(
        self, counted: Tensor, count: int, is_training: bool, rewards: Tensor
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        margins = (rewards[0::2] - rewards[1::2])[:count]
        losses = self._losses(margins)
        loss, _, of_tokens = self._report(counted, is_training, losses.sum())
        pairs = loss.new_full((), len(margins))
        sums = {"lm loss": losses.sum(), "rewards/accuracies": (margins > 0).sum(), "rewards/margins": margins.sum()}
        reported = {name: torch.stack([value.detach().float(), pairs]) for name, value in sums.items()}
        # Megatron sums the counts over the context-parallel ranks, which all have the same pairs.
        is_repeat = self._split().rank > 0 and self._config.calculate_per_token_loss
        return loss, pairs.int() * (not is_repeat), of_tokens | reported
