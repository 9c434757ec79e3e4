"""Whether the model and the batch divide among the ranks."""

import math
import os

from mindspeed_llm import device
from mindspeed_llm.errors import UserError
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.models.architecture import Architecture
from mindspeed_llm.models.blocks.base import Split

_TENSOR = "--tensor-model-parallel-size"


def data_parallel_size(arguments: Arguments) -> int:
    args, here = arguments.args, device.current()
    local_ranks, limit = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), here.max_local_ranks()
    if limit is not None and local_ranks > limit and not args.external_gpu_device_mapping:
        raise UserError(
            f"{local_ranks} ranks were started on a machine with {limit} {here.name} device(s). Start fewer."
        )
    names = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
    per_model = math.prod(getattr(args, name) for name in names)
    if args.world_size % per_model:
        sizes = " times ".join(arguments.spelt(name) for name in names if getattr(args, name) > 1)
        raise UserError(
            f"{sizes} needs a multiple of {per_model} ranks, and this run has {args.world_size}. "
            f"Use --nproc {per_model}, or in a plan --world-size {per_model}."
        )
    return args.world_size // per_model


def has_virtual_stages(arguments: Arguments) -> bool:
    args = arguments.args
    is_listed = len(args.num_layer_list or ()) > args.pipeline_model_parallel_size
    is_counted = args.num_layers_per_virtual_pipeline_stage or (args.num_virtual_stages_per_pipeline_rank or 1) > 1
    return bool(is_listed or is_counted)


def check_model_divides(arguments: Arguments, architecture: Architecture | None = None) -> None:
    args = arguments.args
    architecture = architecture or Architecture.of(vars(args))
    tensor = args.tensor_model_parallel_size
    counts = [(each.size, each.what) for each in architecture.split_sizes(Split.TP)]
    if args.num_experts:
        _check_experts_divide(arguments, architecture)
    if args.sequence_parallel:
        counts.append((args.seq_length, "tokens of --seq-length, which --sequence-parallel splits"))
    for count, what in counts:
        if count and count % tensor:
            fitting = [size for size in range(1, 65) if not any((number or 0) % size for number, _ in counts)]
            raise UserError(f"{_TENSOR} {tensor} does not divide the {count} {what}. Use one of {fitting}.")


def _check_experts_divide(arguments: Arguments, architecture: Architecture) -> None:
    args = arguments.args
    ranks, spelt = args.expert_model_parallel_size, arguments.spelt("expert_model_parallel_size")
    name = "expert_tensor_parallel_size" if args.expert_tensor_parallel_size else "tensor_model_parallel_size"
    if args.moe_router_topk > args.num_experts:
        raise UserError(
            f"each token is to have {args.moe_router_topk} of {args.num_experts} experts. Lower --moe-router-topk."
        )
    if left := architecture.undivided(Split.EP, ranks):
        raise UserError(f"{spelt} does not divide {left}. Use a size that does.")
    if left := architecture.undivided(Split.EXPERT_TP, getattr(args, name)):
        raise UserError(f"{arguments.spelt(name)} does not divide {left}. Use a size that does.")
    if args.world_size % (unit := ranks * getattr(args, name) * args.pipeline_model_parallel_size):
        raise UserError(
            f"{spelt}, times the experts' tensor and pipeline sizes, needs a multiple of {unit} ranks, and "
            f"this run has {args.world_size}. Use --nproc {unit}, or in a plan --world-size {unit}."
        )


def check_batch_divides(arguments: Arguments) -> None:
    args, replicas = arguments.args, data_parallel_size(arguments)
    if args.global_batch_size is None or args.decrease_batch_size_if_needed:
        return
    unit = args.micro_batch_size * replicas
    if args.global_batch_size % unit:
        raise UserError(
            f"--global-batch-size {args.global_batch_size} must be a multiple of --micro-batch-size "
            f"{args.micro_batch_size} times the {replicas} data-parallel rank(s). Use a multiple of {unit}."
        )
    unit *= args.pipeline_model_parallel_size
    if has_virtual_stages(arguments) and args.global_batch_size % unit and not args.microbatch_group_size_per_vp_stage:
        raise UserError(f"--global-batch-size {args.global_batch_size}: virtual stages need a multiple of {unit}.")
