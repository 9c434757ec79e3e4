"""Simple preference optimization: a reply's reward is its mean log-probability."""

import functools
import math
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mindspeed_llm.objectives.preference import Preference
from mindspeed_llm.options import Options, above_zero, below, option

if TYPE_CHECKING:
    from mindspeed_llm.objectives.simpo_step import SimpoStep


@dataclass(frozen=True, kw_only=True)
class SimpoOptions(Options):
    title = "preferences, with --stage simpo"

    simpo_beta: float = option(0.1, "scales the rewards (default: 0.1)", "X", above_zero)
    simpo_gamma: float = option(0.5, "the margin that the rewards should have (default: 0.5)", "X", below(math.inf))
    simpo_label_smoothing: float = option(0.0, "(default: 0)", "X", below(0.5))


class Simpo(Preference):
    name = "simpo"
    options = SimpoOptions

    def forward_step(self, args: Namespace) -> Callable[..., "SimpoStep"]:
        from mindspeed_llm.objectives.simpo_step import SimpoStep

        return functools.partial(SimpoStep, args)
