"""A layer's pass for one new token a row, straight through its blocks' steps.

Megatron's own does the same sums, but its bookkeeping takes as long as such small matmuls do. It still runs the
prompts, and the layers of every rank that has a mixer with no step.
"""

from collections.abc import Sequence

from megatron.core.transformer import MegatronModule
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from mindspeed_llm.layers.residual import ResidualBranch
from mindspeed_llm.models.architecture import Layer
from mindspeed_llm.models.blocks.cache import CacheStep
from mindspeed_llm.models.blocks.decoding import MixerStep, Rotation, forward_step, has_only_our_linears

type LayerStep = MixerStep


def layer_steps(stages: Sequence[MegatronModule]) -> dict[MegatronModule, list[LayerStep]]:
    """For each of a rank's stages. Empty where Megatron's forward must run."""
    config = stages[0].config
    if config.fp32_residual_connection:
        return {}
    steps: dict[MegatronModule, list[LayerStep]] = {stage: [] for stage in stages}
    for stage in stages:
        for module in stage.decoder.layers:
            if (step := _layer_step(config.architecture.layers[module.layer_number - 1], module)) is None:
                return {}
            steps[stage].append(step)
    return steps


def _layer_step(layer: Layer, module: TransformerLayer) -> LayerStep | None:
    if (mixer := layer.mixer.decoding_step(module.self_attention)) is None:
        return None
    mlp = layer.mlp.decoding_step(module.mlp)
    if module.config.sequence_parallel and not (mlp and has_only_our_linears(module)):
        return None  # A module's own forward would take the rows for this rank's slice.
    mlp = mlp or forward_step(module.mlp)
    mixer_norm, mlp_norm = module.input_layernorm.forward, module.pre_mlp_layernorm.forward

    def plain(x: Tensor, rotation: Rotation, cache: CacheStep) -> Tensor:
        x = x + mixer(mixer_norm(x), rotation, cache)
        return x + mlp(mlp_norm(x))

    if not isinstance(module.self_attn_bda, ResidualBranch):
        return plain
    after_mixer, after_mlp = module.self_attn_bda.shaped, module.mlp_bda.shaped

    def with_branches(x: Tensor, rotation: Rotation, cache: CacheStep) -> Tensor:
        x = x + after_mixer(mixer(mixer_norm(x), rotation, cache))
        return x + after_mlp(mlp(mlp_norm(x)))

    return with_branches
