"""The device's side of a batch: its slots in the KV cache, and a step that chooses a token for each."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.transformer import MegatronModule
from numpy.typing import NDArray
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.inference import sampling
from mindspeed_llm.inference.graphs import StepGraphs
from mindspeed_llm.inference.pipeline import Pipeline
from mindspeed_llm.inference.rows import Row
from mindspeed_llm.inference.sampling import Sampler
from mindspeed_llm.models.blocks.cache import CacheStep, KeyValueCache, Prefill

# The lines of a step's table. A token below 0 stands for the one that the slot's last step chose.
TOKEN, POSITION, FIRST_KEY = range(3)
LINES = FIRST_KEY + sampling.KEYS
_LEAST_ROWS, _LEAST_COLUMNS = 8, 128


def with_headroom(columns: int) -> int:
    """In proportion, so that growing a cache comes to a constant for each token."""
    return columns + max(_LEAST_COLUMNS, columns // 4)


def columns_for_graphs(columns: int) -> int:
    """Rounded up, so that the next call's longest prompt is likely to fit too."""
    return columns + -columns % _LEAST_COLUMNS


def _one_of_few(size: int, least: int) -> int:
    """A power of two, or one and a half times one."""
    return max(least, size + -size % (1 << max(0, size.bit_length() - 2)))


class Stepper:
    """With graphs, its cache has all its columns from the start. Without, it grows up to them."""

    def __init__(self, pipeline: Pipeline, slots: int, columns: int, graphs: StepGraphs | None) -> None:
        self._pipeline, self._graphs, self.cache = pipeline, graphs, KeyValueCache(slots)
        self.most_columns = columns if graphs is None else columns_for_graphs(columns)
        self.cache.grow_to(0 if graphs is None else self.most_columns)
        where = device.current().torch_device()
        self._table = torch.zeros(LINES * slots, dtype=torch.int64, device=where)
        self._chosen = torch.zeros(slots, dtype=torch.int64, device=where)
        self._seen: Tensor | None = None

    def rows_for(self, count: int, slots: int) -> int:
        """How many of a batch's slots a step computes, if that many are in use. Every stage agrees."""
        return count if self._graphs is None else min(slots, _one_of_few(count, _LEAST_ROWS))

    def seat(
        self, rows: Sequence[Row], prefill: Prefill, prompts: Sequence[int], slots: Sequence[int], *, is_last: bool
    ) -> None:
        self._reserve(max(row.position for row in rows) + 1)
        self.cache.seat(prefill, prompts, slots, is_last=is_last)
        if rows[0].rules.decoding.repetition_penalty != 1 and self._pipeline.chooses:
            if self._seen is None:
                width = self._pipeline.stages[-1].output_layer.vocab_size
                self._seen = self._chosen.new_zeros(self.cache.slots, width, dtype=torch.bool)
            self._seen.index_fill_(0, device.current().upload(torch.tensor(slots)), False)
            sampling.mark_seen(self._seen, slots, [row.ids for row in rows])

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int], columns: int) -> None:
        self.cache.copy_slots(sources, targets, columns)
        if self._seen is not None:
            taken, given = device.current().upload(torch.tensor([sources, targets]))
            self._seen[given] = self._seen[taken]

    def step(self, table: NDArray[np.int64], sampler: Sampler) -> Tensor | None:
        """From [line, row] on the host to the sampler's choices on the device, where this rank makes them."""
        pipeline, here, rows = self._pipeline, device.current(), table.shape[1]
        self._reserve(span := int(table[POSITION].max()) + 1)
        self._table[: table.size].copy_(here.upload(torch.from_numpy(table.ravel())))
        is_even = self._graphs is None and int(table[POSITION].min()) == span - 1
        if self._graphs is not None:
            is_free = here.skips_unseen_columns(pipeline.config.params_dtype)
            span = self.most_columns if is_free else min(self.most_columns, _one_of_few(span, _LEAST_COLUMNS))

        def run(stage: MegatronModule, received: Tensor | None) -> Tensor:
            compute = functools.partial(self._compute, stage, rows, span, is_even, sampler)
            if self._graphs is None:
                return compute(received)
            return self._graphs.run((id(self), id(stage), rows, span, sampler.without_host_settings), compute, received)

        choices = pipeline.through(run, rows)
        return choices if pipeline.chooses else None

    def _compute(
        self, stage: MegatronModule, rows: int, span: int, is_even: bool, sampler: Sampler, received: Tensor | None
    ) -> Tensor:
        pipeline, table, chosen = self._pipeline, self._table[: LINES * rows].view(LINES, rows), self._chosen[:rows]
        tokens, positions = torch.where(table[TOKEN] < 0, chosen, table[TOKEN]), table[POSITION]
        step = CacheStep(self.cache, positions, span, is_even=is_even)
        output = pipeline.step(stage, received, tokens, positions, step)
        if not (stage.post_process and pipeline.chooses):
            return output
        seen = None
        if sampler.penalises and self._seen is not None:
            seen = self._seen[:rows].scatter_(1, tokens[:, None], True)
        choices = sampler.choose(output, table[FIRST_KEY:].t(), seen)
        if pipeline.runs_ahead:
            agree(pipeline, choices)
            chosen.copy_(choices[0])
        return choices

    def _reserve(self, columns: int) -> None:
        if columns > self.cache.columns:
            self.cache.grow_to(min(self.most_columns, with_headroom(columns)))


def agree(pipeline: Pipeline, choices: Tensor) -> None:
    """Tensor ranks have equal logits, but nothing promises that their devices round alike."""
    if (group := pipeline.stages[-1].tp_group).size() > 1:
        dist.broadcast(choices, dist.get_global_rank(group, group.size() - 1), group)
