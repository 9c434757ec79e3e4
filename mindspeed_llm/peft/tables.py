"""Adapters on the embedding and the LM head: LoRA, or the rows of some tokens. None adds a collective to a pass."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor

from mindspeed_llm.layers.embedding import lookup
from mindspeed_llm.layers.head_update import HeadFactors, OwnRows
from mindspeed_llm.peft.settings import EMBED_TOKENS, AdapterSettings


class TableAdapter(torch.nn.Module):
    enabled = True

    def forward(self) -> list[Tensor]:
        """Must be called: Megatron waits for a sharded optimizer's weights in a forward hook."""
        return cast(list[Tensor], list(self._parameters.values()))

    def _add(self, name: str, zeros: Tensor, *, by_token: bool) -> None:
        parameter = torch.nn.Parameter(zeros)
        if by_token:
            tensor_parallel.set_tensor_model_parallel_attributes(parameter, True, 0, 1)
        else:  # Each rank has the gradient of its own part of the vocabulary.
            parameter.sum_gradients_across_tp_domain = True  # type: ignore[attr-defined]
        parameter.is_embedding_or_output_parameter = True  # type: ignore[attr-defined]
        self.register_parameter(name, parameter)


class TableLora(TableAdapter):
    """The embedding's A is kept as [token, rank], so that it is split and looked up as the embedding is."""

    def __init__(self, settings: AdapterSettings, table: str, weight: Tensor) -> None:
        super().__init__()
        (rank, self._scale), (tokens, width), self._dropout = settings.size_at(table), weight.shape, settings.dropout
        is_input = table == EMBED_TOKENS
        self._add(f"{table}_A", weight.new_zeros((tokens, rank) if is_input else (rank, width)), by_token=is_input)
        self._add(f"{table}_B", weight.new_zeros(width if is_input else tokens, rank), by_token=not is_input)

    def embedded(self, frozen: Tensor, ids: Tensor, padding_row: int | None) -> Tensor:
        if not self.enabled:
            return frozen
        down, up = self()
        return frozen.add(F.linear(lookup(ids, down, padding_row), up), alpha=self._scale)

    def head_factors(self) -> HeadFactors | None:
        if not self.enabled:
            return None
        down, up = self()
        return HeadFactors(down, up, self._scale, self._dropout if self.training else 0.0)


class TrainedRows(TableAdapter):
    """Every tensor-parallel rank holds all of them, and uses those in its part of the vocabulary."""

    rows: torch.nn.Parameter

    def __init__(self, tokens: Sequence[int], weight: Tensor, first_id: int) -> None:
        super().__init__()
        self._add("rows", weight.new_zeros(len(tokens), weight.size(1)), by_token=False)
        self._slot_of = {id - first_id: slot for slot, id in enumerate(tokens) if 0 <= id - first_id < len(weight)}
        own, slots = (torch.tensor(list(each), dtype=torch.long) for each in (self._slot_of, self._slot_of.values()))
        self._own, self._slots = OwnRows(list(self._slot_of), own.to(weight.device)), slots.to(weight.device)
        self._by_row = torch.full((len(weight),), -1).index_copy_(0, own, slots).to(weight.device)

    @torch.no_grad()
    def start_from(self, weight: Tensor, group: torch.distributed.ProcessGroup) -> None:
        self.rows.index_copy_(0, self._slots, weight.index_select(0, self._own.places))
        if group.size() > 1:
            torch.distributed.all_reduce(self.rows.data, group=group)

    def embedded(self, frozen: Tensor, ids: Tensor, padding_row: int | None) -> Tensor:
        if not self.enabled:
            return frozen
        (rows,), slots = self(), self._by_row[ids]
        padding_slot = None if padding_row is None else self._slot_of.get(padding_row)
        return torch.where((slots >= 0).unsqueeze(-1), lookup(slots.clamp(min=0), rows, padding_slot), frozen)

    def head_factors(self) -> HeadFactors | None:
        return HeadFactors(values=self()[0].index_select(0, self._slots), rows=self._own) if self.enabled else None
