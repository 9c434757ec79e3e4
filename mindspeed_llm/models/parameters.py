"""The parameters that Megatron's model has for an architecture, whole, whatever the layout and the family."""

import collections
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mindspeed_llm.layers.placement import Placement

type Settings = Mapping[str, Any]

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
EXPERT = "mlp.experts.local_experts.{expert}"
EMBEDDING_NORM = "embedding.word_embeddings.norm."  # It may be added to a model that was trained without it.
IN_A_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.*)")

# Megatron's linears, and the projections whose rows each holds, in order. Adapters go by these names in every family.
_PROJECTIONS = {
    "linear_qkv": ("q_proj", "k_proj", "v_proj"),
    "linear_proj": ("o_proj",),
    "linear_fc1": ("gate_proj", "up_proj"),
    "linear_fc2": ("down_proj",),
    "linear_q_proj": ("q_proj",),
    "linear_q_down_proj": ("q_a_proj",),
    "linear_q_up_proj": ("q_b_proj",),
    "linear_kv_down_proj": ("kv_a_proj_with_mqa",),
    "linear_kv_up_proj": ("kv_b_proj",),
}


def projections_of(linear: str, *, gated: bool) -> tuple[str, ...]:
    """Empty for a module that is not one of a layer's linears."""
    return ("up_proj",) if linear == "linear_fc1" and not gated else _PROJECTIONS.get(linear, ())


@dataclass(frozen=True)
class Parameter:
    """
    Attributes:
        pattern: Its name within the model or its layer, with `{expert}` for an expert's number.
        parts: The rows of each part that it fuses, such as queries, keys and values.
        columns: None for a vector.
        groups: The parts take turns, with one share each for each of this many query groups.
        split_axis: For a layer's linear, the axis along which tensor parallelism splits it.
        projections: For a layer's linear, the name of each part.
    """

    pattern: str
    parts: tuple[int, ...]
    columns: int | None = None
    groups: int = 1
    split_axis: int | None = None
    projections: tuple[str, ...] = ()
    layer: int | None = None
    expert: int | None = None

    @property
    def name(self) -> str:
        prefix = "" if self.layer is None else f"decoder.layers.{self.layer}."
        return prefix + self.pattern.format(expert=self.expert)

    @property
    def module(self) -> str:
        """Such as `linear_qkv`."""
        return self.pattern.split(".")[-2]

    def shape(self, rows: int | None = None) -> tuple[int, ...]:
        rows = sum(self.parts) if rows is None else rows
        return (rows,) if self.columns is None else (rows, self.columns)

    @property
    def size(self) -> int:
        return math.prod(self.shape())

    @property
    def placement(self) -> Placement:
        return Placement(self.shape(), self.split_axis, 2 if self.projections == _PROJECTIONS["linear_fc1"] else 1)


def expert_layers(a: Settings) -> list[bool]:
    pattern = a.get("moe_layer_freq") or 1
    return [
        bool(a.get("num_experts") and (layer % pattern == 0 if isinstance(pattern, int) else pattern[layer]))
        for layer in range(a["num_layers"])
    ]


def head_sizes(a: Settings) -> tuple[int, int]:
    """Of a query or key, and of a value."""
    if a.get("multi_latent_attention"):
        return a["qk_head_dim"] + a["qk_pos_emb_head_dim"], a["v_head_dim"]
    size = a.get("kv_channels") or a["hidden_size"] // a["num_attention_heads"]
    return size, size


def parameters_of(architecture: Settings) -> Iterator[Parameter]:
    """Those that a family can have. A tied head is not listed."""
    a: Any = collections.defaultdict(lambda: None, architecture)
    hidden, outside = a["hidden_size"], _Lister(a, None)
    yield Parameter(EMBEDDING, (a["vocab_size"],), hidden)
    if a["position_embedding_type"] == "learned_absolute":
        yield Parameter("embedding.position_embeddings.weight", (a["max_position_embeddings"],), hidden)
    if a["embed_layernorm"]:
        yield from (Parameter(f"embedding.word_embeddings.norm.{end}", (hidden,)) for end in ("weight", "bias"))
    if a["untie_embeddings_and_output_weights"]:
        yield Parameter(HEAD, (a["vocab_size"],), hidden)
    yield from outside.norm("decoder.final_layernorm", hidden)
    for layer, has_experts in enumerate(expert_layers(a)):
        yield from _Lister(a, layer).whole_layer(has_experts)


@dataclass(frozen=True)
class _Lister:
    a: Any
    layer: int | None

    @property
    def _gated(self) -> bool:
        return bool(self.a["swiglu"] or self.a["quick_geglu"] or self.a["activation"] == "gated_gelu_tanh")

    def norm(self, module: str, width: int) -> Iterator[Parameter]:
        for end in ("weight", "bias") if self.a["normalization"] == "LayerNorm" else ("weight",):
            yield Parameter(f"{module}.{end}", (width,), layer=self.layer)

    def linear(
        self, module: str, parts: list[int], columns: int, axis: int | None, *, bias: bool = False, **more: Any
    ) -> Iterator[Parameter]:
        projections = projections_of(module.rpartition(".")[2], gated=self._gated)
        yield Parameter(
            f"{module}.weight", (*parts,), columns, split_axis=axis, projections=projections, layer=self.layer, **more
        )
        if bias:
            yield Parameter(f"{module}.bias", (*parts,), layer=self.layer, **more)

    def whole_layer(self, has_experts: bool) -> Iterator[Parameter]:
        a, hidden = self.a, self.a["hidden_size"]
        after = ("self_attn_bda.norm", "mlp_bda.norm") if a["post_norm"] else ()
        for module in ("input_layernorm", "pre_mlp_layernorm", *after):
            yield from self.norm(module, hidden)
        yield from self._latent_attention() if a["multi_latent_attention"] else self._attention()
        bias, values = a["add_bias_linear"] or a["attention_output_bias"], a["num_attention_heads"] * head_sizes(a)[1]
        yield from self.linear("self_attention.linear_proj", [hidden], values, 1, bias=bias)
        units = a["ffn_hidden_size"] or (8 * hidden // 3 // 64 * 64 if a["swiglu"] else 4 * hidden)
        if not has_experts:
            yield from self._mlp("mlp", units)
            return
        yield Parameter("mlp.router.weight", (a["num_experts"],), hidden, layer=self.layer)
        if a["moe_router_enable_expert_bias"]:
            yield Parameter("mlp.router.expert_bias", (a["num_experts"],), layer=self.layer)
        if shared := a["moe_shared_expert_intermediate_size"]:
            yield from self._mlp("mlp.shared_experts", shared)
            if a["moe_shared_expert_gate"]:
                yield Parameter("mlp.shared_experts.gate_weight", (1,), hidden, layer=self.layer)
        for expert in range(a["num_experts"]):
            yield from self._mlp(EXPERT, a["moe_ffn_hidden_size"] or units, expert=expert)

    def _attention(self) -> Iterator[Parameter]:
        a, heads, (size, _) = self.a, self.a["num_attention_heads"], head_sizes(self.a)
        groups = (a["group_query_attention"] and a["num_query_groups"]) or heads
        parts, bias = [heads * size, groups * size, groups * size], a["add_bias_linear"] or a["add_qkv_bias"]
        yield from self.linear("self_attention.linear_qkv", parts, a["hidden_size"], 0, bias=bias, groups=groups)
        for letter in "qk" if a["qk_layernorm"] else "":
            yield from self.norm(f"self_attention.{letter}_layernorm", size)

    def _latent_attention(self) -> Iterator[Parameter]:
        a, heads, hidden = self.a, self.a["num_attention_heads"], self.a["hidden_size"]
        queries = heads * head_sizes(a)[0]
        sides = {"kv": (a["kv_lora_rank"], a["qk_pos_emb_head_dim"], heads * (a["qk_head_dim"] + a["v_head_dim"]))}
        if a["q_lora_rank"] is None:
            yield from self.linear("self_attention.linear_q_proj", [queries], hidden, 0)
        else:
            sides = {"q": (a["q_lora_rank"], 0, queries)} | sides
        for side, (rank, shared_key, outputs) in sides.items():
            yield from self.linear(f"self_attention.linear_{side}_down_proj", [rank + shared_key], hidden, None)
            yield from self.linear(f"self_attention.linear_{side}_up_proj", [outputs], rank, 0)
            if a["qk_layernorm"]:
                yield from self.norm(f"self_attention.{side}_layernorm", rank)

    def _mlp(self, module: str, units: int, **more: Any) -> Iterator[Parameter]:
        hidden, bias = self.a["hidden_size"], self.a["add_bias_linear"]
        yield from self.linear(f"{module}.linear_fc1", [units] * (1 + self._gated), hidden, 0, bias=bias, **more)
        yield from self.linear(f"{module}.linear_fc2", [hidden], units, 1, bias=bias, **more)
