"""The Megatron model that we build, and its layers. Megatron is retiring `GPTModel`, so keep such knowledge here."""

import copy
import dataclasses
import functools
import inspect
import re
from argparse import Namespace
from typing import Any

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.mlp import MLP
from megatron.training.argument_utils import gpt_config_from_args
from megatron.training.config.instantiate_utils import target_allowlist

from mindspeed_llm.config import LayerSettings
from mindspeed_llm.layers.attention import FlashAttention, unsupported_attention_flag
from mindspeed_llm.layers.linear_no_tp import LinearNoTPWithBiasSlot
from mindspeed_llm.layers.mlp import SwiGLUMLP, is_plain_swiglu
from mindspeed_llm.layers.norm import RMSNorm
from mindspeed_llm.layers.parallel_linear import FastColumnParallelLinear, FastRowParallelLinear
from mindspeed_llm.peft.linears import AdaptedColumnParallelLinear, AdaptedRowParallelLinear
from mindspeed_llm.peft.settings import AdapterSettings

# TransformerEngine keeps a layer's norms inside the linears that follow them, and checkpoints use its names.
FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}
# Checkpoints name `block_spec` in their config, and Megatron warns of names that it has not been told about.
target_allowlist.add_prefix(f"{__name__}.")


def global_name(stage: Any, name: str) -> str:
    """A parameter's name in the whole model. Each stage numbers its own layers from 0."""
    for fused, separate in FUSED_NORMS.items():
        name = name.replace(fused, separate)
    return re.sub(
        r"(?<=^decoder\.layers\.)\d+", lambda index: str(stage.decoder.layers[int(index[0])].layer_number - 1), name
    )


def uses_flash_attention(args: Namespace) -> bool:
    own_layers = args.spec is None and args.transformer_impl == "local"
    return own_layers and args.fast_path and unsupported_attention_flag(args) is None


def model_config(args: Namespace, adapter: AdapterSettings | None) -> Any:
    config = gpt_config_from_args(args)
    config.transformer.adapter = adapter
    LayerSettings.of(args).attach(config.transformer)
    if args.spec is None and args.transformer_impl == "local":
        config.transformer_layer_spec = block_spec
    return config


def block_spec(model_config: Any, vp_stage: int | None = None) -> Any:
    """Megatron's local layers for one pipeline stage, with ours in their places."""
    config = model_config.transformer
    settings = LayerSettings.of(config)
    spec = get_gpt_decoder_block_spec(config, False, qk_l2_norm=config.qk_l2_norm, vp_stage=vp_stage)
    layers = _fast_layers(config) if settings.fast_path else {}
    config.fuses_rotary = settings.fast_path and not config.multi_latent_attention and config.context_parallel_size == 1
    if config.adapter is not None:
        layers |= {ColumnParallelLinear: AdaptedColumnParallelLinear, RowParallelLinear: AdaptedRowParallelLinear}
    spec = _substituted(spec, layers)
    for layer in spec.layer_specs:
        attention = layer.submodules.self_attention.submodules
        if config.multi_latent_attention:
            attention.linear_q_down_proj = attention.linear_kv_down_proj = LinearNoTPWithBiasSlot
        if settings.attention_output_bias:
            attention.linear_proj = functools.partial(_with_bias, attention.linear_proj)
    return spec


def _fast_layers(config: Any) -> dict[type, type]:
    layers: dict[type, type] = {}
    if not config.gradient_accumulation_fusion:  # With Apex's kernel, Megatron's linears add in place themselves.
        layers |= {ColumnParallelLinear: FastColumnParallelLinear, RowParallelLinear: FastRowParallelLinear}
    if unsupported_attention_flag(config) is None:
        layers[DotProductAttention] = FlashAttention
    if config.normalization == "RMSNorm" and not config.layernorm_zero_centered_gamma:
        layers[WrappedTorchNorm] = RMSNorm
    if is_plain_swiglu(config):
        layers[MLP] = SwiGLUMLP
    return layers


def _with_bias(linear: Any, *args: Any, **kwargs: Any) -> Any:
    return linear(*args, **kwargs | {"bias": True})


def _substituted(node: Any, classes: dict[type, type]) -> Any:
    """A copy of a spec tree, in which no two layers share a part."""
    if isinstance(node, type):
        return classes.get(node, node)
    if isinstance(node, list):
        return [_substituted(item, classes) for item in node]
    if isinstance(node, functools.partial):
        keywords = {name: _substituted(value, classes) for name, value in node.keywords.items()}
        return functools.partial(_substituted(node.func, classes), *node.args, **keywords)
    if inspect.ismethod(node) and isinstance(node.__self__, type):
        return getattr(_substituted(node.__self__, classes), node.__name__)
    if dataclasses.is_dataclass(node):
        node = copy.copy(node)
        for field in dataclasses.fields(node):
            setattr(node, field.name, _substituted(getattr(node, field.name), classes))
    return node
