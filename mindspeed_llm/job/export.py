"""`export`: checking where it reads and writes, and leaving a whole folder or none."""

import contextlib
import json
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mindspeed_llm import console, logs
from mindspeed_llm.checkpoint.export import Exporter, Foreign
from mindspeed_llm.checkpoint.legacy.folder import RankFolder, has_rank_files
from mindspeed_llm.checkpoint.legacy.weights import RankAdapter, RankWeights
from mindspeed_llm.checkpoint.ranking import Ranking
from mindspeed_llm.checkpoint.record import Checkpoint, RunRecord
from mindspeed_llm.checkpoint.sources import Source, open_stored
from mindspeed_llm.errors import UserError
from mindspeed_llm.hf.loading import HfWeights
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.hub import session
from mindspeed_llm.job.model_flags import default_architecture, described_model
from mindspeed_llm.job.resume import why_no_checkpoint
from mindspeed_llm.staging import check_is_new, whole_or_nothing

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SHARD_MIB = 2048
_NOTABLE_ROUNDING = 0.1


class Hints(NamedTuple):
    """For one of MindSpeed-LLM's checkpoints that does not say these itself."""

    rank: int | None = None
    alpha: float | None = None
    extends_experts: bool = False
    mtp_layers: int | None = None


@logs.on_standard_streams()
@session.of_its_own()
def run(options: Namespace) -> None:
    checkpoint = find("--load", options.load, options.ckpt_step)
    check_is_new("--output", options.output)
    if options.adapter and options.merge_onto:
        raise UserError("--adapter merges nothing, so --merge-onto would be ignored. Leave one out.")
    exporter = exporter_of(
        checkpoint, described_model(options.hf_model, checkpoint), options.base, Hints(), "--hf-model"
    )
    chosen = {name: getattr(options, name) for name in ("dtype", "adapter", "base", "max_shard_mib")}
    write(exporter, "--output", options.output, onto_original=options.merge_onto == "original", **chosen)
    what = "adapter" if options.adapter else "model"
    console.say(f"wrote the {what} of iteration {checkpoint.iteration} to {options.output}")
    with contextlib.suppress(UserError):  # The newest may be damaged, which is a reason to export another.
        _say_how_the_run_stands(checkpoint, is_chosen=bool(options.ckpt_step))


def _say_how_the_run_stands(exported: Checkpoint, *, is_chosen: bool) -> None:
    newest = (Checkpoint.find("--load", str(exported.folder)) if is_chosen else None) or exported
    if (last := newest.last_step()) and newest.iteration < last:
        console.say(
            f"note: the run in {newest.folder} is unfinished: it has saved step {newest.iteration:,} of {last:,}. "
            "If it is not running, its command goes on with it."
        )
    ranking = Ranking.of(newest.path)
    if ranking and ranking.best not in (None, exported.iteration) and not is_chosen:
        console.say(f"note: that is the newest checkpoint. --ckpt-step best exports iteration {ranking.best}.")


def find(flag: str, folder: str, step: int | str | None = None) -> Checkpoint:
    """From here on, names on a hub mean the revisions that it records."""
    if (checkpoint := Checkpoint.find(flag, folder, step)) is None:
        raise UserError(f"{flag} {folder}: {why_no_checkpoint(Path(folder))}.")
    session.current().follow(checkpoint.record.revisions if checkpoint.record else {})
    return checkpoint


def exporter_of(
    checkpoint: Checkpoint,
    hf_model: HfModel | None,
    base: str | None,
    hints: Hints,
    flag: str,
) -> Exporter:
    """`flag` is the one that names `hf_model`."""
    defaults = default_architecture()
    named = [*([str(hf_model.folder)] if hf_model else []), *([base] if base else [])]
    if checkpoint.record is not None:
        if hints.mtp_layers not in (None, held := checkpoint.record.architecture.get("mtp_num_layers") or 0):
            raise UserError(f"--mtp-num-layers contradicts {checkpoint.folder}, which has {held}. Leave it out.")
        record = checkpoint.record if hf_model is None else _with_config(checkpoint.record, hf_model, flag)
        return Exporter(replace(checkpoint, record=record), defaults, tokenizer_places=named)
    if hf_model is None:
        raise UserError(
            f"{checkpoint.folder} does not say what model it holds. Give {flag} a folder with its config.json."
        )
    if not has_rank_files(checkpoint.path):
        raise UserError(
            f"{checkpoint.folder} was not written by us. Continue it for a step with `pretrain --load`, its model's "
            "flags and a new --save."
        )
    folder, table = RankFolder(checkpoint.path), hf_model.family.mtp
    held = int(min(folder.mtp_layers, table.most)) if table and folder.has_base and not folder.has_adapters else 0
    if (hints.mtp_layers or 0) > held:
        raise UserError(f"--mtp-num-layers: {held} of {checkpoint.folder} can be converted. Lower it, or leave it out.")
    if count := held if hints.mtp_layers is None else hints.mtp_layers:
        hf_model.include_mtp(count)
    a = {**hf_model.architecture, "moe_tp_extend_ep": hints.extends_experts}
    for warning in folder.warnings(a):
        console.say(warning)
    is_own_base = folder.has_base and not (base and folder.has_adapters)
    weights = RankWeights(folder, a) if is_own_base else _base_of_adapters(base, a)
    settings = factors = None
    if folder.has_adapters:
        adapter = RankAdapter(folder, hints.rank, hints.alpha, extends_experts=hints.extends_experts)
        own = hf_model.family.weights_of(a)
        settings, factors = asdict(adapter.settings(own)), adapter.reader(own)
    dtype = folder.dtype
    record = RunRecord(
        architecture=hf_model.architecture,
        defaults=hf_model.architecture | hf_model.defaults,
        training={
            "bf16": dtype == torch.bfloat16,
            "fp16": dtype == torch.float16,
            "moe_router_load_balancing_type": "",
        },
        adapter=settings,
        hf_files=hf_model.config_files(),
    )
    return Exporter(replace(checkpoint, record=record), defaults, Foreign(weights, factors), tokenizer_places=named)


def _base_of_adapters(base: str | None, architecture: dict[str, Any]) -> Source | None:
    if base is None:
        return None
    found = Checkpoint.find("the base", base)
    return open_stored(found.path, architecture) if found else HfWeights(HfModel(base, flag="the base"))


def _with_config(record: RunRecord, hf_model: HfModel, flag: str) -> RunRecord:
    """Scripts often leave out an epsilon or a cap, so those follow the run."""
    files, trained = hf_model.config_files(), record.architecture
    config = json.loads(files["config.json"])
    for field, name in hf_model.family.fields.items():
        stated, used = hf_model.architecture[name], trained.get(name)
        used = used or 1.0 if name == "moe_router_topk_scaling_factor" else used
        if used != stated and isinstance(stated, float):
            console.say(f"note: it was trained with {field} {used}, so its config gets that in place of {stated:g}.")
            config[field] = used
        elif used != stated and name in ("num_layers", "hidden_size", "vocab_size"):
            raise UserError(
                f"{flag} {hf_model.name} is of another model: its {field} is not {used}. Name the right one."
            )
    length = max(each.get("max_position_embeddings") or 0 for each in (record.defaults, hf_model.defaults))
    defaults = record.defaults | {"max_position_embeddings": length}
    return replace(record, hf_files=files | {"config.json": json.dumps(config)}, defaults=defaults)


def write(
    exporter: Exporter,
    flag: str,
    output: str,
    *,
    dtype: str | None = None,
    dtype_flag: str = "--dtype",
    adapter: bool = False,
    base: str | None = None,
    onto_original: bool = False,
    max_shard_mib: float = _SHARD_MIB,
) -> None:
    chosen = DTYPES.get(dtype or "", exporter.trained_dtype)
    with whole_or_nothing(flag, output) as folder:
        if adapter:
            exporter.write_adapter(folder, chosen)
        else:
            exporter.write_model(folder, chosen, int(max_shard_mib * 2**20), base=base, onto_original=onto_original)
    for note in exporter.notes:
        console.say(note)
    if adapter and exporter.adapter and exporter.adapter.quantization:
        console.say(
            "note: it was trained on a 4-bit base, so load its base in NF4 too. With double quantisation, or shards "
            "off block edges, that gives slightly other codes; a merged export in fp32 is exact."
        )
    if exporter.rounding_share > _NOTABLE_ROUNDING:
        console.say(
            f"note: rounding to 16 bits moved the merged weights by {exporter.rounding_share:.0%} of what the adapters "
            f"did, so part of the fine-tune may be lost. {dtype_flag} fp32 keeps it all."
        )
