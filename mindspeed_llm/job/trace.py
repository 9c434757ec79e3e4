"""`plan --trace`: running a checked job's steps as one rank of a traced device, and counting what one costs."""

import contextlib
import io
import os
import sys
import tempfile
import traceback
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

import torch.distributed as dist
from megatron.core.datasets.utils import Split
from megatron.training.callbacks import Callback, CallbackContext

from mindspeed_llm import console, device, objectives
from mindspeed_llm.checkpoint.blanks import BlankSamples, BlankWeights, blank_factor
from mindspeed_llm.checkpoint.record import RunRecord
from mindspeed_llm.checkpoint.sources import Weights
from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.data.samples import Rows
from mindspeed_llm.device.tracing.meter import METER
from mindspeed_llm.device.tracing.step import Figures
from mindspeed_llm.errors import UserError, one_line
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.job import fsdp_flags, job_data, sample_flags, speed_flags
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.resolver import ResolvedJob
from mindspeed_llm.training.reference import StartingAdapters
from mindspeed_llm.training.run import Job

# The first two allocate the optimizer's state, and fill caches.
_TRACED_STEP = 3
# A trace reads no checkpoint, writes nothing, and neither validates nor stops early.
_SWITCHED_OFF = dict.fromkeys(
    (
        *("load", "pretrained_checkpoint", "save", "save_interval", "metrics_file", "tensorboard_dir", "wandb_project"),
        *("eval_interval", "exit_interval", "exit_duration_in_mins", "train_samples"),
    )
) | dict.fromkeys(("eval_at_start", "profile", "use_pytorch_profiler", "async_save", "perform_initialization"), False)
_NO_SCHEDULE_BY_SAMPLES = {"lr_decay_style": "constant", "lr_decay_samples": None, "lr_warmup_samples": 0}
_NO_FILES = dict.fromkeys(("data_path", "train_data_path", "valid_data_path", "test_data_path"))


class _Finished(BaseException):
    pass


class _Steps(Callback):
    figures: Figures

    def __init__(self) -> None:
        self._begun = 0

    def on_train_step_start(self, context: CallbackContext) -> None:
        if self._begun == _TRACED_STEP:
            step, updated = METER.end_step(), sum(each.numel() for each in context.optimizer.get_parameters())
            self.figures = step.figures(updated, with_times=device.current().name == "cuda")
            raise _Finished
        self._begun += 1
        if self._begun == _TRACED_STEP:
            METER.begin_step()


def of(job: ResolvedJob, notes: list[str]) -> Figures:
    arguments, steps = job.arguments, _Steps()
    args = arguments.args
    _refuse_untraceable(arguments)
    note_limits(args, notes)
    # The one that computes the loss and reads the data.
    rank = args.world_size - args.world_size // args.pipeline_model_parallel_size
    METER.values.limit = max(METER.values.limit, 8 * speed_flags.most_tokens(args) * (args.num_experts or 1))
    with tempfile.TemporaryDirectory() as folder, as_rank(rank, is_quiet=not args.verbose):
        data = _data(job, folder, notes)
        if args.train_samples:
            vars(args).update(_NO_SCHEDULE_BY_SAMPLES)
        vars(args).update(_SWITCHED_OFF, rank=rank, local_rank=0, use_gloo_process_groups=False)
        args.train_iters = max(args.train_iters or 0, _TRACED_STEP + 1)
        blank = BlankWeights(vars(args))
        reference = blank if objectives.of(args).has_reference and job.adapter is None else None
        weights = Weights(initial=blank, adapter=job.adapter, factors=blank_factor, reference=reference)
        with failures_in_one_line(), console.keeping_notes(notes), contextlib.suppress(_Finished), METER:
            configured = Job.configure(args, weights, RunRecord(), (), dist.HashStore())
            own = {name: getattr(job.job, name) for name in ("forward_step", "reported")}
            frozen = job.teacher.model if job.teacher else job.job.reference and StartingAdapters()
            data.run(replace(configured, more_callbacks=[steps], reference=frozen, **own))
    return steps.figures


def note_limits(args: Namespace, notes: list[str]) -> None:
    if not (args.bf16 or args.fp16) and device.current().name == "cuda":
        notes.append("note: the predicted times assume 16-bit matmuls, so fp32 will be slower. --bf16 selects them.")
    if args.pipeline_model_parallel_size > 1:
        notes.append("note: the trace is of the last pipeline stage, and leaves out its waits for the others.")


def _refuse_untraceable(arguments: Arguments) -> None:
    args = arguments.args
    if objectives.of(args).reads_prompts:
        raise UserError(
            f"--trace cannot follow the sampling of --stage {args.stage}. Trace `generate` for a decoding step."
        )
    untraceable = {
        "FSDP": fsdp_flags.is_on(args),
        "--fp16, whose loss scale follows the values": args.fp16,
        "pipeline stages that tell each other their samples' lengths": args.pipeline_model_parallel_size > 1
        and not objectives.of(args).reads_text,
    }
    if what := next(filter(untraceable.get, untraceable), None):
        raise UserError(f"--trace cannot follow {what}. Trace the job without that, or leave out --trace.")


def _data(job: ResolvedJob, scratch: str, notes: list[str]) -> job_data.Data:
    arguments, args, objective = job.arguments, job.arguments.args, objectives.of(job.arguments.args)
    if not objective.reads_text and job.sources:
        if args.hf_model and args.tokenizer_type == "NullTokenizer" and not arguments.given("tokenizer_type"):
            with job.hub.active():
                _fetch_tokenizer(arguments)
        sample_flags.read_chat_template(args)
        return job_data.prepare(arguments, job.sources, Encoder(args), trains=True)
    vars(args).update(_NO_FILES, tokenizer_type="NullTokenizer", data_cache_path=scratch, split="100,0,0")
    if objective.reads_text:  # Its sequences are all equally long, whatever the text.
        args.mock_data = True
        return job_data.Data({})
    notes.append("note: without its data, the trace takes every sample to have --seq-length tokens.")
    count = args.global_batch_size * _TRACED_STEP  # In a later epoch, a reference's scores would be known.
    samples = BlankSamples.filling(args.seq_length, count, pairs=objective.reads_pairs)
    return job_data.Data({}, rows={Split.train: Rows(samples, None)})


def _fetch_tokenizer(arguments: Arguments) -> None:
    """A plan fetches only the config."""
    args = arguments.args
    if (model := HfModel(args.hf_model)).has_tokenizer:
        args.tokenizer_type, args.tokenizer_model = "HuggingFaceTokenizer", str(model.folder)


@contextlib.contextmanager
def as_rank(rank: int, *, is_quiet: bool) -> Iterator[None]:
    speaker, os.environ["RANK"] = os.environ["RANK"], str(rank)
    try:
        # The steps' losses are made up.
        with console.without_json(), contextlib.redirect_stdout(io.StringIO() if is_quiet else sys.stdout):
            yield
    finally:
        os.environ["RANK"] = speaker


@contextlib.contextmanager
def failures_in_one_line() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        METER.end_step()
        frames = [each for each in traceback.extract_tb(error.__traceback__) if "/torch/" not in each.filename]
        place = next(each.name for each in reversed(frames) if "/tracing/" not in each.filename)
        raise UserError(
            f"--trace cannot follow this job through {place} ({one_line(error, 200)}). "
            "Leave it out; --verbose shows more."
        ) from error
