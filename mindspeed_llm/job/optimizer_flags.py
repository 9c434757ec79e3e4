"""The optimizer's settings: what a resume keeps, and what Megatron would refuse late and without naming a flag."""

from mindspeed_llm.errors import UserError
from mindspeed_llm.job import allow_list, idle, muon_flags
from mindspeed_llm.job.arguments import Arguments, Source
from mindspeed_llm.job.options import LoraPlusOptions
from mindspeed_llm.job.resume import Start

# Recorded unless they have their defaults, and inherited. The saved state or its groups depend on the first.
_OF_THE_STATE = allow_list.names("muon_momentum muon_scalar_optimizer moe_router_skip_muon lion_beta1 lion_beta2")
_KEPT = _OF_THE_STATE.union(
    LoraPlusOptions.names(), (name for name in allow_list.OPTIMIZATION if name.startswith("muon_"))
)


def settle(arguments: Arguments, start: Start, *, has_adapters: bool) -> None:
    """For a job that trains."""
    if start.continues and start.record and start.checkpoint:
        _inherit(arguments, start.record.training, f"the checkpoint in {start.checkpoint.folder}")
    muon_flags.settle(arguments)
    args = arguments.args
    if args.lora_plus_ratio is None:
        if arguments.given("lora_plus_embedding_lr"):
            arguments.tell(idle.no_effect(["--lora-plus-embedding-lr"], "--lora-plus-ratio"))
    elif not has_adapters:
        raise UserError("--lora-plus-ratio needs adapters. Add --lora-r N or --qlora, or leave it out.")
    elif name := next(filter(vars(args).get, ("decoupled_lr", "use_mup", "lr_warmup_init")), None):
        raise UserError(f"--lora-plus-ratio does not work with {arguments.flag(name)}. Leave one out.")


def recorded(arguments: Arguments) -> dict[str, object]:
    values = {name: getattr(arguments.args, name) for name in sorted(_KEPT)}
    return {name: value for name, value in values.items() if value != arguments.default_of(name)}


def _inherit(arguments: Arguments, stored: dict[str, object], where: str) -> None:
    args = arguments.args
    arguments.default({name: stored[name] for name in _KEPT if name in stored}, Source.CHECKPOINT)
    changed = [name for name in sorted(_KEPT) if getattr(args, name) != stored.get(name, arguments.default_of(name))]
    for name in () if args.no_load_optim else changed:
        was = stored.get(name, arguments.default_of(name))
        problem = f"{arguments.spelt(name)} differs from {where}, where it was {'not set' if was is None else was}."
        if name in _OF_THE_STATE and args.optimizer not in ("adam", "sgd"):
            raise UserError(f"{problem} Use the same, or start a new run with --load, --finetune and another --save.")
        if name in LoraPlusOptions.names() and not args.override_opt_param_scheduler:
            raise UserError(f"{problem} Use the same, or add --override-opt-param-scheduler to change the schedule.")


def check(arguments: Arguments) -> None:
    """Once the run's length is known."""
    args = arguments.args
    if args.skip_train:
        return
    if args.embedding_min_norm is not None and not args.use_distributed_optimizer:
        raise UserError("--embedding-min-norm needs --use-distributed-optimizer. Add that.")
    if args.train_samples and args.step_batch_size_schedule:
        raise UserError("--step-batch-size-schedule does not work with --train-samples. Use --train-iters.")
    if args.lr_warmup_init > args.lr:
        raise UserError(f"{arguments.spelt('lr_warmup_init')} is above --lr {args.lr}. Lower it.")
    if args.weight_decay_incr_style != "constant" and (args.start_weight_decay or 0) > (args.end_weight_decay or 0):
        raise UserError("--start-weight-decay is above --end-weight-decay. Lower it.")
    _check_phases(arguments, "samples" if args.train_samples else "iters")


def _check_phases(arguments: Arguments, unit: str) -> None:
    args = arguments.args
    decay, warmup = getattr(args, f"lr_decay_{unit}"), getattr(args, f"lr_warmup_{unit}")
    if decay == 0 and not args.max_steps:
        raise UserError(
            f"--lr-decay-{unit} 0 leaves no schedule. For a rate that stays, use --lr-decay-style constant."
        )
    if warmup >= (length := args.max_steps or decay or getattr(args, f"train_{unit}")):
        raise UserError(
            f"--lr-warmup-{unit} {warmup} is not less than the schedule's {length} "
            f"{'steps' if unit == 'iters' else unit}. Lower it, or use --lr-warmup-fraction."
        )
    if args.lr_warmup_fraction == 1:
        raise UserError("--lr-warmup-fraction 1 leaves nothing after the warm-up. Lower it.")
    if args.lr_decay_style == "WSD" and getattr(args, f"lr_wsd_decay_{unit}") is None and not args.max_steps:
        raise UserError(f"--lr-decay-style WSD needs the length of its decay. Add --lr-wsd-decay-{unit} N.")
