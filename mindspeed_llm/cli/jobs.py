"""`pretrain` and `evaluate`: from the command line to a running job. All checks come before the model is built."""

import logging
import os
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.training import arguments as megatron_arguments
from megatron.training.checkpointing import load_args_from_checkpoint

from mindspeed_llm import console, device
from mindspeed_llm.cli import data_flags, layout, model_flags, refusals, resume
from mindspeed_llm.cli.arguments import Arguments
from mindspeed_llm.cli.megatron_errors import failures_explained, refusals_as_errors
from mindspeed_llm.cli.summary import print_summary
from mindspeed_llm.config import LayerSettings
from mindspeed_llm.data.corpus import Corpus
from mindspeed_llm.data.datasets import RecordWindows
from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.errors import UserError
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.training.checkpoints import RunRecord
from mindspeed_llm.training.run import Job

_DEFAULT_SEQ_LENGTH = 2048
# With the values that switch them off.
_TRAINING_ONLY: dict[str, Any] = {
    "split": "100,0,0",
    "eval_iters": 1,
    "eval_samples": 1,
    "save": None,
    "train_iters": 0,
    "train_samples": None,
    "full_validation": False,
    "eod_mask_loss": False,
    "reset_attention_mask": False,
    "reset_position_ids": False,
}


def run(command: str, words: list[str]) -> None:
    trains = command == "pretrain"
    arguments = Arguments(words)
    args = arguments.args
    arguments.default({"transformer_impl": "local"})
    refusals.refuse_unsupported(arguments)
    layout.check_counts(arguments)
    data_flags.check_data_is_named(arguments, trains=trains)
    if not trains:
        _switch_training_off(arguments)

    start = resume.choose_start(arguments, trains=trains)
    hf_model = HfModel(args.hf_model) if args.hf_model else None
    if args.use_checkpoint_args and start.checkpoint and not start.record:
        load_args_from_checkpoint(args)
    model_flags.adopt_model(arguments, hf_model, start.checkpoint)
    _set_defaults(arguments, trains=trains, is_pretrained=bool(hf_model or start.checkpoint))
    resume.inherit(arguments, start)
    _check_flags(arguments, trains=trains, has_weights=bool(hf_model or start.checkpoint))

    encoder = Encoder(args)
    model_flags.settle_vocabulary(arguments, encoder.vocab_size)
    corpora = data_flags.load_corpora(arguments, encoder, trains=trains)
    data_flags.settle_split(arguments, corpora.get("--data-path"))
    held_out_samples = data_flags.held_out_samples(arguments, corpora)
    job = _configure(arguments, hf_model, start, corpora)

    if start.continues and start.checkpoint and args.train_iters and start.checkpoint.iteration >= args.train_iters:
        if not start.is_own_run:
            raise UserError(
                f"--load {args.load} is at iteration {start.checkpoint.iteration} already. "
                "Raise --train-iters, or add --finetune."
            )
        console.say(f"{args.save} is at iteration {start.checkpoint.iteration} already. Raise --train-iters to go on.")
        return
    windows = None if trains else _record_windows(corpora["--data-path"], args.seq_length)
    _prepare_outputs(arguments)
    if args.timing_log_level:
        logging.getLogger("megatron.core.timers").setLevel(logging.INFO)
    print_summary(args, start, corpora, trains=trains)
    with failures_explained(args):
        if windows is None:
            job.train(held_out_samples)
        else:
            job.evaluate(windows)
    dist.destroy_process_group()


def _switch_training_off(arguments: Arguments) -> None:
    if unused := [arguments.flag(name) for name in _TRAINING_ONLY if arguments.given(name)]:
        console.say(f"note: evaluate scores each record of --data-path once, so it has no use for {', '.join(unused)}.")
    vars(arguments.args).update(_TRAINING_ONLY, skip_train=True, no_load_rng=True)


def _set_defaults(arguments: Arguments, *, trains: bool, is_pretrained: bool) -> None:
    args = arguments.args
    seq_length = min(_DEFAULT_SEQ_LENGTH, args.max_position_embeddings or _DEFAULT_SEQ_LENGTH)
    arguments.default(
        {
            "seq_length": seq_length,
            "micro_batch_size": 1,
            "lr": 5e-5 if is_pretrained else 3e-4,
            "log_interval": 1,
            "num_workers": device.current().data_workers,
            "rerun_mode": "disabled",
            "dist_ckpt_optim_fully_reshardable": True,
            "calculate_per_token_loss": True,
            # The loss is a sum until the step ends, so fp16 needs a smaller scale and a wider buffer.
            "initial_loss_scale": 2.0**10,
            "accumulate_allreduce_grads_in_fp32": args.fp16,
        }
    )
    args.max_position_embeddings = args.max_position_embeddings or args.seq_length
    args.create_attention_mask_in_dataloader = False  # The forward step builds a mask when it needs one.
    fills_pipeline = layout.has_virtual_stages(arguments) or not trains
    if not args.step_batch_size_schedule:
        micro_batches = args.pipeline_model_parallel_size if fills_pipeline else 1
        arguments.default(
            {"global_batch_size": args.micro_batch_size * layout.data_parallel_size(arguments) * micro_batches}
        )


def _check_flags(arguments: Arguments, *, trains: bool, has_weights: bool) -> None:
    args = arguments.args
    if trains and not (args.train_iters or args.train_samples):
        raise UserError("say how long to train for, with --train-iters N.")
    if not has_weights and not trains:
        raise UserError("there are no weights to evaluate. Give --hf-model or --load.")
    if not has_weights and not args.perform_initialization:
        raise UserError("--no-initialization would leave the weights undefined. Give --hf-model or --load.")
    LayerSettings.of(args)
    refusals.refuse_combinations(arguments)
    layout.check_model_divides(arguments)
    layout.check_batch_divides(arguments)


def _configure(arguments: Arguments, hf_model: HfModel | None, start: resume.Start, corpora: dict[str, Corpus]) -> Job:
    args = arguments.args
    weights = hf_model if start.checkpoint is None else None
    if weights is not None:
        weights.tensor_files  # noqa: B018 - checks the files before any rank builds the model
        args.perform_initialization = False
    # Megatron's own fp8 setting leads into TransformerEngine's code.
    args.linear_fp8_format = None
    if args.transformer_impl == "local":
        args.linear_fp8_format, args.fp8 = args.fp8, None
    training = resume.training_of(arguments)
    with refusals_as_errors():
        megatron_arguments.validate_args(args)
    origin = start.record.origin if start.record else None
    record = RunRecord(
        architecture=model_flags.architecture_of(arguments),
        defaults=model_flags.defaults_of(arguments),
        training=training,
        data={flag: corpus.identity() for flag, corpus in corpora.items()},
        origin=hf_model.digest() if hf_model and (weights or (origin and start.is_own_run)) else origin,
    )
    resume.check_same_run(start, record)
    with refusals_as_errors():
        return Job.configure(args, weights, record)


def _record_windows(corpus: Corpus, length: int) -> RecordWindows:
    if corpus.weights is not None:
        raise UserError("--data-path: evaluate scores every record once, so it takes no weights. Give the paths alone.")
    windows = RecordWindows(corpus.files, length)
    if not windows.predicted_tokens:
        raise UserError("--data-path: no record has a second token to predict. Give longer texts.")
    return windows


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
