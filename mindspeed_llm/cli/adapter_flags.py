"""The LoRA flags, and where each of a run's weights comes from."""

import collections
import dataclasses
import functools
from collections.abc import Iterable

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
from mindspeed_llm.training.checkpoints import Checkpoint
from mindspeed_llm.training.stored import StoredWeights
from mindspeed_llm.training.weights import FactorReader, Source, Weights, fresh_factor, open_base

_DEFAULT_RANK = 16
_NEED_ADAPTERS = ("lora_alpha", "lora_dropout", "lora_target_modules")


def route_lora_load(arguments: Arguments) -> PeftAdapter | None:
    """One of our checkpoints becomes --load --finetune. Anything else must be a PEFT adapter."""
    args = arguments.args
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


def settle_adapter(
    arguments: Arguments, start: Start, hf_model: HfModel | None, loaded: PeftAdapter | None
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
    _refuse_combinations(arguments)
    args.moe_router_bias_update_rate = 0.0  # The router's bias is a part of the frozen base.
    rank = args.lora_r or _DEFAULT_RANK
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
    if start.continues:
        raise UserError(f"the checkpoint in {args.load} was trained without --qlora. Leave it out, or add --finetune.")
    dtype = "bfloat16" if args.bf16 else "float16" if args.fp16 else "float32"
    tensor = args.tensor_model_parallel_size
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
    loaded: PeftAdapter | None,
    *,
    trains: bool,
) -> Weights:
    args = arguments.args
    if arguments.given("base") and not (start.record and start.record.base):
        raise UserError("--base would be ignored: no checkpoint here refers to a base. Name the model with --hf-model.")
    if adapter is None and args.stage != "dpo":
        return Weights(initial=HfWeights(hf_model) if hf_model and not start.checkpoint else None)
    base = _base(arguments, start, hf_model, trains=trains)
    if adapter is None:
        return Weights(initial=None if start.checkpoint else base, reference=base)
    factors: FactorReader = functools.partial(fresh_factor, args.seed)
    if not (start.record and start.record.adapter):
        args.load = None  # Megatron would look for adapters in it.
        if loaded is not None:
            factors = loaded.reader(weights_of(arguments, hf_model, start.record))
    return Weights(initial=base, adapter=adapter, factors=factors)


def _base(arguments: Arguments, start: Start, hf_model: HfModel | None, *, trains: bool) -> Source:
    """What adapters are added to, and what DPO compares with."""
    args, record = arguments.args, start.record
    scores_dpo = not trains and args.stage == "dpo" and not (args.lora_r or args.qlora or args.lora_load)
    if record and record.base and (record.adapter or start.continues or scores_dpo):
        named = args.hf_model if record.base["kind"] == HfWeights.kind else None
        return open_base(record.base, args.base or named)
    if start.checkpoint is not None:
        return StoredWeights(start.checkpoint.path)
    if hf_model is None:
        raise UserError("adapters and DPO start from trained weights. Give --hf-model or --load.")
    return HfWeights(hf_model)
