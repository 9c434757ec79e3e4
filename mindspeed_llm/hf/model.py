"""A Hugging Face model on disk or on the hub: its config, and a check of its tensors."""

import copy
import functools
import json
import re
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from safetensors import SafetensorError, safe_open

from mindspeed_llm.digests import sampled_digest
from mindspeed_llm.errors import UserError
from mindspeed_llm.models import FAMILIES
from mindspeed_llm.models.family import UnsupportedField, Weight

_SMALL_FILES = ["*.json", "*.model", "merges.txt", "vocab.txt", "*.jinja"]
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_FLOAT_TYPES = ("F16", "BF16", "F32", "F64")
_EMBEDDING, _HEAD = "embedding.word_embeddings.weight", "output_layer.weight"


def filled_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Through transformers, which fills in what old files leave out."""
    return transformers.CONFIG_MAPPING[stored["model_type"]].from_dict(copy.deepcopy(stored)).to_dict()


def token_ids(tokenizer_folder: Path) -> dict[str, int | None]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder, trust_remote_code=False)
    return {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id")}


class HfModel:
    """Opening one fetches only its small files, so that an unsupported model is refused before any large download."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = self._fetch(_SMALL_FILES)
        if (self.folder / "adapter_config.json").is_file() and not (self.folder / "config.json").is_file():
            raise self._error("it is an adapter. Give it to --lora-load")
        stored = self._read_json("config.json")
        model_type = stored.get("model_type")
        if not isinstance(model_type, str) or model_type not in FAMILIES:
            raise self._error(
                f"its model_type is {model_type!r}. Choose a model of a supported type: {', '.join(FAMILIES)}"
            )
        if stored.get("quantization_config"):
            raise self._error("its weights are quantised. Use the 16-bit or 32-bit release of the model")
        self.family = FAMILIES[model_type]
        try:
            config = filled_config(stored)
            self.architecture = self.family.architecture(config)
        except UnsupportedField as error:
            raise self._error(f"in config.json, {error}. Choose another model") from error
        except Exception as error:
            raise self._error(f"config.json is not valid: {' '.join(str(error).split())}") from error
        self.defaults = {"hidden_dropout": 0.0} | self.family.defaults(config)
        eos: Any = config.get("eos_token_id")
        self.eos_id: int | None = eos[0] if isinstance(eos, list) and eos else eos

    @property
    def location(self) -> str:
        """How to find it again from any working directory."""
        return str(self.folder) if Path(self.name).expanduser().is_dir() else self.name

    def config_files(self) -> dict[str, str]:
        names = [name for name in ("config.json", "generation_config.json") if (self.folder / name).is_file()]
        return {name: json.dumps(self._read_json(name)) for name in names}

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in _TOKENIZER_FILES)

    @functools.cached_property
    def weights(self) -> dict[str, Weight]:
        weights = self.family.weights_of(self.architecture)
        # With tied weights, the last pipeline stage keeps its own copy of the embedding.
        weights.setdefault(_HEAD, weights[_EMBEDDING])
        return weights

    @functools.cached_property
    def files(self) -> list[Path]:
        index = "model.safetensors.index.json"
        names = ["model.safetensors"]
        if (self.folder / index).is_file() and not (self.folder / names[0]).is_file():
            names = sorted(set(self._read_json(index).get("weight_map", {}).values()))
        self._fetch(names)
        for name in names:
            if not (self.folder / name).is_file():
                raise self._error(f"it has no {name}. Only safetensors files are read; save_pretrained writes them")
        return [self.folder / name for name in names]

    @functools.cached_property
    def tensor_files(self) -> dict[str, Path]:
        """Where each tensor is, once the files are known to hold exactly what the config calls for."""
        found: dict[str, Path] = {}
        shapes: dict[str, tuple[int, ...]] = {}
        for path in self.files:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 - not a dict
                        header = file.get_slice(name)
                        if header.get_dtype() not in _FLOAT_TYPES:
                            raise self._error(f"{name} is stored as {header.get_dtype()}. Use unquantised weights")
                        found[name], shapes[name] = path, tuple(header.get_shape())
            except (SafetensorError, OSError) as error:
                raise self._error(f"{path.name} is damaged or cut short ({error}). Fetch it again") from error
        self._check_tensors(shapes, found)
        return found

    def digest(self) -> str:
        return sampled_digest(self.files)

    def _check_tensors(self, shapes: dict[str, tuple[int, ...]], files: dict[str, Path]) -> None:
        expected = {
            source: shape
            for weight in self.weights.values()
            for source, shape in zip(weight.sources, weight.shapes(self.architecture), strict=True)
        }
        cure = "config.json and the weights must come from the same model"
        for name, shape in expected.items():
            if name not in shapes:
                raise self._error(f"the tensor {name} is missing; {cure}")
            if shapes[name] != shape:
                raise self._error(f"the tensor {name} has shape {shapes[name]}, not {shape}; {cure}")
        (head,) = next(weight.sources for weight in self.family.weights if weight.parameter == _HEAD)
        for name in shapes.keys() - expected.keys():
            if name == head:
                self._check_is_a_copy(head, self.weights[_EMBEDDING].sources[0], files)
            elif not name.endswith(self.family.ignored_tensors):
                raise self._error(f"the model has no place for the tensor {name}; {cure}")

    def _check_is_a_copy(self, head: str, embedding: str, files: dict[str, Path]) -> None:
        with safe_open(files[head], "pt") as first, safe_open(files[embedding], "pt") as second:
            if not first.get_slice(head)[:256].equal(second.get_slice(embedding)[:256]):
                raise self._error(f"{head} differs from {embedding}. Set tie_word_embeddings to false in config.json")

    def _fetch(self, patterns: list[str]) -> Path:
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            return folder.absolute()
        if folder.exists():
            raise self._error("it is a file. Give the folder that holds config.json")
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.name):
            raise self._error("there is no such folder. Give a model's folder, or its name on the hub")
        try:
            return Path(huggingface_hub.snapshot_download(self.name, allow_patterns=patterns))
        except Exception as error:
            raise self._error(
                f"it is not a folder here, and the hub did not provide it ({type(error).__name__}). "
                "Check the name and the network; a gated model needs `hf auth login`"
            ) from error

    def _read_json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / name).read_bytes())
        except FileNotFoundError as error:
            raise self._error(f"it has no {name}. Give a Hugging Face model; a checkpoint goes to --load") from error
        except (OSError, ValueError) as error:
            raise self._error(f"{name} cannot be read ({error}). Fetch it again") from error
        if not isinstance(content, dict):
            raise self._error(f"{name} does not hold a JSON object. Fetch it again")
        return content

    def _error(self, problem: str) -> UserError:
        return UserError(f"--hf-model {self.name}: {problem}.")
