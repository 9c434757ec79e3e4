"""The LoRA and QLoRA flags."""

import argparse
import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping

from mindspeed_llm.errors import UserError
from mindspeed_llm.hf import adapters
from mindspeed_llm.hf.adapter_extras import table_module, whole_modules
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.model_flags import weights_of
from mindspeed_llm.job.resume import Start
from mindspeed_llm.job.weight_sources import LoadedAdapter
from mindspeed_llm.models.architecture import EMBEDDING, HEAD
from mindspeed_llm.models.gpt import can_group_experts
from mindspeed_llm.models.mappings import TensorMapping
from mindspeed_llm.options import above_zero, positive
from mindspeed_llm.peft.settings import LM_HEAD, TABLE_MODULES, TABLES, AdapterSettings, Quantization

DEFAULT_RANK = 16
_MINDSPEEDS_LATENT = dict.fromkeys(("linear_q_proj", "linear_q_down_proj", "linear_kv_down_proj"), "linear_qkv")
_NEED_ADAPTERS = (
    *("lora_alpha", "lora_dropout", "lora_target_modules", "lora_modules_to_save"),
    *("lora_rank_pattern", "lora_alpha_pattern", "use_dora", "use_rslora"),
)
# The flags that must agree with adapters that exist, and what they set.
_FIELDS = {
    "lora_r": "rank",
    "lora_alpha": "alpha",
    "lora_target_modules": "targets",
    "use_dora": "dora",
    "use_rslora": "rslora",
    "lora_rank_pattern": "ranks",
    "lora_alpha_pattern": "alphas",
    "lora_modules_to_save": "whole",
}


def settle_adapter(
    arguments: Arguments, start: Start, hf_model: HfModel | None, loaded: LoadedAdapter | None
) -> AdapterSettings | None:
    args = arguments.args
    stored = AdapterSettings.from_dict(start.record.adapter) if start.record and start.record.adapter else None
    if stored and loaded and not start.is_own_run:
        raise UserError(f"--load {args.load} has adapters of its own. Leave out --lora-load.")
    weights = weights_of(arguments, hf_model, start.record)
    given = stored or (loaded.settings(weights) if loaded else None)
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
    settings = _asked(arguments, weights, given)
    if given:
        source = f"the checkpoint in {args.load}" if stored else f"--lora-load {args.lora_load}"
        # A checkpoint must hold all that is trained. Beside other files, a module can start from the base.
        may_add = not (stored or given.whole or any(map(given.changes, TABLES)))
        for name, field in _FIELDS.items():
            value, own = getattr(settings, field), getattr(given, field)
            is_effective_alpha = field == "alpha" and value == given.alpha * given.rank ** (given.rslora / 2)
            if arguments.given(name) and value != own and not (is_effective_alpha or (field == "whole" and may_add)):
                has = f", which has {own}" if own and field not in ("ranks", "alphas", "whole") else ""
                raise UserError(f"{arguments.flag(name)} contradicts {source}{has}. Leave it out.")
        settings = dataclasses.replace(given, whole=settings.whole, ties_head=settings.ties_head) if may_add else given
    dropout = settings.dropout if args.lora_dropout is None else args.lora_dropout
    settings = dataclasses.replace(settings, dropout=dropout, quantization=_quantization(arguments, start, settings))
    _refuse_variations(arguments, settings, weights.values())
    return settings


def _asked(
    arguments: Arguments, weights: Mapping[str, TensorMapping], given: AdapterSettings | None
) -> AdapterSettings:
    args = arguments.args
    rank = args.lora_r or (given.rank if given else DEFAULT_RANK)
    alpha = args.lora_alpha or (given.alpha if given else 2.0 * rank)
    targets = given.targets if given and not args.lora_target_modules else _targets(arguments, weights)
    places, whole = adapters.places_by_module(weights, targets), _whole(arguments, weights)
    return AdapterSettings(
        rank=rank,
        alpha=alpha,
        dropout=0.0,
        targets=targets,
        fused=adapters.fused_linears(weights.values()),
        dora=args.use_dora,
        rslora=args.use_rslora,
        ranks={place: int(own) for place, own in _by_place(arguments, "lora_rank_pattern", places, rank).items()},
        alphas=_by_place(arguments, "lora_alpha_pattern", places, alpha),
        whole=whole,
        ties_head=HEAD not in weights and EMBEDDING in whole,
    )


def _by_place(arguments: Arguments, name: str, places: Mapping[str, list[str]], usual: float) -> dict[str, float]:
    patterns: dict[str, float] = {}
    try:
        for word in getattr(arguments.args, name) or ():
            pattern, _, value = word.rpartition("=")
            if not any(adapters.matches(pattern, module) for module in places):
                raise ValueError(
                    f"{word!r} matches no adapted module. Write the end of a name, as in {next(iter(places))}=8"
                )
            patterns.setdefault(pattern, (positive if name == "lora_rank_pattern" else above_zero)(value))
        return adapters.by_place(places, patterns, usual)
    except (ValueError, re.error, argparse.ArgumentTypeError) as error:
        raise UserError(f"{arguments.flag(name)}: {error}.") from error


def _whole(arguments: Arguments, weights: Mapping[str, TensorMapping]) -> list[str]:
    words, known = _words(arguments.args.lora_modules_to_save or ()), collections.defaultdict[str, set[str]](set)
    for module, names in whole_modules(weights).items() if words else ():
        path, ours = module.split("."), names[0].split(".")[-2]
        generic = [table for table, name in TABLE_MODULES.items() if names == [f"{name}.weight"]]
        for word in (*generic, ours, *(".".join(path[start:]) for start in reversed(range(len(path))))):
            known[word].update(name if name in weights else EMBEDDING for name in names)  # A tied head stays tied.
    if unknown := [word for word in words if word not in known]:
        raise UserError(
            f"--lora-modules-to-save: {unknown[0]!r} is no module of this model that can be trained in full beside "
            f"adapters. Choose from {', '.join(word for word in known if '.' not in word)}."
        )
    return sorted({name for word in words for name in known[word]})


def _words(values: Iterable[str]) -> list[str]:
    return [word for words in values for word in words.split(",") if word]


def _refuse_variations(arguments: Arguments, settings: AdapterSettings, weights: Iterable[TensorMapping]) -> None:
    args, tables = arguments.args, [table for table in TABLES if table in settings.targets]
    of_experts = {name for each in weights if each.parameter.expert == 0 for name in each.parameter.projections}
    if settings.dora and (tables or of_experts.intersection(settings.targets)):
        raise UserError(
            f"DoRA does not work on {tables[0] if tables else 'experts'}. Leave out --use-dora, or name other "
            "--lora-target-modules, such as linear_qkv linear_proj."
        )
    if both := [table for table in tables if settings.is_whole(table) or settings.rows_of(table)]:
        raise UserError(
            f"{both[0]} cannot have LoRA and be trained directly too, and neither can a table that is tied to it. "
            "Leave it out of --lora-target-modules or of --lora-modules-to-save."
        )
    if LM_HEAD in tables and settings.dropout and (args.use_mup or not args.fast_path):
        flag = arguments.flag("use_mup" if args.use_mup else "fast_path")
        raise UserError(f"--lora-dropout on lm_head does not work with {flag}. Leave one out.")
    if tables == settings.targets and args.pipeline_model_parallel_size > 1:
        raise UserError("a pipeline stage would have nothing to train. Add a linear to --lora-target-modules.")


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


def _targets(arguments: Arguments, weights: Mapping[str, TensorMapping]) -> list[str]:
    args = arguments.args
    known: dict[str, set[str]] = collections.defaultdict(set)
    for each in adapters.peft_modules(weights.values()):
        weight, projections, (*_, parent, name) = each.weight, each.projections, each.name.split(".")
        if each.is_stacked:  # As in PEFT, a dense MLP's names do not reach them.
            for word in ("all-linear", weight.parameter.module, parent, f"{parent}.{name}"):
                known[word].update(projections)
            continue
        # Projections that are one module to PEFT are adapted together.
        for word in ("all-linear", weight.parameter.module, name, *(projections if len(projections) == 1 else ())):
            known[word].update(projections)
        if weight.is_transposed:  # GPT-2's two c_proj.
            known[f"{parent}.{name}"].update(projections)
        if weight.parameter.module in _MINDSPEEDS_LATENT:
            known[_MINDSPEEDS_LATENT[weight.parameter.module]].update(projections)
    for table, ours in TABLE_MODULES.items():
        for word in (table, ours, table_module(weights, table)):
            known[word.rpartition(".")[2]].add(table)
    words = _words(args.lora_target_modules or ["all-linear"])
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
