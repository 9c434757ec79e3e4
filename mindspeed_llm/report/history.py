"""A run's metrics as they stand: what a resumed run did again replaces what it did before."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mindspeed_llm.errors import UserError

type Points = list[tuple[int, float | None]]

KEYS = ("loss", "validation_loss", "grad_norm", "lr", "tokens_per_s", "peak_memory_mib")
_RECORD_START = '{"iteration"'


@dataclass
class History:
    """
    Attributes:
        series: By key. None stands for a figure that was not finite.
        restarts: How often the run went back to an earlier step.
        damaged_lines: The numbers of those that were cut short, as by a crash.
    """

    series: dict[str, Points] = field(default_factory=lambda: {key: [] for key in KEYS})
    restarts: int = 0
    damaged_lines: list[int] = field(default_factory=list)

    def add(self, record: dict[str, Any]) -> None:
        iteration, steps = record["iteration"], self.series["loss"]
        if "loss" in record:
            self.restarts += bool(steps) and steps[-1][0] >= iteration
            for points in self.series.values():
                _forget_from(points, iteration)
        for key in record.keys() & set(KEYS):
            _forget_from(self.series[key], iteration)
            is_finite = isinstance(record[key], int | float) and math.isfinite(record[key])
            self.series[key].append((iteration, record[key] if is_finite else None))


def _forget_from(points: Points, iteration: int) -> None:
    while points and points[-1][0] >= iteration:
        points.pop()


def read_history(path: Path) -> History:
    history = History()
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(file, 1):
                if line.strip() and (record := _parsed(line)) is None:
                    history.damaged_lines.append(number)
                    # The next run appended to the line that a crash cut short.
                    record = _parsed(line[max(0, line.rfind(_RECORD_START)) :])
                if line.strip() and record is not None:
                    history.add(record)
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}). Give a run's --metrics-file.") from error
    if not any(history.series.values()):
        raise UserError(f"{path} holds no metrics. Give a run's --metrics-file.")
    return history


def _parsed(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and type(record.get("iteration")) is int else None
