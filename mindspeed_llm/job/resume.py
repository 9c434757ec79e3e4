"""Which checkpoint a run starts from, and whether it can carry on from there."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindspeed_llm import device, objectives
from mindspeed_llm.checkpoint.legacy.folder import RankFolder, has_rank_files
from mindspeed_llm.checkpoint.record import RUN_CONFIG, TRACKER, Checkpoint, RunRecord
from mindspeed_llm.errors import UserError
from mindspeed_llm.job import allow_list
from mindspeed_llm.job.arguments import Arguments, Source, plain
from mindspeed_llm.objectives import OBJECTIVES

_DATA_ORDER = ("seed", "seq_length", "split", "pack", "no_shuffle", "padded_samples")
# With their defaults. They are recorded and inherited when set.
_SPLITTING = {"split_method": "end", "split_seed": 0}
_LENGTH = ("train_iters", "train_samples")
_SCHEDULE = (
    *("lr", "min_lr", "lr_decay_style", "lr_decay_iters", "lr_decay_samples", "lr_warmup_iters", "lr_warmup_samples"),
    *("lr_warmup_fraction", "weight_decay", "start_weight_decay", "end_weight_decay", "weight_decay_incr_style"),
    *("lr_warmup_init", "lr_wsd_decay_style", "lr_wsd_decay_iters", "lr_wsd_decay_samples"),
    *("decoupled_lr", "decoupled_min_lr"),
)
# Megatron takes these from the saved optimizer, whatever the flags say.
_OPTIMIZER = ("optimizer", "adam_beta1", "adam_beta2", "adam_eps", "sgd_momentum")
# Every record has these. Those of later objectives are only in their own.
_OF_DPO = OBJECTIVES["dpo"].defaults()
_LOSS = (
    *("eod_mask_loss", "reset_attention_mask", "reset_position_ids"),
    *("moe_aux_loss_coeff", "moe_z_loss_coeff", "moe_router_load_balancing_type", "moe_router_bias_update_rate"),
    *("moe_expert_capacity_factor", "moe_token_drop_policy", "moe_input_jitter_eps", "moe_token_dispatcher_type"),
    *("iterations_to_skip", "apply_wd_to_qk_layernorm", "loss_per_micro_batch"),
    *_OF_DPO,
)
# They are not inherited, and recorded only when set.
_IF_SET = allow_list.OPTIMIZATION.difference(
    _SCHEDULE, _OPTIMIZER, _LOSS, ("clip_grad", "override_opt_param_scheduler", "use_checkpoint_opt_param_scheduler")
) | allow_list.names(
    "moe_router_quantile_balancing_ema moe_router_quantile_balancing_estimation_scope moe_router_qb_num_bins",
    "moe_router_force_load_balancing moe_router_force_biased moe_expert_rank_capacity_factor mlp_chunks_for_training",
    "freeze_all_layers fp32_residual_connection fp8 fp4",
)
# Of those, the ones that shape the schedule are inherited.
STRETCHES = ("max_steps", "step_lr_rescale_schedule", "step_lr_rescale_warmup_samples")
# Recorded and inherited where the model has that part.
_WEIGHTS_OF_LOSSES = {"mtp_loss_scaling_factor": "mtp_num_layers", "indexer_loss_coeff": "indexer"}
_BATCH = ("global_batch_size", "step_batch_size_schedule")
_INHERITED = (*_DATA_ORDER, *_SCHEDULE, *_OPTIMIZER, *_LOSS, "clip_grad", "ckpt_format", "qlora_save_dequantize")
_LAYOUT = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size", "world_size")
# Older checkpoints lack these.
_LATER = {"context_parallel_size": 1, "no_shuffle": False, "padded_samples": False} | _OF_DPO
_LAYOUT_AND_CONTEXT = (*_LAYOUT, "context_parallel_size")
_STATE = ("bf16", "fp16", "use_distributed_optimizer", "no_save_optim", "no_save_rng", "stage")


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint | None
    continues: bool = False  # With the optimizer's state and the position in the data, not only the weights.
    is_own_run: bool = False  # It is in --save.
    rank_files: RankFolder | None = None  # If we read its weights ourselves, in place of Megatron.

    @property
    def record(self) -> RunRecord | None:
        return self.checkpoint.record if self.checkpoint else None


def training_of(arguments: Arguments) -> dict[str, Any]:
    names = (
        *_INHERITED,
        *_BATCH,
        *_LENGTH,
        *_LAYOUT,
        *_STATE,
        *_LATER,
        *objectives.of(arguments.args).settings,
        *filter(_IF_SET.__contains__, arguments.changed()),
        *(name for name in STRETCHES if arguments.source(name) is Source.CHECKPOINT),
        *(name for name in _SPLITTING if getattr(arguments.args, name)),
        *(name for name, switch in _WEIGHTS_OF_LOSSES.items() if getattr(arguments.args, switch)),
    )
    return {name: plain(getattr(arguments.args, name)) for name in names} | {
        "device": device.current().name,
        "use_distributed_optimizer": arguments.args.use_distributed_optimizer and not arguments.args.use_megatron_fsdp,
    }


def choose_start(arguments: Arguments, *, trains: bool, newest: int | None = None) -> Start:
    """`newest` is the latest sound iteration in --save."""
    start = _find_start(arguments, trains=trains, newest=newest)
    if start.checkpoint is None or not has_rank_files(start.checkpoint.path):
        return start
    return _with_rank_files(arguments, start, start.checkpoint)


def _with_rank_files(arguments: Arguments, start: Start, checkpoint: Checkpoint) -> Start:
    """Megatron loads such files only in their own layout, and only with its own keys."""
    args, is_recent = arguments.args, (checkpoint.path / RUN_CONFIG).is_file()
    if is_recent and start.continues:
        return start
    folder = RankFolder(checkpoint.path)
    stored = start.record.training if start.record else folder.args
    is_in_place = all(stored.get(name) == getattr(args, name) for name in _LAYOUT[:3])
    # Of the two programs' arguments, only MindSpeed-LLM's have the second.
    is_megatrons = "adam_beta1" in stored and "use_fused_rmsnorm" not in stored and not arguments.is_foreign
    if is_in_place and (is_recent or (is_megatrons and folder.has_optimizer and start.continues)):
        return start
    was_trained = checkpoint.iteration > 1 or bool(folder.args.get("consumed_train_samples"))
    if start.is_own_run and (folder.has_adapters or not was_trained):
        raise UserError(
            f"--save {args.save} holds MindSpeed-LLM's checkpoint, which a save could replace while it is needed. "
            "Give that folder to --load alone, and use another --save."
        )
    return Start(checkpoint, start.continues and was_trained, start.is_own_run, folder)


def _find_start(arguments: Arguments, *, trains: bool, newest: int | None) -> Start:
    args = arguments.args
    same_folder = bool(args.load and args.save) and os.path.realpath(args.load) == os.path.realpath(args.save)
    if (
        trains
        and args.save
        and (own := Checkpoint.find("--save", args.save, (args.ckpt_step if same_folder else None) or newest))
    ):
        if not same_folder or args.finetune:  # These flags were meant for the checkpoint that the run began with.
            args.no_load_optim = args.no_load_rng = None
        if args.ckpt_step and not (args.load or args.pretrained_checkpoint):
            raise UserError(f"--ckpt-step chooses among the checkpoints of --load. Add --load {args.save}.")
        # Always named: Megatron's own choice goes by another file than the one that users read and edit.
        args.ckpt_step = own.iteration or None
        args.load, args.finetune, args.pretrained_checkpoint = args.save, False, None
        return Start(own, continues=True, is_own_run=True)
    for name in ("load", "pretrained_checkpoint"):
        if (folder := getattr(args, name)) is None:
            continue
        if found := Checkpoint.find(arguments.flag(name), folder, args.ckpt_step):
            args.finetune = args.finetune or name == "pretrained_checkpoint"
            args.load, args.pretrained_checkpoint, args.ckpt_step = folder, None, found.iteration or None
            return Start(found, continues=trains and not args.finetune and found.path.name != "release")
        # A script that loads from where it saves has nothing to load the first time.
        if name != "load" or not (args.pretrained_checkpoint or (trains and same_folder)):
            raise UserError(f"{arguments.flag(name)} {folder}: {why_no_checkpoint(Path(folder))}.")
    args.load = None
    return Start(None)


def settle_objective(arguments: Arguments, start: Start, command: str) -> Start:
    """Another objective, or new adapters, make a new run of a checkpoint's weights."""
    args, record = arguments.args, start.record
    for_text, for_samples = objectives.for_data("text").name, objectives.for_data("samples").name
    stored = record.training["stage"] if record else for_text
    has_adapters = bool(record and record.adapter)
    if start.rank_files and not record:
        stored, has_adapters = start.rank_files.args.get("stage") or for_text, start.rank_files.has_adapters
    if command == "pretrain":
        args.stage = for_text
    elif command == "finetune":
        carries_on = start.continues and stored in OBJECTIVES and not OBJECTIVES[stored].reads_text
        args.stage = args.stage or (stored if carries_on else for_samples)
    if record and start.continues and args.stage == stored:
        arguments.default({name: record.training[name] for name in objectives.of(args).chosen_by}, Source.CHECKPOINT)
    adds_adapters = (args.lora_r or args.qlora or args.lora_load) and not has_adapters
    if not start.continues or (args.stage == stored and not adds_adapters):
        return start
    if start.is_own_run:
        difference = "it has no adapters" if adds_adapters else f"its stage was {stored}"
        raise UserError(_another_run(args.save, difference))
    args.finetune = True
    return Start(start.checkpoint, rank_files=start.rank_files)


def _another_run(folder: str | Path, difference: str) -> str:
    return (
        f"--save {folder} holds another run: {difference}. Use another --save; "
        f"--load {folder} --finetune starts the new run from these weights."
    )


def why_no_checkpoint(folder: Path) -> str:
    if (folder / "config.json").is_file():
        return "this is a Hugging Face model. Give it to --hf-model"
    if (folder.parent / TRACKER).is_file() and folder.name.startswith("iter_"):
        return f"give the folder above it, with --ckpt-step {folder.name.removeprefix('iter_').lstrip('0')}"
    return f"there is no checkpoint here ({TRACKER} is missing). Give the --save folder of an earlier run"


def inherit(arguments: Arguments, start: Start) -> None:
    """A continued run keeps its batch, schedule and optimizer unless a flag says otherwise."""
    args = arguments.args
    if start.checkpoint is not None:
        args.auto_detect_ckpt_format = True
    if start.checkpoint is None or start.record is None:
        return
    stored, where = _LATER | start.record.training, f"the checkpoint in {start.checkpoint.folder}"
    if stored["ckpt_format"] == "torch_dist" and args.ckpt_format == "torch":  # Megatron asks in the run's format.
        raise UserError(
            f"{where} is in torch_dist format, which a run with --ckpt-format torch cannot load. Leave that out."
        )
    if stored["ckpt_format"] == "torch" and not start.rank_files:
        for name in _LAYOUT[:3]:
            if getattr(args, name) != stored[name]:
                raise UserError(
                    f"{where} has --ckpt-format torch, which resumes only with {arguments.flag(name)} {stored[name]}. "
                    "With --finetune and another --save, its weights load in any layout."
                )
    objective = objectives.of(args)
    if args.skip_train or start.continues:
        own = [name for name in objective.settings if name in stored and name not in objective.given_again]
        arguments.default({name: stored[name] for name in own}, Source.CHECKPOINT)
    if not start.continues:
        return
    arguments.default({name: stored[name] for name in _INHERITED}, Source.CHECKPOINT)
    if_there = (*STRETCHES, *_SPLITTING, *_WEIGHTS_OF_LOSSES)
    arguments.default({name: stored[name] for name in if_there if name in stored}, Source.CHECKPOINT)
    if not any(map(arguments.given, _BATCH)):
        arguments.default({name: stored[name] for name in _BATCH}, Source.CHECKPOINT)
    if not any(map(arguments.given, (*_LENGTH, "epochs"))):
        arguments.default({name: stored[name] for name in _LENGTH}, Source.CHECKPOINT)
    has_moved = any(getattr(args, name) != stored[name] for name in _LAYOUT_AND_CONTEXT)
    args.no_load_rng = (
        args.no_load_rng or stored["no_save_rng"] or has_moved or stored["device"] != device.current().name
    )
    if stored["no_save_optim"] and not args.no_load_optim:
        raise UserError(
            f"{where} has no optimizer state, so it cannot be continued. Start a new run from its weights with "
            f"--load {start.checkpoint.folder} --finetune and another --save."
        )
    if not args.no_load_optim:
        _fit_optimizer(arguments, stored, where)


def _fit_optimizer(arguments: Arguments, stored: dict[str, Any], where: str) -> None:
    args = arguments.args
    for name in ("bf16", "fp16", *_OPTIMIZER):
        if getattr(args, name) != stored[name]:
            raise UserError(
                f"{arguments.flag(name)} is {getattr(args, name)}, but was {stored[name]} for {where}, whose optimizer "
                "state depends on it. Use the same, or start a new run with --load, --finetune and another --save."
            )
    if args.override_opt_param_scheduler or args.use_checkpoint_opt_param_scheduler:
        return
    for name in _SCHEDULE:
        if getattr(args, name) != stored[name]:
            raise UserError(
                f"{arguments.spelt(name)} differs from the {stored[name]} of {where}. Use the same, or add "
                "--override-opt-param-scheduler to change the schedule."
            )


def check_same_run(arguments: Arguments, start: Start, new: RunRecord, *, has_read: bool) -> None:
    """Refuse to add to the checkpoints of another run, and say what a continued one will do differently."""
    if not start.continues or start.checkpoint is None or (old := start.record) is None:
        return
    objective = objectives.of(arguments.args)
    is_in_epochs = not objective.reads_text
    # Where an epoch ends depends on the batch size, but a mix runs through.
    keeps_batch = is_in_epochs and not any(each.get("weights") for each in old.data.values())
    differences = [
        f"its {flag} {_how_data_differs(old.data.get(flag) or {}, new.data.get(flag) or {})}"
        for flag in old.data | new.data
        if old.data.get(flag) != new.data.get(flag)
    ]
    before, now = _LATER | _SPLITTING | old.training, _SPLITTING | new.training
    differences += [
        f"its --{name.replace('_', '-')} was {before[name]}"
        for name in (*_DATA_ORDER, *_SPLITTING, *objective.fixed, *(["global_batch_size"] if keeps_batch else []))
        if _comparable(before[name]) != _comparable(now[name])
    ]
    if start.is_own_run and new.origin != old.origin:
        differences.insert(0, "it began with another --hf-model")
    folder = start.checkpoint.folder
    if differences and start.is_own_run:
        raise UserError(_another_run(folder, differences[0]))
    if differences and is_in_epochs:
        raise UserError(f"--load {folder} cannot be continued: {differences[0]}. Add --finetune to start a new run.")
    if differences:
        arguments.tell(
            f"note: continuing at the sample number of {folder}, though {differences[0]}. --finetune starts at 0."
        )
    for what, names in (("layout", _LAYOUT_AND_CONTEXT), ("device", ("device",) if has_read else ())):
        if any((_LATER | old.training)[name] != new.training[name] for name in names):
            arguments.tell(f"note: the {what} has changed, so dropout's random state starts again from --seed.")
    _note_changes(arguments, old, new)


def _how_data_differs(old: dict[str, Any], new: dict[str, Any]) -> str:
    if old | {"weights": None} == new | {"weights": None} and (weights := old.get("weights")):
        return f"had the weights {', '.join(f'{each:g}' for each in weights)}"
    if old.get("digests") == new.get("digests") and old.get("columns") != new.get("columns"):
        return "held other values beside the prompts"
    return "held other tokens"


def _note_changes(arguments: Arguments, old: RunRecord, new: RunRecord) -> None:
    before, now = (
        _LATER | each.training | each.defaults | {"lora_dropout": each.adapter and each.adapter["dropout"]}
        for each in (old, new)
    )
    schedule = _SCHEDULE if arguments.args.override_opt_param_scheduler else ()
    others = ("clip_grad", "global_batch_size", "hidden_dropout", "attention_dropout", "lora_dropout")
    rare = _IF_SET if old.format_version > 3 else _IF_SET.intersection(before)  # Earlier ones do not say.
    own = [name for name in objectives.of(arguments.args).settings if name not in _LOSS]
    for name in (*_LOSS, *own, *_WEIGHTS_OF_LOSSES, *others, *schedule, *sorted(rare)):
        if before.get(name) != now.get(name):
            was, value = (_in_words(each.get(name)) for each in (before, now))
            arguments.tell(f"note: {arguments.flag(name)} is now {value}, and was {was} in the checkpoint's record.")


def _in_words(value: object) -> str:
    return "not set" if value is None else ("off", "on")[value] if isinstance(value, bool) else str(value)


def _comparable(value: Any) -> Any:
    return value.replace(" ", "") if isinstance(value, str) else value
