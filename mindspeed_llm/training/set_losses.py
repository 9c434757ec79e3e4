"""Each held-out set's own figures, from the one pass that scores them all."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.datasets.utils import Split
from megatron.training.callbacks import Callback, CallbackContext
from torch import Tensor

from mindspeed_llm.data.parts import BLANK, Parts


def key_of(figure: str, name: str) -> str:
    """In Megatron's dict of losses."""
    return f"{figure} of {name}"


def names_in(losses: Mapping[str, Tensor]) -> list[str]:
    prefix = key_of("lm loss", "")
    return [key.removeprefix(prefix) for key in losses if key.startswith(prefix)]


class SetLosses(Callback):
    """Adds them to the losses that later callbacks see, for one all-reduce and one copy to the host.

    A micro-batch has rows of one set only, so an objective need know nothing of sets.

    Args:
        sets: The data provider's, which may fill them in until the first validation.
    """

    def __init__(self, sets: Mapping[Split, Parts], micro_batch_size: int) -> None:
        self._all_sets, self._micro_batch_size = sets, micro_batch_size
        self._begin(None)

    def _begin(self, sets: Parts | None) -> None:
        self._sets, self._done = sets, 0
        self._first_rows = sets.padded(self._micro_batch_size)[:: self._micro_batch_size] if sets else np.empty(0, int)
        self._regrouped: Sequence[int] | None = None
        self._figures: list[str] = []
        self._sums: Tensor | None = None  # [set, figure, (sum, count)]

    def expect(self, first_rows: Sequence[int]) -> None:
        """Of the next micro-batches, if they are not the ones that Megatron's loader made."""
        self._regrouped = first_rows

    def add(self, reports: Sequence[Mapping[str, Tensor]]) -> None:
        """One batch's, in order. Only the last pipeline stage has any."""
        if self._sets is None or not reports:
            return
        rows = self._drawn(len(reports)) if self._regrouped is None else self._regrouped
        self._figures = list(reports[0])
        pairs = torch.stack([report[figure] for report in reports for figure in self._figures]).view(len(rows), -1, 2)
        if self._sums is None:
            self._sums = pairs.new_zeros(len(self._sets.names), *pairs.shape[1:])
        for row, owner, own in zip(rows, self._sets.owners(np.array(rows)).tolist(), pairs, strict=True):
            if row != BLANK:
                self._sums[owner].add_(own)

    def _drawn(self, count: int) -> list[int]:
        """Megatron deals the micro-batches out to the data-parallel ranks in turn."""
        ranks, rank = parallel_state.get_data_parallel_world_size(), parallel_state.get_data_parallel_rank()
        rows = self._first_rows[self._done + rank :: ranks][:count].tolist()
        self._done += count * ranks
        return rows + [BLANK] * (count - len(rows))

    def on_eval_start(self, context: CallbackContext) -> None:
        self._begin(self._all_sets.get(Split.valid))

    def on_test_start(self, context: CallbackContext) -> None:
        self._begin(self._all_sets.get(Split.test))

    def on_eval_end(self, context: CallbackContext) -> None:
        if self._sets is not None and self._sums is not None:
            dist.all_reduce(self._sums, group=parallel_state.get_data_parallel_group(with_context_parallel=True))
            for name, pairs in zip(self._sets.names, self._sums.cpu(), strict=True):
                for figure, (total, count) in zip(self._figures, pairs, strict=True):
                    if count:
                        context.total_loss_dict[key_of(figure, name)] = total / count
        self._begin(None)

    on_test_end = on_eval_end
