"""Passing a job's records to its trackers, from the rank that speaks."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from types import SimpleNamespace
from typing import SupportsFloat
from unittest import mock

from megatron.training import global_vars

from mindspeed_llm import console
from mindspeed_llm.training.listeners import RecordListener, listening
from mindspeed_llm.training.trackers import protocol
from mindspeed_llm.training.trackers.channel import Channel
from mindspeed_llm.training.trackers.protocol import Row, Run


@contextlib.contextmanager
def reporting_to(runs: Sequence[Run], *, with_megatrons: bool) -> Iterator[None]:
    """`with_megatrons`: W&B also gets the figures that Megatron writes for TensorBoard."""
    if not runs:
        yield
        return
    trackers = _Trackers([Channel(run) for run in runs if console.is_speaker()])

    def set_wandb_writer(args: object) -> None:
        """In place of Megatron's, which would start a client in this process."""
        if with_megatrons and console.is_speaker():
            global_vars._GLOBAL_WANDB_WRITER = _wandb_writer(trackers.take_megatrons)

    with listening(trackers), mock.patch.object(global_vars, "_set_wandb_writer", set_wandb_writer):
        yield


def _wandb_writer(log: Callable[..., None]) -> SimpleNamespace:
    return SimpleNamespace(log=log, finish=lambda: None, config=SimpleNamespace(update=lambda *_, **__: None))


class _Trackers(RecordListener):
    def __init__(self, channels: list[Channel]) -> None:
        self._channels = channels
        self._sample_numbers: dict[object, int] = {}

    def take_record(self, record: Mapping[str, object]) -> None:
        scalars = {key: float(value) for key, value in record.items() if isinstance(value, int | float)}
        row = Row(int(scalars.pop("iteration", 0)), time.time(), scalars)
        if "prompt" in record:
            number = self._sample_numbers.setdefault(record["prompt"], len(self._sample_numbers) + 1)
            text = f">>> {record['prompt']}\n{record['text']}"
            row.texts[f"sample/{number}"] = console.without_controls(text).encode(errors="replace").decode()
        for channel in self._channels:
            channel.send(asdict(row))

    def take_megatrons(self, figures: Mapping[str, object], step: int = 0) -> None:
        scalars = {key: float(value) for key, value in figures.items() if isinstance(value, SupportsFloat)}
        for channel in self._channels:
            if channel.tracker == "wandb":
                channel.send(asdict(Row(step, time.time(), scalars)))

    def close(self, *, has_failed: bool) -> None:
        deadline = time.monotonic() + protocol.GRACE_SECONDS
        for channel in self._channels:
            channel.send({"has_failed": has_failed})
        for channel in self._channels:
            channel.end(deadline)
