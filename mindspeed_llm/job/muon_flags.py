"""`--optimizer muon`: what Megatron and its library would refuse late, or ignore."""

from megatron.core.optimizer import emerging_optimizers as megatrons

from mindspeed_llm import libraries
from mindspeed_llm.errors import UserError
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.idle import switch_off


def settle(arguments: Arguments) -> None:
    """Once the flags that a run inherits have their values."""
    args = arguments.args
    if args.optimizer in ("adam", "sgd"):
        return
    _check_library(arguments)
    if args.optimizer != "muon":
        return
    _refuse_clashes(arguments)
    known = sorted(set(megatrons.get_supported_coefficient_types()) - {"custom"})
    if args.muon_coefficient_type not in known:
        raise UserError(f"{arguments.spelt('muon_coefficient_type')} is unknown. Use one of {', '.join(known)}.")
    if args.muon_fp32_matmul_prec == "low":
        raise UserError("--muon-fp32-matmul-prec low is no precision of torch's. Use medium, which is bf16, or high.")
    if args.muon_split_mla_qkv and not args.multi_latent_attention:
        arguments.tell("note: --muon-split-mla-qkv has no effect without --multi-latent-attention.")
    switch_off(arguments, ("use_distributed_optimizer", "overlap_param_gather"), {"for Muon in fp32": not args.bf16})
    if args.use_distributed_optimizer:  # Padded buckets give every data-parallel rank room for the largest matrix.
        arguments.default({"layer_wise_param_layout": "compact"})


def _check_library(arguments: Arguments) -> None:
    asked = arguments.spelt("optimizer")
    if not libraries.is_installed("emerging_optimizers"):
        raise UserError(f"{asked} needs a library. Run `pip install 'emerging-optimizers>=0.3'`, or use adam.")
    if not (megatrons.HAVE_EMERGING_OPTIMIZERS and megatrons.is_emerging_optimizers_min_version("0.3.0")):
        raise UserError(
            f"{asked}: Megatron has loaded without its library. Run `pip install 'emerging-optimizers>=0.3'`, and "
            "import mindspeed_llm before Megatron."
        )
    if arguments.args.optimizer != "muon" and libraries.has_only_muon():
        cure = "muon --use-distributed-optimizer" if arguments.args.optimizer == "dist_muon" else "muon or adam"
        raise UserError(f"{asked} needs a later emerging-optimizers than 0.3. Use --optimizer {cure}.")


def _refuse_clashes(arguments: Arguments) -> None:
    args, changed = arguments.args, set(arguments.changed())
    clashes = {
        "fp16": args.fp16,
        "loss_scale": args.loss_scale,
        "optimizer_cpu_offload": args.optimizer_cpu_offload,
        "optimizer_cuda_graph": args.optimizer_cuda_graph,
        "use_precision_aware_optimizer": args.use_precision_aware_optimizer,
        "overlap_param_gather_with_optimizer_step": args.overlap_param_gather_with_optimizer_step,
        "num_distributed_optimizer_instances": args.num_distributed_optimizer_instances > 1,
        "ckpt_format": args.use_distributed_optimizer and args.ckpt_format != "torch_dist",
        # These need kernels and a mode that the library's release lacks.
        "muon_use_syrk": args.muon_use_syrk,
        "muon_tp_mode": args.muon_tp_mode == "layer_sharded",
        **{name: name in changed for name in ("muon_ns_batch_size", "muon_concurrent_groups")},
    }
    if name := next(filter(clashes.get, clashes), None):
        raise UserError(f"--optimizer muon does not work with {arguments.spelt(name)}. Leave one out.")
    for name in ("muon_split_qkv_per_head", "muon_split_mla_qkv"):
        if getattr(args, name) and not args.muon_split_qkv:
            raise UserError(f"{arguments.flag(name)} contradicts --muon-no-split-qkv. Leave one out.")
    if args.muon_split_qkv_per_head and args.ropes:
        raise UserError(
            "--muon-split-qkv-per-head does not work with this model, whose heads may be divided among ranks. "
            "Leave it out."
        )
