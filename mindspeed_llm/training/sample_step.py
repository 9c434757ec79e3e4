"""The forward step on samples, with the loss on their answers."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypedDict, cast

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.datasets.utils import Split
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region
from torch import Tensor
from torch.nn import Module

from mindspeed_llm import device
from mindspeed_llm.data.micro_batches import Joining
from mindspeed_llm.data.samples import BLANK_ROW
from mindspeed_llm.layers.head import SegmentedColumnParallelLinear
from mindspeed_llm.layers.packed_lengths import set_actual_seq_len_list
from mindspeed_llm.layers.rotary import EACH_ROW, dynamic_rope_of
from mindspeed_llm.models.gpt import stage_of
from mindspeed_llm.patches.head import fuses_loss
from mindspeed_llm.training.batch import Batch, GraphSizes, HostBatch, Side
from mindspeed_llm.training.graphs.replay import Pass
from mindspeed_llm.training.loaders import Schedule, draw, with_batches
from mindspeed_llm.training.providers import SampleData
from mindspeed_llm.training.router_losses import Contents
from mindspeed_llm.training.step import ForwardStep, Report

# A layer's matmuls take about 24 h^2 FLOPs a token, and causal attention 2 h a pair of tokens.
_TOKENS_PER_HIDDEN_UNIT = 12


type Loss = tuple[Tensor, Tensor, Report]
type Output = tuple[Tensor, Callable[[Tensor], Loss] | None]


class Layout(TypedDict):
    end_to_end: bool
    general_mask: bool
    joining: Joining | None
    rounding: GraphSizes | None


class SampleStep(ForwardStep):
    """Every rank reads the samples itself: all need the lengths, and the loader hands over only row numbers."""

    def __init__(
        self,
        run_config: Any,
        data: SampleData,
        *,
        end_to_end: bool,
        general_mask: bool,
        joining: Joining | None,
        rounding: GraphSizes | None,
    ) -> None:
        super().__init__(run_config, general_mask=general_mask)
        self._data, self._end_to_end, self._joining, self._rounding = data, end_to_end, joining, rounding

    def run_schedule(self, schedule: Schedule, **options: object) -> list[Report]:
        if self._joining is not None:
            options = with_batches(options, self._regrouped(draw(options)))
        return super().run_schedule(schedule, **options)

    def _rows_of_step(self, own: list[Tensor]) -> tuple[Split, int, np.ndarray]:
        """Those of all ranks, and where in the order they begin. This rank's micro-batches from Megatron tell."""
        (split, _, index), size, group = own[0][0].tolist(), own[0].size(0), parallel_state.get_data_parallel_group()
        first = index - group.rank() * size
        rows = self._data.orders[Split(split)].rows(first, len(own) * size * group.size())
        return Split(split), first, rows[rows != BLANK_ROW]

    def _regrouped(self, own: list[Tensor]) -> list[np.ndarray]:
        split, _, rows = self._rows_of_step(own)
        table, numbers = self._data.rows[split], np.stack([np.full_like(rows, split.value), rows], 1)
        batches = self._dealt(split, rows, table.sizes[rows], table.attention_sizes[rows])
        return [numbers[batch] for batch in batches]

    def _dealt(self, split: Split, rows: np.ndarray, sizes: np.ndarray, attention_sizes: np.ndarray) -> list[list[int]]:
        """This rank's micro-batches, as indices into `rows`. Held-out sets stay apart."""
        costs = sizes + attention_sizes / (_TOKENS_PER_HIDDEN_UNIT * self._config.hidden_size)
        sets, rank = self._data.sets.get(split), parallel_state.get_data_parallel_rank()
        owners = sets.owners(rows).tolist() if sets else None
        batches = cast(Joining, self._joining).plan(sizes.tolist(), costs.tolist(), rank, owners)
        if sets:
            self.set_losses.expect([rows[batch[0]] if batch else BLANK_ROW for batch in batches])
        return batches

    def __call__(self, samples: Any, model: Any) -> tuple[Tensor, Any]:
        stage = stage_of(model)
        host = self._laid_out(self._next_sides(samples), stage)
        work = self._sample_pass(model, host)
        return self._run_pass(stage, work, host.table(work.inputs))

    def _owners(self, table: Tensor) -> Tensor:
        return (table[3] == 0).cumsum(1)  # Each token of padding is then alone.

    def trial_pass(self, model: Module, seed: int) -> Pass:
        sizes, random = cast(GraphSizes, self._rounding), np.random.default_rng(seed)
        count = min(sizes.most_tokens, -(-sizes.most_tokens // sizes.longest_sample) + 1)
        lengths = np.array([len(part) for part in np.array_split(range(sizes.most_tokens), count)])
        shift = seed * min(sizes.longest_sample - lengths[0], lengths[-1] - 1) // 2
        lengths[0] += shift
        lengths[-1] -= shift
        sides = [(random.integers(self._vocab_size or 2, size=size + 1), np.ones(size + 1, bool)) for size in lengths]
        return self._sample_pass(model, self._laid_out(sides, stage_of(model)))

    def _contents(self, drawn: object, stage: GPTModel) -> Contents:
        host = self._laid_out(self._next_sides(iter([cast(Tensor, drawn)])), stage)
        return Contents(host.owners(), self._divisor(host))

    def _divisor(self, host: HostBatch) -> int:
        """The count that the micro-batch's loss function will give Megatron."""
        return int(host.table(host.values)[2].sum())

    def stop_rounding(self) -> None:
        self._rounding = None

    def _next_sides(self, samples: Iterator[Tensor | np.ndarray]) -> list[Side]:
        return [side for split, row, *_ in next(samples).tolist() for side in self._data.rows[Split(split)].sides(row)]

    def _laid_out(self, sides: Sequence[Side], stage: GPTModel) -> HostBatch:
        rounding = self._rounding if stage.training else None
        return HostBatch.of(sides, self._length_multiple(), self._split(), rounding, end_to_end=self._end_to_end)

    def _sample_pass(self, model: Module, host: HostBatch) -> Pass:
        def compute(inputs: Tensor, *, for_graph: bool = False) -> Tensor:
            stage = stage_of(model)
            batch = self._unpacked(host, inputs, stage, for_graph=for_graph)
            return model(**batch.inputs(), output_processor=self._summed_loss if fuses_loss(stage) else None)

        shape, longest = host.shape, max(self._rounding.bounds) if self._rounding else None
        return Pass(device.current().upload(host.values), compute, shape, (shape.width, shape.rows), longest)

    def _unpacked(self, host: HostBatch, values: Tensor, stage: GPTModel, *, for_graph: bool = False) -> Batch:
        split, upload = self._split(), device.current().upload
        batch = host.unpack(values, split, self._rounding.bounds if self._rounding and for_graph else None)
        set_actual_seq_len_list(None if for_graph else list(itertools.accumulate(host.sizes)) or None)
        if rope := dynamic_rope_of(stage):
            rope.follow(batch.positions, upload(torch.tensor(host.lengths or [1]))[batch.owners])
        if batch.lengths is None:
            return batch
        is_one_sequence = split.ranks == 1 and host.shape.edges == 2
        batch.lengths.take_angles_from(EACH_ROW if rope or is_one_sequence else batch.positions[0])
        if split.ranks == 1 or not self._general_mask:
            return batch
        documents = np.repeat(np.arange(len(host.sizes)), host.sizes)
        return replace(batch, masks=split.document_masks(upload(torch.from_numpy(documents))[None]))

    @staticmethod
    def _token_losses(
        *,
        hidden_states: Tensor,
        output_layer: SegmentedColumnParallelLinear,
        output_weight: Tensor | None,
        labels: Tensor,
        context: Tensor,
        **_: object,
    ) -> Tensor:
        """The `output_processor` that gives each token's cross-entropy, for a stage that `fuses_loss`."""
        return output_layer.token_losses(hidden_states, labels.t(), output_weight, rows=context).t().contiguous()

    def _by_sequence(self, values: Tensor, batch: Batch, sequences: int, stage: GPTModel) -> Tensor:
        """Sums `values`, one for each of this rank's tokens, over each whole sequence. There are at least two sums."""
        sums = values.new_zeros(max(2, sequences), *values.shape[1:]).index_add(0, batch.owners.flatten(), values)
        if self._split().ranks == 1:
            return sums
        # Each rank goes on to the same loss, and takes its own tokens' part of the gradient.
        return reduce_from_tensor_model_parallel_region(sums, stage.pg_collection.cp)
