"""The Megatron model that we build, and its layers. Megatron is retiring `GPTModel`, so keep such knowledge here."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.multi_token_prediction import (
    MultiTokenPredictionBlockSubmodules,
    get_mtp_num_layers_to_build,
)
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, get_transformer_layer_offset
from megatron.training.argument_utils import gpt_config_from_args
from megatron.training.config.instantiate_utils import target_allowlist
from megatron.training.models.gpt import GPTModelConfig
from torch import Tensor

from mindspeed_llm.config import LayerSettings, MemorySettings, OverlapSettings, Traits
from mindspeed_llm.layers import carrying, ropes
from mindspeed_llm.layers.indexer import ChoicesHook
from mindspeed_llm.layers.mtp import LastStage, MtpLayer
from mindspeed_llm.layers.norm import RMSNorm
from mindspeed_llm.layers.parallel_linear import FastColumnParallelLinear, FastRowParallelLinear
from mindspeed_llm.layers.residual import ResidualBranch
from mindspeed_llm.layers.rotary import scale_rope
from mindspeed_llm.layers.scaled_layer import ScaledLayer
from mindspeed_llm.layers.transformer_layer import FusedResidualLayer
from mindspeed_llm.models.architecture import PRE_NORMS, Architecture, Layer
from mindspeed_llm.models.blocks.attention import needs_flash_attention as needs_flash_attention
from mindspeed_llm.models.blocks.attention import takes_flash_attention
from mindspeed_llm.models.blocks.base import Feature
from mindspeed_llm.models.blocks.moe import has_plain_experts
from mindspeed_llm.models.blocks.specs import substituted
from mindspeed_llm.peft.linears import AdaptedColumnParallelLinear, AdaptedRowParallelLinear
from mindspeed_llm.peft.settings import AdapterSettings

# Checkpoints name `block_spec` in their config, and Megatron warns of names that it has not been told about.
target_allowlist.add_prefix(f"{__name__}.")


def uses_flash_attention(args: Namespace) -> bool:
    own_layers = args.spec is None and args.transformer_impl == "local"
    return own_layers and takes_flash_attention(args)


def can_group_experts(args: Namespace) -> bool:
    return has_plain_experts(vars(args)) and not args.use_cpu_initialization


def stage_of(model: Any) -> Any:
    """Inside all wrappers. Megatron's `unwrap_model` stops at its own FSDP."""
    while hasattr(model, "module"):
        model = model.module
    return model


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def model_config(args: Namespace, adapter: AdapterSettings | None) -> GPTModelConfig:
    model = gpt_config_from_args(args)
    config, traits = model.transformer, Traits.of(args)
    config.architecture, config.adapter = Architecture.of(vars(args)), adapter
    for settings in (traits, LayerSettings.of(args), MemorySettings.of(args), OverlapSettings.of(args)):
        settings.attach(config)
    if traits.activation is not None:
        config.activation_func, config.bias_activation_fusion = gelu_tanh, False
        config.gated_linear_unit = traits.activation == "gated_gelu_tanh"
    # Other optimizers and the torch format see each parameter as it lies in memory.
    may_stack = args.fast_path and args.ckpt_format == "torch_dist" and args.optimizer in ("adam", "sgd", "muon")
    config.groups_experts = can_group_experts(args) and (may_stack or traits.moe_biases)
    config.cargo = config.architecture.cargo(
        args.tensor_model_parallel_size, sequence_parallel=config.sequence_parallel
    )
    # Or Megatron would stack each tensor of all layers into one.
    config.hetereogenous_dist_checkpoint |= len({_shapes_of(each) for each in config.architecture.distinct_layers}) > 1
    if args.spec is None and args.transformer_impl == "local":
        _require_features(config.architecture, args, adapter)
        model.transformer_layer_spec = block_spec
    config.indexer_loss_coeff = args.indexer_loss_coeff
    if args.mtp_num_layers:
        config.mtp_mem_efficient_logits = args.mtp_mem_efficient_logits
        config.mtp_input, config.mtp_spec_of = args.mtp_input, _mtp_spec
    model.pre_wrap_hooks.append(_finish_stages)
    return model


def _shapes_of(layer: Layer) -> frozenset[tuple[str, tuple[int, ...]]]:
    return frozenset((each.pattern, each.shape()) for each in layer.parameters())


def _require_features(architecture: Architecture, args: Namespace, adapter: AdapterSettings | None) -> None:
    """Here, because `plan` and every real start pass through."""
    in_use = {
        Feature.TP: args.tensor_model_parallel_size > 1,
        Feature.CP: args.context_parallel_size > 1,
        Feature.PACKING: args.pack or args.micro_batch_tokens or args.reset_attention_mask,
        Feature.LORA: adapter is not None,
    }
    for feature in filter(in_use.get, in_use):
        architecture.require(feature)


def _finish_stages(stages: list[GPTModel]) -> list[GPTModel]:
    """What lies outside the layers, where no spec reaches."""
    for stage in stages:
        traits = Traits.of(stage.config)
        if traits.scaled_rope is not None:
            scale_rope(stage.rotary_pos_emb, stage.rotary_base, traits.scaled_rope)
        if traits.ropes:
            ropes.install(stage.rotary_pos_emb, ropes.Rope.all_of(traits.ropes), traits.longrope_length)
        if stage.config.cargo is not None:
            carrying.install(stage, stage.config.cargo)
        if traits.indexer:
            stage.choices_hook = ChoicesHook()
            stage.register_forward_pre_hook(stage.choices_hook, with_kwargs=True)
        if stage.mtp_process:
            stage._postprocess = LastStage(stage, reads_residual=stage.config.mtp_input == "residual")
        if traits.embedding_dropout is not None and (stage.pre_process or stage.mtp_process):
            stage.embedding.embedding_dropout.p = traits.embedding_dropout
    return stages


def block_spec(model_config: GPTModelConfig, vp_stage: int | None = None) -> TransformerBlockSubmodules:
    """Megatron's local layers for one pipeline stage, with ours in their places."""
    config = model_config.transformer
    stock = get_gpt_decoder_block_spec(config, False, qk_l2_norm=config.qk_l2_norm, vp_stage=vp_stage)
    config.fuses_rotary = LayerSettings.of(config).fast_path
    numbered = enumerate(stock.layer_specs, get_transformer_layer_offset(config, vp_stage))
    layers = [_layer_spec(config.architecture.layers[number], each, config) for number, each in numbered]
    return substituted(replace(stock, layer_specs=layers), _common_classes(config))


def _mtp_spec(
    model_config: GPTModelConfig,
    layers: TransformerBlockSubmodules,
    vp_stage: int | None = None,
    pp_rank: int | None = None,
) -> MultiTokenPredictionBlockSubmodules | None:
    """None for a stage without MTP layers."""
    config = model_config.transformer
    if not (count := get_mtp_num_layers_to_build(config, vp_stage=vp_stage, pp_rank=pp_rank)):
        return None
    parts = {"layer": layers.layer_specs[-1], "norm": WrappedTorchNorm, "linear": ColumnParallelLinear}
    parts = {name: substituted(each, _common_classes(config)) for name, each in parts.items()}
    return MultiTokenPredictionBlockSubmodules(layer_specs=[ModuleSpec(MtpLayer, parts)] * count)


def _layer_spec(layer: Layer, stock: ModuleSpec, config: TransformerConfig) -> ModuleSpec:
    parts = replace(
        stock.submodules,
        self_attention=layer.mixer.spec(stock.submodules.self_attention, config),
        mlp=layer.mlp.spec(stock.submodules.mlp, config),
    )
    if layer.has_post_norms or layer.residual_multiplier != 1:
        parts.self_attn_bda = parts.mlp_bda = ModuleSpec(ResidualBranch, {"config": config})
    for name in PRE_NORMS[len(layer.pre_norms) :]:
        setattr(parts, name, IdentityOp)
    if layer.has_scalar:
        linears = substituted([ColumnParallelLinear, RowParallelLinear], _common_classes(config))
        return replace(stock, module=ScaledLayer, params={"linears": linears}, submodules=parts)
    return replace(stock, submodules=parts)


def _common_classes(config: TransformerConfig) -> dict[type, type]:
    """Ours for Megatron's, in every kind of block."""
    is_fast = LayerSettings.of(config).fast_path
    classes: dict[type, type] = {TransformerLayer: FusedResidualLayer} if is_fast else {}
    if config.adapter is not None:
        classes |= {ColumnParallelLinear: AdaptedColumnParallelLinear, RowParallelLinear: AdaptedRowParallelLinear}
    elif is_fast and not config.gradient_accumulation_fusion:  # With Apex's kernel, Megatron's linears add in place.
        classes |= {ColumnParallelLinear: FastColumnParallelLinear, RowParallelLinear: FastRowParallelLinear}
    if config.normalization == "RMSNorm" and (is_fast or config.layernorm_zero_centered_gamma):
        classes[WrappedTorchNorm] = RMSNorm
    return classes
