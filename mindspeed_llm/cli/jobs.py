"""The commands that build a model, on one of their ranks."""

import contextlib
import os
import signal
from collections.abc import Sequence

import torch.distributed as dist

from mindspeed_llm import console, logs
from mindspeed_llm.cli import compare, failure, generate
from mindspeed_llm.compat.dialect import config_of, parser_of
from mindspeed_llm.job import loading, running, tasks
from mindspeed_llm.job.config import JobConfig
from mindspeed_llm.job.entries import Entry
from mindspeed_llm.job.environment import Cluster, host_group_of
from mindspeed_llm.job.resolver import resolve


def print_all_flags(command: str) -> None:
    parser_of(command).print_help()


def run(command: str, entries: Sequence[Entry]) -> None:
    config = config_of(command, entries)
    if loading.is_inference(config):
        _infer(config)
        return
    running.load_only_plain_data()
    # What `evaluate` prints is its result.
    printing = contextlib.nullcontext() if command == "evaluate" else logs.on_standard_streams()
    with printing, failure.ending_together(host_group := host_group_of(config)):
        resolved = resolve(config, Cluster(host_group, console.say))
        if job := running.prepare(resolved):
            running.run(resolved, job)
            dist.destroy_process_group()


def _infer(config: JobConfig) -> None:
    if int(os.environ["WORLD_SIZE"]) > 1:
        # Nothing needs saving, and a rank that waits for another would not notice Python's own way of stopping.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if config.command == "compare":
        compare.run(config)
    else:
        (tasks if config.command == "evaluate" else generate).run(loading.resolve_together(config))
    dist.destroy_process_group()
