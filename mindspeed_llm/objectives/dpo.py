"""Direct preference optimization."""

import functools
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from mindspeed_llm.errors import UserError
from mindspeed_llm.objectives.preference import Preference
from mindspeed_llm.options import Options, above_zero, below, option

if TYPE_CHECKING:
    from mindspeed_llm.objectives.dpo_step import DpoStep


@dataclass(frozen=True, kw_only=True)
class DpoOptions(Options):
    title = "preferences, with --stage dpo"

    dpo_loss_type: Literal["sigmoid", "hinge", "ipo"] = option("sigmoid", "(default: sigmoid)")
    dpo_beta: float = option(0.1, "(default: 0.1)", "X", above_zero)
    dpo_label_smoothing: float = option(0.0, "(default: 0)", "X", below(0.5))
    dpo_reference: Literal["base", "start"] = option(
        "base", "with adapters, the reference is their base (the default), or has them as they were at the start"
    )


class Dpo(Preference):
    name = "dpo"
    options = DpoOptions
    has_reference = True
    reference_setting = "dpo_reference"
    works_with_fsdp = False

    def summary(self, args: Namespace, *, has_adapters: bool) -> list[tuple[str, str]]:
        if not has_adapters:
            reference = "the starting weights"
        elif self.keeps_start(vars(args)):
            reference = "the base with the starting adapters (--dpo-reference start)"
        else:
            reference = "the base with no adapters; --dpo-reference start would keep the starting ones"
        return [(self.name, f"the reference is {reference}")]

    def check(self, args: Namespace) -> None:
        own = DpoOptions.of(args)
        if own.dpo_label_smoothing and own.dpo_loss_type != "sigmoid":
            raise UserError(
                f"--dpo-label-smoothing would be ignored by --dpo-loss-type {own.dpo_loss_type}. Leave it out."
            )

    def forward_step(self, args: Namespace) -> Callable[..., "DpoStep"]:
        from mindspeed_llm.objectives.dpo_step import DpoStep

        return functools.partial(DpoStep, args)
