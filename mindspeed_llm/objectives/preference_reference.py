"""The forward steps that compare the policy with a reference."""

import functools
import hashlib
from collections.abc import Sequence

import torch
from megatron.core.datasets.utils import Split
from torch import Tensor
from torch.nn import Module

from mindspeed_llm import console, device
from mindspeed_llm.checkpoint.state import State, Stateful, StoredState
from mindspeed_llm.models.gpt import stage_of
from mindspeed_llm.objectives.preference_scores import ReferenceScores, in_two_parts
from mindspeed_llm.objectives.preference_step import MicroBatch, PreferenceStep
from mindspeed_llm.training import coupling
from mindspeed_llm.training.loaders import Schedule
from mindspeed_llm.training.reference import as_reference
from mindspeed_llm.training.step import Report


class ReferenceStep(PreferenceStep, Stateful):
    """A step in which the reference has scored all samples before runs without it."""

    state_name = "reference_scores"
    _is_known = False

    @functools.cached_property
    def _scores(self) -> dict[Split, ReferenceScores]:
        args = self._args
        # A step that Megatron runs again must do as it did.
        varies = args.fp8 or any(coupling.of_routing(args).values()) or args.rerun_mode != "disabled"
        if varies or args.skip_train or not args.fast_path:
            return {}
        return {split: ReferenceScores(len(rows.samples), self._sides) for split, rows in self._data.rows.items()}

    def _step(self, schedule: Schedule, options: dict[str, object]) -> list[Report]:
        scores = self._scores.get(self._use)
        self._is_known = scores is not None and scores.has(self._samples)
        reports = super()._step(schedule, options)
        if scores is not None and not self._is_known:
            scores.share(self._samples)
        return reports

    def _log_ratios(self, model: Module, work: MicroBatch) -> Tensor:
        """On the last stage, each answer's log-probability less the reference's. On others, what to send on."""
        stage, weights = stage_of(model), work.batch.weights
        if self._is_known:
            policy = self._forward(model, work)
            if not stage.post_process:
                return policy
            sums = self._sums(in_two_parts(policy * weights), work, stage)
            return (self._scores[self._use].of(work.samples) - sums).sum(1)
        policy, reference = self._both(model, work)
        if not stage.post_process:
            return torch.cat([policy, reference], 1)
        if scores := self._scores.get(self._use):
            scores.add(work.samples, self._sums(in_two_parts(reference * weights), work, stage))
        # Token by token, since the two sums would cancel.
        return self._sums((reference - policy) * weights, work, stage)

    def _both(self, model: Module, work: MicroBatch) -> tuple[Tensor, Tensor]:
        """The reference's activations travel down the pipeline beside the policy's."""
        stage = stage_of(model)
        received: Sequence[Tensor | None] = [None, None]
        if not stage.pre_process:
            received = [half.contiguous() for half in stage.decoder.input_tensor.chunk(2, 1)]
        # The reference goes first, so that its memory is free again before the policy's activations pile up.
        stage.set_input_tensor(received[1])
        with as_reference(stage):
            reference = self._forward(stage, work)
        stage.set_input_tensor(received[0])
        return self._forward(model, work), reference

    @functools.cached_property
    def _keys(self) -> dict[str, str]:
        """For each split, a digest of what a resumed run may change and the scores depend on."""
        args, adapter = self._args, self._config.adapter
        precision = [args.bf16, args.fp16, args.fp32_residual_connection, args.moe_router_dtype]
        model = [device.current().name, *precision, args.dpo_reference, adapter and adapter.quantization]
        return {
            split.name: hashlib.sha256(
                repr(model).encode() + self._data.rows[split].samples.spans.tobytes()
            ).hexdigest()
            for split in self._scores
        }

    def state_to_save(self) -> State:
        own = self._scores if console.is_speaker() else {}  # The last rank is on the last stage.
        return State(self._keys, {split.name: scores.state() for split, scores in own.items()})

    def restore_state(self, stored: StoredState) -> None:
        for split, scores in self._scores.items():
            if stored.values.get(split.name) == self._keys[split.name]:
                scores.restore(stored.part(split.name))
