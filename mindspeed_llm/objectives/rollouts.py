"""What the objectives that sample their own answers have in common."""

from argparse import Namespace
from dataclasses import dataclass

from mindspeed_llm.errors import UserError
from mindspeed_llm.options import Options, above_zero, option, positive

_DROPOUTS = ("hidden_dropout", "attention_dropout", "lora_dropout")
# The loss must be of the policy that sampled.
WITHOUT_DROPOUT = dict.fromkeys((*_DROPOUTS, "embedding_dropout"), 0.0)


@dataclass(frozen=True, kw_only=True)
class RolloutOptions(Options):
    title = "rollouts, with --stage grpo or --distill-on-policy"

    max_new_tokens: int = option(256, "the longest completion (default: 256)", "N", positive)
    temperature: float = option(1.0, "sample at this temperature (default: 1)", "X", above_zero)
    rollout_batch_size: int = option(64, "completions that a replica writes at once (default: 64)", "N", positive)


def check(args: Namespace) -> None:
    clashes = {
        **{name: getattr(args, name) for name in (*_DROPOUTS, "pack", "padded_samples", "loss_per_micro_batch")},
        "prompt_type": args.prompt_type,
        "moe_expert_capacity_factor": args.moe_expert_capacity_factor is not None,
        # The router draws these from the training's generator, even in evaluation.
        "moe_input_jitter_eps": args.moe_input_jitter_eps,
        "moe_router_force_load_balancing": args.moe_router_force_load_balancing,
        "moe_router_force_biased": args.moe_router_force_biased is not None,
    }
    if name := next(filter(clashes.get, clashes), None):
        raise UserError(
            f"--{name.replace('_', '-')} does not work with sampling in --stage {args.stage}. Leave it out."
        )
    if args.max_new_tokens >= args.seq_length:
        raise UserError(
            f"--max-new-tokens {args.max_new_tokens} leaves no room for a prompt in --seq-length {args.seq_length}. "
            "Change one of them."
        )
