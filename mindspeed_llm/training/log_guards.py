"""Keeping Megatron's logs and dumps from ending a run. They are wrapped only while one of our jobs runs."""

import contextlib
import functools
from argparse import Namespace
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path

from megatron.training import get_train_state, global_vars

from mindspeed_llm import logs
from mindspeed_llm.errors import lack_of_space
from mindspeed_llm.patching import Patch, Patcher

type Function = Callable[..., object]
type Wrapper = Callable[[Function], Function]

_TRACER = "megatron.core.transformer.moe.router_trace:RouterTracer"
_DUMPS = ("save_params_interval", "save_activations_interval", "save_wgrads_interval", "save_dgrads_interval")


@contextlib.contextmanager
def guarding_logs(args: Namespace) -> Iterator[None]:
    patcher = Patcher("megatron")
    patcher.apply(
        Patch(
            name="log-or-go-on",
            target=target,
            action="wrap",
            using=wrapper,
            signature="...",
            why="A log that cannot be written would end the run.",
            until="Megatron catches the error.",
        )
        for target, wrapper in _targets(args)
    )
    try:
        yield
    finally:
        if writer := global_vars._GLOBAL_TENSORBOARD_WRITER:  # Its queue must be empty before the guard goes.
            writer.flush()
        patcher.undo()


def _targets(args: Namespace) -> Iterator[tuple[str, Wrapper]]:
    """None of these has a collective after its write, so a rank that fails stays in step."""
    if args.tensorboard_dir:
        log = f"--tensorboard-dir {args.tensorboard_dir}"
        yield "megatron.training.global_vars:_set_tensorboard_writer", _optional(log)
        # Its thread writes. One that died would print a traceback, and could leave a flush waiting for ever.
        until_it_fails = _until_it_fails(log)
        yield "tensorboard.summary.writer.record_writer:RecordWriter.write", until_it_fails
        yield "tensorboard.summary.writer.record_writer:RecordWriter.flush", until_it_fails
    if args.log_progress:
        yield "megatron.training.utils.log_utils:append_to_progress_log", _whole_lines
        yield "megatron.training.training:get_start_time_from_progress_log", _or_this_start
    if args.profile:
        yield "torch.profiler.profiler:profile._trace_ready", _optional("--profile's trace")
    if args.record_memory_history:
        yield "torch.cuda.memory:_dump_snapshot", _optional("--memory-snapshot-path")
    if args.config_logger_dir:
        yield "megatron.core.config_logger:log_config_to_disk", _optional("--config-logger-dir")
    if any(getattr(args, name) for name in _DUMPS):
        yield "megatron.training.checkpointing:save_grads", _optional("a dump of tensors in --save")
    if args.save_tokens_per_expert_interval:
        log = "--save-tokens-per-expert-interval's file"
        yield "megatron.training.activation_logging:ActivationLogger.save_tpe", _optional(log, _forget_counts)
    if args.moe_routing_trace_path:
        until_it_fails = _until_it_fails(f"--moe-routing-trace-path {args.moe_routing_trace_path}")
        for method in ("_record", "_flush_records_to_disk", "flush"):
            yield f"{_TRACER}.{method}", until_it_fails


def _is_of_a_write(error: Exception) -> bool:
    """Given a path, `torch.save` drops the system's reason."""
    return isinstance(error, OSError) or bool(lack_of_space(error)) or "inline_container" in str(error)


def _optional(log: str, after_failure: Function | None = None) -> Wrapper:
    def wrapper(original: Function) -> Function:
        @functools.wraps(original)
        def guarded(*args: object, **kwargs: object) -> object:
            try:
                return original(*args, **kwargs)
            except Exception as error:
                if not _is_of_a_write(error):
                    raise
                logs.warn_once(log, error)
                return after_failure and after_failure(*args)

        return guarded

    return wrapper


def _until_it_fails(log: str) -> Wrapper:
    """For a file in which nothing can be read after a torn record."""
    failures: list[None] = []

    def wrapper(original: Function) -> Function:
        guarded = _optional(log, lambda *_: failures.append(None))(original)
        return functools.wraps(original)(lambda *args, **kwargs: None if failures else guarded(*args, **kwargs))

    return wrapper


def _forget_counts(logger: object, *_: object) -> None:
    """They would be written as a later step's."""
    for name in ("_decoder_tpe_records", "_mtp_tpe_records"):
        getattr(logger, name).clear()


def _whole_lines(original: Function) -> Function:
    @functools.wraps(original)
    def append_to_progress_log(save_dir: str | None, *args: object, **kwargs: object) -> None:
        with logs.appending_lines("--log-progress's progress.txt", Path(save_dir or "", "progress.txt")):
            original(save_dir, *args, **kwargs)

    return append_to_progress_log


def _or_this_start(original: Function) -> Function:
    """Every rank reads the log back at a save, and fails if a line is missing."""
    began = datetime.now()

    @functools.wraps(original)
    def get_start_time_from_progress_log() -> object:
        try:
            return original()
        except (OSError, AssertionError, IndexError, ValueError):
            return began, get_train_state().resume_num_floating_point_operations

    return get_start_time_from_progress_log
