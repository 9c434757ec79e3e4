"""PEFT's LoRA adapters: their names for our factors, and reading one."""

import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from mindspeed_llm.errors import UserError
from mindspeed_llm.models.family import Weight
from mindspeed_llm.peft.settings import PROJECTIONS, AdapterSettings

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

# Fields that may hold anything. Any other that is set changes the maths in a way that we do not implement.
_UNDERSTOOD = (
    "peft_type peft_version task_type auto_mapping base_model_name_or_path revision inference_mode r lora_alpha "
    "lora_dropout use_rslora target_modules exclude_modules layers_pattern layers_to_transform megatron_core "
    "qalora_group_size runtime_config eva_config bias init_lora_weights ensure_weight_tying"
)
# The others change the base weights when they start.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def projection_of(source: str) -> str:
    return source.split(".")[-2]


def factor_names(weight: Weight, source: str) -> list[tuple[str, str]]:
    """Our name and PEFT's for the A, then the B, of one of a linear's sources."""
    ours = f"{weight.parameter.removesuffix('.weight')}.adapter.{projection_of(source)}"
    return [
        (f"{ours}_{letter}", f"base_model.model.{source.removesuffix('weight')}lora_{letter}.weight") for letter in "AB"
    ]


def is_layer_linear(weight: Weight) -> bool:
    return weight.parameter.endswith(tuple(f".{linear}.weight" for linear in PROJECTIONS))


def peft_names(weights: Mapping[str, Weight], targets: list[str]) -> dict[str, str]:
    return {
        ours: theirs
        for weight in filter(is_layer_linear, weights.values())
        for source in weight.sources
        if projection_of(source) in targets
        for ours, theirs in factor_names(weight, source)
    }


def peft_config(settings: AdapterSettings, base: str | None) -> dict[str, Any]:
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "inference_mode": True,
        "r": settings.rank,
        "lora_alpha": int(settings.alpha) if settings.alpha % 1 == 0 else settings.alpha,
        "lora_dropout": settings.dropout,
        "target_modules": settings.targets,
        "bias": "none",
    }


class PeftAdapter:
    def __init__(self, name: str) -> None:
        self._name, folder = name, Path(name).expanduser()
        try:
            config = json.loads((folder / CONFIG_FILE).read_bytes())
            self._check(config)
            self._tensors = safetensors.torch.load_file(folder / WEIGHTS_FILE)
            rank = int(config["r"])
            self.settings = AdapterSettings(
                rank=rank,
                alpha=config["lora_alpha"] * (math.sqrt(rank) if config.get("use_rslora") else 1.0),
                dropout=float(config.get("lora_dropout") or 0),
                targets=sorted({name.split(".")[-3] for name in self._tensors if ".lora_" in name}),
            )
        except FileNotFoundError as error:
            raise self._error(f"it needs {CONFIG_FILE} and {WEIGHTS_FILE}, or one of our checkpoints") from error
        except (OSError, ValueError, KeyError, TypeError, AttributeError, safetensors.SafetensorError) as error:
            raise self._error(f"it is damaged ({error!r}). Fetch it again") from error
        self.chat_template = str(path) if (path := folder / "chat_template.jinja").is_file() else None
        self.base: str | None = config.get("base_model_name_or_path")

    def _check(self, config: Mapping[str, Any]) -> None:
        allowed = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _PLAIN_STARTS}
        for field, value in config.items():
            if value not in allowed.get(field, [value]) or (value and field not in _UNDERSTOOD.split()):
                raise self._error(f"its {field} is {value!r}, and only plain LoRA is supported. Merge it with PEFT")

    def reader(self, weights: Mapping[str, Weight]) -> Any:
        """A function from our name and shape of a factor to its value, once the tensors are known to fit the model."""
        names = peft_names(weights, self.settings.targets)
        cure = "It must adapt the same projections in every layer of this model, and nothing else"
        if missing := sorted(set(names.values()) - self._tensors.keys()):
            raise self._error(f"it lacks {missing[0]}. {cure}")
        if surplus := sorted(self._tensors.keys() - set(names.values())):
            raise self._error(f"the model has no place for {surplus[0]}. {cure}")
        return functools.partial(self._read, names)

    def _read(self, names: Mapping[str, str], name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._tensors[names[name]]
        if tensor.shape != shape:
            raise self._error(
                f"{names[name]} has shape {tuple(tensor.shape)}, not {shape}. Use the model it was made for"
            )
        if not tensor.isfinite().all():
            raise self._error(f"{names[name]} holds NaN or infinity. Use an earlier one")
        return tensor

    def _error(self, problem: str) -> UserError:
        return UserError(f"--lora-load {self._name}: {problem}.")
