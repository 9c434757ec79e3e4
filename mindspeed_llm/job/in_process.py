"""Running a job inside someone else's program, which goes on afterwards."""

import contextlib
import json
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist
from megatron.training.callbacks import VALID_EVENTS, Callback

from mindspeed_llm import console, logs
from mindspeed_llm.cluster.host_group import HostGroup
from mindspeed_llm.data import records
from mindspeed_llm.digests import default_cache_folder
from mindspeed_llm.errors import UserError
from mindspeed_llm.inference.model import LanguageModel
from mindspeed_llm.job import comparing, export, isolation, loading, running
from mindspeed_llm.job.config import Given, JobConfig
from mindspeed_llm.job.environment import Cluster, Environment, host_group_of
from mindspeed_llm.job.resolver import resolve

type Row = dict[str, object]


def train(config: JobConfig, data: Mapping[str, object], callbacks: Sequence[object]) -> tuple[list[Row], Path | None]:
    """`data` is records, by keyword. Returns the rows of metrics, and the folder that was saved to."""
    hooks, on_row = _sorted_out(callbacks)
    rows: list[Row] = []

    def listen(line: str) -> None:
        rows.append(json.loads(line))
        if "json" in config.given:
            print(line, end="", flush=True)
        for each in on_row:
            each(json.loads(line))

    with logs.on_standard_streams(), isolation.as_a_rank(), contextlib.closing(host_group_of(config)) as host_group:
        try:
            with isolation.own_megatron(), console.listening(listen):
                saved, has_run = _run(config, data, hooks, host_group)
        finally:
            isolation.free_memory()
        shared = [rows]
        if has_run and host_group.size > 1:
            dist.broadcast_object_list(shared, src=host_group.size - 1)
    return shared[0], saved


def _run(
    config: JobConfig, data: Mapping[str, object], hooks: Sequence[Callback], host_group: HostGroup
) -> tuple[Path | None, bool]:
    running.load_only_plain_data()
    cluster = Cluster(host_group, console.say)
    try:
        with host_group.failing_together():
            resolved = resolve(_with_records(config, data), cluster)
            job = running.prepare(resolved, hooks)
        try:
            if job is not None:
                running.run(resolved, job)
        except SystemExit as stop:
            *_, (frame, _) = traceback.walk_tb(stop.__traceback__)
            if not frame.f_globals["__name__"].startswith("megatron."):  # A callback's.
                raise
            if stop.code != 0:  # With 0, --exit-interval or a signal has ended it.
                raise UserError("Megatron stopped the job. verbose=True shows why.") from stop
    finally:
        cluster.release()
    save = resolved.arguments.args.save
    return Path(save).absolute() if save else None, job is not None


def _with_records(config: JobConfig, data: Mapping[str, object]) -> JobConfig:
    folder, given = Path(config.namespace().data_cache_path or default_cache_folder()), dict(config.given)
    for name, each in data.items():
        path = str(records.as_file(name, each, folder))
        given[f"{name}_path"] = Given(f"--{name.replace('_', '-')}-path", [path], (path,))
    return replace(config, given=given)


def _sorted_out(callbacks: Sequence[object]) -> tuple[list[Callback], list[Callable[[Row], object]]]:
    hooks, on_row = list[Callback](), list[Callable[[Row], object]]()
    for each in callbacks:
        if isinstance(each, type):
            raise UserError(f"callbacks has the class {each.__name__}. Give an instance of it.")
        if isinstance(each, Callback):
            if unknown := [name for name in dir(each) if name.startswith("on_") and name not in VALID_EVENTS]:
                raise UserError(
                    f"callbacks: {type(each).__name__}.{unknown[0]} would never be called. The events are "
                    f"{', '.join(sorted(VALID_EVENTS))}."
                )
            hooks.append(each)
        elif callable(each):
            on_row.append(each)
        else:
            raise UserError(
                f"callbacks has a {type(each).__name__}. Give a function of a row of metrics, or a "
                "megatron.training.callbacks.Callback."
            )
    return hooks, on_row


def load(config: JobConfig) -> LanguageModel:
    # Without process groups, all ranks must be here to make them. With them, a program may load on only some.
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return loading.resolve_together(config).build()
    return loading.resolve_model(config, Environment(console.note)).build()


def compare(config: JobConfig, data: Mapping[str, object]) -> list[Row]:
    """Like a training job, it has a layout of its own."""
    with isolation.as_a_rank(), isolation.own_megatron():
        with loading.together(config) as environment:
            job = comparing.resolve(_with_records(config, data), environment)
        rows = comparing.run(job)
        if "json" in config.given and console.is_speaker():
            print(*map(console.json_line, rows), sep="", end="", flush=True)
    return rows


def export_model(config: JobConfig) -> Path:
    """The last rank writes, and the others wait for it."""
    options = config.namespace()
    with isolation.as_a_rank(), contextlib.closing(HostGroup()) as host_group, host_group.failing_together():
        if console.is_speaker():
            for warning in config.warnings:
                console.say(warning)
            export.run(options)
    return Path(options.output).absolute()
