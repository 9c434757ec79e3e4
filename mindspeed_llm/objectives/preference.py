"""What the objectives on preferences have in common."""

from collections.abc import Mapping
from typing import ClassVar

from mindspeed_llm.objectives.base import DataKind, Objective


class Preference(Objective):
    data: ClassVar[DataKind] = "pairs"
    metrics: ClassVar[Mapping[str, str]] = {"rewards/accuracies": "reward_accuracy", "rewards/margins": "reward_margin"}
    works_with_graphs = False

    def default_lr(self, *, has_weights: bool, has_adapters: bool) -> float:
        return 1e-5 if has_adapters else 1e-6
