"""A run's validations, and which of its checkpoints they make the best. Each checkpoint holds those up to its step."""

import math
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from mindspeed_llm.checkpoint.state import StoredState
from mindspeed_llm.errors import UserError

STATE_NAME = "best"


@dataclass(kw_only=True)
class Ranking:
    """
    Attributes:
        figure: What is compared, by its key in a row of metrics.
        settings: The arguments that a resumed run inherits.
        basis: The arguments that the figures depend on.
        figures: Each validation's iteration and figure. None is one that was not finite.
        best: The best iteration that has a checkpoint.
        only_as_best: Checkpoints that are there only for having been the best, and go once they are not.
        former: Those that were the best on another basis. Nothing can tell whether a later one is better.
    """

    figure: str = "validation_loss"
    higher_is_better: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    basis: dict[str, Any] = field(default_factory=dict)
    figures: list[tuple[int, float | None]] = field(default_factory=list)
    best: int | None = None
    only_as_best: list[int] = field(default_factory=list)
    former: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, checkpoint: Path) -> Self | None:
        if (stored := StoredState.find(checkpoint, STATE_NAME)) is None:
            return None
        try:
            return cls(**stored.values)
        except TypeError as error:
            raise UserError(f"{stored.folder / STATE_NAME}.json is damaged. Restore it, or delete it.") from error

    def add(self, iteration: int, value: float) -> None:
        self.figures.append((iteration, value if math.isfinite(value) else None))

    def leader(self, among: Container[int | None] | None = None) -> int | None:
        """Of equals, the earliest."""
        sign = -1 if self.higher_is_better else 1
        ranked = [(sign * value, at) for at, value in self.figures if value is not None]
        return min(((value, at) for value, at in ranked if among is None or at in among), default=(0, None))[1]

    def value_at(self, iteration: int | None) -> float | None:
        return next((value for at, value in self.figures if at == iteration), None)

    def waited(self) -> int:
        """The validations since the last that improved."""
        leader = self.leader() or 0
        return sum(at > leader for at, _ in self.figures)

    def kept(self) -> set[int]:
        return {*self.former, *([self.best] if self.best else [])}

    @property
    def name(self) -> str:
        return self.figure.replace("_", " ")

    def in_words(self, iteration: int | None) -> str:
        if (value := self.value_at(iteration)) is None:
            return f"no {self.name} was finite"
        return f"the best {self.name} was {value:.4f}, at iteration {iteration}"

    def why_it_stops(self) -> str:
        count = self.waited()
        return f"{count} validation{'s' * (count != 1)} in a row did not improve; {self.in_words(self.leader())}"
