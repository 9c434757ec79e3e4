"""The bytes that one micro-batch takes on one rank, between its forward and backward passes and during them."""

import collections
from typing import Any

from mindspeed_llm.models.parameters import Settings, expert_layers, head_sizes
from mindspeed_llm.peft.settings import AdapterSettings
from mindspeed_llm.sizing.layout import Layout


class Activations:
    """Widths are numbers for each token of a full sequence, after the split over tensor ranks."""

    def __init__(self, a: Settings, adapter: AdapterSettings | None, layout: Layout) -> None:
        self._a: Any = collections.defaultdict(lambda: None, a)
        self._adapter, self._layout, self._has_experts = adapter, layout, expert_layers(a)
        self._tokens = layout.micro_batch * a["seq_length"] * (2 if a["stage"] == "dpo" else 1) / layout.context
        self._item = 2 if a["bf16"] or a["fp16"] else 4
        self._token_share = 1 / (layout.tensor if layout.sequence_parallel else 1)
        self._hidden = a["hidden_size"] * self._token_share
        self._heads = a["num_attention_heads"] / layout.tensor
        self._kept_by_kind = {kind: self._kept(kind) for kind in set(self._has_experts)}

    def _bytes(self, width: float) -> float:
        return width * self._tokens * self._item

    def kept_by(self, chunk: range) -> float:
        """Until backward."""
        layout, layers = self._layout, [self._kept_by_kind[self._has_experts[layer]] for layer in chunk]
        if layout.recompute == "uniform":
            return -(-len(chunk) // layout.recomputed_layers) * self._bytes(self._hidden)
        count = min(len(chunk), layout.recomputed_layers) if layout.recompute else 0
        return count * self._bytes(self._hidden) + sum(layers[count:])

    def in_a_layer(self, chunk: range, *, trains: bool) -> float:
        """What comes on top while one layer works: its gradients, and all of it if it is recomputed."""
        layout, kinds = self._layout, {self._has_experts[layer] for layer in chunk}
        whole = max((self._kept_by_kind[kind] for kind in kinds), default=0)
        if not trains:
            return whole
        again = {"uniform": min(len(chunk), layout.recomputed_layers), "block": 1}.get(layout.recompute or "", 0)
        gradients = max((self._feed_forward(kind) for kind in kinds), default=0) * 1.5 + 3 * self._a["hidden_size"]
        return again * whole + self._bytes(gradients) + 2 * self._scores()

    def at_the_head(self, vocabulary_rows: int, *, trains: bool) -> float:
        a = self._a
        logits = self._bytes(vocabulary_rows / self._layout.tensor)
        if not a["fast_path"]:  # Its own type, and then fp32.
            return logits * (1 + 4 / self._item)
        chunks = -(-logits // (a["output_layer_memory_mib"] * 2**20))
        hidden = self._bytes(2 * self._hidden) + self._tokens * a["hidden_size"] * (4 + self._item)
        return hidden + (logits / chunks if trains else 0)

    def cached_by(self, layers: int) -> float:
        """Keys and values, while generating."""
        return layers * self._bytes(self._key_heads() * sum(head_sizes(self._a)))

    def _key_heads(self) -> float:
        a = self._a
        is_grouped = a["group_query_attention"] and not a["multi_latent_attention"]
        return a["num_query_groups"] / self._layout.tensor if is_grouped else self._heads

    def _kept(self, has_experts: bool) -> float:
        a = self._a
        # Each block keeps the input of its norm. Our plain linears make the output of our RMSNorm again from that.
        is_rebuilt = a["fast_path"] and a["normalization"] == "RMSNorm" and not self._layout.is_fsdp
        outputs = bool(a["multi_latent_attention"]) + has_experts if is_rebuilt else 2
        hidden = 2 + outputs + 2 * bool(a["post_norm"]) + 2 * bool(a["hidden_dropout"])
        width = hidden * self._hidden + self._attention() + self._feed_forward(has_experts)
        if self._adapter is not None:
            width += len(self._adapter.targets) * self._adapter.rank
        return self._bytes(width) + self._scores()

    def _attention(self) -> float:
        a, (key, value) = self._a, head_sizes(self._a)
        projected = self._heads * key + self._key_heads() * (key + value)
        if a["multi_latent_attention"]:  # The kernels take values that are padded to the keys' width.
            latent = 2 * ((a["q_lora_rank"] or 0) + a["kv_lora_rank"]) * self._token_share
            return self._heads * (4 * key + value) + latent
        queries = self._heads * key
        return projected + queries + (projected + queries) * bool(a["qk_layernorm"])

    def _scores(self) -> float:
        """Only Megatron's own attention has them."""
        a = self._a
        if a["fast_path"] or a["multi_latent_attention"] or self._layout.context > 1:
            return 0
        return self._bytes(self._heads * a["seq_length"]) * (2 if a["attention_dropout"] else 1)

    def _feed_forward(self, has_experts: bool) -> float:
        a, layout = self._a, self._layout
        is_gated = a["quick_geglu"] or a["activation"] == "gated_gelu_tanh"
        # Our SwiGLU keeps its input alone.
        per_unit = ((2 if a["fast_path"] else 3) if a["swiglu"] else 5 if is_gated else 2) / layout.tensor
        if not has_experts:
            return per_unit * a["ffn_hidden_size"]
        # With an even load. An expert's tensor ranks all get its tokens.
        rows, units = a["moe_router_topk"] * self._token_share, a["moe_ffn_hidden_size"] or a["ffn_hidden_size"]
        routed = rows * (a["hidden_size"] * layout.expert_tensor + 4 * units)
        router = 3 * a["num_experts"] * self._token_share * 4 / self._item
        return routed + router + per_unit * (a["moe_shared_expert_intermediate_size"] or 0)
