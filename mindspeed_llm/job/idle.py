"""Naming what the user gave and the job has no use for."""

import collections
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence

from mindspeed_llm.errors import UserError, all_at_once
from mindspeed_llm.job import allow_list, options
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.features import FEATURES, TUNING, Feature
from mindspeed_llm.job.ranges import out_of_range
from mindspeed_llm.objectives import OBJECTIVES

_BALANCE_LOSSES = {"aux_loss", "seq_aux_loss", "global_aux_loss"}


def _listed[Item](value: Item | list[Item]) -> list[Item]:
    return value if isinstance(value, list) else [value]


def _uses_balancing_type(args: Namespace) -> bool:
    is_loss = _BALANCE_LOSSES.issuperset(_listed(args.moe_router_load_balancing_type))
    return not (args.num_experts and is_loss) or any(_listed(args.moe_aux_loss_coeff))


def _uses_balancing_coefficient(args: Namespace) -> bool:
    return not (args.num_experts and _BALANCE_LOSSES.isdisjoint(_listed(args.moe_router_load_balancing_type)))


def _may_validate(args: Namespace) -> bool:
    has_no_share = re.fullmatch(r"[\d.]+(\s*[,/]\s*[0.]+){0,2}", (args.split or "").strip())
    return args.skip_train or not has_no_share


_OUR_FEATURES = (
    Feature("--moe-aux-loss-coeff", _uses_balancing_type, frozenset(["moe_router_load_balancing_type"])),
    Feature(
        "a --moe-router-load-balancing-type that is a loss",
        _uses_balancing_coefficient,
        frozenset(["moe_aux_loss_coeff"]),
    ),
    Feature(
        "validation data",
        _may_validate,
        allow_list.names("eval_interval eval_at_start eval_samples eval_iters full_validation"),
    ),
    Feature(
        "a checkpoint to load",
        lambda args: args.load or args.lora_load,
        allow_list.names("ckpt_step override_ckpt_iteration finetune no_load_optim no_load_rng"),
    ),
    Feature(
        "weights that start at random",
        lambda args: not (args.hf_model or args.load),
        allow_list.names("init_method_std embedding_init_method_std"),
    ),
    Feature(
        "context parallelism",
        lambda args: args.context_parallel_size > 1,
        allow_list.names("context_parallel_algo ulysses_degree_in_cp hierarchical_context_parallel_sizes"),
    ),
    Feature("pipeline parallelism", lambda args: args.pipeline_model_parallel_size > 1, frozenset(["balance_stages"])),
    Feature("--save", lambda args: args.save, frozenset(["no_shared_storage"])),
    # Last, so that it is the reason given for a setting that has two.
    Feature(
        "training",
        lambda args: not args.skip_train,
        allow_list.OPTIMIZATION.union(options.LoraPlusOptions.names())
        | allow_list.names(
            "hidden_dropout attention_dropout lora_dropout eval_at_start keep_best early_stopping_patience"
        ),
    ),
)


_ON_DATA = (
    allow_list.names("global_batch_size eod_mask_loss eval_interval eval_samples sample_tokens loss_per_micro_batch")
    .union(
        options.CheckpointOptions.names(),
        options.TrackerOptions.names(),
        *(each.names() for each in options.FOR_SAMPLES),
    )
    .difference(options.DecodingOptions.names(), TUNING)
)


def switches_off(args: Namespace) -> dict[str, str]:
    """For each setting of a feature that is off, what would switch that on."""
    off = (each for each in (*FEATURES, *_OUR_FEATURES) if not each.is_on(args))
    switches = {name: each.switch for each in off for name in each.settings}
    for objective in OBJECTIVES.values():  # It may have adopted some of Megatron's.
        for name in switches.keys() & objective.settings:
            switches[name] = f"--stage {objective.name}"
            if args.stage == objective.name:
                del switches[name]
    return switches


def no_effect(flags: Sequence[str], switch: str) -> str:
    return f"note: {' '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect without {switch}."


def check_zeros(arguments: Arguments) -> None:
    """The parser lets one through where its feature may be off. Call it once the architecture is known."""
    args = arguments.args
    for name in [name for name in arguments.given_names() if name in TUNING and getattr(args, name) == 0]:
        if problem := out_of_range(name, 0):
            if any(name in each.settings and each.is_on(args) for each in FEATURES):
                raise UserError(f"{arguments.spelt(name)}: {problem}")
            setattr(args, name, arguments.default_of(name))


def check(arguments: Arguments, *, reads_data: bool = True) -> None:
    """Once the arguments have the architecture and our defaults."""
    args, off = arguments.args, switches_off(arguments.args)
    if not reads_data:
        off |= dict.fromkeys(_ON_DATA, "data to train on or to score")
    if refused := allow_list.refusals({name: arguments.flag(name) for name in arguments.changed() if name not in off}):
        raise all_at_once(refused)
    by_switch = collections.defaultdict[str, list[str]](list)
    for name in arguments.given_names():
        if name in off and not arguments.is_implied(name):
            by_switch[off[name]].append(arguments.flag(name))
    for switch, flags in by_switch.items():
        arguments.tell(no_effect(flags, switch))
    for name in frozenset[str]().union(*allow_list.REFUSED.values()).intersection(off):
        arguments.forget(name)  # So that it is sure to have none.
    for name, words in arguments.config.declined.items():
        if hasattr(args, name) and getattr(args, name) != arguments.default_of(name):
            value = getattr(args, name)
            arguments.tell(f"warning: {words} has no effect: the model or another setting makes {name} {value}.")


def switch_off(arguments: Arguments, names: tuple[str, ...], reasons: Mapping[str, object]) -> None:
    """Puts these flags back to their defaults, with a note that gives the first reason that holds."""
    given = [name for name in names if getattr(arguments.args, name)]
    if given and (reason := next(filter(reasons.get, reasons), None)):
        flags = " ".join(map(arguments.flag, given))
        arguments.tell(f"note: {flags} {'has' if len(given) == 1 else 'have'} no effect {reason}.")
        vars(arguments.args).update({name: arguments.default_of(name) for name in given})
