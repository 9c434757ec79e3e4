"""The LoRA flags, and where each of a run's weights comes from."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable
from pathlib import Path

from torch import Tensor

from mindspeed_llm.cli.arguments import Arguments
from mindspeed_llm.cli.model_flags import weights_of
from mindspeed_llm.cli.resume import Start
from mindspeed_llm.errors import UserError
from mindspeed_llm.hf.adapters import PeftAdapter, fused_linears, peft_modules
from mindspeed_llm.hf.loading import HfWeights
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.models.gpt import can_group_experts
from mindspeed_llm.models.weight import Weight
from mindspeed_llm.peft.settings import AdapterSettings, Quantization
from mindspeed_llm.rank_files.folder import RankFolder, has_rank_files
from mindspeed_llm.rank_files.weights import RankAdapter, RankWeights
from mindspeed_llm.training.checkpoints import Checkpoint
from mindspeed_llm.training.weights import FactorReader, Source, Weights, fresh_factor, open_base, open_stored

DEFAULT_RANK = 16
NO_BASE = "adapters and DPO start from trained weights. Give --hf-model or --load."
_MINDSPEEDS_LATENT = dict.fromkeys(("linear_q_proj", "linear_q_down_proj", "linear_kv_down_proj"), "linear_qkv")
_NEED_ADAPTERS = ("lora_alpha", "lora_dropout", "lora_target_modules")

type LoadedAdapter = PeftAdapter | RankAdapter


def route_lora_load(arguments: Arguments) -> LoadedAdapter | None:
    """One of our checkpoints becomes --load --finetune. Anything else is MindSpeed-LLM's, or a PEFT adapter."""
    args = arguments.args
    if theirs := _their_adapter(arguments):
        return theirs
    if args.lora_load is None:
        return None
    if found := Checkpoint.find("--lora-load", args.lora_load):
        if not (found.record and found.record.adapter):
            raise UserError(
                f"--lora-load {args.lora_load} was trained in full, and has no adapters. Give it to --load."
            )
        if args.load and found.record.base and found.record.base["kind"] == HfWeights.kind:
            raise UserError(
                f"--lora-load {args.lora_load} was trained on a Hugging Face model, not on the checkpoint in --load. "
                "Leave out --load, or export the adapter with --adapter and give that."
            )
        args.base, args.load, args.finetune = args.base or args.load, args.lora_load, True
        return None
    adapter = PeftAdapter(args.lora_load)
    args.chat_template = args.chat_template or adapter.chat_template
    if not (args.hf_model or args.load):
        args.hf_model = adapter.base
    return adapter


def _may_be_theirs(folder: Path) -> bool:
    """Not if its newest checkpoint is ours. That may be damaged or superseded, which recovery deals with later."""
    newest = max(folder.glob("iter_*"), default=folder / "release")
    return not (newest / "run_config.yaml").exists()


def _their_adapter(arguments: Arguments) -> RankAdapter | None:
    args = arguments.args
    name = "lora_load" if args.lora_load else "load"
    step = None if args.lora_load else args.ckpt_step
    if not (getattr(args, name) and _may_be_theirs(Path(getattr(args, name)))):
        return None
    found = Checkpoint.find(arguments.flag(name), getattr(args, name), step)
    if not found or found.record or not has_rank_files(found.path):
        return None
    if not (folder := RankFolder(found.path)).has_adapters:
        return None
    if not folder.has_base:
        args.load = args.load if args.lora_load else None
        if not (args.load or args.hf_model):
            raise UserError(f"{found.folder} holds adapters alone. Give it to --lora-load, and their base to --load.")
    elif not (args.load or args.hf_model):
        args.load = args.lora_load
    return RankAdapter(folder, args.lora_r, args.lora_alpha, extends_experts=args.moe_tp_extend_ep)


def settle_adapter(
    arguments: Arguments, start: Start, hf_model: HfModel | None, loaded: LoadedAdapter | None
) -> AdapterSettings | None:
    args = arguments.args
    stored = AdapterSettings.from_dict(start.record.adapter) if start.record and start.record.adapter else None
    if stored and loaded and not start.is_own_run:
        raise UserError(f"--load {args.load} has adapters of its own. Leave out --lora-load.")
    weights = weights_of(arguments, hf_model, start.record)
    given = stored or (loaded and loaded.settings(weights))
    for name in ("qlora_double_quant", "qlora_save_dequantize"):
        if arguments.given(name) and not (args.qlora or (given and given.quantization)):
            raise UserError(f"{arguments.flag(name)} would be ignored without --qlora. Add that, or leave it out.")
    if not (given or args.lora_r or args.qlora):
        if unused := [arguments.flag(name) for name in _NEED_ADAPTERS if arguments.given(name)]:
            raise UserError(f"{unused[0]} would be ignored without adapters. Add --lora-r N or --qlora.")
        return None
    if arguments.is_implied("moe_router_bias_update_rate"):
        arguments.forget("moe_router_bias_update_rate")
    _refuse_combinations(arguments)
    args.moe_router_bias_update_rate = 0.0  # The router's bias is a part of the frozen base.
    rank = args.lora_r or DEFAULT_RANK
    targets, fused = _targets(arguments, weights.values()), fused_linears(weights.values())
    asked = AdapterSettings(rank=rank, alpha=args.lora_alpha or 2.0 * rank, dropout=0.0, targets=targets, fused=fused)
    if given:
        source = f"the checkpoint in {args.load}" if stored else f"--lora-load {args.lora_load}"
        for name, field in (("lora_r", "rank"), ("lora_alpha", "alpha"), ("lora_target_modules", "targets")):
            if arguments.given(name) and getattr(asked, field) != getattr(given, field):
                raise UserError(
                    f"{arguments.flag(name)} contradicts {source}, which has {getattr(given, field)}. Leave it out."
                )
    settings = given or asked
    dropout = settings.dropout if args.lora_dropout is None else args.lora_dropout
    return dataclasses.replace(settings, dropout=dropout, quantization=_quantization(arguments, start, settings))


def _quantization(arguments: Arguments, start: Start, settings: AdapterSettings) -> Quantization | None:
    args = arguments.args
    if (stored := settings.quantization) is not None:
        if args.qlora_double_quant and not stored.double:
            raise UserError(f"the checkpoint in {args.load} was trained without --qlora-double-quant. Leave it out.")
        return stored
    if not args.qlora:
        return None
    if start.continues and not start.rank_files:
        raise UserError(f"the checkpoint in {args.load} was trained without --qlora. Leave it out, or add --finetune.")
    dtype = "bfloat16" if args.bf16 else "float16" if args.fp16 else "float32"
    tensor = args.tensor_model_parallel_size
    if start.rank_files and start.rank_files.nf4_dtype:  # Its own blocks give its own codes again.
        tensor, dtype = start.rank_files.tensor_ranks, str(start.rank_files.nf4_dtype).removeprefix("torch.")
    return Quantization(tensor, args.qlora_double_quant, dtype, args.expert_tensor_parallel_size or tensor)


def _targets(arguments: Arguments, weights: Iterable[Weight]) -> list[str]:
    args = arguments.args
    known: dict[str, set[str]] = collections.defaultdict(set)
    for module, weight, projections in peft_modules(weights):
        *_, parent, name = module.split(".")
        # Projections that are one module to PEFT are adapted together.
        for word in ("all-linear", weight.parameter.module, name, *(projections if len(projections) == 1 else ())):
            known[word].update(projections)
        if weight.is_transposed:  # GPT-2's two c_proj.
            known[f"{parent}.{name}"].update(projections)
        if weight.parameter.module in _MINDSPEEDS_LATENT:
            known[_MINDSPEEDS_LATENT[weight.parameter.module]].update(projections)
    words = [word for words in args.lora_target_modules or ["all-linear"] for word in words.split(",") if word]
    if unknown := [word for word in words or [""] if word not in known]:
        raise UserError(f"--lora-target-modules: this model has no {unknown[0]!r}. Choose from {', '.join(known)}.")
    return sorted({name for word in words for name in known[word]})


def _refuse_combinations(arguments: Arguments) -> None:
    args = arguments.args
    clashes = {
        "spec": args.spec,
        "transformer_impl": args.transformer_impl != "local",
        "num_experts": args.num_experts and not can_group_experts(args),
        "expert_tensor_parallel_size": args.expert_tensor_parallel_size
        not in (None, 1, args.tensor_model_parallel_size),
        "moe_shared_expert_overlap": args.moe_shared_expert_overlap,
        "moe_router_bias_update_rate": arguments.given("moe_router_bias_update_rate")
        and args.moe_router_bias_update_rate,
        "attention_output_gate": args.attention_output_gate,
        "fp8": args.fp8,
        "ckpt_format": args.ckpt_format != "torch_dist",
        "use_cpu_initialization": args.use_cpu_initialization,
    }
    if name := next((name for name, clashes in clashes.items() if clashes), None):
        raise UserError(f"adapters do not work with {arguments.spelt(name)}. Leave it out, or train in full.")


def plan_weights(
    arguments: Arguments,
    start: Start,
    hf_model: HfModel | None,
    adapter: AdapterSettings | None,
    loaded: LoadedAdapter | None,
    *,
    trains: bool,
) -> Weights:
    args = arguments.args
    if arguments.given("base") and not (start.record and start.record.base):
        raise UserError("--base would be ignored: no checkpoint here refers to a base. Name the model with --hf-model.")
    if start.rank_files:
        args.load, args.ckpt_step, args.finetune, args.exit_on_missing_checkpoint = None, None, False, False
    is_megatrons = start.checkpoint and not start.rank_files
    if adapter is None and args.stage != "dpo":
        has_source = (hf_model or start.checkpoint) and not is_megatrons
        return Weights(initial=_base(arguments, start, hf_model, trains=trains) if has_source else None)
    base = _base(arguments, start, hf_model, trains=trains)
    if adapter is None:
        if start.rank_files and start.continues:
            raise UserError(
                f"DPO cannot continue from {start.rank_files.path}, which has no reference. Add --finetune."
            )
        return Weights(initial=None if is_megatrons else base, reference=base)
    factors: FactorReader = functools.partial(fresh_factor, args.seed)
    if not (start.record and start.record.adapter):
        args.load = None  # Megatron would look for adapters in it.
        if isinstance(loaded, RankAdapter):
            factors = functools.partial(_or_fresh, loaded.reader(weights_of(arguments, hf_model, None)), factors)
        elif loaded is not None:
            factors = loaded.reader(weights_of(arguments, hf_model, start.record))
    return Weights(initial=base, adapter=adapter, factors=factors)


def _or_fresh(read: Callable[[str], Tensor | None], fresh: FactorReader, name: str, shape: tuple[int, ...]) -> Tensor:
    return fresh(name, shape) if (factor := read(name)) is None else factor


def _base(arguments: Arguments, start: Start, hf_model: HfModel | None, *, trains: bool) -> Source:
    """What adapters are added to, and what DPO compares with."""
    args, record = arguments.args, start.record
    scores_dpo = not trains and args.stage == "dpo" and not (args.lora_r or args.qlora or args.lora_load)
    if record and record.base and (record.adapter or start.continues or scores_dpo):
        named = args.hf_model if record.base["kind"] == HfWeights.kind else None
        return open_base(record.base, args.base or named, vars(args))
    if start.rank_files is not None:
        return RankWeights(start.rank_files, vars(args))
    if start.checkpoint is not None:
        return open_stored(start.checkpoint.path, vars(args))
    if hf_model is None:
        raise UserError(NO_BASE)
    return HfWeights(hf_model)
