"""Handing a checked job to Megatron's `pretrain()`."""

import functools
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from megatron.core.enums import ModelType
from megatron.training import pretrain as megatron_pretrain
from megatron.training.argument_utils import gpt_data_config_from_args, pretrain_cfg_container_from_args
from megatron.training.callbacks import Callback
from megatron.training.global_vars import set_args, set_run_config

from mindspeed_llm.data.datasets import RecordWindows
from mindspeed_llm.hf.loading import load_weights
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.models.gpt import model_config
from mindspeed_llm.training.callbacks import FusedAdam, ValidationSchedule
from mindspeed_llm.training.checkpoints import RunRecord
from mindspeed_llm.training.metrics import EvaluationResult, TrainingMetrics
from mindspeed_llm.training.providers import EvaluationData, TrainingData
from mindspeed_llm.training.step import ForwardStep


@dataclass(frozen=True)
class Job:
    args: Namespace
    run_config: Any

    @classmethod
    def configure(cls, args: Namespace, weights: HfModel | None, record: RunRecord) -> "Job":
        """Build and validate Megatron's config from its validated arguments. Starts nothing."""
        model = model_config(args)
        model.extra_checkpoint_metadata = record.as_metadata()
        if weights is not None:
            model.pre_wrap_hooks.append(functools.partial(load_weights, weights))
        run_config = pretrain_cfg_container_from_args(args, model, data_cfg=gpt_data_config_from_args(args))
        run_config.validate()
        return cls(args, run_config)

    def train(self, held_out_samples: float | None) -> None:
        step, data = ForwardStep(self.run_config), TrainingData(self.run_config, held_out_samples)
        metrics = TrainingMetrics(step, self.run_config, self.args.metrics_file)
        schedule = ValidationSchedule(data, step, [metrics], at_start=self.args.eval_at_start)
        self._run(data, step, [FusedAdam(self.args.fast_path), schedule, metrics])

    def evaluate(self, windows: RecordWindows) -> None:
        # Each batch is cut to its longest record, so pipeline stages must tell each other its length.
        self.run_config.model.transformer.variable_seq_lengths = True
        result = EvaluationResult(windows.predicted_tokens, self.run_config, self.args.metrics_file)
        self._run(EvaluationData(self.run_config, windows), ForwardStep(self.run_config), [result])

    def _run(self, data: Any, step: ForwardStep, callbacks: list[Callback]) -> None:
        set_args(self.args)
        set_run_config(self.run_config)
        # A lone process needs no launcher and no port.
        store = dist.HashStore() if self.args.world_size == 1 else None
        megatron_pretrain(self.run_config, data, ModelType.encoder_or_decoder, step, store=store, callbacks=callbacks)
