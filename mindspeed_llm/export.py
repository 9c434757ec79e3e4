"""From a checkpoint of any layout to a Hugging Face model, or a PEFT adapter."""

import functools
import json
import shutil
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mindspeed_llm.errors import UserError
from mindspeed_llm.hf import adapters, writing
from mindspeed_llm.hf.model import filled_config, token_ids
from mindspeed_llm.hf.sharding import row_runs
from mindspeed_llm.layers.placement import Placement
from mindspeed_llm.models import FAMILIES
from mindspeed_llm.models.family import Weight
from mindspeed_llm.peft.quantized import QuantizedShard
from mindspeed_llm.peft.settings import AdapterSettings, Quantization
from mindspeed_llm.training.checkpoints import Checkpoint
from mindspeed_llm.training.stored import StoredWeights
from mindspeed_llm.training.weights import Source, open_base, read_finite

# Arguments that take effect only through another, which is checked.
_DEPENDENT = "moe_* mup_* yarn_* rope_type rope_scaling_factor attention_latent_norm_epsilon original_max_position_*"
_CPU = torch.device("cpu")


class Exporter:
    """
    Args:
        megatron_defaults: The value of each argument when its flag is left out.
    """

    def __init__(self, checkpoint: Checkpoint, megatron_defaults: Mapping[str, Any]) -> None:
        if checkpoint.record is None:
            raise UserError(
                f"--load {checkpoint.folder} does not say what model it holds. Continue it for a step with "
                "`pretrain --load`, its model's flags and a new --save."
            )
        self._checkpoint, self._record = checkpoint, checkpoint.record
        self._stored = StoredWeights(checkpoint.path)
        self.adapter = AdapterSettings.from_dict(self._record.adapter) if self._record.adapter else None
        self._files = {name: json.loads(text) for name, text in self._record.hf_files.items()}
        self._family = FAMILIES[self._files.get("config.json", {}).get("model_type", "llama")]
        self._architecture = _implied(self._record.architecture)
        self._config = self._checked_config(megatron_defaults)
        self._weights = self._family.weights_of(self._architecture)

    @property
    def trained_dtype(self) -> torch.dtype:
        training = self._record.training
        return torch.bfloat16 if training["bf16"] else torch.float16 if training["fp16"] else torch.float32

    def write_adapter(self, folder: Path, dtype: torch.dtype) -> None:
        if not (self.adapter and self._record.base):
            raise UserError(f"--adapter: {self._checkpoint.folder} was trained in full, and has none. Leave it out.")
        if self._config is not self._files.get("config.json") and self._files:
            raise UserError(
                "--adapter: the run changed its base's rope settings, which an adapter cannot. Leave it out."
            )
        names = adapters.peft_names(self._weights, self.adapter.targets)
        tensors = {theirs: self._stored.whole(ours).to(dtype) for ours, theirs in names.items()}
        writing.write_tensors(folder / adapters.WEIGHTS_FILE, tensors)
        base = self._record.base["location"] if self._record.base["kind"] != StoredWeights.kind else None
        writing.write_json(folder / adapters.CONFIG_FILE, adapters.peft_config(self.adapter, base))
        self._copy_tokenizer(folder)

    def write_model(
        self, folder: Path, dtype: torch.dtype, shard_bytes: int, *, base: str | None, onto_original: bool
    ) -> None:
        source: Source = self._stored
        quantization = None
        has_own_base = self._stored.has("embedding.word_embeddings.weight")
        if self.adapter and self._record.base and (onto_original or not has_own_base):
            source = open_base(self._record.base, base)
            quantization = None if onto_original else self.adapter.quantization
        tensors = (
            (name, _checked_cast(name, tensor, dtype))
            for weight in self._weights.values()
            for name, tensor in self._tensors_of(weight, source, quantization)
        )
        writing.write_shards(folder, tensors, shard_bytes)
        config = {field: value for field, value in self._config.items() if field != "torch_dtype"}
        config |= {
            "dtype": str(dtype).removeprefix("torch."),
            "max_position_embeddings": self._record.defaults["max_position_embeddings"],
        }
        for name, content in (self._files | {"config.json": config} | self._stopping_config()).items():
            writing.write_json(folder / Path(name).name, content)
        self._copy_tokenizer(folder)

    def _stopping_config(self) -> dict[str, Any]:
        """A base model does not know that a chat template's terminator ends an answer."""
        tokens = {name: self._config.get(name) for name in ("bos_token_id", "eos_token_id")}
        config = self._files.get("generation_config.json", tokens)
        known = config.get("eos_token_id")
        known = known if isinstance(known, list) else [] if known is None else [known]
        added = [token for token in self._record.terminators if token not in known]
        return {"generation_config.json": config | {"eos_token_id": known + added}} if added else {}

    def _tensors_of(
        self, weight: Weight, source: Source, quantization: Quantization | None
    ) -> Iterator[tuple[str, Tensor]]:
        shapes = weight.shapes(self._architecture)
        placement = weight.placement(self._architecture)
        is_linear = adapters.is_layer_linear(weight)
        if quantization and is_linear:
            read = functools.partial(read_finite, source, weight.parameter, getattr(torch, quantization.dtype), _CPU)
            fused = QuantizedShard(read, placement, 0, 1, quantization).dense()
        else:
            whole = Placement(placement.shape, None).region(0, 1)
            fused = read_finite(source, weight.parameter, torch.float32, _CPU, whole)
        runs = row_runs([shape[0] for shape in shapes], weight.groups(self._architecture), [range(len(fused))])
        for index, name in enumerate(weight.sources):
            tensor = torch.cat([fused[run.offset :][: run.stop - run.start] for run in runs if run.source == index])
            if self.adapter and is_linear and adapters.projection_of(name) in self.adapter.targets:
                down, up = (self._stored.whole(ours).float() for ours, _ in adapters.factor_names(weight, name))
                tensor = torch.addmm(tensor.float(), up, down, alpha=self.adapter.scale)
            yield name, tensor

    def _checked_config(self, megatron_defaults: Mapping[str, Any]) -> dict[str, Any]:
        """The model's own config where it still holds. It must compute the same function as the checkpoint."""
        config = self._files.get("config.json")
        if config is None or self._differences(self._family.architecture(filled_config(config))):
            config = self._family.config(self._architecture, config or self._token_ids())
        covered = self._family.architecture(filled_config(config))
        unset = {
            name: megatron_defaults.get(name)
            for name in self._architecture.keys() - covered.keys()
            if not any(fnmatchcase(name, pattern) for pattern in _DEPENDENT.split())
        }
        if differences := self._differences(covered | unset):
            name = min(differences)
            raise UserError(
                f"--load {self._checkpoint.folder}: its {name} is {self._architecture[name]}, which a Hugging Face "
                f"{config['model_type']} model cannot express. Keep using the checkpoint itself."
            )
        return config

    def _differences(self, expected: Mapping[str, Any]) -> list[str]:
        return [name for name, value in expected.items() if self._architecture[name] != value]

    def _token_ids(self) -> dict[str, Any]:
        folder = self._checkpoint.path / "tokenizer"
        if not (folder / "tokenizer_config.json").is_file():
            return {"bos_token_id": None, "eos_token_id": self._record.defaults.get("null_tokenizer_eod_id")}
        return token_ids(folder)

    def _copy_tokenizer(self, folder: Path) -> None:
        if (tokenizer := self._checkpoint.path / "tokenizer").is_dir():
            for path in tokenizer.iterdir():
                (shutil.copytree if path.is_dir() else shutil.copyfile)(path, folder / path.name)


def _implied(architecture: Mapping[str, Any]) -> dict[str, Any]:
    """With the values that Megatron derives from others written out."""
    result = dict(architecture)
    if not result["group_query_attention"]:
        result |= {"group_query_attention": True, "num_query_groups": result["num_attention_heads"]}
    if result["add_bias_linear"]:
        result |= {"add_qkv_bias": True, "attention_output_bias": True}
    return result


def _checked_cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    result = tensor.to(dtype)
    if not result.isfinite().all():
        raise UserError(f"{name} holds NaN or infinity as {dtype}. Choose another --dtype, or an earlier --ckpt-step.")
    return result
