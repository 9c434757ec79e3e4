"""Core attention through the device's flash kernels."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.enums import AttnBackend, AttnMaskType
from torch import Tensor

from mindspeed_llm import device


def unsupported_attention_flag(config: Any) -> str | None:
    """The flag of a setting that the flash kernels cannot compute, if one is on."""
    flags = {
        "--window-size": config.window_size is not None,
        "--attn-logit-softcapping": config.attn_logit_softcapping is not None,
        "--attention-backend": getattr(config, "attention_backend", None) in (AttnBackend.unfused, AttnBackend.local),
        "--softmax-type": config.softmax_type != "vanilla",
        "--context-parallel-size": config.context_parallel_size > 1,
    }
    return next((flag for flag, is_on in flags.items() if is_on), None)


@dataclass
class PackedLengths(PackedSeqParams):
    """Megatron's description of sequences that lie end to end, with their sizes kept on the host."""

    sizes: Sequence[int] = ()

    @classmethod
    def of(cls, sizes: Sequence[int], where: torch.device) -> Self:
        edges = torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32).to(where, non_blocking=True)
        lengths = cls(sizes=sizes)
        lengths.qkv_format = "thd"
        lengths.cu_seqlens_q = lengths.cu_seqlens_kv = edges
        lengths.max_seqlen_q = lengths.max_seqlen_kv = max(sizes)
        return lengths


class FlashAttention(torch.nn.Module):
    """Takes the place of Megatron's `DotProductAttention`, without building the scores or a causal mask."""

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: AttnMaskType,
        attention_type: str = "self",
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        **unused: Any,
    ) -> None:
        super().__init__()
        if flag := unsupported_attention_flag(config):
            raise ValueError(f"FlashAttention does not implement {flag}")
        self.config = config
        self.attn_mask_type = attn_mask_type
        self.dropout = config.attention_dropout if attention_dropout is None else attention_dropout
        self.softmax_scale = softmax_scale

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """Inputs are [sequence, batch, heads, width]; packed ones have no batch.

        A mask is True where hidden, and replaces the causal rule.
        """
        if attention_bias is not None:
            raise NotImplementedError("FlashAttention takes no attention bias")
        value = value.contiguous()  # As a view, it would keep the whole QKV projection alive until backward.
        if packed_seq_params is None:
            return self._attend(query, key, value, attention_mask, attn_mask_type)
        if attention_mask is not None or packed_seq_params.cu_seqlens_q_padded is not None:
            raise NotImplementedError("FlashAttention takes neither a mask nor padded lengths with packed sequences")
        sizes = getattr(packed_seq_params, "sizes", None) or packed_seq_params.cu_seqlens_q.diff().tolist()
        sequences = zip(*(tensor.unsqueeze(1).split(sizes) for tensor in (query, key, value)), strict=True)
        outputs = [self._attend(queries, keys, values, None, attn_mask_type) for queries, keys, values in sequences]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).squeeze(1)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None,
    ) -> Tensor:
        queries, keys = query.size(0), key.size(0)
        visible = None if attention_mask is None else ~attention_mask
        causal = visible is None and queries > 1 and (attn_mask_type or self.attn_mask_type) == AttnMaskType.causal
        if causal and queries != keys:
            # The kernels align the diagonal with the first key, but cached keys come before the queries.
            visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril_(keys - queries)
            causal = False
        dropout = self.dropout if self.training else 0.0
        # Each rank's heads need their own mask. With sequence parallelism the whole block is on that stream already.
        own_stream = dropout > 0 and not self.config.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if own_stream else contextlib.nullcontext():
            output = device.current().attention(
                *(tensor.permute(1, 2, 0, 3) for tensor in (query, key, value)),
                visible=visible,
                causal=causal,
                dropout=dropout,
                scale=query.size(-1) ** -0.5 if self.softmax_scale is None else self.softmax_scale,
            )
        return output.permute(2, 0, 1, 3).flatten(2).contiguous()
