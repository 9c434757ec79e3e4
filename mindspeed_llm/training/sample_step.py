"""The forward steps of fine-tuning: the loss on the answers, and DPO."""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core.datasets.utils import Split
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.data.samples import Rows
from mindspeed_llm.layers.attention import PackedLengths
from mindspeed_llm.layers.context.split import ContextSplit
from mindspeed_llm.layers.packed_lengths import set_actual_seq_len_list
from mindspeed_llm.layers.rotary import dynamic_rope_of
from mindspeed_llm.models.adapted import AdaptedGPTModel
from mindspeed_llm.models.gpt import stage_of
from mindspeed_llm.patches.head import fuses_loss
from mindspeed_llm.training.step import ForwardStep


@dataclass(frozen=True)
class Batch:
    """Tensors are [rows, tokens]. `owners` numbers the sequence that each token belongs to.

    `weights` cover the whole rows. The others are of this context-parallel rank's tokens.
    """

    tokens: Tensor
    labels: Tensor
    weights: Tensor
    positions: Tensor
    owners: Tensor
    sequences: int
    lengths: PackedLengths | None
    split: ContextSplit
    masks: list[Tensor] | None = None

    @classmethod
    def of(
        cls, sides: Sequence[tuple[np.ndarray, np.ndarray]], multiple: int, split: ContextSplit, *, end_to_end: bool
    ) -> "Batch":
        """End to end in one row, or for an attention that cannot keep them apart, a padded row each."""
        fields = [
            np.stack([ids[:-1], ids[1:], trained[1:], np.arange(len(ids) - 1), np.full(len(ids) - 1, number)])
            for number, (ids, trained) in enumerate(sides)
        ]
        sizes = [field.shape[1] for field in fields]
        # A rank that has no samples left still joins every collective.
        rows = [np.concatenate(fields, 1)] if end_to_end and fields else fields or [np.zeros((5, 0), dtype=np.int64)]
        width = max(1, *(row.shape[1] for row in rows))
        width += -width % multiple
        table = np.stack([np.pad(row, ((0, 0), (0, width - row.shape[1]))) for row in rows], 1)
        where = device.current().torch_device()
        whole = torch.from_numpy(table).to(where, non_blocking=True)
        tokens, labels, _, positions, owners = split.own(whole)
        lengths = None
        if end_to_end:
            lengths = PackedLengths.of([size for size in (*sizes, width - sum(sizes)) if size], where)
        return cls(tokens, labels, whole[2].float(), positions, owners, len(sides), lengths, split)

    def inputs(self) -> dict[str, Any]:
        return {
            "input_ids": self.tokens,
            "position_ids": self.positions,
            "attention_mask": self.masks,
            "labels": self.labels,
            "loss_mask": self.split.own(self.weights),
            "packed_seq_params": self.lengths,
        }


class SampleStep(ForwardStep):
    """Every rank reads the samples itself: all need the lengths, and the loader hands over only row numbers."""

    def __init__(self, run_config: Any, rows: Mapping[Split, Rows], *, end_to_end: bool, general_mask: bool) -> None:
        super().__init__(run_config, general_mask=general_mask)
        self._rows, self._end_to_end = rows, end_to_end

    def __call__(self, samples: Any, model: Any) -> tuple[Tensor, Any]:
        stage = stage_of(model)
        batch = self._next_samples(samples, stage)
        output = model(**batch.inputs(), output_processor=self._summed_loss if fuses_loss(stage) else None)
        return output, functools.partial(self._report, batch.weights, stage.training)

    def _next_samples(self, samples: Any, stage: Any) -> Batch:
        sides = [side for split, row in next(samples).tolist() for side in self._rows[Split(split)].sides(row)]
        batch = Batch.of(sides, self._length_multiple(), self._split(), end_to_end=self._end_to_end)
        set_actual_seq_len_list(batch.lengths and list(itertools.accumulate(batch.lengths.sizes)))
        if rope := dynamic_rope_of(stage):
            lengths = torch.tensor([len(ids) for ids, _ in sides] or [1]).to(batch.owners.device)
            rope.follow(batch.positions, lengths[batch.owners])
        if batch.split.ranks == 1 or batch.lengths is None:
            return batch
        positions = batch.positions[0]
        # Dynamic rope's table has a row for each token already.
        batch.lengths.take_angles_from(torch.arange(len(positions), device=positions.device) if rope else positions)
        if not self._general_mask:
            return batch
        documents = np.repeat(np.arange(len(batch.lengths.sizes)), batch.lengths.sizes)
        return replace(batch, masks=batch.split.document_masks(torch.from_numpy(documents).to(positions.device)[None]))


class PreferenceStep(SampleStep):
    """DPO, averaged over the pairs. The reference's activations travel down the pipeline beside the policy's."""

    def __init__(self, *args: Any, beta: float, smoothing: float, kind: str = "sigmoid", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._beta, self._smoothing, self._kind = beta, smoothing, kind

    def __call__(self, samples: Any, model: Any) -> tuple[Tensor, Any]:
        stage = stage_of(model)
        batch = self._next_samples(samples, stage)
        received: Sequence[Tensor | None] = [None, None]
        if not stage.pre_process:
            received = [half.contiguous() for half in stage.decoder.input_tensor.chunk(2, 1)]
        # The reference goes first, so that its memory is free again before the policy's activations pile up.
        stage.set_input_tensor(received[1])
        reference = self._reference(stage, batch)
        stage.set_input_tensor(received[0])
        policy = model(**batch.inputs())
        if not stage.post_process:
            return torch.cat([policy, reference], 1), None
        # Token by token, since the two sums would cancel.
        gains = ((reference - policy) * batch.split.own(batch.weights)).flatten()
        rewards = self._by_sequence(gains, batch, stage)
        if self._kind == "ipo":  # It compares means.
            rewards = rewards / self._by_sequence(batch.split.own(batch.weights).flatten(), batch, stage).clamp(min=1)
        return self._beta * rewards, functools.partial(self._report_pairs, batch, stage.training)

    @staticmethod
    def _by_sequence(values: Tensor, batch: Batch, stage: Any) -> Tensor:
        sums = values.new_zeros(max(2, batch.sequences)).index_add(0, batch.owners.flatten(), values)
        if batch.split.ranks == 1:
            return sums
        # Each rank goes on to the same loss, and takes its own tokens' part of the gradient.
        return reduce_from_tensor_model_parallel_region(sums, stage.pg_collection.cp)

    def _losses(self, margins: Tensor) -> Tensor:
        if self._kind == "hinge":
            return F.relu(1 - margins)
        if self._kind == "ipo":
            return ((margins - 0.5) / self._beta) ** 2
        return -F.logsigmoid(margins) * (1 - self._smoothing) - F.logsigmoid(-margins) * self._smoothing

    @torch.no_grad()
    def _reference(self, stage: Any, batch: Batch) -> Tensor:
        with contextlib.ExitStack() as restoring:
            restoring.callback(stage.train, stage.training)
            stage.eval()
            if isinstance(stage, AdaptedGPTModel):
                restoring.enter_context(stage.without_adapters())
                return stage(**batch.inputs())
            return torch.func.functional_call(stage, stage.reference_weights, (), batch.inputs())

    def _report_pairs(
        self, batch: Batch, is_training: bool, rewards: Tensor
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        margins = (rewards[0::2] - rewards[1::2])[: batch.sequences // 2]
        losses = self._losses(margins)
        loss, _, _ = self._report(batch.weights, is_training, losses.sum())
        pairs = loss.new_full((), len(margins))
        sums = {"lm loss": losses.sum(), "rewards/accuracies": (margins > 0).sum(), "rewards/margins": margins.sum()}
        reported = {name: torch.stack([value.detach().float(), pairs]) for name, value in sums.items()}
        # Megatron sums the counts over the context-parallel ranks, which all have the same pairs.
        is_repeat = batch.split.rank > 0 and self._config.calculate_per_token_loss
        return loss, pairs.int() * (not is_repeat), reported
