"""Group relative policy optimization."""

import functools
import math
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from mindspeed_llm.errors import UserError
from mindspeed_llm.objectives.base import Objective
from mindspeed_llm.objectives.rollouts import WITHOUT_DROPOUT, RolloutOptions
from mindspeed_llm.options import Options, above_zero, below, option, positive, up_to
from mindspeed_llm.rewards import finding

if TYPE_CHECKING:
    from mindspeed_llm.objectives.grpo_step import GrpoStep

_CISPO_BOUND = 5.0


@dataclass(frozen=True, kw_only=True)
class GrpoOptions(Options):
    """The first six `grpo_` flags are Megatron's, with TRL's defaults."""

    title = "rewards, with --stage grpo"

    reward: list[str] | None = option(
        None,
        "FILE.py:FUNCTION, exact_match[:COLUMN], number[:COLUMN], regex:PATTERN or length:N; may be repeated",
        "REWARD",
        extends=True,
    )
    reward_weights: list[float] | None = option(None, "one for each reward (default: 1)", "X", float, extends=True)
    reward_timeout: float = option(600.0, "seconds that one call may take (default: 600)", "S", up_to(1e6))
    log_completions: str | None = option(None, "append each completion and its rewards, as a line of JSON", "FILE")
    grpo_group_size: int = option(8, "completions of each prompt (default: 8)", "N", positive)
    grpo_prompts_per_step: int = option(4, "(default: 4)", "N", positive)
    grpo_iterations: int = option(1, "passes over each rollout (default: 1)", "N", positive)
    grpo_kl_beta: float = option(0.0, "the weight of the KL term (default: 0, with no reference)", "X", below(math.inf))
    grpo_clamp_eps_lower: float = option(0.2, "clip the ratio at 1 - X (default: 0.2)", "X", below(1))
    grpo_clamp_eps_upper: float | None = option(
        None, "and at 1 + X (default: the same; cispo's bound: 5)", "X", above_zero
    )
    grpo_steps_per_rollout: int = option(1, "sample for N steps at once (default: 1)", "N", positive)
    grpo_loss_type: Literal["dapo", "grpo", "dr_grpo", "cispo"] = option("dapo", "(default: dapo)")
    grpo_importance_level: Literal["token", "sequence"] = option("token", "`sequence` is GSPO (default: token)")
    grpo_scale_rewards: Literal["group", "batch", "none"] = option(
        "group", "divide advantages by the standard deviation of this (default: group)"
    )
    grpo_mask_truncated: bool = option(False, "do not train on completions that did not end")
    grpo_importance_correction: Literal["auto", "on", "off"] = option(
        "auto", "correct for the sampler's rounding (default: in 16 bits)"
    )

    @property
    def upper_bound(self) -> float:
        """Of the ratio."""
        if self.grpo_loss_type == "cispo":
            return self.grpo_clamp_eps_upper or _CISPO_BOUND
        return 1 + (self.grpo_clamp_eps_lower if self.grpo_clamp_eps_upper is None else self.grpo_clamp_eps_upper)

    @property
    def steps_on_a_rollout(self) -> int:
        return self.grpo_steps_per_rollout * self.grpo_iterations

    @property
    def prompts_in_a_rollout(self) -> int:
        return self.grpo_steps_per_rollout * self.grpo_prompts_per_step


class Grpo(Objective):
    name = "grpo"
    data = "prompts"
    options = GrpoOptions
    shared_options = (RolloutOptions,)
    fixed = ("grpo_group_size", "grpo_prompts_per_step", "grpo_iterations", "grpo_steps_per_rollout", "grpo_kl_beta")
    given_again = ("reward", "reward_weights", "log_completions")  # A checkpoint names no code to run.
    incidental = ("reward_timeout", "log_completions", "rollout_batch_size")
    metrics: ClassVar[Mapping[str, str]] = {
        name: name
        for name in (
            *("reward", "reward_std", "completion_tokens", "truncated_share", "tied_groups_share"),
            *("clipped_share", "sampler_gap", "kl"),
        )
    }
    judged_by = "reward"
    higher_is_better = True
    works_with_graphs = False
    works_with_fsdp = False

    def under(self, args: Namespace) -> Objective:
        return _WITH_REFERENCE if args.grpo_kl_beta and not args.skip_train else self

    def keeps_start(self, settings: Mapping[str, object]) -> bool:
        return self.has_reference and bool(settings.get("grpo_kl_beta"))

    def defaults(self) -> dict[str, object]:
        return super().defaults() | WITHOUT_DROPOUT

    def default_lr(self, *, has_weights: bool, has_adapters: bool) -> float:
        return 1e-5 if has_adapters else 1e-6

    def batch_size(self, args: Namespace) -> int:
        return args.grpo_prompts_per_step * args.grpo_group_size

    def samples_per_epoch(self, args: Namespace, rows: int) -> int:
        own = GrpoOptions.of(args)
        return math.ceil(rows / own.prompts_in_a_rollout) * own.steps_on_a_rollout * self.batch_size(args)

    def summary(self, args: Namespace, *, has_adapters: bool) -> list[tuple[str, str]]:
        own = GrpoOptions.of(args)
        weights = own.reward_weights or [1.0] * len(own.reward or ())
        rewards = " + ".join(f"{weight:g} x {word}" for weight, word in zip(weights, own.reward or (), strict=True))
        rollout = f"{own.prompts_in_a_rollout} prompts x {own.grpo_group_size} completions"
        rollout += f" of up to {args.max_new_tokens} tokens"
        kl = f"KL {own.grpo_kl_beta:g} to the model as it began" if own.grpo_kl_beta else "no KL term"
        loss = f"{rollout}, for {own.steps_on_a_rollout} step(s); {own.grpo_loss_type} loss, {kl}"
        return [("reward", rewards), *([] if args.skip_train else [(self.name, loss)])]

    def check(self, args: Namespace) -> None:
        own = GrpoOptions.of(args)
        if not own.reward:
            raise UserError("--stage grpo needs a --reward, also to resume. Give FILE.py:FUNCTION, or a built-in one.")
        if (weights := own.reward_weights) and not (
            len(weights) == len(own.reward) and all(map(math.isfinite, weights))
        ):
            raise UserError(f"--reward-weights needs {len(own.reward)} finite number(s), one for each --reward.")
        limits = {
            "--grpo-group-size": (own.grpo_group_size > 1, "2 or more, since a completion is compared with its group"),
            "--grpo-clamp-eps-lower": (0 <= own.grpo_clamp_eps_lower < 1, "at least 0 and below 1"),
            "--grpo-kl-beta": (0 <= own.grpo_kl_beta < math.inf, "0 or more"),
            "--grpo-clamp-eps-upper": (
                1 <= own.upper_bound < math.inf,
                "0 or more. For cispo it is the bound itself, so 1 or more",
            ),
        }
        if flag := next((flag for flag, (is_allowed, _) in limits.items() if not is_allowed), None):
            raise UserError(f"{flag} must be {limits[flag][1]}.")

    def forward_step(self, args: Namespace) -> Callable[..., "GrpoStep"]:
        from mindspeed_llm.objectives.grpo_step import GrpoStep

        own = GrpoOptions.of(args)
        return functools.partial(GrpoStep, settings=own, rewards=finding.find(own.reward or (), own.reward_weights))


class _GrpoWithReference(Grpo):
    has_reference = True


_WITH_REFERENCE = _GrpoWithReference()
