"""PEFT's LoRA adapters: their names for our factors, and their files' contents."""

import collections
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mindspeed_llm.hf.adapter_extras import PREFIX, other_fields, other_tensors, table_module
from mindspeed_llm.models.blocks.parameter import STACKED
from mindspeed_llm.models.mappings import TensorMapping
from mindspeed_llm.peft.settings import LM_HEAD, TABLES, AdapterSettings, place_of

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_TEXT_MODEL = "language_model."


def factor_names(weight: TensorMapping, projection: str, settings: AdapterSettings) -> tuple[str, str]:
    """Our names for the A and the B of one of a linear's projections."""
    parameter = weight.parameter
    owner = parameter.projections[0] if parameter.shares_a(settings.fused) else projection
    prefix = f"{parameter.name.removesuffix('.weight')}.adapter"
    return f"{prefix}.{owner}_A", f"{prefix}.{projection}_B"


def magnitude_name(up: str) -> str:
    """Our name for DoRA's vector beside that B."""
    return f"{up.removesuffix('B')}magnitude"


class PeftModule(NamedTuple):
    """What PEFT can adapt: a linear, or one expert's part of a stacked parameter."""

    name: str
    weight: TensorMapping
    projections: tuple[str, ...]
    source: str

    @property
    def is_stacked(self) -> bool:
        return self.projections[0] in STACKED

    @property
    def places(self) -> list[str]:
        return [place_of(self.weight.parameter.name, projection) for projection in self.projections]

    @property
    def magnitudes(self) -> str:
        return f"{PREFIX}{self.name}.lora_magnitude_vector"


def peft_modules(weights: Iterable[TensorMapping]) -> Iterator[PeftModule]:
    for weight in weights:
        projections, first = weight.parameter.projections, weight.sources[0]
        if projections and projections[0] in STACKED:  # Whether or not its files stack them.
            experts, own = weight.module_of(first).partition(".experts.")[0], "gate_up" if projections[1:] else "down"
            yield PeftModule(f"{experts}.experts.{own}_proj", weight, projections, first)
        elif projections:
            for source, share in weight.projections().items():
                yield PeftModule(weight.module_of(source), weight, share, source)


def places_by_module(weights: Mapping[str, TensorMapping], targets: Container[str]) -> dict[str, list[str]]:
    """From PEFT's name of each module with an A and a B, to where `AdapterSettings` keeps its rank and alpha."""
    linears = {each.name: each.places for each in peft_modules(weights.values()) if each.projections[0] in targets}
    return linears | {table_module(weights, table): [table] for table in TABLES if table in targets}


def by_place(places: Mapping[str, list[str]], patterns: Mapping[str, float], usual: float) -> dict[str, float]:
    """Those that are not `usual`. As in PEFT, the first pattern that matches the end of a module's name holds.

    Raises:
        ValueError: A layer's experts, which are stacked, would differ.
    """
    found: dict[str, float] = {}
    for name, own in places.items():
        value = next((value for pattern, value in patterns.items() if matches(pattern, name)), usual)
        if any(found.setdefault(place, value) != value for place in own):
            raise ValueError(f"it gives {name} another value than that layer's other experts. Give them all the same")
    return {place: value for place, value in found.items() if value != usual}


def matches(pattern: str, module: str) -> bool:
    return re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module) is not None


def fused_linears(weights: Iterable[TensorMapping]) -> list[str]:
    linears = (each for each in peft_modules(weights) if not each.is_stacked)
    return sorted({each.weight.parameter.module for each in linears if len(each.projections) > 1})


def adapted_modules(
    weights: Iterable[TensorMapping], settings: AdapterSettings
) -> Iterator[tuple[PeftModule, list[tuple[str, str]]]]:
    for module in peft_modules(weights):
        if module.projections[0] in settings.targets:
            yield module, [factor_names(module.weight, projection, settings) for projection in module.projections]


def peft_name(module: PeftModule, letter: str, targets: Container[str] = STACKED) -> str:
    name = module.name
    if module.is_stacked:  # PEFT wraps the experts' module once for each parameter, and the first wrapper is inside.
        is_inner = module.projections[0] == STACKED[0] and STACKED[2] in targets
        name = name.rpartition(".")[0] + ".base_layer" * is_inner
    return f"{PREFIX}{name}.lora_{letter}.weight"


def peft_tensors(
    weights: Mapping[str, TensorMapping], settings: AdapterSettings, read: Callable[[str], Tensor]
) -> dict[str, Tensor]:
    downs, ups, others = collections.defaultdict(list), collections.defaultdict(list), {}
    for module, names in adapted_modules(weights.values(), settings):
        if settings.dora:
            lengths = [read(magnitude_name(up))[:, None] for _, up in names]
            others[module.magnitudes] = module.weight.join(lengths, module.source).flatten()
        downs[peft_name(module, "A", settings.targets)].append(read(names[0][0]))
        ups[peft_name(module, "B", settings.targets)].append(
            module.weight.join([read(up) for _, up in names], module.source)
        )
    for each in other_tensors(weights, settings):
        values = read(each.key)[: each.shape[0]]
        others[each.name] = (values.t() if each.is_transposed else values).clone(memory_format=torch.contiguous_format)
    # For stacked experts, A is [expert and rank, inputs], and B is [outputs, rank and expert].
    return (
        others
        | {name: torch.cat(each) for name, each in downs.items()}
        | {name: torch.stack(each, 2).flatten(1) for name, each in ups.items()}
    )


def peft_config(
    weights: Mapping[str, TensorMapping],
    settings: AdapterSettings,
    model_class: str,
    base: str | None,
    revision: str | None,
) -> dict[str, Any]:
    modules = list(peft_modules(weights.values()))
    tables = [table_module(weights, table).rpartition(".")[2] for table in TABLES if table in settings.targets]
    adapted = [each for each in modules if each.projections[0] in settings.targets]
    stacked = sorted({".".join(each.name.split(".")[-2:]) for each in adapted if each.is_stacked})
    # PEFT matches the end of a name, and GPT-2 has two modules that end alike.
    taken = {
        each.name.split(".")[-1]
        for each in modules
        if each.projections[0] not in settings.targets and not each.is_stacked
    }
    paths = (each.name.split(".") for each in adapted if not each.is_stacked)
    targets: list[str] | str = sorted({".".join(path[-2 if path[-1] in taken else -1 :]) for path in paths} | {*tables})
    task: dict[str, object] = {"task_type": "CAUSAL_LM"}
    if _TEXT_MODEL in modules[0].name:
        # For that task PEFT would build the text model alone, and find none of these tensors' names in it.
        task = {"task_type": None, "auto_mapping": {"base_model_class": model_class, "parent_library": "transformers"}}
        # A vision tower has modules of the same names. Whole paths also make another class an error.
        targets = targets and rf".*{re.escape(_TEXT_MODEL)}.*\.({'|'.join(targets)})"
        targets = f"{targets}|{LM_HEAD}" if LM_HEAD in tables else targets
        stacked = sorted({each.name for each in adapted if each.is_stacked})
    places = places_by_module(weights, settings.targets)
    ranks, alphas = (
        {name: values[own[0]] for name, own in places.items() if own[0] in values}
        for values in (settings.ranks, settings.alphas)
    )
    # Only where they are set: an older PEFT, or a server, refuses a field that it does not know.
    more = {"use_dora": settings.dora, "use_rslora": settings.rslora, "rank_pattern": ranks, "alpha_pattern": alphas}
    more |= other_fields(weights, settings)
    return {
        "peft_type": "LORA",
        **task,
        "base_model_name_or_path": base,
        **({"revision": revision} if revision else {}),
        "inference_mode": True,
        "r": settings.rank,
        "lora_alpha": int(settings.alpha) if settings.alpha % 1 == 0 else settings.alpha,
        "lora_dropout": 0.0 if stacked else settings.dropout,  # PEFT refuses it on parameters.
        "target_modules": targets,
        **({"target_parameters": stacked} if stacked else {}),
        "fan_in_fan_out": any(each.weight.is_transposed for each in modules),
        "bias": "none",
        **{field: value for field, value in more.items() if value},
    }
