"""Flags that would be ignored, or give wrong numbers, are refused before anything starts."""

import numpy as np

from mindspeed_llm import device, libraries, objectives
from mindspeed_llm.config import LATER_TRAITS, Traits
from mindspeed_llm.errors import UserError, all_at_once
from mindspeed_llm.job import allow_list
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.features import TUNING
from mindspeed_llm.job.layout import has_virtual_stages
from mindspeed_llm.layers.attention import unsupported_attention_flag
from mindspeed_llm.models.architecture import Architecture
from mindspeed_llm.models.blocks.base import Feature
from mindspeed_llm.models.gpt import needs_flash_attention, uses_flash_attention
from mindspeed_llm.objectives import OBJECTIVES
from mindspeed_llm.objectives.rollouts import RolloutOptions
from mindspeed_llm.patches.arguments import has_transformer_engine

FOR_TRAINING = (
    *("data_path", "train_data_path", "valid_data_path", "test_data_path", "mock_data", "save", "train_iters"),
    *("train_samples", "epochs", "stage", "pack", "map_keys", "metrics_file", "eval_iters", "sample_prompt"),
    *("use_torch_fsdp2", "use_megatron_fsdp", "reset_attention_mask", "reset_position_ids"),
    "moe_expert_capacity_factor",
)
_IN_OUR_LAYERS = (
    "alibi",
    "post_norm",
    "residual_multiplier",
    "router_group_scorers",
    "router_normalizes",
    *LATER_TRAITS,
)

# By the kind of data, the arguments that only the other kind has a use for.
_NOT_FOR_TEXT = (
    "pack map_keys show chat_template chat_template_kwargs stage no_shuffle padded_samples micro_batch_tokens "
    "split_method split_seed"
)
_NOT_FOR_SAMPLES = (
    "json_keys mock_data eod_mask_loss step_batch_size_schedule decrease_batch_size_if_needed dataloader_type "
    "tokenizer_hf_no_include_special_tokens iterations_to_skip"
)


def refuse_for_objective(arguments: Arguments) -> None:
    args, objective = arguments.args, objectives.of(arguments.args)
    is_text = objective.reads_text
    for name in (_NOT_FOR_TEXT if is_text else _NOT_FOR_SAMPLES).split():
        if arguments.given(name):
            cure = "Use `finetune`, or leave it out" if is_text else "Leave it out"
            if name == "json_keys":
                cure = "Name your keys with --map-keys"
            raise UserError(f"{arguments.flag(name)} does not apply to {'text' if is_text else 'samples'}. {cure}.")
    for name in filter(arguments.given, RolloutOptions.names()) if objective.chosen_by else ():
        if name not in objective.settings:
            switch = arguments.flag(objective.chosen_by[0])
            raise UserError(f"{arguments.flag(name)} would be ignored without {switch}. Add that, or leave it out.")
    for other in OBJECTIVES.values():
        for name in other.settings:
            # Megatron's flags for its own GRPO have always passed, with a note.
            if arguments.given(name) and name not in objective.settings and name not in TUNING:
                raise UserError(
                    f"{arguments.flag(name)} would be ignored without --stage {other.name}. Add that, or leave it out."
                )
    if arguments.given("sample_tokens") and not args.sample_prompt:
        raise UserError("--sample-tokens would be ignored without --sample-prompt. Add that, or leave it out.")
    if args.loss_per_micro_batch and args.calculate_per_token_loss:
        raise UserError("--loss-per-micro-batch and --calculate-per-token-loss exclude each other. Leave one out.")
    if sum(map(arguments.given, ("epochs", "train_iters", "train_samples"))) > 1:
        raise UserError("give only one of --epochs, --train-iters and --train-samples.")


def refuse_unsupported(arguments: Arguments) -> None:
    """Checks that need only the command line."""
    args, lacking = arguments.args, dict[str, frozenset[str]]()
    target = device.current().name if args.device == "auto" else args.device  # `plan` runs on another.
    if args.transformer_impl != "local":
        if args.transformer_impl != "transformer_engine" or not has_transformer_engine():
            raise UserError(f"{arguments.spelt('transformer_impl')} needs TransformerEngine and a GPU. Leave it out.")
    else:
        lacking["needs --transformer-impl transformer_engine"] = allow_list.NEEDS_TRANSFORMER_ENGINE
        if not args.spec and (problem := libraries.problem_for_our_layers()):  # If the flags were misjudged earlier.
            raise UserError(problem)
    if target != "cuda":
        lacking["needs a CUDA device"] = allow_list.NEEDS_CUDA
    if args.fp8 and not device.current().has_fp8():
        raise UserError(f"--fp8-format: an {device.current().describe()} has no fp8. Leave it out.")
    changed = {name: arguments.flag(name) for name in arguments.changed()}
    # `idle.check` knows whether a setting's feature is on.
    problems = allow_list.refusals({name: flag for name, flag in changed.items() if name not in TUNING})
    if problems := problems or allow_list.refusals(changed, lacking):
        raise all_at_once(problems)
    if args.dataloader_type == "external" or (args.dataloader_type == "cyclic" and not arguments.given("eval_iters")):
        raise UserError(f"{arguments.spelt('dataloader_type')} is not supported here. Leave it out.")
    if args.moe_router_dtype == "fp64" and target == "npu":
        raise UserError("--moe-router-dtype fp64 would be computed in fp32 on an NPU. Use fp32.")
    if args.bf16 and args.fp16:
        raise UserError("--bf16 and --fp16 exclude each other. Leave one out.")


def refuse_combinations(arguments: Arguments) -> None:
    """Checks that need the architecture."""
    args = arguments.args
    own_layers = args.transformer_impl == "local"
    if args.position_embedding_type in ("relative", "mrope"):
        raise UserError(f"{arguments.spelt('position_embedding_type')} is not supported. Use rope or learned_absolute.")
    backend = args.attention_backend.name
    if own_layers and backend in ("flash", "fused") and (backend == "fused" or not uses_flash_attention(args)):
        raise UserError(f"--attention-backend {backend} cannot run with these flags and libraries. Leave it out.")
    if arguments.given("rope_scaling_factor") and not args.use_rope_scaling:
        raise UserError("--rope-scaling-factor would be ignored without --use-rope-scaling. Add that, or leave it out.")
    if args.reset_position_ids and not args.reset_attention_mask and args.position_embedding_type != "learned_absolute":
        raise UserError("--reset-position-ids would be ignored without learned positions. Add --reset-attention-mask.")
    if args.reset_attention_mask and not own_layers:
        raise UserError("--reset-attention-mask would be ignored by TransformerEngine. Use --transformer-impl local.")
    needs = {
        "attention_bias": args.attention_output_bias and not args.add_bias_linear,
        **{name: getattr(args, name) != getattr(Traits(), name) for name in _IN_OUR_LAYERS},
    }
    if (args.spec or not own_layers) and (name := next(filter(needs.get, needs), None)):
        raise UserError(f"this model's {name} needs our own layers. Leave out --spec and --transformer-impl.")
    if args.fp8 and own_layers and (args.spec or not args.multi_latent_attention):
        raise UserError(
            "--fp8-format: without TransformerEngine it covers LinearNoTP layers only, and this model has none "
            "(they are the down-projections of --multi-latent-attention). Leave it out."
        )
    if args.num_experts and args.add_bias_linear and own_layers:
        raise UserError(
            "--num-experts does not work with biases in Megatron's local layers. Add --disable-bias-linear."
        )
    if own_layers and needs_flash_attention(args) and (flag := unsupported_attention_flag(args)):
        feature = "--multi-latent-attention" if args.multi_latent_attention else "--context-parallel-size"
        feature = "this model's attention" if args.ropes else feature
        raise UserError(f"{'ALiBi' if args.alibi else feature} does not work with {flag}. Leave it out.")
    takes_fp32_inputs = args.fast_path and args.normalization == "RMSNorm"
    if args.fp32_residual_connection and (args.bf16 or args.fp16) and own_layers and not takes_fp32_inputs:
        raise UserError("--fp32-residual-connection does not work with LayerNorm or --no-fast-path. Leave it out.")
    _refuse_ignored_rope_flags(arguments)
    refuse_for_traits(arguments)
    objectives.of(args).check(args)
    if args.num_experts:
        _refuse_for_routers(arguments)
    if args.iterations_to_skip and has_virtual_stages(arguments):
        raise UserError("--iterations-to-skip does not work with virtual pipeline stages. Leave one out.")
    if args.position_embedding_type == "learned_absolute" and args.seq_length > args.max_position_embeddings:
        raise UserError(
            f"--seq-length {args.seq_length} is past the model's {args.max_position_embeddings} learned positions "
            "(max_position_embeddings). Lower it."
        )


def refuse_for_traits(arguments: Arguments) -> None:
    args = arguments.args
    is_carrying = args.layer_scalar and Architecture.of(vars(args)).cargo(1, sequence_parallel=False)
    clashes = {
        "ckpt_format": args.moe_biases and args.ckpt_format != "torch_dist",
        "optimizer": args.moe_biases and args.optimizer not in ("adam", "sgd", "muon"),
        "use_cpu_initialization": args.moe_biases and args.use_cpu_initialization,
        "attention_mask_type": args.delta_net and args.attention_mask_type == "general",
        "moe_shared_expert_overlap": args.experts_beside_dense and args.moe_shared_expert_overlap,
        "fp32_residual_connection": args.fp32_residual_connection
        and (args.layer_scalar or not args.pre_norm or args.moe_biases or args.moe_shared_expert_gate),
        "distribute_saved_activations": is_carrying and args.distribute_saved_activations,
        "qk_clip": args.ropes and args.qk_clip,
    }
    if name := next(filter(clashes.get, clashes), None):
        raise UserError(f"this model's layers do not work with {arguments.spelt(name)}. Leave it out.")


def refuse_for_generation(arguments: Arguments) -> None:
    """The cache lives in our attention, and the logits come from our head."""
    args = arguments.args
    clashes = {"spec": args.spec, "transformer_impl": args.transformer_impl != "local", "fast_path": not args.fast_path}
    clashes |= {
        "use_mup": args.use_mup,
        "moe_token_dispatcher_type": args.num_experts and args.moe_token_dispatcher_type != "alltoall",
    }
    flag = next((arguments.flag(name) for name in clashes if clashes[name]), None) or unsupported_attention_flag(args)
    if flag is not None:
        raise UserError(f"generating text does not work with {flag}. Leave it out.")
    Architecture.of(vars(args)).require(Feature.GENERATION)


def _refuse_for_routers(arguments: Arguments) -> None:
    args = arguments.args
    for name in ("moe_aux_loss_coeff", "moe_z_loss_coeff"):
        if args.mlp_chunks_for_training > 1 and np.any(getattr(args, name)):
            raise UserError(f"--mlp-chunks-for-training does not work with {arguments.flag(name)}. Leave one out.")


def refuse_for_full_training(arguments: Arguments) -> None:
    args, scope = arguments.args, "moe_router_quantile_balancing_estimation_scope"
    has_quantiles = args.num_experts and "quantile_balancing" in args.moe_router_load_balancing_type
    if has_quantiles and getattr(args, scope) == "micro_batch" and not objectives.of(args).reads_text:
        raise UserError(
            "quantile balancing by micro-batch needs tokens that divide among the experts, and samples' lengths vary. "
            f"Give {arguments.flag(scope)} global_batch, or train adapters."
        )


def _refuse_ignored_rope_flags(arguments: Arguments) -> None:
    args = arguments.args
    if args.multi_latent_attention or args.scaled_rope or args.position_embedding_type == "yarn":
        for name in ("use_rope_scaling", "rotary_seq_len_interpolation_factor"):
            if arguments.given(name):
                raise UserError(f"{arguments.flag(name)} does not combine with this model's own rope. Leave it out.")
