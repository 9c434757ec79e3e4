"""Core attention through the device's flash kernels."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.enums import AttnBackend, AttnMaskType
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.config import Traits
from mindspeed_llm.device.attention_rule import AttentionRule
from mindspeed_llm.device.pinned import upload
from mindspeed_llm.layers.shared_tokens import SharedTokens


def unsupported_attention_flag(config: Any) -> str | None:
    """The flag of a setting that the flash kernels cannot compute, if one is on."""
    flags = {
        "--window-size": config.window_size is not None and not config.window_size[0] >= config.window_size[1] == 0,
        "--attention-backend": getattr(config, "attention_backend", None) in (AttnBackend.unfused, AttnBackend.local),
        "--softmax-type": config.softmax_type != "vanilla",
    }
    return next((flag for flag, is_on in flags.items() if is_on), None)


def alibi_slopes(heads: int) -> Tensor:
    """A geometric series for the largest power of two, then every other term of the series for twice as many."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return torch.tensor([2 ** (-4 * step / whole) for step in steps])


@dataclass
class PackedLengths(PackedSeqParams):
    """Megatron's description of sequences that lie end to end, with their sizes kept on the host.

    Attributes:
        cache: While generating, an object that keeps the keys and values, and may attend to the earlier ones.
        shared: If the sequences have tokens in common. The sizes count those in each sequence.
    """

    sizes: Sequence[int] = ()
    cache: Any = None
    shared: SharedTokens | None = None

    @classmethod
    def of(cls, sizes: Sequence[int], where: torch.device) -> Self:
        edges = upload(torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32), where)
        return cls.with_edges(sizes, edges)

    @classmethod
    def with_edges(cls, sizes: Sequence[int], edges: Tensor) -> Self:
        lengths = cls(sizes=sizes)
        lengths.qkv_format = "thd"
        lengths.cu_seqlens_q = lengths.cu_seqlens_kv = edges
        lengths.max_seqlen_q = lengths.max_seqlen_kv = max(sizes)
        return lengths

    def take_angles_from(self, rows: Tensor | slice) -> None:
        """Each of this rank's tokens' row in the rotary table, or `EACH_ROW`. The table's length cannot tell."""
        self.cu_seqlens_q.angle_rows = rows  # On the edges, since Megatron hands its rotary function only those.


class FlashAttention(torch.nn.Module):
    """Takes the place of Megatron's `DotProductAttention`, without building the scores or a causal mask."""

    spans_ranks = False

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
        if config.context_parallel_size > 1 and not self.spans_ranks:
            raise ValueError("FlashAttention sees one rank's tokens. Use ContextParallelAttention")
        self.config = config
        self.layer_number = layer_number
        self.attn_mask_type = attn_mask_type
        self.dropout = config.attention_dropout if attention_dropout is None else attention_dropout
        self.softmax_scale = softmax_scale
        is_windowed = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, max(1, layer_number))
        self.window = config.window_size[0] if is_windowed else None
        self.slopes: Tensor | None = None  # Not a buffer, which would be rounded to 16 bits.
        if Traits.of(config).alibi:
            slopes = alibi_slopes(config.num_attention_heads).to(device.current().torch_device())
            self.slopes = slopes.chunk(config.tensor_model_parallel_size)[
                parallel_state.get_tensor_model_parallel_rank()
            ]
        self._all_slopes = self.slopes

    def rule(
        self, width: int, *, causal: bool = True, visible: Tensor | None = None, sinks: Tensor | None = None
    ) -> AttentionRule:
        return AttentionRule(
            scale=width**-0.5 if self.softmax_scale is None else self.softmax_scale,
            causal=causal or self.window is not None,
            window=self.window,
            visible=visible,
            dropout=self.dropout if self.training else 0.0,
            softcap=self.config.attn_logit_softcapping,
            slopes=self.slopes,
            sinks=None if sinks is None else sinks.float(),
        )

    def whole_rule(self, width: int, **options: Any) -> AttentionRule:
        """For all of this tensor rank's heads, of which context parallelism may leave `rule` a part."""
        return replace(self.rule(width, **options), slopes=self._all_slopes)

    def dropout_stream(self, rule: AttentionRule) -> contextlib.AbstractContextManager[None]:
        """Each rank's heads need their own mask. With sequence parallelism the whole block is on that stream."""
        own_stream = rule.dropout > 0 and not self.config.sequence_parallel
        return tensor_parallel.get_cuda_rng_tracker().fork() if own_stream else contextlib.nullcontext()

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Inputs are [sequence, batch, heads, width]; packed ones have no batch.

        A mask is True where hidden, and replaces the causal rule.
        """
        if attention_bias is not None:
            raise NotImplementedError("FlashAttention takes no attention bias")
        value = value.contiguous()  # As a view, it would keep the whole QKV projection alive until backward.
        causal = attention_mask is None and (attn_mask_type or self.attn_mask_type) == AttnMaskType.causal
        rule = self.rule(
            query.size(-1), causal=causal, visible=None if attention_mask is None else ~attention_mask, sinks=sinks
        )
        cache = getattr(packed_seq_params, "cache", None)
        if cache is not None:
            rule = self.whole_rule(query.size(-1), causal=causal, sinks=sinks)
            if (output := cache.attend(self.layer_number, query, key, value, rule)) is not None:
                return output.flatten(1)
        with self.dropout_stream(rule):
            if packed_seq_params is not None:
                return attend_packed(query, key, value, packed_seq_params, rule).flatten(1).contiguous()
            query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
            return attend(query, key, value, rule).permute(2, 0, 1, 3).flatten(2).contiguous()


def attend(query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
    here = device.current()
    return (here.attention if rule.sinks is None else here.attention_with_sinks)(query, key, value, rule)


def attend_packed(query: Tensor, key: Tensor, value: Tensor, lengths: Any, rule: AttentionRule) -> Tensor:
    if rule.visible is not None or lengths.cu_seqlens_q_padded is not None:
        raise NotImplementedError("FlashAttention takes neither a mask nor padded lengths with packed sequences")
    sizes = getattr(lengths, "sizes", None) or lengths.cu_seqlens_q.diff().tolist()
    here = device.current()
    kernel = here.packed_attention if rule.sinks is None else here.packed_attention_with_sinks
    if (shared := getattr(lengths, "shared", None)) is None:
        return kernel(query, key, value, sizes, lengths.cu_seqlens_q, rule)
    query, key, value = map(shared.repeated, (query, key, value))
    return shared.once(kernel(query, key, value, sizes, lengths.cu_seqlens_q, rule))
