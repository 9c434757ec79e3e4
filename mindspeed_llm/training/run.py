"""Handing a checked job to Megatron's `pretrain()`."""

import collections
import contextlib
import functools
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron.core import parallel_state, tensor_parallel
from megatron.core.datasets.utils import Split
from megatron.core.enums import ModelType
from megatron.training import pretrain as megatron_pretrain
from megatron.training.argument_utils import gpt_data_config_from_args, pretrain_cfg_container_from_args
from megatron.training.callbacks import Callback
from megatron.training.global_vars import set_args, set_run_config

from mindspeed_llm.checkpoint import state
from mindspeed_llm.checkpoint.record import RunRecord
from mindspeed_llm.checkpoint.saving import Saver
from mindspeed_llm.checkpoint.sources import Weights
from mindspeed_llm.data.datasets import RecordWindows
from mindspeed_llm.data.micro_batches import Joining
from mindspeed_llm.data.parts import Parts
from mindspeed_llm.data.samples import Rows
from mindspeed_llm.models.gpt import model_config, uses_flash_attention
from mindspeed_llm.patches import master_weights
from mindspeed_llm.training import lean_layers
from mindspeed_llm.training.batch import GraphSizes
from mindspeed_llm.training.callbacks import FusedAdam, NoPlaceholders, SaveBase, ValidationSchedule
from mindspeed_llm.training.fsdp import PlainCheckpoints
from mindspeed_llm.training.graphs.stream import SideStream
from mindspeed_llm.training.graphs.trial import GraphTrial
from mindspeed_llm.training.guards import FiniteSteps
from mindspeed_llm.training.listeners import RecordListener, listening
from mindspeed_llm.training.metrics import EvaluationResult, TrainingMetrics
from mindspeed_llm.training.optimizer import groups
from mindspeed_llm.training.optimizer.one_pass import OnePassAdam
from mindspeed_llm.training.optimizer.zeroing import LazyZeroing
from mindspeed_llm.training.providers import EvaluationData, SampleData, TrainingData
from mindspeed_llm.training.sampler import Sampler
from mindspeed_llm.training.set_losses import SetLosses
from mindspeed_llm.training.step import ForwardStep


@dataclass(frozen=True)
class Job:
    """`forward_step` and `reported` are the objective's. `last_callbacks` see what all others have done.

    `continued` is the checkpoint that the run goes on from, and `is_own_run` says that it is in `--save`.
    """

    args: Namespace
    run_config: Any
    after_validation: Sequence[Callback]
    store: Any
    sharding: Sequence[Callback]
    forward_step: Callable[..., ForwardStep] = ForwardStep
    reported: Mapping[str, str] = field(default_factory=dict)
    extra_samples: int = 0
    saver: Saver | None = None
    more_callbacks: Sequence[Callback] = ()
    last_callbacks: Sequence[Callback] = ()
    reference: Callback | None = None  # Sets up the objective's, in training and in evaluation.
    sampler: Sampler | None = None  # For an objective that reads prompts.
    continued: Path | None = None
    is_own_run: bool = False

    @classmethod
    def configure(
        cls, args: Namespace, weights: Weights, record: RunRecord, after_validation: Sequence[Callback], store: Any
    ) -> "Job":
        """Build and validate Megatron's config from its validated arguments. Starts nothing."""
        model = model_config(args, weights.adapter)
        model.extra_checkpoint_metadata = record.as_metadata()
        model.pre_wrap_hooks += [weights.install, functools.partial(_seed_by_context_rank, args.seed)]
        model.pre_wrap_hooks.append(lean_layers.install)
        model.pre_wrap_hooks.append(functools.partial(groups.mark, args))
        sharding = [PlainCheckpoints()] if args.use_torch_fsdp2 or args.use_megatron_fsdp else []
        model.pre_wrap_hooks += [each.note_places for each in sharding]
        run_config = pretrain_cfg_container_from_args(args, model, data_cfg=gpt_data_config_from_args(args))
        run_config.validate()
        return cls(args, run_config, after_validation, store, sharding)

    def train_on_text(self, held_out_samples: float | None, sets: Mapping[Split, Parts] | None = None) -> None:
        step = self.forward_step(self.run_config, general_mask=self.args.attention_mask_type == "general")
        self._train(TrainingData(self.run_config, held_out_samples, self.extra_samples, sets), step)

    def train_on_samples(self, rows: Mapping[Split, Rows]) -> None:
        self._let_lengths_vary()
        order = {"shuffles": not self.args.no_shuffle, "tops_up": self.args.padded_samples}
        data = SampleData(self.run_config, rows, **order)
        self._train(data, self._sample_step(data))

    def evaluate_text(self, windows: RecordWindows) -> None:
        step = self.forward_step(self.run_config)
        self._evaluate(EvaluationData(self.run_config, windows), step, windows.predicted_tokens)

    def evaluate_samples(self, rows: Mapping[Split, Rows]) -> None:
        data = SampleData(self.run_config, rows)
        count = rows[Split.valid].samples.trained_tokens()  # A prompt has one.
        self._evaluate(data, self._sample_step(data), count, "prompts" if self.sampler else "tokens")

    def _sample_step(self, data: SampleData) -> ForwardStep:
        args = self.args
        most_tokens = max(args.micro_batch_size * args.seq_length, args.micro_batch_tokens or 0)
        options: dict[str, Any] = {
            "end_to_end": uses_flash_attention(args),
            "general_mask": args.attention_mask_type == "general",
            "joining": self._joining(),
            "rounding": GraphSizes(most_tokens, args.seq_length) if args.device_graphs == "on" else None,
        }
        return self.forward_step(
            self.run_config, data, **options, **({"sampler": self.sampler} if self.sampler else {})
        )

    def _joining(self) -> Joining | None:
        args, config = self.args, self.run_config.model.transformer
        if args.micro_batch_tokens is None and self.sampler is None:
            return None
        # Sampled answers are always dealt out by us. Where they may not be joined, each has a pass of its own.
        budget = args.micro_batch_tokens or args.seq_length * args.micro_batch_size * (args.micro_batch_size > 1)
        is_interleaved = config.virtual_pipeline_model_parallel_size is not None
        return Joining(
            budget=budget,
            ranks=args.data_parallel_size,
            stages=args.pipeline_model_parallel_size,
            multiple=config.microbatch_group_size_per_vp_stage if is_interleaved else 1,
            in_lockstep=bool(args.num_experts or self.sharding),
        )

    def _let_lengths_vary(self) -> None:
        # Each batch is only as long as it needs to be, so pipeline stages must tell each other its shape.
        self.run_config.model.transformer.variable_seq_lengths = True

    def _train(self, data: TrainingData | SampleData, step: ForwardStep) -> None:
        metrics = TrainingMetrics(step.readback, self.run_config, self.args.metrics_file, self._reported_by(step))
        listeners = [self._set_losses(data, step), metrics, *self.after_validation, *self.last_callbacks]
        schedule = ValidationSchedule(data, step, listeners, at_start=self.args.eval_at_start)
        adapter = self.run_config.model.transformer.adapter
        saving = [SaveBase()] if self.args.qlora_save_dequantize and adapter and adapter.quantization else []
        adam = OnePassAdam(self.run_config, step.readback)
        is_lean = self.args.reuse_fp32_param or self.args.swap_optimizer
        callbacks = [
            step.readback,
            *self.sharding,
            *self.more_callbacks,
            FusedAdam(self.args.fast_path),
            FiniteSteps(),
            NoPlaceholders(),
            *([adam, LazyZeroing()] if self.args.fast_path else []),
            *([GraphTrial(step)] if self.args.device_graphs == "on" else []),
            *saving,
            schedule,
            *listeners,
        ]
        with master_weights.kept_by(adam.keep_state) if is_lean else contextlib.nullcontext():
            self._run(data, step, callbacks)

    def _evaluate(self, data: Any, step: ForwardStep, count: int, unit: str = "tokens") -> None:
        self._let_lengths_vary()
        result = EvaluationResult(count, self.run_config, self.args.metrics_file, self._reported_by(step), unit)
        self._run(data, step, [self._set_losses(data, step), result])

    def _reported_by(self, step: ForwardStep) -> Mapping[str, str]:
        return collections.ChainMap(step.more_metrics, dict(self.reported))

    def _set_losses(self, data: TrainingData | SampleData | EvaluationData, step: ForwardStep) -> SetLosses:
        step.set_losses = SetLosses(data.sets, self.run_config.validation.eval_micro_batch_size)
        return step.set_losses

    def _saving(self, stateful: Sequence[state.Stateful]) -> contextlib.AbstractContextManager[None]:
        return self.saver.in_charge(stateful) if self.saver else contextlib.nullcontext()

    def _run(self, data: Any, step: ForwardStep, callbacks: list[Callback]) -> None:
        set_args(self.args)
        set_run_config(self.run_config)
        callbacks = [self.reference, *callbacks] if self.reference else callbacks
        callbacks = [*callbacks, self.saver] if self.saver else callbacks
        stateful = [each for each in (step, *callbacks) if isinstance(each, state.Stateful)]
        if self.continued:
            state.restore(stateful, self.continued, is_own_run=self.is_own_run)
        with contextlib.ExitStack() as hearing, contextlib.ExitStack() as restoring, self._saving(stateful):
            for each in callbacks:
                if isinstance(each, RecordListener):
                    hearing.enter_context(listening(each))
            if self.args.device_graphs == "on":
                callbacks = [SideStream(restoring), *callbacks]
            megatron_pretrain(
                self.run_config,
                data,
                ModelType.encoder_or_decoder,
                step,
                store=self.store,
                callbacks=callbacks,
                suppress_microbatch_rampup_handling=True,  # Or it would exit at each change of a scheduled batch size.
            )


def _seed_by_context_rank(seed: int, stages: list[Any]) -> list[Any]:
    """Once the weights are drawn. Otherwise each part of a sequence would get the same dropout."""
    if rank := parallel_state.get_context_parallel_rank():
        stage = parallel_state.get_pipeline_model_parallel_rank()
        tensor_parallel.model_parallel_cuda_manual_seed(seed + 100 * stage + 1_000_003 * rank)
    return stages
