"""Kahneman-Tversky optimization, on answers that are each labelled as desirable or not."""

import functools
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from mindspeed_llm.errors import UserError
from mindspeed_llm.objectives.preference import Preference
from mindspeed_llm.options import Options, above_zero, option

if TYPE_CHECKING:
    from mindspeed_llm.objectives.kto_step import KtoStep


@dataclass(frozen=True, kw_only=True)
class KtoOptions(Options):
    title = "preferences, with --stage kto"

    kto_loss_type: Literal["kto", "apo_zero_unpaired"] = option("kto", "(default: kto)")
    kto_beta: float = option(0.1, "(default: 0.1)", "X", above_zero)
    kto_desirable_weight: float = option(1.0, "(default: 1)", "X", above_zero)
    kto_undesirable_weight: float = option(1.0, "(default: 1)", "X", above_zero)

    @property
    def has_kl(self) -> bool:
        return self.kto_loss_type == "kto"


class Kto(Preference):
    name = "kto"
    data = "labelled"
    options = KtoOptions
    has_reference = True
    metrics: ClassVar[Mapping[str, str]] = {
        "rewards/desirable": "reward_desirable",
        "rewards/undesirable": "reward_undesirable",
        "kl": "kl",
    }
    works_with_fsdp = False

    def summary(self, args: Namespace, *, has_adapters: bool) -> list[tuple[str, str]]:
        reference = "the base with the starting adapters" if has_adapters else "the starting weights"
        return [(self.name, f"the reference is {reference}")]

    def check(self, args: Namespace) -> None:
        if KtoOptions.of(args).has_kl and args.global_batch_size == 1 and not (args.pack or args.skip_train):
            raise UserError(
                "--stage kto estimates its KL from each prompt with another sample's answer, so a step needs two "
                "samples or more. Raise --global-batch-size."
            )

    def forward_step(self, args: Namespace) -> Callable[..., "KtoStep"]:
        from mindspeed_llm.objectives.kto_step import KtoStep

        return functools.partial(KtoStep, args)
