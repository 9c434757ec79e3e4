"""Distillation: matching a frozen teacher's distribution over each next token."""

import functools
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from mindspeed_llm.errors import UserError
from mindspeed_llm.objectives.base import DataKind, Objective
from mindspeed_llm.objectives.rollouts import WITHOUT_DROPOUT, RolloutOptions
from mindspeed_llm.options import Options, above_zero, option, positive

if TYPE_CHECKING:
    from mindspeed_llm.training.step import ForwardStep


def _share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise ArgumentTypeError(f"{text!r} is not a number from 0 to 1")
    return float(text)


@dataclass(frozen=True, kw_only=True)
class DistillOptions(Options):
    title = "distillation, with --stage distill"

    teacher: str | None = option(None, "a Hugging Face model that has the student's tokenizer", "NAME_OR_DIR")
    teacher_nf4: bool = option(False, "hold the teacher's layers in 4 bits")
    teacher_expert_parallel_size: int | None = option(
        None, "spread its experts over N ranks (default: --expert-model-parallel-size)", "N", positive
    )
    distill_beta: float = option(
        0.5,
        "0 is the forward KL, 1 the reverse KL, and between them is the JSD (default: 0.5; on policy, 1)",
        "X",
        _share,
    )
    distill_temperature: float = option(1.0, "divides both models' logits (default: 1)", "X", above_zero)
    distill_on_policy: bool = option(False, "train on the student's own samples, and not on the records' answers")


class Distill(Objective):
    name = "distill"
    data: ClassVar[DataKind] = "samples"
    options = DistillOptions
    fixed = ("teacher_nf4", "distill_on_policy")
    chosen_by = ("distill_on_policy",)
    given_again = ("teacher_expert_parallel_size", "distill_on_policy")
    incidental = ("teacher", "teacher_expert_parallel_size", "rollout_batch_size")  # The teacher's digest is compared.
    has_teacher = True
    metrics: ClassVar[Mapping[str, str]] = {"entropy": "entropy"}
    works_with_graphs = False
    works_with_fsdp = False

    def under(self, args: Namespace) -> Objective:
        return _ON_POLICY if args.distill_on_policy else self

    def summary(self, args: Namespace, *, has_adapters: bool) -> list[tuple[str, str]]:
        own = DistillOptions.of(args)
        loss = {0.0: "forward KL", 1.0: "reverse KL"}.get(own.distill_beta, f"JSD with beta {own.distill_beta:g}")
        answers = "the student's own samples" if self.reads_prompts else "the records' answers"
        return [
            ("teacher", f"{own.teacher}{', in NF4' * own.teacher_nf4}"),
            (self.name, f"{loss} at temperature {own.distill_temperature:g}, on {answers}"),
        ]

    def check(self, args: Namespace) -> None:
        if not args.teacher:
            raise UserError("--stage distill needs a model to learn from. Give --teacher NAME_OR_DIR.")
        if args.expert_model_parallel_size > 1 and not args.num_experts:
            raise UserError(
                "--expert-model-parallel-size needs a student with experts. For the teacher's, give "
                "--teacher-expert-parallel-size."
            )
        # The loss is our fused head's, and the teacher has our own layers.
        clashes = {
            "--no-fast-path": not args.fast_path,
            "--use-mup": args.use_mup,
            f"--transformer-impl {args.transformer_impl}": args.transformer_impl != "local",
        }
        if flag := next(filter(clashes.get, clashes), None):
            raise UserError(f"--stage distill does not work with {flag}. Leave it out.")

    def forward_step(self, args: Namespace) -> Callable[..., "ForwardStep"]:
        from mindspeed_llm.objectives.distill_step import DistillStep, OnPolicyStep

        step = OnPolicyStep if self.reads_prompts else DistillStep
        return functools.partial(step, beta=args.distill_beta, temperature=args.distill_temperature)


class _OnPolicy(Distill):
    data = "prompts"
    shared_options = (RolloutOptions,)

    def defaults(self) -> dict[str, object]:
        return super().defaults() | WITHOUT_DROPOUT | {"distill_beta": 1.0, "distill_on_policy": True}


_ON_POLICY = _OnPolicy()
