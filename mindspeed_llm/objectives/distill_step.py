"""Distillation's forward step."""

import collections
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Unpack, cast

import torch
from megatron.training.config import PretrainConfigContainer
from torch import Tensor
from torch.nn import Module

from mindspeed_llm import device
from mindspeed_llm.layers.fused_divergence import Divergence
from mindspeed_llm.layers.head import SegmentedColumnParallelLinear
from mindspeed_llm.models.gpt import stage_of
from mindspeed_llm.training.batch import HostBatch
from mindspeed_llm.training.loaders import Schedule, draw, with_batches
from mindspeed_llm.training.providers import SampleData
from mindspeed_llm.training.rollout_step import RolloutStep
from mindspeed_llm.training.sample_step import Layout, Output, SampleStep
from mindspeed_llm.training.step import Report
from mindspeed_llm.training.teacher import Teacher


class DistillStep(SampleStep):
    """The divergence from the teacher, averaged over the trained tokens.

    The teacher runs just before the student. In a pipeline it runs the whole step first, since its states have another
    width than those that Megatron sends, and the last stage keeps those of the trained tokens.
    """

    def __init__(
        self,
        run_config: PretrainConfigContainer,
        data: SampleData,
        *,
        teacher: Teacher,
        beta: float,
        temperature: float,
        **layout: Unpack[Layout],
    ) -> None:
        super().__init__(run_config, data, **layout)
        self._teacher, self._kind = teacher, Divergence(beta, temperature, teacher.entries)
        if self._joining and teacher.config.transformer.num_moe_experts:  # Replicas may meet at its experts.
            self._joining = replace(self._joining, in_lockstep=True)
        self._is_pipeline = self._config.pipeline_model_parallel_size > 1
        self._ahead: collections.deque[Tensor | None] = collections.deque()

    def run_schedule(self, schedule: Schedule, **options: object) -> list[Report]:
        if self._is_pipeline:
            schedule = functools.partial(self._after_the_teacher, schedule)
        return super().run_schedule(schedule, **options)

    def _after_the_teacher(self, schedule: Schedule, **options: object) -> list[Report]:
        drawn = draw(options)
        stage, batches = stage_of(cast(list[Module], options["model"])[0]), iter(drawn)
        hosts = (self._laid_out(self._next_sides(batches), stage) for _ in drawn)
        self._ahead = collections.deque(self._teach(host, device.current().upload(host.values)) for host in hosts)
        self._teacher.finish_sending()
        return schedule(**with_batches(options, drawn))

    def _teach(self, host: HostBatch, values: Tensor) -> Tensor | None:
        return self._teacher.final_states(self._unpacked(host, values, self._teacher.stage))

    def __call__(self, samples: object, model: Module) -> Output:
        stage = stage_of(model)
        host = self._laid_out(self._next_sides(cast(Iterator[Tensor], samples)), stage)
        values = device.current().upload(host.values)
        if not stage.post_process:
            return model(**self._unpacked(host, values, stage).inputs()), None
        states = self._ahead.popleft() if self._is_pipeline else self._teach(host, values)
        teacher, entropies = self._teacher.logits_of(cast(Tensor, states)), list[Tensor]()

        def divergence(
            *,
            hidden_states: Tensor,
            output_layer: SegmentedColumnParallelLinear,
            output_weight: Tensor | None,
            context: Tensor,
            **_: object,
        ) -> Tensor:
            scale = self._backward_scale(torch.empty(0, device=values.device))
            loss, entropy = output_layer.divergence(
                hidden_states, teacher, self._kind, output_weight, scale, rows=context
            )
            entropies.append(entropy)
            return loss

        loss = model(**self._unpacked(host, values, stage).inputs(), output_processor=divergence)
        entropy = torch.stack([entropies[0], loss.new_full((), host.shape.head_rows)])
        return loss, functools.partial(self._report_with, entropy, host.table(values)[2], stage.training)

    def _report_with(
        self, entropy: Tensor, counted: Tensor, is_training: bool, output: Tensor
    ) -> tuple[Tensor, Tensor, Report]:
        loss, tokens, report = self._report(counted, is_training, output)
        return loss, tokens, report | {"entropy": entropy}


class OnPolicyStep(DistillStep, RolloutStep):
    """The same loss, on one answer that the student has just sampled for each prompt."""
