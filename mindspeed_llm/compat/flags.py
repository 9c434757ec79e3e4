"""Translating the flags that need no knowledge of the model."""

import os
from dataclasses import asdict
from pathlib import Path

from mindspeed_llm import objectives
from mindspeed_llm.checkpoint.record import TRACKER
from mindspeed_llm.compat import model, parsing, triggers
from mindspeed_llm.compat.arguments import MindSpeedArguments
from mindspeed_llm.compat.table import FLAGS, HANDLERS, SCHEDULE, SPEC_PACKAGE, SPECS, VALUES, Treatment
from mindspeed_llm.data.prompt_types import prompt_type_named
from mindspeed_llm.errors import UserError
from mindspeed_llm.job.arguments import Source
from mindspeed_llm.job.refusals import FOR_TRAINING
from mindspeed_llm.objectives import DataKind
from mindspeed_llm.patches.arguments import has_transformer_engine

_MINDSPEED_RANK, _MINDSPEED_ALPHA = 16, 32.0
_ONLY_IF_MAPPED = ("system", "system_prompt", "history", "tools", "context", "label")
_WORDS_FOR = {
    "text": "text",
    "samples": "samples",
    "pairs": "preference pairs",
    "labelled": "labelled samples",
    "prompts": "prompts",
}


def translate(arguments: MindSpeedArguments, command: str) -> str:
    """Returns the command, which is `finetune` where a script gives samples to `pretrain_gpt.py`."""
    args = arguments.args
    arguments.spec = _spec(arguments)
    has_spec = arguments.spec in triggers.SPECS
    for name in ("moe_router_load_balancing_type", "moe_aux_loss_coeff"):  # Megatron does this too, but later.
        if isinstance(listed := getattr(args, name), list) and len(listed) == 1:
            setattr(args, name, listed[0])
    kinds = args.moe_router_load_balancing_type
    if isinstance(kinds, list) and (odd := VALUES["--moe-router-load-balancing-type"].keys() & kinds):
        raise UserError(f"--moe-router-load-balancing-type {min(odd)} does not combine with another. Give it alone.")
    has_value = any(getattr(args, name) in values for name, values in triggers.VALUES.items())
    if (has_spec or has_value) and arguments.config.command in triggers.COMMANDS:
        arguments.is_mindspeed = arguments.has_mindspeed_defaults = True
    _refuse_schedule(arguments)
    for each in arguments.config.given.values():
        if reason := parsing.refusal(each.flag, each.words, is_mindspeed=arguments.is_plainly_mindspeed):
            raise UserError(reason)
    _idle(arguments)
    tokenizer(arguments)
    _weights(arguments)
    _kernels(arguments)
    _profiler(arguments)
    prompt_type(arguments)
    if command in ("pretrain", "finetune", "evaluate"):
        command = _data(arguments, command)
    if command in ("pretrain", "finetune"):
        _exports(arguments)
    refuse_leftovers(arguments, keep=model.NAMES)
    if command == "generate" and arguments.is_mindspeed and (unused := list(filter(arguments.given, FOR_TRAINING))):
        arguments.tell(f"note: only training has a use for {' '.join(map(arguments.flag, unused))}.")
        for name in unused:
            arguments.forget(name)
    return command


def refuse_leftovers(arguments: MindSpeedArguments, keep: tuple[str, ...] = ()) -> None:
    for name in arguments.pending:
        if FLAGS[name].treatment is Treatment.TRANSLATED and name not in keep:
            raise UserError(f"{name} would be ignored by this command with these flags. Leave it out.")


def _spec(arguments: MindSpeedArguments) -> str | None:
    module, *rest = arguments.args.spec or [""]
    if not module.startswith(SPEC_PACKAGE):
        return None
    if module.removeprefix(SPEC_PACKAGE) not in SPECS or rest != ["layer_spec"]:
        raise UserError(
            f"--spec {' '.join([module, *rest])} is for a model that is not supported. Those that are: "
            f"{', '.join(SPECS)}, each with layer_spec."
        )
    arguments.forget("spec")
    return module.removeprefix(SPEC_PACKAGE)


def _refuse_schedule(arguments: MindSpeedArguments) -> None:
    """DualPipeV gives each pipeline rank two chunks of layers, and so can the interleaved schedule."""
    if SCHEDULE not in arguments.pending:
        return
    args, ranks = arguments.args, arguments.args.pipeline_model_parallel_size
    cure = "Leave it out"
    has_chunks = args.num_layers_per_virtual_pipeline_stage or args.num_virtual_stages_per_pipeline_rank
    if ranks > 1 and not (has_chunks or args.num_layer_list or args.pipeline_model_parallel_layout):
        layout = "--num-virtual-stages-per-pipeline-rank 2"
        if args.num_layers and args.num_layers % (2 * ranks) == 0:
            layout = f"--num-layers-per-virtual-pipeline-stage {args.num_layers // (2 * ranks)}"
        cure = (
            f"In its place give {layout}, for the interleaved schedule with two chunks of layers on each of the "
            f"{ranks} pipeline ranks"
        )
    raise UserError(f"{SCHEDULE} {FLAGS[SCHEDULE].remark}. {cure}.")


def _idle(arguments: MindSpeedArguments) -> None:
    args = arguments.args
    wants_engine = arguments.given("transformer_impl") and args.transformer_impl == "transformer_engine"
    if wants_engine and (arguments.is_mindspeed or not has_transformer_engine()):
        arguments.tell("note: --transformer-impl transformer_engine is replaced by local, which computes the same.")
        arguments.forget("transformer_impl")
        wants_engine = False
    given = [*arguments.pending]
    for name in ("use_fused_mhc", *([] if wants_engine else ["moe_permute_fusion"])):
        if arguments.given(name):
            given.append(arguments.flag(name))
            arguments.forget(name)
    for note in parsing.idle_notes(given):
        arguments.tell(note)
    if args.mtp_num_layers == 0:
        arguments.forget("mtp_num_layers")


def tokenizer(arguments: MindSpeedArguments) -> None:
    if arguments.args.tokenizer_type == "PretrainedFromHF":
        arguments.args.tokenizer_type = "HuggingFaceTokenizer"
    if (name := arguments.take("--tokenizer-name-or-path")) is not None:
        # Some scripts name a sentencepiece file too, and the type decides between them.
        is_used = arguments.args.tokenizer_type in (None, "HuggingFaceTokenizer")
        if is_used or not arguments.args.tokenizer_model:
            arguments.imply("--tokenizer-name-or-path", tokenizer_model=name, replacing=True)


def _weights(arguments: MindSpeedArguments) -> None:
    args = arguments.args
    if arguments.take("--enable-hf2mg-convert"):
        if not (args.load or args.hf_model):
            raise UserError("--enable-hf2mg-convert reads the Hugging Face model in --load. Give that.")
        if args.load and not (Path(args.load) / TRACKER).exists():
            arguments.imply("--load", hf_model=args.load)
            arguments.forget("load")
    if not arguments.is_mindspeed:
        return
    if args.ckpt_format == "torch":
        arguments.forget("ckpt_format")
        if args.save:
            arguments.tell("note: checkpoints are in torch_dist format, not torch, so any layout can resume them.")
    if args.lora_target_modules:
        arguments.default({"lora_r": _MINDSPEED_RANK}, Source.COMPAT)
    if arguments.has_mindspeed_defaults and (args.lora_r or args.qlora) and not (args.lora_alpha or args.lora_load):
        arguments.tell(f"note: new adapters get MindSpeed-LLM's --lora-alpha {_MINDSPEED_ALPHA:g}.")
        args.lora_alpha = _MINDSPEED_ALPHA


def _kernels(arguments: MindSpeedArguments) -> None:
    args = arguments.args
    if arguments.is_mindspeed and arguments.given("moe_token_dispatcher_type"):
        if not (arguments.is_plainly_mindspeed or args.moe_token_dispatcher_type == "alltoall"):
            arguments.tell("note: beside a memory or overlap flag, --moe-token-dispatcher-type is alltoall.")
        args.moe_token_dispatcher_type = "alltoall"
    for flag in ("--router-gating-in-fp32", "--topk-softmax-in-fp32"):
        if arguments.take(flag):
            arguments.imply(flag, moe_router_dtype="fp32")
    args.moe_tp_extend_ep = bool(arguments.take("--moe-tp-extend-ep"))
    if args.moe_tp_extend_ep:
        ranks = args.expert_model_parallel_size * args.tensor_model_parallel_size
        arguments.imply("--moe-tp-extend-ep", expert_tensor_parallel_size=1)
        args.expert_model_parallel_size = ranks
    if arguments.take("--o2-gradient"):
        arguments.imply("--o2-gradient", grad_reduce_in_bf16=True)
    if arguments.take("--npu-deterministic"):
        arguments.imply("--npu-deterministic", deterministic_mode=True)
        os.environ["HCCL_DETERMINISTIC"] = "true"


def _profiler(arguments: MindSpeedArguments) -> None:
    args = arguments.args
    if args.profile_ranks == [-1]:
        args.profile_ranks = []
    if (folder := arguments.take("--profile-save-path")) is None or not args.profile:
        return
    args.use_pytorch_profiler = True
    # Megatron writes its traces beside TensorBoard's folder.
    arguments.default({"tensorboard_dir": str(Path(folder) / "tensorboard")})
    if arguments.given("tensorboard_dir"):
        arguments.tell("note: traces go to torch_profile beside --tensorboard-dir, not to --profile-save-path.")


def prompt_type(arguments: MindSpeedArguments) -> None:
    if (name := arguments.take("--prompt-type")) is None:
        return
    thinking = {"true": True, "false": False}.get(arguments.take("--enable-thinking"))
    chosen = prompt_type_named(name.strip(), arguments.take("--prompt-type-path"), thinking=thinking)
    arguments.imply(f"--prompt-type {name}", chat_template=chosen.as_jinja())
    arguments.args.prompt_type = asdict(chosen)


def data_of_handler(arguments: MindSpeedArguments) -> DataKind | None:
    """Also settles whether records end with the end-of-text token."""
    handler = arguments.take("--handler-name")
    if handler is not None and handler not in HANDLERS:
        raise UserError(f"--handler-name {handler} is not supported. Use one of {', '.join(HANDLERS)}.")
    if (appends := arguments.take("--append-eod")) or handler:
        arguments.args.append_eod = bool(appends)
    if handler and handler.startswith(("Alpaca", "Sharegpt")):
        arguments.args.ignored_keys = list(_ONLY_IF_MAPPED)
    arguments.take("--enable-thinking")  # Without a --prompt-type, MindSpeed-LLM has no use for it either.
    return HANDLERS.get(handler)


def _data(arguments: MindSpeedArguments, command: str) -> str:
    args, handled = arguments.args, data_of_handler(arguments)
    has_samples = arguments.take("--is-instruction-dataset")
    if arguments.take("--is-pairwise-dataset") and not (args.stage and objectives.of(args).reads_pairs):
        arguments.imply("--is-pairwise-dataset", stage=objectives.for_data("pairs").name)
    if command == "pretrain" and arguments.is_mindspeed and (has_samples or args.stage):
        command = "finetune"
    if handled and handled != "text" and command != "pretrain":
        arguments.default({"stage": objectives.for_data(handled).name}, Source.COMPAT)
    elif has_samples and command == "evaluate":
        arguments.default({"stage": objectives.for_data("samples").name}, Source.COMPAT)
    taken = objectives.of(args).data if args.stage else "samples" if command == "finetune" else handled
    taken = "text" if command == "pretrain" else taken
    if handled and taken and handled != taken:
        clash = f"--handler-name reads {_WORDS_FOR[handled]}, and this run takes {_WORDS_FOR[taken]}"
        is_prefix = args.data_path and not any(map(os.path.exists, args.data_path))
        if not (command == "finetune" and is_prefix):
            raise UserError(f"{clash}. Change the handler, --stage or the launcher.")
        arguments.tell(f"warning: {clash}, so it has no effect.")  # Tokenised files need no handler.
    if arguments.take("--neat-pack"):
        arguments.imply("--neat-pack", pack=True)
    if command == "finetune":
        _samples(arguments)
    return command


def _samples(arguments: MindSpeedArguments) -> None:
    args = arguments.args
    if args.dataloader_type in ("single", "cyclic"):
        arguments.forget("dataloader_type")
    if not arguments.is_mindspeed:
        return
    if args.reset_position_ids:  # Each sample's positions start at 0 as it is.
        args.reset_attention_mask = True
    has_pairs = bool(args.stage) and objectives.of(args).reads_pairs
    if not arguments.is_plainly_mindspeed:
        if has_pairs and args.moe_aux_loss_coeff and not (args.calculate_per_token_loss or args.loss_per_micro_batch):
            arguments.tell("note: every pair weighs the same. --loss-per-micro-batch gives MindSpeed-LLM's curves.")
        return
    if has_pairs and args.moe_aux_loss_coeff and not args.calculate_per_token_loss:
        arguments.tell(
            "note: for the experts' balance loss, micro-batches weigh alike, as with --loss-per-micro-batch."
        )
        args.loss_per_micro_batch = True
    if not (args.loss_per_micro_batch or args.calculate_per_token_loss or has_pairs):
        arguments.tell("note: every token weighs the same. --loss-per-micro-batch gives MindSpeed-LLM's curves.")


def _exports(arguments: MindSpeedArguments) -> None:
    args = arguments.args
    if not arguments.take("--enable-mg2hf-convert"):
        return
    if not args.save:
        raise UserError("--enable-mg2hf-convert exports checkpoints, so it needs --save. Add that.")
    args.export_to = arguments.take("--hf-save-dir") or args.save
    args.export_config = arguments.take("--hf-cfg-dir")
    args.exports_last_only = bool(arguments.take("--only-convert-last-checkpoint"))


def check_exports(arguments: MindSpeedArguments) -> None:
    """Once a resumed run has inherited its flags."""
    for name in ("keep_best", "keep_last", "save_retain_interval") if arguments.args.export_to else ():
        if getattr(arguments.args, name):
            cure = "Leave one out" if arguments.given(name) else "The run began with that, so use `export` instead"
            raise UserError(
                f"--enable-mg2hf-convert reads checkpoints that {arguments.flag(name)} would delete. {cure}."
            )
