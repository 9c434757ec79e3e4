"""Running a resolved job. It is the first to write anything."""

import contextlib
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from megatron.training.callbacks import Callback

from mindspeed_llm import console, logs
from mindspeed_llm.checkpoint import base_tokenizer
from mindspeed_llm.checkpoint.saving import Saver
from mindspeed_llm.errors import UserError, lack_of_space
from mindspeed_llm.job import job_file, sample_flags, tracker_flags
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.megatron_errors import failures_explained
from mindspeed_llm.job.resolver import ResolvedJob
from mindspeed_llm.job.summary import print_summary
from mindspeed_llm.patches import metadata
from mindspeed_llm.patches.saving import ending_steps_through
from mindspeed_llm.training.interrupts import Interrupts, saves_on_ctrl_c
from mindspeed_llm.training.log_guards import guarding_logs
from mindspeed_llm.training.run import Job


def load_only_plain_data() -> None:
    """Torch's distributed checkpoints would unpickle whatever a file names."""
    os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
    os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)


def prepare(resolved: ResolvedJob, callbacks: Sequence[Callback] = ()) -> Job | None:
    """Takes the job's folders. None if it has finished already."""
    arguments, job, recovery = resolved.arguments, resolved.job, resolved.recovery
    if resolved.length.is_finished:
        return None
    with resolved.hub.active():
        more = [*job.more_callbacks, *arguments.callbacks(resolved.length.first_iteration)]
    _prepare_outputs(arguments)
    if recovery is not None:
        recovery.claim()
        recovery.on_keepers(lambda: job_file.write(resolved))
        # With all layers frozen, Megatron writes no checkpoint.
        if not arguments.args.freeze_all_layers:
            files = _tokenizer(resolved) if recovery.storage.host_group.rank == 0 else {}
            ranking = resolved.best.ranking if resolved.best else None
            job = replace(job, saver=Saver(recovery.storage, resolved.policy, files, ranking))
    start = resolved.start
    continued = start.checkpoint.path if start.checkpoint and start.continues else None
    return replace(job, more_callbacks=more, last_callbacks=callbacks, continued=continued, is_own_run=start.is_own_run)


def run(resolved: ResolvedJob, job: Job) -> None:
    args, data = resolved.arguments.args, resolved.data
    if args.timing_log_level:
        logging.getLogger("megatron.core.timers").setLevel(logging.INFO)
    print_summary(args, resolved.start, data, resolved.adapter, trains=resolved.trains)
    for flag, samples in data.samples.items():
        if args.show and resolved.encoder is not None:
            sample_flags.show(args.show, data.corpora[flag], samples, resolved.encoder)
    with contextlib.ExitStack() as stack:
        own: list[Callback] = []
        if saves_on_ctrl_c(args):  # Outermost: to all the rest, the run ends as it does at --exit-interval.
            own.append(interrupts := Interrupts())
            stack.enter_context(interrupts.handled())
        if resolved.best:
            own.append(resolved.best)
            stack.enter_context(ending_steps_through(resolved.best.end_step))
        with (
            tracker_flags.tracking(resolved.arguments, job, resolved.length.first_iteration),
            failures_explained(args),
            guarding_logs(args),
            resolved.arguments.around_run(),
            metadata.read_by_rank_zero(),
        ):
            data.run(replace(job, last_callbacks=[*own, *job.last_callbacks]))


def _tokenizer(resolved: ResolvedJob) -> dict[str, bytes]:
    args, tokenizer = resolved.arguments.args, resolved.encoder and resolved.encoder.hugging_face
    if tokenizer is None or not args.save_tokenizer_assets:
        return {}
    folder = Path(args.tokenizer_model).expanduser()
    return base_tokenizer.to_keep(folder, tokenizer, args.chat_template, args.special_tokens or ())


def _prepare_outputs(arguments: Arguments) -> None:
    """Find out now, not after the first hours, that something cannot be written."""
    for name in ("save", "tensorboard_dir", "data_cache_path", "metrics_file", "log_completions"):
        if (value := getattr(arguments.args, name)) is None:
            continue
        path = Path(value)
        try:
            if name in ("metrics_file", "log_completions"):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.open("a").close()
            else:
                path.mkdir(parents=True, exist_ok=True)
                if name != "data_cache_path" and not os.access(path, os.W_OK):
                    raise PermissionError("permission denied")
        except OSError as error:
            if name in ("tensorboard_dir", "metrics_file") and lack_of_space(error):
                if console.is_speaker():
                    logs.warn_once(f"--{name.replace('_', '-')} {value}", error)
                continue
            raise UserError(
                f"{arguments.spelt(name)} cannot be written ({error.strerror or error}). Choose another place."
            ) from error
