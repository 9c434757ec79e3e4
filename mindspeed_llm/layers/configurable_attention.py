"""Attention whose heads, norms, rope and gate are chosen layer by layer, and not for the whole model as in Megatron."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.qkv_layout import QKVLayout, set_qkv_layout
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.config import Traits
from mindspeed_llm.layers.attention import PackedLengths
from mindspeed_llm.layers.ropes import LayerRope, Rope
from mindspeed_llm.layers.split_module import SplitModule, rms_norm_across


@dataclass(frozen=True, kw_only=True)
class AttentionPlan:
    """
    Attributes:
        rope: Its number among the model's. None for NoPE.
        qk_norm: Over each head, or over all heads at once.
        has_gate: Each query head is followed by as many rows for a sigmoid gate on its output.
        keys_are_values: One projection gives both.
        kv_source: The layer whose keys and values it uses, having none of its own.
        lends_kv: A later layer uses its keys and values.
    """

    heads: int
    kv_heads: int
    head_size: int
    has_qkv_bias: bool
    has_output_bias: bool
    rope: int | None = 0
    qk_norm: Literal["head", "all"] | None = None
    has_value_norm: bool = False
    has_gate: bool = False
    has_sinks: bool = False
    keys_are_values: bool = False
    kv_source: int | None = None
    lends_kv: bool = False

    @property
    def rows(self) -> dict[str, int]:
        """Of each projection."""
        own = () if self.kv_source is not None else ("k_proj",) if self.keys_are_values else ("k_proj", "v_proj")
        queries = self.heads * self.head_size * (1 + self.has_gate)
        return {"q_proj": queries} | dict.fromkeys(own, self.kv_heads * self.head_size)

    @property
    def shares(self) -> int:
        """In which the projections' rows take turns. A share may hold a part of a KV head, so TP can exceed those."""
        return math.gcd(self.heads, self.kv_heads * self.head_size)

    def own_kv_heads(self, ranks: int) -> int:
        return max(1, self.kv_heads // ranks)


class ConfigurableAttention(SplitModule):
    def __init__(
        self,
        config: TransformerConfig,
        submodules: SelfAttentionSubmodules,
        layer_number: int,
        plan: AttentionPlan,
        pg_collection: ProcessGroupCollection,
        **unused: object,
    ) -> None:
        super().__init__(config, pg_collection)
        self.layer_number, self._plan = layer_number, plan
        ropes = Rope.all_of(Traits.of(config).ropes)
        self._rope = None if plan.rope is None else LayerRope(ropes, plan.rope, plan.head_size)
        scale = (config.softmax_scale or plan.head_size**-0.5) * (self._rope.score_scale if self._rope else 1)
        self.linear_qkv = self.column_linear(submodules.linear_qkv, sum(plan.rows.values()), bias=plan.has_qkv_bias)
        share = tuple(rows // plan.shares for rows in plan.rows.values())
        set_qkv_layout(self.linear_qkv, QKVLayout(plan.shares, share, share))  # Muon splits the projections by it.
        self.core_attention = submodules.core_attention(config, layer_number, AttnMaskType.causal, softmax_scale=scale)
        self.linear_proj = self.row_linear(
            submodules.linear_proj, plan.heads * plan.head_size, bias=plan.has_output_bias
        )
        self.sinks = self.new_parameter([plan.heads], 0) if plan.has_sinks else None
        self.q_gain = self._new_gain(plan.heads)
        self.k_gain = self._new_gain(plan.kv_heads) if plan.kv_source is None else None

    def _new_gain(self, heads: int) -> torch.nn.Parameter | None:
        plan, start = self._plan, float(not self.config.layernorm_zero_centered_gamma)
        if plan.qk_norm == "all":
            return self.new_parameter([heads * plan.head_size], 0, start)
        return self.new_parameter([plan.head_size], None, start) if plan.qk_norm else None

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: object,
        rotary_pos_emb: Tensor,
        packed_seq_params: PackedLengths | None = None,
        carried: dict[str, Tensor] | None = None,
        **unused: object,
    ) -> tuple[Tensor, Tensor | None]:
        """`carried` has what passes between layers: here, the keys and values that one lends."""
        plan, lengths, carried = self._plan, packed_seq_params, {} if carried is None else carried
        query, *pair = self._projected(hidden_states)
        query, gate = query.unflatten(2, (-1, 2, plan.head_size)).unbind(3) if plan.has_gate else (query, None)

        def turned(x: Tensor, gain: Tensor | None, *, is_query: bool = False) -> Tensor:
            if gain is not None and plan.qk_norm == "head":
                x = device.current().rms_norm(x, self._gain(gain), self.config.layernorm_epsilon)
            edges = lengths and lengths.cu_seqlens_q
            return self._rope.turned(x, rotary_pos_emb, edges, is_query=is_query) if self._rope else x

        query = turned(query.view(*query.shape[:2], -1, plan.head_size), self.q_gain, is_query=True)
        heads = [query, *self._keys_and_values(pair, lambda key: turned(key, self.k_gain), carried)]
        del query, pair
        if lengths is not None:
            heads = [each.squeeze(1) for each in heads]
        output = self.core_attention(*heads, attention_mask, packed_seq_params=lengths, sinks=self.sinks)
        output = output if lengths is None else output.unsqueeze(1)
        if gate is not None:
            output = (output.view(gate.shape) * gate.sigmoid()).flatten(2)
        return self.linear_proj(output)

    def _projected(self, hidden_states: Tensor) -> list[Tensor]:
        """This rank's columns of each projection."""
        plan, (mixed, _) = self._plan, self.linear_qkv(hidden_states)
        shares = mixed.unflatten(2, (plan.shares // self.tp_group.size(), -1))
        # Copies, since a view that is kept for backward would keep the whole.
        parts = [
            each.flatten(2).contiguous()
            for each in shares.split([rows // plan.shares for rows in plan.rows.values()], 3)
        ]
        if plan.qk_norm == "all":
            gains = [self._gain(each) for each in (self.q_gain, self.k_gain) if each is not None]
            parts[:2] = rms_norm_across(parts[:2], gains, self.config.layernorm_epsilon, self.tp_group)
        return parts

    def _keys_and_values(
        self, columns: list[Tensor], turned: Callable[[Tensor], Tensor], carried: dict[str, Tensor]
    ) -> list[Tensor]:
        plan = self._plan
        if plan.kv_source is not None:
            return [carried[f"{name}{plan.kv_source}"] for name in "kv"]
        key, *values = map(self._own_heads, columns)
        value = values[0] if values else key
        if plan.has_value_norm:
            value = device.current().rms_norm(value, value.new_ones(plan.head_size), self.config.layernorm_epsilon)
        pair = [turned(key), value]
        if plan.lends_kv:
            carried |= {f"{name}{self.layer_number - 1}": each for name, each in zip("kv", pair, strict=True)}
        return pair

    def _own_heads(self, columns: Tensor) -> Tensor:
        """The KV heads that this rank's queries use."""
        plan, ranks = self._plan, self.tp_group.size()
        if plan.kv_heads % ranks == 0:
            return columns.unflatten(2, (-1, plan.head_size))
        whole = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(columns, group=self.tp_group)
        heads = whole.unflatten(2, (-1, 1, plan.head_size))
        return heads[:, :, self.tp_group.rank() * plan.kv_heads // ranks].contiguous()

    def _gain(self, weight: Tensor) -> Tensor:
        return weight.float() + 1 if self.config.layernorm_zero_centered_gamma else weight
