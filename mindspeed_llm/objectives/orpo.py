"""Odds ratio preference optimization: fine-tuning on the chosen side, with a penalty on the rejected one."""

import functools
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from mindspeed_llm.objectives.preference import Preference
from mindspeed_llm.options import Options, above_zero, option

if TYPE_CHECKING:
    from mindspeed_llm.objectives.orpo_step import OrpoStep


@dataclass(frozen=True, kw_only=True)
class OrpoOptions(Options):
    title = "preferences, with --stage orpo"

    orpo_beta: float = option(0.1, "the weight of the odds ratio's term (default: 0.1)", "X", above_zero)


class Orpo(Preference):
    name = "orpo"
    options = OrpoOptions
    metrics: ClassVar[Mapping[str, str]] = {**Preference.metrics, "nll": "nll"}

    def forward_step(self, args: Namespace) -> Callable[..., "OrpoStep"]:
        from mindspeed_llm.objectives.orpo_step import OrpoStep

        return functools.partial(OrpoStep, args)
