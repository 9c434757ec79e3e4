"""Multi-latent attention: `LinearNoTP` as its down-projections, and right gradients under tensor parallelism."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from mindspeed_llm.layers.linear_no_tp import LinearNoTPWithBiasSlot
from mindspeed_llm.patching import Patch


class _NoQuantizedTensor:
    pass


def _with_shared_key_summed(original: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., tuple[Tensor, Tensor]]:
    @functools.wraps(original)
    def down_projection(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        queries, latent = original(self, hidden_states)
        config, group = self.config, self.tp_group
        widths = [config.kv_lora_rank, config.qk_pos_emb_head_dim]
        if latent.size(-1) != sum(widths):
            latent = tensor_parallel.gather_from_tensor_model_parallel_region(latent, group=group)
            if config.sequence_parallel:
                latent = tensor_parallel.scatter_to_sequence_parallel_region(latent, group=group)
        # Under sequence parallelism Megatron gathers the key, and that sums its gradient.
        if group.size() > 1 and not config.sequence_parallel:
            compressed, key = latent.split(widths, -1)
            latent = torch.cat([compressed, tensor_parallel.copy_to_tensor_model_parallel_region(key, group=group)], -1)
        return queries, latent

    return down_projection


def _with_latent_norms_mended(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for name in ("q_layernorm", "kv_layernorm"):
            if hasattr(norm := getattr(self, name, None), "eps"):
                norm.eps = self.config.attention_latent_norm_epsilon  # type: ignore[union-attr]
        if hasattr(self, "q_layernorm") and not self.config.sequence_parallel:
            for parameter in self.q_layernorm.parameters():
                parameter.average_gradients_across_tp_domain = True

    return init


_MODULE = "megatron.core.transformer.multi_latent_attention"

PATCHES = (
    Patch(
        name="mla-replicated-linear",
        target=f"{_MODULE}:Linear",
        action="wrap",
        using=lambda original: original or LinearNoTPWithBiasSlot,
        signature=None,
        why="MLA accepts a fixed list of classes as down-projections. This name is its replicated one, unset "
        "without TransformerEngine.",
        until="MLA accepts any linear.",
    ),
    Patch(
        name="mla-quantized-tensor",
        target=f"{_MODULE}:QuantizedTensor",
        action="wrap",
        using=lambda original: original or _NoQuantizedTensor,
        signature=None,
        why="Without TransformerEngine this class is None, and MLA passes it to isinstance.",
        until="Megatron guards that check.",
    ),
    Patch(
        name="mla-shared-key-gradient",
        target=f"{_MODULE}:MLASelfAttention._qkv_down_projection",
        action="wrap",
        using=_with_shared_key_summed,
        signature="self, hidden_states",
        why="All heads share the rotary key, but its gradient is not summed over the tensor-parallel ranks. Silent.",
        until="Megatron sums it.",
    ),
    Patch(
        name="mla-latent-norms",
        target=f"{_MODULE}:MLASelfAttention.__init__",
        action="wrap",
        using=_with_latent_norms_mended,
        signature="self, config, submodules, ...",
        why="The query norm's gradient is whole on each tensor-parallel rank, and is summed because of its name. "
        "Both latent norms ignore attention_latent_norm_epsilon. Silent.",
        until="Megatron sums by placement, and passes the setting on.",
    ),
)
