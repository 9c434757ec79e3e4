"""Settling the flags of `pretrain`, `finetune` and `evaluate`: what needs no data, no weights and no other rank."""

import math
from typing import Any

from megatron.training.checkpointing import load_args_from_checkpoint

from mindspeed_llm import device, objectives
from mindspeed_llm.config import LayerSettings
from mindspeed_llm.errors import UserError
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.job import (
    adapter_flags,
    context_flags,
    fsdp_flags,
    idle,
    indexer_flags,
    layout,
    memory_flags,
    model_flags,
    mtp_flags,
    optimizer_flags,
    overlap_flags,
    refusals,
    resume,
    sharding_flags,
    speed_flags,
    tracker_flags,
    weight_sources,
)
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.megatron_errors import validate
from mindspeed_llm.peft.settings import AdapterSettings

_DEFAULT_SEQ_LENGTH = 2048
_DEFAULT_SAMPLES_PER_STEP = 8
# With the values that switch them off.
_TRAINING_ONLY: dict[str, Any] = {
    "split": "100,0,0",
    "split_method": None,
    "split_seed": None,
    "eval_iters": 1,
    "eval_samples": 1,
    "save": None,
    "train_iters": 0,
    "train_samples": None,
    "epochs": None,
    "sample_prompt": None,
    "full_validation": False,
    "eod_mask_loss": False,
    "reset_attention_mask": False,
    "reset_position_ids": False,
}


def settle(
    arguments: Arguments,
    start: resume.Start,
    hf_model: HfModel | None,
    loaded: weight_sources.LoadedAdapter | None,
    *,
    trains: bool,
    has_weights: bool,
) -> AdapterSettings | None:
    args = arguments.args
    if args.use_checkpoint_args and start.checkpoint and not (start.record or start.rank_files):
        load_args_from_checkpoint(args)
    mtp_flags.before_the_model(arguments, start, hf_model, trains=trains)
    indexer_flags.before_the_model(arguments, hf_model)
    model_flags.adopt_model(arguments, hf_model, start.checkpoint, start.rank_files)
    indexer_flags.settle_model(arguments, start, hf_model)
    arguments.default(objectives.of(args).defaults())
    adapter = adapter_flags.settle_adapter(arguments, start, hf_model, loaded)
    mtp_flags.settle(arguments, start, trains=trains, has_adapters=adapter is not None)
    lr = objectives.of(args).default_lr(has_weights=has_weights, has_adapters=adapter is not None)
    _set_defaults(arguments, trains=trains, lr=lr)
    resume.inherit(arguments, start)
    if trains:
        _settle_batch(arguments)
    indexer_flags.settle_loss(arguments, start, adapter, trains=trains)
    sharding_flags.settle(arguments, start, trains=trains)
    if trains:
        optimizer_flags.settle(arguments, start, has_adapters=adapter is not None)
    fsdp_flags.settle(arguments, has_adapters=adapter is not None)
    _check_flags(arguments, trains=trains, has_weights=has_weights)
    if trains and adapter is None:
        refusals.refuse_for_full_training(arguments)
    overlap_flags.settle(arguments, adapter, trains=trains)
    memory_flags.settle(arguments, trains=trains)
    speed_flags.settle(arguments, adapter, trains=trains)
    sharding_flags.settle_overlap(arguments)
    tracker_flags.check(arguments)
    idle.check(arguments)
    return adapter


def finish(arguments: Arguments, start: resume.Start) -> dict[str, Any]:
    """Once the run's length is known. Returns what its checkpoints record of the training."""
    args = arguments.args
    args.calculate_per_token_loss = not args.loss_per_micro_batch
    optimizer_flags.check(arguments)
    if not args.skip_train and args.clip_grad and args.optimizer in ("adam", "sgd", "muon"):
        # Clipping measures the gradient anyway, and `FiniteSteps` checks that. These wait for each micro-batch.
        args.check_for_nan_in_loss_and_grad = False
    training = resume.training_of(arguments) | optimizer_flags.recorded(arguments)
    if args.use_megatron_fsdp:  # Megatron's checks insist. `PlainCheckpoints` changes it back once they are over.
        args.ckpt_format = "fsdp_dtensor"
    validate(args)
    memory_flags.settle_optimizer(arguments)
    sharding_flags.drop_gathers(arguments, start)
    return training


def switch_training_off(arguments: Arguments) -> None:
    if unused := [arguments.flag(name) for name in _TRAINING_ONLY if arguments.given(name)]:
        arguments.tell(
            f"note: evaluate scores each record of --data-path once, so it has no use for {', '.join(unused)}."
        )
    vars(arguments.args).update(_TRAINING_ONLY, skip_train=True, no_load_rng=True)


def _set_defaults(arguments: Arguments, *, trains: bool, lr: float) -> None:
    args, reads_text = arguments.args, objectives.of(arguments.args).reads_text
    seq_length = min(
        _DEFAULT_SEQ_LENGTH, args.max_position_embeddings or _DEFAULT_SEQ_LENGTH, model_flags.dense_length(args)
    )
    arguments.default(
        {
            "seq_length": seq_length,
            "micro_batch_size": 1,
            "lr": lr,
            "log_interval": 1,
            "num_workers": device.current().data_workers if reads_text else 0,
            "distributed_timeout_minutes": device.current().timeout_minutes,
            "rerun_mode": "disabled",
            "dist_ckpt_optim_fully_reshardable": True,
            # The loss is a sum until the step ends, so fp16 needs a smaller scale and a wider buffer.
            "initial_loss_scale": 2.0**10,
            "accumulate_allreduce_grads_in_fp32": args.fp16,
        }
    )
    if args.fast_path and not args.hidden_dropout:  # It would compile a kernel for one addition.
        args.bias_dropout_fusion = False
    args.max_position_embeddings = args.max_position_embeddings or args.seq_length
    args.create_attention_mask_in_dataloader = False  # The forward step builds a mask when it needs one.
    fills_pipeline = layout.has_virtual_stages(arguments) or not trains
    if not args.step_batch_size_schedule:
        micro_batches = args.pipeline_model_parallel_size if fills_pipeline else 1
        batch = args.micro_batch_size * layout.data_parallel_size(arguments) * micro_batches
        if trains and not reads_text and not arguments.given("micro_batch_size"):
            batch *= math.ceil(_DEFAULT_SAMPLES_PER_STEP / batch)
        arguments.default({"global_batch_size": batch})
    if args.num_experts:
        _set_expert_defaults(arguments, trains=trains)


def _settle_batch(arguments: Arguments) -> None:
    args = arguments.args
    if (batch := objectives.of(args).batch_size(args)) is None:
        return
    if arguments.given("global_batch_size") and args.global_batch_size != batch:
        raise UserError(
            f"{arguments.spelt('global_batch_size')} contradicts --stage {args.stage}, whose own flags make a step "
            f"{batch} samples. Leave it out."
        )
    if batch % (ranks := args.micro_batch_size * layout.data_parallel_size(arguments)):
        raise UserError(
            f"--stage {args.stage}: a step's {batch} completions do not divide among {ranks} data-parallel "
            "micro-batches. Change the prompts per step, or the group size."
        )
    args.global_batch_size, args._is_global_batch_size_explicitly_specified = batch, True


def _set_expert_defaults(arguments: Arguments, *, trains: bool) -> None:
    args = arguments.args
    arguments.default({"moe_token_dispatcher_type": "alltoall"})
    if args.moe_token_dispatcher_type == "allgather" and not (trains and objectives.of(args).reads_text):
        raise UserError("--moe-token-dispatcher-type allgather needs batches of one length. Use alltoall.")
    if trains and args.tensor_model_parallel_size > 1:  # Megatron trains experts in no other way.
        args.sequence_parallel = True


def _check_flags(arguments: Arguments, *, trains: bool, has_weights: bool) -> None:
    args = arguments.args
    if trains and objectives.of(args).reads_text and not (args.train_iters or args.train_samples or args.epochs):
        raise UserError("say how long to train for, with --train-iters N or --epochs N.")
    if not has_weights and not trains:
        raise UserError("there are no weights to evaluate. Give --hf-model or --load.")
    if not has_weights and not args.perform_initialization:
        raise UserError("--no-initialization would leave the weights undefined. Give --hf-model or --load.")
    LayerSettings.of(args)
    refusals.refuse_combinations(arguments)
    layout.check_model_divides(arguments)
    layout.check_batch_divides(arguments)
    context_flags.settle(arguments)
