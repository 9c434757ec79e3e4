"""How long a run is, and where in its schedule it stands when it goes on with another batch size."""

import math
from argparse import Namespace
from dataclasses import dataclass, field

import torch
from megatron.core.num_microbatches_calculator import StepBatchsizeNumMicroBatchesCalculator
from megatron.training.callbacks import Callback
from megatron.training.utils.checkpoint_utils import TRAIN_STATE_FILE

from mindspeed_llm import objectives
from mindspeed_llm.checkpoint.record import Checkpoint, damaged
from mindspeed_llm.errors import UserError
from mindspeed_llm.job import data_flags
from mindspeed_llm.job.arguments import Arguments, Source
from mindspeed_llm.job.megatron_errors import refusals_as_errors
from mindspeed_llm.job.resume import STRETCHES, Start
from mindspeed_llm.training.callbacks import StartAt
from mindspeed_llm.training.schedule import EndAt, ScheduleBySamples, ScheduleBySteps

# For data that has not been read.
ASSUMED_STEPS = 1_000_000


@dataclass
class Length:
    """
    Attributes:
        extra_samples: What has been consumed beyond this batch size in each step. Negative if it has grown.
        is_finished: The checkpoint is at the end already.
    """

    first_iteration: int = 0
    extra_samples: int = 0
    callbacks: list[Callback] = field(default_factory=list)
    is_finished: bool = False


def steps_of(epochs: float, rows: int, batch: int) -> int:
    """An epoch's last batch may be short."""
    return max(1, math.ceil(round(epochs * math.ceil(rows / batch), 6)))


def settle(arguments: Arguments, start: Start, per_epoch: int | None) -> Length:
    """Sets `train_iters`, unless the run is counted in samples."""
    args, length = arguments.args, Length()
    batch, consumed = args.global_batch_size, 0
    if start.checkpoint and start.continues:
        length.first_iteration = start.checkpoint.iteration
        consumed = _consumed(start, start.checkpoint, batch or 0)
        if not args.step_batch_size_schedule:
            length.extra_samples = consumed - length.first_iteration * batch
        elif args.train_iters and not (args.no_load_optim or start.rank_files):
            _check_batch_schedule(arguments, length.first_iteration, consumed)
        length.callbacks += _legacy_start(arguments, start, length.first_iteration, consumed)
    goes_by_samples = bool(args.epochs and per_epoch and length.extra_samples and _is_a_stream(arguments))
    is_known = bool(per_epoch or args.train_iters or args.train_samples)
    if goes_by_samples:
        remaining = max(0, math.ceil(round(args.epochs * per_epoch, 6)) - consumed)
        args.train_iters = length.first_iteration + math.ceil(remaining / batch)
    elif not (args.train_iters or args.train_samples):
        args.train_iters = steps_of(args.epochs or 1, per_epoch, batch) if per_epoch else ASSUMED_STEPS
    if not is_known:
        return length
    last = args.train_iters
    if args.train_samples and length.extra_samples:
        last = length.first_iteration + max(0, args.train_samples - consumed) // batch
        length.callbacks.append(EndAt(last))
    length.is_finished = _is_finished(arguments, start, last)
    if not length.is_finished and _makes_new_schedule(arguments, start, length) and length.extra_samples:
        schedule = ScheduleBySamples(args.lr_warmup_fraction) if goes_by_samples else ScheduleBySteps()
        length.callbacks += [schedule] if args.train_iters else []
    return length


def _is_a_stream(arguments: Arguments) -> bool:
    """Whether the data's order is the same at any batch size."""
    return objectives.of(arguments.args).reads_text or data_flags.is_weighted(arguments)


def samples_in_all(args: Namespace, start: Start) -> int:
    """What a settled run will have consumed at its end, if its batch size stays."""
    batch, steps, consumed = args.global_batch_size, 0, 0
    if start.checkpoint and start.continues:
        steps, consumed = start.checkpoint.iteration, _consumed(start, start.checkpoint, batch)
    remaining = (args.train_samples - consumed) // batch if args.train_samples else args.train_iters - steps
    return consumed + batch * remaining


def _consumed(start: Start, checkpoint: Checkpoint, batch: int) -> int:
    if (file := checkpoint.path / TRAIN_STATE_FILE).is_file() and not start.rank_files:
        try:
            return int(torch.load(file, map_location="cpu", weights_only=True)["consumed_train_samples"])
        except Exception as error:  # Unpickling fails in any way.
            flag = "--save" if start.is_own_run else "--load"
            raise damaged(flag, checkpoint.path, f"{file.name} cannot be read as plain data") from error
    stored = start.rank_files and start.rank_files.args.get("consumed_train_samples")
    return stored if stored and isinstance(stored, int) else checkpoint.iteration * batch


def _check_batch_schedule(arguments: Arguments, steps: int, consumed: int) -> None:
    """Megatron places the learning rate's schedule by the samples that this one would have consumed."""
    args, expected = arguments.args, 0
    with refusals_as_errors():
        sizes = StepBatchsizeNumMicroBatchesCalculator(1, 1, False, 1, args.step_batch_size_schedule, args.seq_length)
    for _ in range(steps):
        sizes.update(expected, consistency_check=False)
        expected += sizes.get_current_global_batch_size()
    if expected != consumed:
        raise UserError(
            f"{arguments.spelt('step_batch_size_schedule')} would have consumed {expected:,} samples in the "
            f"checkpoint's {steps:,} steps, which took {consumed:,}. Begin it with the batch sizes that the run had, "
            "or use --global-batch-size."
        )


def _legacy_start(arguments: Arguments, start: Start, iteration: int, samples: int) -> list[Callback]:
    if not start.rank_files:
        return []
    moves_schedule = not arguments.args.no_load_optim
    if moves_schedule:
        arguments.tell(
            f"warning: the optimizer state in {start.rank_files.path} cannot be restored, so it starts afresh."
        )
    arguments.tell(f"note: continuing after step {iteration} and {samples:,} samples, though in our order of the data.")
    return [StartAt(iteration, samples, moves_schedule=moves_schedule)]


def _is_finished(arguments: Arguments, start: Start, last: int | None) -> bool:
    args = arguments.args
    if not (start.continues and start.checkpoint and last) or start.checkpoint.iteration < last:
        return False
    flag = "--epochs" if args.epochs else "--train-samples" if args.train_samples else "--train-iters"
    state = f"is at iteration {start.checkpoint.iteration} already. Raise {flag}"
    if not start.is_own_run:
        raise UserError(f"--load {start.checkpoint.folder} {state}, or add --finetune.")
    arguments.tell(f"{args.save} {state} to go on.")
    return True


def _makes_new_schedule(arguments: Arguments, start: Start, length: Length) -> bool:
    """Whether the flags' schedule takes over from the checkpoint's. Tells Megatron which it is."""
    args = arguments.args
    if not start.continues or args.no_load_optim:
        return False
    if args.use_checkpoint_opt_param_scheduler:
        if length.extra_samples and not args.train_samples:
            arguments.tell(
                "warning: the checkpoint's schedule counts samples, so at another batch size it does not end with the "
                "run. Without --use-checkpoint-opt-param-scheduler it is fitted."
            )
        return False
    if start.record and not args.override_opt_param_scheduler:
        names = ("train_iters", "train_samples", "global_batch_size", "step_batch_size_schedule", *STRETCHES)
        stored = {name: start.record.training.get(name, arguments.default_of(name)) for name in names}
        changed = [name for name in names if getattr(args, name) != stored[name]]
        if (
            changed == ["global_batch_size"]
            and args.train_iters
            and arguments.source("train_iters") is Source.CHECKPOINT
        ):
            arguments.tell(f"note: the run still ends at step {args.train_iters}. With --epochs it ends with the data.")
        if {"train_iters", "train_samples"} & set(changed):
            arguments.tell(
                "note: the run's length has changed, so the learning rate follows a schedule of the new length."
            )
        args.override_opt_param_scheduler = bool(changed)
        # An earlier start has fitted it to the new batch size.
        args.use_checkpoint_opt_param_scheduler = bool(length.extra_samples and not changed)
    return bool(args.override_opt_param_scheduler or start.rank_files)
