"""Callbacks that follow what a run reports."""

import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from mindspeed_llm import console


class RecordListener(ABC):
    """A base for a job's callbacks."""

    @abstractmethod
    def take_record(self, record: dict[str, Any]) -> None:
        """On the last rank, each record that `--json` would print. None stands for NaN and infinity."""

    def close(self, *, has_failed: bool) -> None:  # noqa: B027
        """On every rank, after the last record and the last save, however the run ends."""


@contextlib.contextmanager
def listening(listener: RecordListener) -> Iterator[None]:
    has_failed = True
    try:
        with console.listening(lambda line: listener.take_record(json.loads(line))):
            yield
        has_failed = False
    except SystemExit as stop:  # Megatron's way of ending before the last step.
        has_failed = bool(stop.code)
        raise
    finally:
        listener.close(has_failed=has_failed)
