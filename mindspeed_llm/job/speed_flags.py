"""Whether samples are joined into micro-batches, and whether passes are replayed as graphs."""

from argparse import Namespace

import torch

from mindspeed_llm import device, objectives
from mindspeed_llm.device import fla_kernels
from mindspeed_llm.errors import UserError
from mindspeed_llm.inference import graphs
from mindspeed_llm.job import fsdp_flags, layout
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.models.gpt import uses_flash_attention
from mindspeed_llm.peft.settings import AdapterSettings
from mindspeed_llm.training import coupling


def settle(arguments: Arguments, adapter: AdapterSettings | None, *, trains: bool) -> None:
    """Leaves `micro_batch_tokens` as None for no joining, and `device_graphs` as on or off."""
    args = arguments.args
    if arguments.given("micro_batch_size"):
        obstacle: str | None = "--micro-batch-size"
    else:
        obstacle = _against_joining(args, adapter if trains else None, trains=trains)
    if obstacle and args.micro_batch_tokens:
        raise UserError(f"--micro-batch-tokens does not work with {obstacle}. Leave one out.")
    if not objectives.of(args).reads_text and not obstacle:
        args.micro_batch_tokens = args.micro_batch_tokens or longest_row(args)
        if args.global_batch_size:  # Graphs are sized by the budget, however little of it a rank can use.
            own_rows = -(-args.global_batch_size // layout.data_parallel_size(arguments))
            args.micro_batch_tokens = min(args.micro_batch_tokens, own_rows * longest_row(args))
    is_wanted = args.device_graphs == "on" or (args.device_graphs == "auto" and device.current().trusts_graphs)
    obstacle = _against_graphs(args, adapter) if trains else "evaluation"
    if objectives.of(args).reads_prompts and not (obstacle := graphs.obstacle(args)):
        is_wanted = False  # The sampler has its own, and the training passes have none.
    if obstacle and args.device_graphs == "on":
        arguments.tell(f"note: --device-graphs does not work with {obstacle}, so it is off.")
    args.device_graphs = "on" if is_wanted and not obstacle else "off"


def longest_row(args: Namespace) -> int:
    return args.seq_length * objectives.of(args).sequences_per_sample


def most_tokens(args: Namespace) -> int:
    """In one micro-batch."""
    return max(args.micro_batch_size * longest_row(args), args.micro_batch_tokens or 0)


def _first(obstacles: dict[str, object]) -> str | None:
    return next(filter(obstacles.get, obstacles), None)


def _against_joining(args: Namespace, adapter: AdapterSettings | None, *, trains: bool) -> str | None:
    """With these, what shares a micro-batch changes the result."""
    return _first(
        {
            "--loss-per-micro-batch": args.loss_per_micro_batch,
            "dropout": trains and coupling.has_dropout(args, adapter),
            "--fp8-format": args.fp8,
            "an attention that pads each sample": not uses_flash_attention(args),
            **coupling.of_losses(args),
            **coupling.of_routing(args),
        }
    )


def _against_graphs(args: Namespace, adapter: AdapterSettings | None) -> str | None:
    watched = args.save_activations_interval, args.save_dgrads_interval, args.tensor_metrics
    return _first(
        {
            f"--stage {args.stage}": not objectives.of(args).works_with_graphs,
            "layers other than our own": not (args.fast_path and uses_flash_attention(args)),
            "dropout": coupling.has_dropout(args, adapter),
            "MoE": args.num_experts,
            "--mtp-num-layers": args.mtp_num_layers,
            "sparse attention": args.indexer,
            "fla's kernels": args.delta_net and fla_kernels.is_installed(),
            "pipeline stages that share keys or embeddings": args.layer_scalar
            and args.pipeline_model_parallel_size > 1,
            "activation recomputation": args.recompute_granularity or args.recompute_activations,
            "--recompute-activation-function": args.recompute_activation_function,
            "--recompute-norm": args.recompute_norm,
            "--sequence-parallel": args.sequence_parallel and args.tensor_model_parallel_size > 1,
            "--context-parallel-size": args.context_parallel_size > 1,
            "FSDP": fsdp_flags.is_on(args),
            "--overlap-grad-reduce": args.overlap_grad_reduce,
            "--fp16": args.fp16,
            "--fp8-format": args.fp8,
            "activation offloading": args.fine_grained_activation_offloading
            or args.swap_attention
            or args.mla_swap_core_attn_out,
            "saving or measuring activations": any(watched),
            **({} if objectives.of(args).reads_text else _needing_lengths_on_the_host(args)),
        }
    )


def _needing_lengths_on_the_host(args: Namespace) -> dict[str, object]:
    here = device.current()
    if not here.has_graphs:  # It only rounds the sizes up.
        return {}
    dtype = torch.bfloat16 if args.bf16 else torch.float32
    return {
        f"samples on {here.name}, whose attention takes their lengths from the host": not here.packs_in_graphs,
        "samples without --bf16": dtype not in here.packs_in_graphs,
        "samples under ALiBi or a soft cap on attention": args.alibi or args.attn_logit_softcapping,
        "samples under dynamic rope": args.scaled_rope and args.scaled_rope["rope_type"] == "dynamic",
        "samples under LongRoPE": any("divisors" in rope for rope in args.ropes or ()),
        "samples with attention heads wider than 256": any(
            each.get("head_size", 0) > 256 for each in args.attention_layers or ()
        ),
    }
