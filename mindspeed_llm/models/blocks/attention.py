"""Multi-head attention and GQA, and what MLA shares with them."""

import functools
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import torch
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from torch import Tensor
from torch.nn import Module

from mindspeed_llm import device
from mindspeed_llm.config import LayerSettings, Traits
from mindspeed_llm.layers.attention import FlashAttention, unsupported_attention_flag
from mindspeed_llm.layers.context.attention import ContextParallelAttention
from mindspeed_llm.layers.self_attention import FusedSelfAttention
from mindspeed_llm.models.blocks.base import Feature, MicroBatch, Mixer, Split, SplitSize
from mindspeed_llm.models.blocks.cache import CacheStep
from mindspeed_llm.models.blocks.decoding import MixerStep, Rotation, linear_step
from mindspeed_llm.models.blocks.parameter import Norm, Parameter, linear
from mindspeed_llm.models.blocks.specs import substituted
from mindspeed_llm.models.settings import Settings, head_size, is_windowed_layer


def needs_flash_attention(config: TransformerConfig | Namespace) -> bool:
    traits = Traits.of(config)
    return bool(config.multi_latent_attention or traits.alibi or traits.ropes or config.context_parallel_size > 1)


def takes_flash_attention(config: TransformerConfig | Namespace) -> bool:
    is_wanted = LayerSettings.of(config).fast_path or needs_flash_attention(config)
    return is_wanted and unsupported_attention_flag(config) is None


@dataclass(frozen=True, kw_only=True)
class AttentionCore:
    """The softmax over keys and the output projection, whatever makes the queries, keys and values.

    Attributes:
        key_size: Of one head's query or key.
        window: How many tokens before and after its own a query sees. None for all that come before.
    """

    heads: int
    key_size: int
    value_size: int
    window: tuple[int, int] | None
    softmax: str
    has_output_bias: bool

    @classmethod
    def of(cls, settings: Settings, layer: int, *, key_size: int, value_size: int) -> Self:
        return cls(
            heads=settings["num_attention_heads"],
            key_size=key_size,
            value_size=value_size,
            window=tuple(settings["window_size"]) if is_windowed_layer(settings, layer) else None,
            softmax=settings.get("softmax_type") or "vanilla",
            has_output_bias=bool(settings.get("add_bias_linear") or settings.get("attention_output_bias")),
        )

    def parameters(self, hidden_size: int) -> Iterator[Parameter]:
        rows, values = {"o_proj": hidden_size}, self.heads * self.value_size
        return linear("self_attention.linear_proj", rows, values, split_axis=1, bias=self.has_output_bias)

    def spec(self, stock: ModuleSpec, config: TransformerConfig, module: type) -> ModuleSpec:
        spec = with_our_core(stock, config)
        spec.module = module
        if self.has_output_bias and not config.add_bias_linear:
            spec.submodules.linear_proj = functools.partial(_with_bias, spec.submodules.linear_proj)
        return spec

    def split_sizes(self) -> Iterator[SplitSize]:
        return (SplitSize(split, self.heads, "attention heads") for split in (Split.TP, Split.ULYSSES))

    def flops(self, length: int, sequences: int) -> float:
        reach = length if self.window is None else min(length, self.window[0] + 1)
        mean_keys = reach - reach * reach / (2 * length)
        return 6 * length * sequences * mean_keys * self.heads * (self.key_size + self.value_size)

    def output_bytes(self, batch: MicroBatch) -> float:
        """Only a GPU's kernels take values narrower than the keys. The others keep them and the output padded too."""
        padded = 2 * self.key_size * (batch.device != "cuda" and self.value_size < self.key_size)
        return batch.bytes(self.heads / batch.tensor_ranks * (self.value_size + padded))

    def obstacle(self, feature: Feature) -> str | None:
        if feature not in (Feature.CP, Feature.GENERATION):  # The ring and the KV cache are in our flash attention.
            return None
        if self.window is not None and not self.window[0] >= self.window[1] == 0:
            return "--window-size"
        return None if self.softmax == "vanilla" else "--softmax-type"


def with_our_core(stock: ModuleSpec, config: TransformerConfig) -> ModuleSpec:
    flash = ContextParallelAttention if config.context_parallel_size > 1 else FlashAttention
    return substituted(stock, {DotProductAttention: flash} if takes_flash_attention(config) else {})


def _with_bias(build: Callable[..., Module], *args: object, **kwargs: object) -> Module:
    return build(*args, **kwargs | {"bias": True})


@dataclass(frozen=True, kw_only=True)
class Attention(Mixer):
    """
    Attributes:
        has_plain_rope: Rope, if there is any, turns the whole of each head, in every layer.
    """

    name = "attention"
    supports = frozenset({Feature.TP, Feature.CP, Feature.PACKING, Feature.LORA, Feature.GENERATION})
    keeps_input = False

    core: AttentionCore
    query_groups: int
    has_qkv_bias: bool
    qk_norm: Norm | None
    has_output_gate: bool
    has_plain_rope: bool

    @classmethod
    def of(cls, settings: Settings, layer: int) -> Self:
        core = AttentionCore.of(settings, layer, key_size=head_size(settings), value_size=head_size(settings))
        return cls(
            hidden_size=settings["hidden_size"],
            core=core,
            query_groups=(settings.get("group_query_attention") and settings.get("num_query_groups")) or core.heads,
            has_qkv_bias=bool(settings.get("add_bias_linear") or settings.get("add_qkv_bias")),
            qk_norm=Norm.of(settings) if settings.get("qk_layernorm") else None,
            has_output_gate=bool(settings.get("attention_output_gate")),
            has_plain_rope=not settings.get("no_rope_freq") and settings.get("rotary_percent") in (None, 1),
        )

    def parameters(self) -> Iterator[Parameter]:
        size, groups = self.core.key_size, self.query_groups
        rows = {"q_proj": self.core.heads * size, "k_proj": groups * size, "v_proj": groups * size}
        yield from linear(
            "self_attention.linear_qkv", rows, self.hidden_size, split_axis=0, bias=self.has_qkv_bias, groups=groups
        )
        if self.qk_norm is not None:
            for letter in "qk":
                yield from self.qk_norm.parameters(f"self_attention.{letter}_layernorm", size)
        yield from self.core.parameters(self.hidden_size)

    def spec(self, stock: ModuleSpec, config: TransformerConfig) -> ModuleSpec:
        module = FusedSelfAttention if LayerSettings.of(config).fast_path else SelfAttention
        return self.core.spec(stock, config, module)

    def split_sizes(self) -> Iterator[SplitSize]:
        yield from self.core.split_sizes()
        yield SplitSize(Split.TP, self.query_groups, "query groups")

    def flops(self, length: int, sequences: int) -> float:
        return self.core.flops(length, sequences)

    def activation_bytes(self, batch: MicroBatch) -> float:
        queries = batch.bytes(self.core.heads / batch.tensor_ranks * self.core.key_size)
        pairs, has_norms = self.cache_bytes(batch), self.qk_norm is not None
        in_the_kernel = 2 * queries + pairs  # With the output.
        if batch.device == "cuda" and batch.fast_path:  # For QK norms, our kernel keeps the projection's output.
            return in_the_kernel + has_norms * (queries + pairs)
        if batch.device == "npu" and batch.fast_path:  # Rope keeps its inputs, and the values keep the projection's.
            return in_the_kernel + (1 + 2 * has_norms) * (queries + pairs / 2)
        return in_the_kernel * (1 + has_norms) + self._score_bytes(batch)

    def backward_bytes(self, batch: MicroBatch) -> float:
        return 2 * self._score_bytes(batch)

    def _score_bytes(self, batch: MicroBatch) -> float:
        """Only Megatron's own attention has them."""
        if batch.fast_path or batch.context_ranks > 1:
            return 0
        scores = batch.bytes(self.core.heads / batch.tensor_ranks * batch.seq_length)
        return scores * (2 if batch.has_attention_dropout else 1)

    def cache_bytes(self, batch: MicroBatch) -> float:
        return batch.bytes(self.query_groups / batch.tensor_ranks * (self.core.key_size + self.core.value_size))

    def obstacle(self, feature: Feature) -> str | None:
        if feature is Feature.LORA and self.has_output_gate:  # Its rows lie among those of the QKV projection.
            return "--attention-output-gate"
        return self.core.obstacle(feature) or super().obstacle(feature)

    def decoding_step(self, module: SelfAttention) -> MixerStep | None:
        if self.has_output_gate or not self.has_plain_rope or type(module) not in (SelfAttention, FusedSelfAttention):
            return None
        config, number, rotary = module.config, module.layer_number, device.current().rotary
        groups, size = module.num_query_groups_per_partition, module.hidden_size_per_attention_head
        rule, magnitude = module.core_attention.whole_rule(size), module._yarn_concentration_factor
        norms = (module.q_layernorm, module.k_layernorm) if config.qk_layernorm or config.qk_l2_norm else None
        qkv, projection = linear_step(module.linear_qkv), linear_step(module.linear_proj)
        interleaved = config.rotary_interleaved

        def step(x: Tensor, rotation: Rotation, cache: CacheStep) -> Tensor:
            # Each query group has its queries, then its key, then its value.
            heads = qkv(x).view(x.size(0), groups, -1, size)
            asking = heads[:, :, :-1]
            if norms is not None:
                asking = torch.cat([norms[0](heads[:, :, :-2]), norms[1](heads[:, :, -2:-1])], 2)
            if rotation is not None:
                asking = rotary(asking, *rotation, interleaved=interleaved)
                asking = asking if magnitude == 1 else asking * magnitude
            return projection(cache.step(number, asking[:, :, :-1], asking[:, :, -1], heads[:, :, -1], rule).flatten(1))

        return step
