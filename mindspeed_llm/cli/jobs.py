"""`pretrain`, `finetune` and `evaluate`: from the command line to a running job. Checks come before the model."""

import logging
import math
import os
import uuid
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.training.checkpointing import load_args_from_checkpoint

from mindspeed_llm import console, device
from mindspeed_llm.cli import (
    adapter_flags,
    context_flags,
    data_flags,
    failure,
    fsdp_flags,
    job_data,
    layout,
    model_flags,
    recovery,
    refusals,
    resume,
    sample_flags,
    save_flags,
    stages,
)
from mindspeed_llm.cli.arguments import Arguments
from mindspeed_llm.cli.megatron_errors import failures_explained, refusals_as_errors, validate
from mindspeed_llm.cli.summary import print_summary
from mindspeed_llm.cluster.crew import Crew
from mindspeed_llm.config import LayerSettings
from mindspeed_llm.data.corpus import Corpus
from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.errors import UserError
from mindspeed_llm.hf.loading import HfWeights
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.inference.prompts import Prompts
from mindspeed_llm.training.checkpoints import RunRecord
from mindspeed_llm.training.run import Job
from mindspeed_llm.training.sample_answers import SampleAnswers
from mindspeed_llm.training.saving import Saver
from mindspeed_llm.training.weights import Weights, reference_to

_DEFAULT_SEQ_LENGTH = 2048
_DEFAULT_SAMPLES_PER_STEP = 8
# With the values that switch them off.
_TRAINING_ONLY: dict[str, Any] = {
    "split": "100,0,0",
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


def run(command: str, words: list[str]) -> None:
    arguments = Arguments(words)
    arguments.default({"transformer_impl": "local"})
    refusals.refuse_unsupported(arguments)
    layout.check_counts(arguments)
    # Torch's distributed checkpoints would unpickle whatever a file names.
    os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
    os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
    with failure.ending_together(crew := Crew()):
        _run(command, arguments, crew)


def _run(command: str, arguments: Arguments, crew: Crew) -> None:
    args, trains = arguments.args, command != "evaluate"
    flags_digest = recovery.check_flags_agree(crew, arguments)
    data_flags.check_data_is_named(arguments, trains=trains)
    sources = data_flags.find_sources(arguments, trains=trains)
    if not trains:
        _switch_training_off(arguments)
        found = data_flags.stage_of(args, sources, has_json_keys=arguments.given("json_keys"))
        args.stage = args.stage or ("pretrain" if found == "pretrain" else "sft")

    loaded = adapter_flags.route_lora_load(arguments)
    recovered = recovery.Recovery(arguments, crew, flags_digest) if args.save else None
    newest = recovered.iteration if recovered else None
    start = resume.settle_stage(arguments, resume.choose_start(arguments, trains=trains, newest=newest), command)
    recovery.check_hosts_agree(crew, {"the checkpoint to start from": start.checkpoint and start.checkpoint.identity()})
    if start.checkpoint and not newest:
        recovery.check_whole(crew, "--load", start.checkpoint)
    refusals.refuse_for_stage(arguments)
    hf_model = HfModel(args.hf_model) if args.hf_model else None
    if args.use_checkpoint_args and start.checkpoint and not start.record:
        load_args_from_checkpoint(args)
    model_flags.adopt_model(arguments, hf_model, start.checkpoint)
    adapter = adapter_flags.settle_adapter(arguments, start, hf_model, loaded)
    has_weights = bool(hf_model or start.checkpoint)
    _set_defaults(arguments, trains=trains, lr=_default_lr(args.stage, has_weights, adapter is not None))
    resume.inherit(arguments, start)
    fsdp_flags.settle(arguments, has_adapters=adapter is not None)
    _check_flags(arguments, trains=trains, has_weights=has_weights)
    policy = save_flags.settle(arguments)

    sample_flags.read_chat_template(args)
    encoder = Encoder(args)
    model_flags.settle_vocabulary(arguments, encoder.vocab_size)
    stages.settle_split(arguments, args.seq_length, updates_weights=trains and adapter is None)
    data = job_data.prepare(arguments, sources, encoder, trains=trains)
    weights = adapter_flags.plan_weights(arguments, start, hf_model, adapter, loaded, trains=trains)
    job = _configure(arguments, hf_model, start, weights, data.corpora, encoder, crew, flags_digest)
    if _is_finished(arguments, start):
        return
    _prepare_outputs(arguments)
    if recovered is not None:
        recovered.claim()
        # With all layers frozen, Megatron writes no checkpoint.
        job = replace(job, saver=None if args.freeze_all_layers else Saver(recovered.storage, policy))
    if args.timing_log_level:
        logging.getLogger("megatron.core.timers").setLevel(logging.INFO)
    if trains and hf_model and hf_model.asks_for_balance_loss and not arguments.given("moe_aux_loss_coeff"):
        console.say("note: the config's router_aux_loss_coef is not applied. --moe-aux-loss-coeff adds Megatron's.")
    print_summary(args, start, data, adapter, trains=trains)
    for flag, samples in data.samples.items():
        sample_flags.show(args.show or 0, data.corpora[flag], samples, encoder)
    with failures_explained(args):
        data.run(job)
    dist.destroy_process_group()


def _is_finished(arguments: Arguments, start: resume.Start) -> bool:
    args = arguments.args
    if not (start.continues and start.checkpoint and args.train_iters) or start.checkpoint.iteration < args.train_iters:
        return False
    state = (
        f"is at iteration {start.checkpoint.iteration} already. Raise {'--epochs' if args.epochs else '--train-iters'}"
    )
    if not start.is_own_run:
        raise UserError(f"--load {args.load} {state}, or add --finetune.")
    console.say(f"{args.save} {state} to go on.")
    return True


def _default_lr(stage: str, has_weights: bool, has_adapters: bool) -> float:
    if stage == "dpo":
        return 1e-5 if has_adapters else 1e-6
    return 2e-4 if has_adapters else 5e-5 if has_weights else 3e-4


def _switch_training_off(arguments: Arguments) -> None:
    if unused := [arguments.flag(name) for name in _TRAINING_ONLY if arguments.given(name)]:
        console.say(f"note: evaluate scores each record of --data-path once, so it has no use for {', '.join(unused)}.")
    vars(arguments.args).update(_TRAINING_ONLY, skip_train=True, no_load_rng=True)


def _set_defaults(arguments: Arguments, *, trains: bool, lr: float) -> None:
    args = arguments.args
    seq_length = min(_DEFAULT_SEQ_LENGTH, args.max_position_embeddings or _DEFAULT_SEQ_LENGTH)
    arguments.default(
        {
            "seq_length": seq_length,
            "micro_batch_size": 1,
            "lr": lr,
            "log_interval": 1,
            "num_workers": device.current().data_workers if args.stage == "pretrain" else 0,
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
        if trains and args.stage != "pretrain" and not arguments.given("micro_batch_size"):
            batch *= math.ceil(_DEFAULT_SAMPLES_PER_STEP / batch)
        arguments.default({"global_batch_size": batch})
    if args.num_experts:
        _set_expert_defaults(arguments, trains=trains)


def _set_expert_defaults(arguments: Arguments, *, trains: bool) -> None:
    args = arguments.args
    arguments.default({"moe_token_dispatcher_type": "alltoall"})
    if args.moe_token_dispatcher_type == "allgather" and (args.stage != "pretrain" or not trains):
        raise UserError("--moe-token-dispatcher-type allgather needs batches of one length. Use alltoall.")
    if trains and args.tensor_model_parallel_size > 1:  # Megatron trains experts in no other way.
        args.sequence_parallel = True


def _check_flags(arguments: Arguments, *, trains: bool, has_weights: bool) -> None:
    args = arguments.args
    if trains and args.stage == "pretrain" and not (args.train_iters or args.train_samples or args.epochs):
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


def _configure(
    arguments: Arguments,
    hf_model: HfModel | None,
    start: resume.Start,
    weights: Weights,
    corpora: dict[str, Corpus],
    encoder: Encoder,
    crew: Crew,
    flags_digest: str,
) -> Job:
    args, earlier = arguments.args, start.record or RunRecord()
    if weights.initial is not None:
        args.perform_initialization = False
    args.calculate_per_token_loss = not args.loss_per_micro_batch
    if args.train_iters and args.lr_warmup_iters >= (args.lr_decay_iters or args.train_iters):
        raise UserError(
            f"--lr-warmup-iters {args.lr_warmup_iters} is not less than the schedule's "
            f"{args.lr_decay_iters or args.train_iters} steps. Lower it, or use --lr-warmup-fraction."
        )
    resume.fit_schedule_to_length(arguments, start)
    training = resume.training_of(arguments)
    if args.use_megatron_fsdp:  # Megatron's checks insist. `PlainCheckpoints` changes it back once they are over.
        args.ckpt_format = "fsdp_dtensor"
    validate(args)
    begins_here = isinstance(weights.initial, HfWeights) or (earlier.origin and start.is_own_run)
    base = weights.initial if weights.adapter else weights.reference
    terminators = {each.terminator for corpus in corpora.values() for each in corpus.manifests}
    record = RunRecord(
        run=(earlier.run if start.is_own_run else None) or crew.from_all(uuid.uuid4().hex)[0],
        command=flags_digest,
        terminators=sorted({token for token in terminators if token is not None}.union(earlier.terminators)),
        architecture=model_flags.architecture_of(arguments),
        defaults=model_flags.defaults_of(arguments),
        training=training,
        data={flag: corpus.identity() for flag, corpus in corpora.items()},
        origin=hf_model.digest() if hf_model and begins_here else earlier.origin,
        adapter=asdict(weights.adapter) if weights.adapter else None,
        base=reference_to(base) if base else None,
        hf_files=earlier.hf_files or (hf_model.config_files() if hf_model else {}),
    )
    resume.check_same_run(start, record)
    weights_digests = [record.origin, record.base and record.base["digest"]]
    facts = {"their data": record.data, "the model's weights": weights_digests}
    recovery.check_hosts_agree(
        crew, facts | {"the model's config": [record.architecture, record.training, record.adapter]}
    )
    samples = []
    if args.sample_prompt:
        refusals.refuse_for_generation(arguments)
        prompts = Prompts(encoder, max(args.seq_length, args.max_position_embeddings), args.vocab_size)
        samples = [SampleAnswers(args, prompts, record, is_chat=bool(terminators - {None}))]
    elif arguments.given("sample_tokens"):
        raise UserError("--sample-tokens would be ignored without --sample-prompt. Add that, or leave it out.")
    with refusals_as_errors():
        return Job.configure(args, weights, record, samples, crew.store)


def _prepare_outputs(arguments: Arguments) -> None:
    """Find out now, not after the first hours, that something cannot be written."""
    for name in ("save", "tensorboard_dir", "data_cache_path", "metrics_file"):
        if (value := getattr(arguments.args, name)) is None:
            continue
        path = Path(value)
        try:
            if name == "metrics_file":
                path.parent.mkdir(parents=True, exist_ok=True)
                path.open("a").close()
            else:
                path.mkdir(parents=True, exist_ok=True)
                if name != "data_cache_path" and not os.access(path, os.W_OK):
                    raise PermissionError("permission denied")
        except OSError as error:
            raise UserError(
                f"{arguments.spelt(name)} cannot be written ({error.strerror or error}). Choose another place."
            ) from error
