"""`plan`: checking a job, and sizing its memory."""

import copy
import functools
import itertools
import os
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import LayerType
from megatron.core.transformer.transformer_block import get_num_layers_to_build

from mindspeed_llm import device, objectives
from mindspeed_llm.errors import UserError
from mindspeed_llm.inference import graphs
from mindspeed_llm.job import (
    comparing,
    context_flags,
    decoding_trace,
    fsdp_flags,
    loading,
    model_flags,
    speed_flags,
    trace,
)
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.config import JobConfig
from mindspeed_llm.job.environment import StandIn
from mindspeed_llm.job.layout import check_batch_divides, check_model_divides
from mindspeed_llm.job.megatron_errors import refusals_as_errors
from mindspeed_llm.job.resolver import resolve
from mindspeed_llm.job.teachers import ResolvedTeacher
from mindspeed_llm.peft.settings import AdapterSettings
from mindspeed_llm.sizing import search
from mindspeed_llm.sizing.layout import Layout
from mindspeed_llm.sizing.memory import Sizer, StageSize, Work
from mindspeed_llm.sizing.rollouts import RolloutSizer
from mindspeed_llm.sizing.teacher import TeacherSizer

# The rest is for the driver, the collectives' buffers and fragmentation.
USABLE = 0.9
_LAYOUTS_SHOWN = 8
KINDS = ("weights", "gradients", "optimizer", "activations", "total")
ON_THE_HOST = ("host_optimizer", "host_activations")
_UNCOUNTED = ("spec", "attention_output_gate", "moe_latent_size", "softmax_type", "transformer_impl")
_WITHOUT_THE_OLD_LAYOUT = dict.fromkeys(
    ("num_layer_list", "num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank")
)
_FSDP_SHARDS = {"optim": ["optimizer"], "optim_grads": ["optimizer", "gradients"]}


@dataclass(frozen=True)
class _Checked:
    arguments: Arguments
    adapter: AdapterSettings | None
    config: TransformerConfig
    work: Work
    teacher: ResolvedTeacher | None = None

    @functools.cached_property
    def teacher_sizer(self) -> TeacherSizer | None:
        if (teacher := self.teacher) is None:
            return None
        chunks, args = _chunks_of(teacher.model.config.transformer), self.arguments.args
        follows_tensor = not (args.num_experts or self.arguments.given("expert_tensor_parallel_size"))
        settings = vars(teacher.arguments.args)
        return TeacherSizer(settings, teacher.adapter, chunks, teacher.own_expert_ranks, follows_tensor)

    def stages(self, sizer: Sizer, layout: Layout, vocabulary_rows: int) -> list[StageSize]:
        own = sizer.stages(layout, vocabulary_rows)
        return self.teacher_sizer.added_to(own, layout, vocabulary_rows) if self.teacher_sizer else own


def of(
    config: JobConfig, world: int, device_memory: float | None, *, is_traced: bool, kind: str = "auto"
) -> dict[str, Any]:
    """What `--json` prints, for that `kind` of device. Raises what the real start would."""
    os.environ.update(WORLD_SIZE=str(world), RANK=str(world - 1))
    notes: list[str] = []
    environment = StandIn(notes.append, needs_inputs=not is_traced)
    if loading.is_inference(config):
        compares = config.command == "compare"
        model = (
            comparing.resolve(config, environment).largest if compares else loading.resolve_model(config, environment)
        )
        work: Work = "scoring" if config.command == "evaluate" else "generating"
        job = _Checked(model.arguments, model.adapter, model.config.transformer, work)
    else:
        resolved = resolve(config, environment)
        work = "training" if resolved.trains else "scoring"
        transformer = resolved.job.run_config.model.transformer
        job = _Checked(resolved.arguments, resolved.adapter, transformer, work, resolved.teacher)
    arguments, layout = job.arguments, _layout_of(job)
    args, objective = arguments.args, objectives.of(arguments.args)
    has_graphs = graphs.are_used(config.namespace().device_graphs, args)
    sizer = (functools.partial(RolloutSizer, has_graphs=has_graphs) if objective.reads_prompts else Sizer)(
        vars(args)
        | {"async_save": arguments.given("async_save"), "device": device.current().name if is_traced else kind},
        job.adapter,
        job.work,
        sequences_per_sample=objective.sequences_per_sample,
        has_reference=objective.has_reference,
        keeps_start=objective.keeps_start(vars(args)),
    )
    if isinstance(sizer, RolloutSizer):
        cache = max(sizer.cache_bytes(layout, stage) for stage in range(layout.stages)) / 2**20
        notes.append(
            f"note: the activations count a KV cache of {cache:,.1f} MiB, for {sizer.rows(layout)} rows at once."
        )
    for name in set(arguments.changed()).intersection(_UNCOUNTED):
        if getattr(args, name) != "local":
            notes.append(f"note: the figures leave out what {arguments.flag(name)} changes.")
    if args.optimizer == "muon" and layout.shards and args.layer_wise_param_layout == "padded":
        notes.append("note: the figures leave out the padding of --layer-wise-param-layout padded.")
    stages = job.stages(sizer, layout, args.padded_vocab_size)
    if job.teacher_sizer:
        count = job.teacher_sizer.sizer.parameter_count.total
        notes.append(f"note: the weights and activations include the teacher's, which has {count:,} parameters.")
    result: dict[str, Any] = {
        "command": config.command,
        "world_size": world,
        "layout": _described(layout),
        "parameters": sizer.parameter_count.total,
        "trained_parameters": sizer.parameter_count.trained if job.work == "training" else 0,
        "stages": [
            {name: getattr(stage, name) for name in ("layers", "parameters", "trained_parameters")}
            | {f"{kind}_mib": round(getattr(stage, kind) / 2**20, 2) for kind in (*KINDS, *ON_THE_HOST)}
            for stage in stages
        ],
        "peak_memory_mib": round(max(stage.peak for stage in stages) / 2**20, 2),
        "notes": notes,
    }
    if job.work == "training":
        result["save"] = _save_of(stages, world)
    if device_memory:
        limit = USABLE * device_memory * 2**30
        result["fits"] = max(stage.peak for stage in stages) <= limit
        result["layouts"] = _alternatives(job, sizer, layout, limit)
    if is_traced:
        result["trace"] = decoding_trace.of(model, notes) if job.work == "generating" else trace.of(resolved, notes)
        if result.get("fits") and result["trace"]["peak_memory_mib"] * 2**20 > limit:
            result["fits"] = False
            notes.append("note: the estimate fits, but the traced peak does not. The layouts are ranked by estimates.")
    return result


def _save_of(stages: list[StageSize], world: int) -> dict[str, float]:
    sizes = {
        "checkpoint": sum(stage.written for stage in stages) * world / len(stages),
        "written_per_rank": max(stage.written for stage in stages),
        "device_memory": max(stage.save_device for stage in stages),
        "host_memory": max(stage.save_host for stage in stages),
    }
    return {f"{name}_mib": round(size / 2**20, 2) for name, size in sizes.items()}


def _layout_of(job: _Checked) -> Layout:
    args, config = job.arguments.args, job.config
    with refusals_as_errors():
        chunks = _chunks_of(config)
    shards = ["optimizer"] * bool(args.use_distributed_optimizer)
    if fsdp_flags.is_on(args):
        strategy = args.data_parallel_sharding_strategy if args.use_megatron_fsdp else None
        shards = _FSDP_SHARDS.get(strategy or "", ["optimizer", "gradients", "weights"])
    # The budget as given: in another layout, a rank may have the samples to fill more of it.
    asked = getattr(job.arguments.config.namespace(), "micro_batch_tokens", None)
    tokens, row = max(speed_flags.most_tokens(args), asked or 0), speed_flags.longest_row(args)
    return Layout(
        world=args.world_size,
        tensor=args.tensor_model_parallel_size,
        context=args.context_parallel_size,
        expert=args.expert_model_parallel_size,
        expert_tensor=args.expert_tensor_parallel_size or args.tensor_model_parallel_size,
        sequence_parallel=args.sequence_parallel,
        chunks=chunks,
        global_batch=args.global_batch_size,
        micro_batch=-(-tokens // row),
        joins=tokens // row if args.micro_batch_tokens else 0,
        shards=frozenset(shards),
        is_fsdp=bool(fsdp_flags.is_on(args)),
        recompute=args.recompute_method if args.recompute_granularity == "full" else None,
        recomputed_layers=args.recompute_num_layers or 0,
    )


def _chunks_of(config: TransformerConfig) -> tuple[tuple[range, ...], ...]:
    stages, virtual = config.pipeline_model_parallel_size, config.virtual_pipeline_model_parallel_size

    def count(stage: int, chunk: int) -> int:
        if listed := config.pipeline_model_parallel_layout:
            return listed.layout[stage][chunk].count(LayerType.decoder)
        return get_num_layers_to_build(config, chunk if virtual else None, stage)

    counts = (count(stage, chunk) for chunk in range(virtual or 1) for stage in range(stages))
    in_order = list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(counts, initial=0))))
    return tuple(tuple(in_order[stage::stages]) for stage in range(stages))


def _described(layout: Layout) -> dict[str, Any]:
    sizes = {"data": layout.data, "tensor": layout.tensor, "pipeline": layout.stages, "context": layout.context}
    return sizes | {
        "expert": layout.expert,
        "virtual_stages": layout.virtual,
        "micro_batches": layout.micro_batches,
        "pipeline_bubble": round(layout.bubble, 4),
        "fewest_micro_batches": layout.fewest_micro_batches,
        "largest_pipeline_bubble": round(layout.bubble_with(layout.fewest_micro_batches), 4),
    }


def _alternatives(job: _Checked, sizer: Sizer, given: Layout, limit: float) -> list[dict[str, Any]]:
    args, trains = job.arguments.args, job.work == "training"

    def peak_of(layout: Layout) -> float | None:
        trial = copy.copy(job.arguments)
        trial.args = Namespace(**vars(args) | _settings(layout, job) | _WITHOUT_THE_OLD_LAYOUT)
        try:
            check_model_divides(trial, sizer.architecture)
            if trains:
                check_batch_divides(trial)
            context_flags.check_sequence_divides(trial)
            if job.teacher:
                job.teacher.check_divides(_settings(layout, job))
        except UserError:
            return None
        rows = model_flags.padded_vocabulary(args, layout.tensor)
        return max(stage.peak for stage in job.stages(sizer, layout, rows))

    return [
        _described(layout) | {"peak_memory_mib": round(peak / 2**20, 2), "speed": round(speed, 3)} | _flags(layout, job)
        for layout, peak, speed in search.ranked(vars(args), given, peak_of, limit, trains=trains)[:_LAYOUTS_SHOWN]
    ]


def _settings(layout: Layout, job: _Checked) -> dict[str, Any]:
    counts = [len(chunk) for (chunk,) in layout.chunks]
    has_experts = bool(job.arguments.args.num_experts)
    return {
        "tensor_model_parallel_size": layout.tensor,
        "pipeline_model_parallel_size": layout.stages,
        "context_parallel_size": layout.context,
        "expert_model_parallel_size": layout.expert,
        "expert_tensor_parallel_size": 1 if has_experts else None,
        "num_layer_list": ",".join(map(str, counts)) if len(set(counts)) > 1 else None,
        "sequence_parallel": layout.sequence_parallel,
        "use_distributed_optimizer": bool(layout.shards),
        "recompute_granularity": layout.recompute and "full",
        "recompute_method": layout.recompute,
        "recompute_num_layers": layout.recompute and 1,
    }


def _flags(layout: Layout, job: _Checked) -> dict[str, str]:
    settings = _settings(layout, job)
    if job.work == "training" and not job.arguments.given("global_batch_size"):
        settings["global_batch_size"] = layout.global_batch
    words = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")
        for name, value in settings.items()
        if value and not (name.endswith("_parallel_size") and value == 1 and "expert_tensor" not in name)
    ]
    return {"flags": " ".join(words)}
