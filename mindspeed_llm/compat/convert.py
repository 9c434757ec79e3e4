"""`convert`, which is `convert_ckpt_v2.py`."""

import math
import shutil
from argparse import Namespace
from pathlib import Path

from mindspeed_llm import console, logs, staging
from mindspeed_llm.checkpoint.legacy.folder import DESCRIPTION
from mindspeed_llm.checkpoint.legacy.writing import Form, Writer
from mindspeed_llm.checkpoint.record import TRACKER, Checkpoint, name_of
from mindspeed_llm.compat import model, parsing
from mindspeed_llm.compat.convert_flags import RETYPED
from mindspeed_llm.config import LATER_TRAITS
from mindspeed_llm.errors import UserError
from mindspeed_llm.hf.loading import HfWeights
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.hub import session, tokenizer_files
from mindspeed_llm.job import export
from mindspeed_llm.job.model_flags import described_model
from mindspeed_llm.models.parameters import expert_layers

# Those that MindSpeed-LLM builds too.
_WITHOUT_TP = ("minimax_m2", "qwen3_next")
_WITH_LATER_TRAITS = ("glm4_moe", "bailing_moe", "hy_v3", "phi3", "deepseek_v32", "glm_moe_dsa", *_WITHOUT_TP)


@logs.on_standard_streams()
@session.of_its_own()
def run(options: Namespace) -> None:
    for note in parsing.idle_notes(parsing.take_mindspeed_values(options)):
        console.say(note)
    staging.check_is_new("--save-dir", options.save_dir)
    if options.save_lora_to_hf and options.save_model_type != "hf":
        raise UserError("--save-lora-to-hf writes a PEFT adapter. Add --save-model-type hf.")
    if options.qlora_nf4 and options.save_model_type != "mg":
        raise UserError("--qlora-nf4 would be ignored in a Hugging Face model. Leave it out.")
    if options.load_model_type == "hf":
        if options.save_model_type == "hf" or options.lora_load:
            raise UserError("a Hugging Face model converts only to mg, with no adapters. Use --load-model-type mg.")
        if Path(options.load_dir, TRACKER).is_file() and not Path(options.load_dir, "config.json").is_file():
            raise UserError(f"--load-dir {options.load_dir} is a checkpoint. Add --load-model-type mg.")
        with staging.whole_or_nothing("--save-dir", options.save_dir) as folder:
            _write_checkpoint(options, HfModel(options.load_dir, flag="--load-dir"), folder)
    elif options.save_model_type == "hf":
        _write_model(options, options.save_dir)
    else:
        with staging.whole_or_nothing("--save-dir", options.save_dir) as folder:
            _write_model(options, str(between := folder / "between"))
            options.mtp_num_layers = HfModel(str(between)).carried_mtp_layers()
            _write_checkpoint(options, HfModel(str(between)), folder)
            shutil.rmtree(between)
    console.say(f"wrote {options.save_dir}")


def _check_model(options: Namespace, hf_model: HfModel | None) -> None:
    model.check_model_type(options.model_type_hf, hf_model)
    if hf_model is None:
        return
    a, fillers = hf_model.architecture, model.filler_layers(options.noop_layers) if options.noop_layers else ()
    facts = {flag: a.get(name) for flag, name in RETYPED.items()} | {"--num-layers": a["num_layers"] + len(fillers)}
    if a.get("num_experts") and options.first_k_dense_replace != -1:
        facts["--first-k-dense-replace"] = expert_layers(a).count(False)
    for flag, fact in facts.items():
        if getattr(options, flag[2:].replace("-", "_")) not in (None, fact):
            raise UserError(f"{flag} contradicts the config.json of {hf_model.name}, which has {fact}. Leave it out.")


def _write_model(options: Namespace, folder: str) -> None:
    checkpoint, base = export.find("--load-dir", options.load_dir) if not options.lora_load else None, None
    if checkpoint is None:
        checkpoint = export.find("--lora-load", options.lora_load)
        # The folder that a script names may be a cache of MindSpeed-LLM's, which we never wrote.
        is_known = checkpoint.record and checkpoint.record.base and not Path(options.load_dir).exists()
        base = None if is_known else options.load_dir
    hf_model = described_model(options.hf_cfg_dir, checkpoint, flag="--hf-cfg-dir")
    if hf_model is None and base and not checkpoint.record:
        found = Checkpoint.find("--load-dir", base)
        hf_model = described_model(None, found) if found else HfModel(base, flag="--load-dir")
    _check_model(options, hf_model)
    hints = export.Hints(options.lora_r, options.lora_alpha, options.moe_tp_extend_ep, options.mtp_num_layers)
    exporter = export.exporter_of(checkpoint, hf_model, base, hints, "--hf-cfg-dir")
    if options.lora_load and not exporter.adapter:
        raise UserError(f"--lora-load {options.lora_load} has no adapters. Give it to --load-dir.")
    if options.lora_r and not exporter.adapter:
        raise UserError(f"--lora-r: {options.load_dir} has no adapters. Add --lora-load, or leave it out.")
    own = exporter.adapter
    ratio = (options.lora_alpha or own.alpha) / (options.lora_r or own.rank) if own else 0
    # The two differ for rsLoRA.
    if own and not any(math.isclose(ratio, each) for each in (own.scale, own.alpha / own.rank)):
        raise UserError(
            f"--lora-r and --lora-alpha contradict {checkpoint.folder}, which was trained with {own.rank} and "
            f"{own.alpha:g}. Leave them out."
        )
    export.write(
        exporter,
        "--save-dir",
        folder,
        dtype=options.params_dtype,
        dtype_flag="--params-dtype",
        adapter=options.save_lora_to_hf,
        base=base,
    )


def _write_checkpoint(options: Namespace, hf_model: HfModel, folder: Path) -> None:
    _check_model(options, hf_model)
    traits = hf_model.architecture.keys() & LATER_TRAITS
    if hf_model.family.text_type or (traits and hf_model.family.model_type not in _WITH_LATER_TRAITS):
        raise UserError(
            f"MindSpeed-LLM's checkpoints cannot hold a {hf_model.family.model_type} as we build it. No conversion is "
            "needed: give the model's folder to --hf-model."
        )
    if options.mtp_num_layers:
        hf_model.include_mtp(options.mtp_num_layers)
    Writer(HfWeights(hf_model), _form(options, hf_model)).write(folder / name_of(1))
    (description := folder / name_of(1) / DESCRIPTION).mkdir()
    patterns = (*hf_model.config_files(), *tokenizer_files.PATTERNS)
    tokenizer_files.write(description, tokenizer_files.read(hf_model.folder, patterns))
    (folder / TRACKER).write_text("1")


def _form(options: Namespace, hf_model: HfModel) -> Form:
    a, tensor, experts = hf_model.architecture, options.target_tensor_parallel_size, options.target_expert_parallel_size
    whole_experts = bool(a.get("num_experts")) and (
        options.moe_tp_extend_ep or options.expert_tensor_parallel_size == 1
    )
    if tensor > 1 and hf_model.family.model_type in _WITHOUT_TP:
        raise UserError(
            f"--target-tensor-parallel-size {tensor}: MindSpeed-LLM runs a {hf_model.family.model_type} only with 1. "
            "Leave it out."
        )
    units = ["num_attention_heads", "num_query_groups", "ffn_hidden_size", "moe_shared_expert_intermediate_size"]
    for name in [*units, *([] if whole_experts else ["moe_ffn_hidden_size"])]:
        if (a.get(name) or 0) % tensor:
            raise UserError(f"--target-tensor-parallel-size {tensor} does not divide {name}, {a[name]}. Lower it.")
    if (a.get("num_experts") or 1) % (experts * (tensor if whole_experts and options.moe_tp_extend_ep else 1)):
        raise UserError(f"--target-expert-parallel-size {experts} does not divide the model's experts. Change it.")
    if options.expert_tensor_parallel_size not in (None, 1, tensor):
        raise UserError("--expert-tensor-parallel-size must be 1, or the tensor-parallel size. Change it.")
    if whole_experts and not options.moe_tp_extend_ep and max(tensor, experts) % min(tensor, experts):
        raise UserError("--expert-tensor-parallel-size 1 needs tensor and expert sizes of which one divides the other.")
    return Form(
        tensor_ranks=tensor,
        stages=options.target_pipeline_parallel_size,
        expert_ranks=experts,
        places=_places(options, a["num_layers"]),
        whole_experts=whole_experts,
        extends_experts=whole_experts and options.moe_tp_extend_ep,
        stacks_experts=options.moe_grouped_gemm,
        splits_up_projections=options.mla_mm_split,
        engine_keys=options.transformer_impl == "transformer_engine",
        quantizes=options.qlora_nf4,
        dtype=export.DTYPES.get(options.params_dtype),
    )


def _places(options: Namespace, layers: int) -> list[list[int]]:
    stages, size = options.target_pipeline_parallel_size, options.num_layers_per_virtual_pipeline_stage
    total = layers + (len(model.filler_layers(options.noop_layers)) if options.noop_layers else 0)
    fillers = model.filler_layers(options.noop_layers, total) if options.noop_layers else set()
    even = [size] * (total // size) if size else [(total + stage) // stages for stage in range(stages)]
    sizes = options.num_layer_list or even
    if sum(sizes) != total or len(sizes) % stages or not all(sizes):
        raise UserError(
            f"the {total} layers do not fill --target-pipeline-parallel-size {stages} with these flags. Change that, "
            "--num-layer-list or the size of a virtual stage."
        )
    return model.real_positions(sizes, fillers)
