"""The settings under which a sample's result depends on more than its own tokens and the weights, each by its flag."""

from argparse import Namespace

import numpy as np

from mindspeed_llm.layers.routing import reroutes
from mindspeed_llm.peft.settings import AdapterSettings


def has_dropout(args: Namespace, adapter: AdapterSettings | None) -> bool:
    return any((args.hidden_dropout, args.attention_dropout, args.embedding_dropout, adapter and adapter.dropout))


def of_losses(args: Namespace) -> dict[str, object]:
    """They count all of a micro-batch's tokens."""
    losses = {"--moe-aux-loss-coeff": np.any(args.moe_aux_loss_coeff), "--moe-z-loss-coeff": args.moe_z_loss_coeff}
    return losses if args.num_experts else {}


def of_routing(args: Namespace) -> dict[str, object]:
    """They change the model's output."""
    routing = {
        "--moe-expert-capacity-factor": args.moe_expert_capacity_factor is not None,
        "--moe-input-jitter-eps": args.moe_input_jitter_eps,
        "--moe-router-force-load-balancing": args.moe_router_force_load_balancing,
        "--moe-router-force-biased": args.moe_router_force_biased is not None,
        "--moe-router-load-balancing-type": reroutes(args.moe_router_load_balancing_type),
        "--moe-router-bias-update-rate": args.moe_router_enable_expert_bias and args.moe_router_bias_update_rate,
    }
    return routing if args.num_experts else {}
