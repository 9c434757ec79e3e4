"""KTO's forward step."""

import contextlib
import functools
from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.datasets.utils import Split
from megatron.training import get_train_state
from torch import Tensor
from torch.nn import Module

from mindspeed_llm import device
from mindspeed_llm.data.micro_batches import Joining
from mindspeed_llm.data.samples import Samples
from mindspeed_llm.models.gpt import stage_of
from mindspeed_llm.objectives.kto import KtoOptions
from mindspeed_llm.objectives.preference_reference import ReferenceStep
from mindspeed_llm.objectives.preference_step import MicroBatch
from mindspeed_llm.training.batch import Side
from mindspeed_llm.training.loaders import Schedule, with_batches
from mindspeed_llm.training.reference import in_eval_mode
from mindspeed_llm.training.sample_step import Loss, Output
from mindspeed_llm.training.step import Report


class Mismatched:
    """Each sample's prompt with the reply of the one before it, the first's with the last's, cut to `length`."""

    def __init__(self, samples: Samples, numbers: np.ndarray, length: int) -> None:
        self._samples, spans, replies = samples, samples.spans[numbers, 0], cast(np.ndarray, samples.replies)[numbers]
        self._prompts = np.column_stack([spans[:, :2], replies[:, 0]])
        self._replies = np.roll(np.column_stack([spans[:, 0], replies]), 1, 0)
        given = self._prompts[:, 2] - self._prompts[:, 1]
        self._replies[:, 2] = np.minimum(self._replies[:, 2], self._replies[:, 1] + length - given)
        self.sizes: list[int] = (given + self._replies[:, 2] - self._replies[:, 1] - 1).tolist()

    def __getitem__(self, place: int) -> Side:
        parts = (self._samples.stretch(*spans[place]) for spans in (self._prompts, self._replies))
        ids, trained = map(np.concatenate, zip(*parts, strict=True))
        return ids, trained


class KtoStep(ReferenceStep):
    """Each sample's gradient depends on the whole step's KL, so a pass without gradients finds that first."""

    _validated: tuple[Split, int] | None = None

    @functools.cached_property
    def _own(self) -> KtoOptions:
        return KtoOptions.of(self._args)

    def _step(self, schedule: Schedule, options: dict[str, object]) -> list[Report]:
        if self._use == Split.train:
            self._prepare([self._samples], schedule, options)
            self._validated = None
        elif self._validated != (validation := (self._use, get_train_state().iteration)):
            self._prepare(self._sets(self._use), schedule, options)
            self._validated = validation
        return super()._step(schedule, options)

    def _prepare(self, sets: list[np.ndarray], schedule: Schedule, options: dict[str, object]) -> None:
        self._present = set(self._labels(np.concatenate(sets)).tolist())
        self._kls = [self._kl(each, schedule, options) for each in sets] if self._own.has_kl else None

    def _labels(self, samples: np.ndarray) -> np.ndarray:
        return cast(np.ndarray, self._data.rows[self._use].samples.labels)[samples]

    def _kl(self, samples: np.ndarray, schedule: Schedule, options: dict[str, object]) -> Tensor:
        """Known on the last stage."""
        pairs = Mismatched(self._data.rows[self._use].samples, samples, self._args.seq_length)
        total = torch.zeros((), device=device.current().torch_device())

        def forward(batches: Iterator[list[int]], model: Module) -> tuple[Tensor, None]:
            stage = stage_of(model)
            work = self._uploaded([pairs[place] for place in next(batches)], stage)
            policy, reference = self._both(model, work)
            if not stage.post_process:
                return torch.cat([policy, reference], 1), None
            return total.add_(((reference - policy) * work.batch.weights).sum()), None

        batches, models = self._planned(pairs.sizes), cast(list[Module], options["model"])
        with contextlib.ExitStack() as restoring, torch.no_grad():
            for model in models:
                restoring.enter_context(in_eval_mode(stage_of(model)))
            schedule(**with_batches(options, batches) | {"forward_step_func": forward, "forward_only": True})
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        if group.size() > 1 and stage_of(models[-1]).post_process:
            dist.all_reduce(total, group=group)
        return (total / max(1, len(samples))).clamp(min=0)

    def _planned(self, sizes: list[int]) -> list[list[int]]:
        """This rank's micro-batches, which are no larger than those of training."""
        args, config = self._args, self._config
        is_interleaved = config.virtual_pipeline_model_parallel_size is not None
        joining = self._joining or Joining(
            budget=args.micro_batch_size * args.seq_length,
            ranks=args.data_parallel_size,
            multiple=config.microbatch_group_size_per_vp_stage if is_interleaved else 1,
            in_lockstep=bool(args.num_experts),
        )
        padded = sizes if self._end_to_end else [args.seq_length] * len(sizes)
        return joining.plan(padded, sizes, parallel_state.get_data_parallel_rank())

    def _output(self, model: Module, work: MicroBatch) -> Output:
        stage = stage_of(model)
        output = self._log_ratios(model, work)
        return output, functools.partial(self._loss, work, stage.training) if stage.post_process else None

    def _loss(self, work: MicroBatch, is_training: bool, ratios: Tensor) -> Loss:
        own, labels = self._own, self._labels(work.samples)
        weights = np.where(labels, own.kto_desirable_weight, own.kto_undesirable_weight)
        desirable, weight = device.current().upload(torch.from_numpy(np.stack([labels, weights])).float())
        kl = None if self._kls is None else self._kls[self._set_of(work)]
        gains = own.kto_beta * (ratios if kl is None else ratios - kl)
        losses = weight * torch.sigmoid((1 - 2 * desirable) * gains)
        figures = {} if kl is None else {"kl": (kl * len(labels), len(labels))}
        for label, name, mask in ((True, "desirable", desirable), (False, "undesirable", 1 - desirable)):
            if label in self._present:  # A mean of none would be made up.
                figures[f"rewards/{name}"] = own.kto_beta * (ratios * mask).sum(), int((labels == label).sum())
        return self._mean_loss(work, is_training, losses, figures)
