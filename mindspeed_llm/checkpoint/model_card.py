"""An export's README.md: its base, data and settings, under the hub's front matter."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import huggingface_hub

from mindspeed_llm.checkpoint.record import RunRecord
from mindspeed_llm.hf.loading import HfWeights
from mindspeed_llm.hub.names import Name
from mindspeed_llm.peft.settings import AdapterSettings

FILE = "README.md"
_IN_THE_CACHE = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/[0-9a-f]+", re.ASCII)
_MOST_NAMES = 10
_SETTINGS = {
    "global_batch_size": "Global batch size",
    "seq_length": "Sequence length",
    "optimizer": "Optimizer",
    "lr": "Learning rate",
    "lr_decay_style": "Schedule",
    "weight_decay": "Weight decay",
    "seed": "Seed",
}
# Each begins with its --stage.
_OF_OBJECTIVES = {
    "dpo_loss_type": "DPO loss",
    "dpo_beta": "DPO beta",
    "distill_beta": "Distillation beta",
    "distill_temperature": "Distillation temperature",
    "grpo_loss_type": "GRPO loss",
    "grpo_group_size": "GRPO group size",
    "grpo_kl_beta": "GRPO KL beta",
    "simpo_beta": "SimPO beta",
    "simpo_gamma": "SimPO gamma",
    "orpo_beta": "ORPO beta",
    "kto_loss_type": "KTO loss",
    "kto_beta": "KTO beta",
    "kto_desirable_weight": "KTO weight of desirable answers",
    "kto_undesirable_weight": "KTO weight of undesirable answers",
}


def text_of(record: RunRecord, iteration: int, dtype: str, *, is_adapter: bool) -> str:
    base = starting_model(record)
    name = _name_on_a_hub(base) if base else None
    front = huggingface_hub.ModelCardData(
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["mindspeed-llm", *(["lora"] if is_adapter else [])],
        base_model=name.repository if name and not name.scheme else None,
    )
    unknown = "no Hugging Face model" if record.runs and not record.hf_files else "not recorded"
    facts = {"Base": _code(name.plain if name else PurePath(base).name) if base else unknown}
    facts |= _runs(record) | dict(_settings(record, iteration, is_adapter=is_adapter)) | {"Saved as": dtype}
    if record.terminators:
        facts["Token ids that end an answer"] = ", ".join(map(str, record.terminators))
    title = "LoRA adapter" if is_adapter else "Model"
    lines = "".join(f"- {label}: {value}\n" for label, value in facts.items())
    return f"---\n{front.to_yaml()}\n---\n\n# {title} exported by mindspeed-llm\n\n{lines}"


def starting_model(record: RunRecord) -> str | None:
    """A record without `runs` is an older one, and knows only the base of its adapters."""
    if not record.runs and record.base and record.base["kind"] == HfWeights.kind:
        return record.base["location"]
    return record.started_from


def _name_on_a_hub(location: str) -> Name | None:
    """A folder's location is absolute, and so never reads as a name."""
    found = _IN_THE_CACHE.fullmatch(location)
    return Name.parse("model", "/".join(found.groups()) if found else location)


def _runs(record: RunRecord) -> dict[str, str]:
    if not record.runs:
        return {"Data": "not recorded"}
    *earlier, last = record.runs
    before = "; ".join(f"{_code(run['stage'])} on {_names(run['data'])}" for run in earlier)
    return ({"Earlier runs": before} if before else {}) | {"Data": _names(last["data"])}


def _settings(record: RunRecord, iteration: int, *, is_adapter: bool) -> Iterator[tuple[str, str]]:
    training = record.training
    if "stage" in training:
        yield "Objective", _code(training["stage"])
        yield "Steps", str(iteration)
        yield "Training precision", "bf16" if training["bf16"] else "fp16" if training["fp16"] else "fp32"
    if teacher := training.get("teacher"):
        yield "Teacher", _names([teacher])
    if rewards := training.get("reward"):
        yield (
            "Rewards",
            ", ".join(_code(each if each.startswith("regex:") else PurePath(each).name) for each in rewards),
        )
    for name, label in (_SETTINGS | _OF_OBJECTIVES).items():
        is_used = name in _SETTINGS or name.partition("_")[0] == training.get("stage")
        if is_used and (value := training.get(name)) is not None:
            yield label, _code(value) if isinstance(value, str) else str(value)
    if record.adapter:
        adapter = AdapterSettings.from_dict(record.adapter)
        yield (
            ("QLoRA" if adapter.quantization else "LoRA") + ("" if is_adapter else ", merged"),
            f"rank {adapter.rank}, alpha {adapter.alpha:g}, on {', '.join(map(_code, adapter.targets))}"
            + "".join(f", {each}" for each in adapter.variations()),
        )


def _names(paths: Sequence[str]) -> str:
    """Without their folders, which would tell of the user's machine."""
    shown = ", ".join(_code(PurePath(path).name) for path in paths[:_MOST_NAMES]) or "mock data"
    return shown + (f" and {len(paths) - _MOST_NAMES} more" if paths[_MOST_NAMES:] else "")


def _code(text: str) -> str:
    """A code span on one line, within which Markdown and HTML mean nothing."""
    text = "".join(each if each.isprintable() else "\ufffd" for each in text) or "?"
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
