"""Core attention for a context-parallel rank."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor

from mindspeed_llm.device.attention_rule import AttentionRule
from mindspeed_llm.layers.attention import FlashAttention, PackedLengths, attend, attend_packed
from mindspeed_llm.layers.context.ring import RingAttention
from mindspeed_llm.layers.context.split import ContextSplit, Documents, RingSchedule
from mindspeed_llm.layers.context.ulysses import to_own_heads, to_own_tokens


class ContextParallelAttention(FlashAttention):
    """The config's `cp_comm_type` chooses the ring (p2p), Ulysses (a2a), or a ring of Ulysses groups (a2a+p2p)."""

    spans_ranks = True

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self._group = self._head_group = parallel_state.get_context_parallel_group()
        self._split = split = ContextSplit.of(config, self._group.rank())
        if 1 < split.head_ranks < split.ranks:
            self._head_group = parallel_state.get_hierarchical_context_parallel_groups()[0]
        if self.slopes is not None:
            self.slopes = self.slopes.chunk(split.head_ranks)[split.rank % split.head_ranks]

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """The mask is None, `Documents`, or a list with a [batch, 1, queries, keys] block for each place in the ring.

        Packed lengths are those of the whole row, of which this rank has its two chunks.
        """
        if getattr(packed_seq_params, "cache", None) is not None:  # While generating, each rank has its own rows.
            return super().forward(query, key, value, None, attn_mask_type, attention_bias, packed_seq_params, sinks)
        is_packed, split = packed_seq_params is not None, self._split
        if attention_bias is not None or isinstance(attention_mask, Tensor):
            raise NotImplementedError("context parallelism takes no bias, and a mask only as a list of blocks")
        if is_packed and not isinstance(packed_seq_params, PackedLengths):
            raise NotImplementedError("context parallelism splits the whole row, not each packed sequence")
        if is_packed:
            query, key, value = (tensor.unsqueeze(1) for tensor in (query, key, value))
            attention_mask = attention_mask or Documents([packed_seq_params.sizes])
        documents, masks = (attention_mask, ()) if isinstance(attention_mask, Documents) else (None, attention_mask)
        causal = not masks and (attn_mask_type or self.attn_mask_type) == AttnMaskType.causal
        sinks = None if sinks is None else sinks.chunk(split.head_ranks)[split.rank % split.head_ranks]
        rule = self.rule(query.size(3), causal=causal, sinks=sinks)
        schedule = RingSchedule(split, len(query) * split.ranks, rule, documents, masks or ())
        pairs = torch.cat([key, value], 3)
        if split.head_ranks > 1:
            query, pairs = (to_own_heads(tensor, self._head_group) for tensor in (query, pairs))
        with self.dropout_stream(rule):
            if split.places > 1:
                output = RingAttention.apply(query.contiguous(), pairs, rule.sinks, schedule, self._group)
            else:
                output = _attend_whole([query, *pairs.tensor_split([query.size(3)], 3)], rule, documents, masks)
        if split.head_ranks > 1:
            output = to_own_tokens(output, self._head_group)
        return output.flatten(1 if is_packed else 2).contiguous()


def _attend_whole(
    inputs: list[Tensor], rule: AttentionRule, documents: Documents | None, masks: Sequence[Tensor]
) -> Tensor:
    if documents is None:
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in inputs)
        return attend(query, key, value, replace(rule, visible=~masks[0] if masks else None)).permute(2, 0, 1, 3)
    query, key, value = (tensor.transpose(0, 1).flatten(0, 1) for tensor in inputs)
    lengths = PackedLengths.of([size for row in documents.sizes for size in row], query.device)
    output = attend_packed(query, key, value, lengths, rule)
    return output.unflatten(0, (len(documents.sizes), -1)).transpose(0, 1)
