"""Whether the optimizer is sharded over the data-parallel ranks, and the settings that must not grow with those."""

from argparse import Namespace

from mindspeed_llm.errors import UserError
from mindspeed_llm.job import fsdp_flags, layout
from mindspeed_llm.job.arguments import Arguments, Source
from mindspeed_llm.job.resume import Start

_SHARDED, _OVERLAPPED = "use_distributed_optimizer", "overlap_grad_reduce"
_OPPOSITES = {_SHARDED: "no_distributed_optimizer", _OVERLAPPED: "no_overlap_grad_reduce"}


def settle(arguments: Arguments, start: Start, *, trains: bool) -> None:
    """Once the flags that a run inherits have their values."""
    args = arguments.args
    for name, opposite in _OPPOSITES.items():
        if getattr(args, name) and getattr(args, opposite):
            raise UserError(f"{arguments.flag(opposite)} contradicts {arguments.flag(name)}. Leave one out.")
    if args.no_distributed_optimizer and args.use_megatron_fsdp:
        raise UserError("--no-distributed-optimizer contradicts --use-megatron-fsdp. Leave one out.")
    if not trains or fsdp_flags.is_on(args):
        return
    if start.continues and not (args.no_load_optim or start.rank_files):
        _follow_checkpoint(arguments, start)
    elif _has_replicas(arguments) and _suits_sharding(args) and not args.no_distributed_optimizer:
        arguments.default({_SHARDED: True})


def settle_overlap(arguments: Arguments) -> None:
    """Once it is known whether there are graphs, in which no hook runs."""
    args = arguments.args
    obstacles = (
        *(args.no_overlap_grad_reduce, args.skip_train, args.device_graphs == "on", args.cuda_graph_impl != "none"),
        *(args.delay_wgrad_compute, args.defer_embedding_wgrad_compute, fsdp_flags.is_on(args)),
    )
    if args.use_distributed_optimizer and _has_replicas(arguments) and _suits_sharding(args) and not any(obstacles):
        arguments.default({_OVERLAPPED: True})


def drop_gathers(arguments: Arguments, start: Start) -> None:
    """Once Megatron has validated the arguments, since it warns of these as if the state were stored its way."""
    args = arguments.args
    if args.ckpt_format != "torch_dist":
        return
    # Every rank would get a list of every rank's chunks. Torch checks the same on one.
    arguments.default({"ckpt_load_validate_sharding_integrity": False})
    has_own_ranges = args.use_distributed_optimizer and args.optimizer in ("adam", "sgd")
    if has_own_ranges and not (args.no_save_optim or args.qlora_save_dequantize):
        arguments.default({"ckpt_fully_parallel_save": False})  # No two ranks have the same chunk to share out.
    may_gather = start.continues and not (start.record and start.record.training["ckpt_format"] == "torch_dist")
    may_gather = may_gather or args.distrib_optim_fully_reshardable_mem_efficient
    if args.optimizer in ("adam", "sgd", "muon") and not may_gather:
        arguments.default({"use_gloo_process_groups": False})  # Three sockets for each data-parallel peer.


def _has_replicas(arguments: Arguments) -> bool:
    return layout.data_parallel_size(arguments) * arguments.args.context_parallel_size > 1


def _suits_sharding(args: Namespace) -> bool:
    reads_whole_gradients = args.save_wgrads_interval or args.tensor_metrics
    is_usual = args.optimizer == "adam" and args.ckpt_format == "torch_dist"
    return is_usual and not (reads_whole_gradients or args.freeze_all_layers or args.optimizer_cuda_graph)


def _follow_checkpoint(arguments: Arguments, start: Start) -> None:
    """Sharded state also loads without sharding. Plain state, and Muon's, loads only as it is."""
    if start.record is None or start.checkpoint is None:
        return
    args, stored = arguments.args, start.record.training
    is_declined = args.no_distributed_optimizer or _SHARDED in arguments.config.declined
    if is_declined and stored["ckpt_format"] == "torch_dist" and args.optimizer in ("adam", "sgd"):
        return
    if (is_declined and stored[_SHARDED]) or (arguments.given(_SHARDED) and not stored[_SHARDED]):
        arguments.tell(
            f"note: continuing {'with' if stored[_SHARDED] else 'without'} --use-distributed-optimizer, as the "
            f"checkpoint in {start.checkpoint.folder} was saved. The results are the same either way."
        )
    arguments.default({_SHARDED: stored[_SHARDED]}, Source.CHECKPOINT)
    args.use_distributed_optimizer = stored[_SHARDED]
    args.overlap_param_gather = args.overlap_param_gather and stored[_SHARDED]
