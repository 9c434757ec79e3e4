"""From a checkpoint of any layout to a Hugging Face model, or a PEFT adapter."""

import collections
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from mindspeed_llm.checkpoint import base_tokenizer, merging, model_card
from mindspeed_llm.checkpoint.record import Checkpoint
from mindspeed_llm.checkpoint.sources import Source, open_base, open_stored, read_finite
from mindspeed_llm.errors import UserError
from mindspeed_llm.hf import adapters, older_spellings, writing
from mindspeed_llm.hf.config import (
    Inexpressible,
    describe,
    implied,
    stated_vocabulary,
    untied,
    with_context_length,
    with_text_fields,
    with_vocabulary,
    without_remote_code,
)
from mindspeed_llm.hf.loading import HfWeights
from mindspeed_llm.hf.model import token_ids
from mindspeed_llm.hf.quantized import without_quantization
from mindspeed_llm.hub import tokenizer_files
from mindspeed_llm.layers.placement import Placement
from mindspeed_llm.layers.routing import reroutes
from mindspeed_llm.models.mappings import TensorMapping
from mindspeed_llm.models.parameters import EMBEDDING, HEAD
from mindspeed_llm.models.shards import EXPERTS
from mindspeed_llm.peft.quantized import QuantizedShard
from mindspeed_llm.peft.settings import AdapterSettings, Quantization

_CPU = torch.device("cpu")


class Foreign(NamedTuple):
    """In place of what one of our checkpoints holds. `factors` gives None for a linear without an adapter."""

    weights: Source | None
    factors: Callable[[str], Tensor | None] | None


class Exporter:
    """
    Args:
        megatron_defaults: The value of each of the architecture's arguments when its flag is left out.
        tokenizer_places: Where to look for the base's tokenizer, if the checkpoint has not kept it.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        megatron_defaults: Mapping[str, Any],
        foreign: Foreign | None = None,
        tokenizer_places: Sequence[str] = (),
    ) -> None:
        if checkpoint.record is None:
            raise UserError(
                f"--load {checkpoint.folder} does not say what model it holds. Continue it for a step with "
                "`pretrain --load`, its model's flags and a new --save."
            )
        self._checkpoint, self._record = checkpoint, checkpoint.record
        self.adapter = AdapterSettings.from_dict(self._record.adapter) if self._record.adapter else None
        self._files = {name: json.loads(text) for name, text in self._record.hf_files.items()}
        size = self._record.architecture.get("vocab_size", 0)
        stated = stated_vocabulary(self._files["config.json"]) if "config.json" in self._files else size
        self._has_grown = size > stated
        self._has_shrunk = bool(size < stated and self.adapter and self.adapter.has_own_rows)
        if self._has_grown or self._has_shrunk:
            self._files["config.json"] = with_vocabulary(self._files["config.json"], size)
        self._length = self._record.defaults["max_position_embeddings"]
        # An older checkpoint lacks the arguments that came later.
        architecture = implied(
            {**megatron_defaults, **self._record.architecture, "max_position_embeddings": self._length}
        )
        try:
            self._family, self._config = describe(architecture, megatron_defaults, self._files.get("config.json"))
        except Inexpressible as fault:
            settings = " and ".join(f"its {name} is {architecture.get(name)}" for name in fault.arguments[:3])
            nearest = "" if self._files else ", and no other family comes nearer"
            raise UserError(
                f"--load {checkpoint.folder}: {settings}, which a Hugging Face {fault.model_type} model cannot "
                f"express{nearest}. Keep using the checkpoint itself."
            ) from fault
        if architecture["num_experts"] and reroutes(self._record.training["moe_router_load_balancing_type"]):
            raise UserError(
                f"--load {checkpoint.folder}: no Hugging Face model chooses experts as its "
                "--moe-router-load-balancing-type does. Keep using the checkpoint itself."
            )
        if not self._files:
            self._config |= self._token_ids()
        self._architecture, self._weights = architecture, self._family.weights_of(architecture)
        if foreign is None:
            stored = open_stored(checkpoint.path, architecture)
            foreign = Foreign(stored, stored.whole)
        self._stored, self._factors = foreign
        self._tokenizer_places = tokenizer_places
        self.notes: list[str] = []  # On what was written.
        self._squared_update = self._squared_rounding = 0.0

    @property
    def rounding_share(self) -> float:
        """The norm of what `write_model` rounded off the adapted weights, over that of the adapters' update."""
        return (self._squared_rounding / self._squared_update) ** 0.5 if self._squared_update else 0.0

    @property
    def trained_dtype(self) -> torch.dtype:
        training = self._record.training
        return torch.bfloat16 if training["bf16"] else torch.float16 if training["fp16"] else torch.float32

    def write_adapter(self, folder: Path, dtype: torch.dtype) -> None:
        if not self.adapter:
            raise UserError(f"--adapter: {self._checkpoint.folder} was trained in full, and has none. Leave it out.")
        if self._config is not self._files.get("config.json") and self._files:
            changed = "index_topk or rope settings" if self._architecture.get("indexer") else "rope settings"
            raise UserError(f"--adapter: the run changed its base's {changed}, which an adapter cannot. Leave it out.")
        if self.adapter.fused != adapters.fused_linears(self._weights.values()):
            raise UserError(f"--adapter: PEFT cannot put these adapters on a {self._family.model_type}. Leave it out.")
        targets = set(self.adapter.targets)
        has_experts = self._architecture["num_experts"] and not self._architecture.get("stacks_experts")
        if has_experts and targets & {"gate_proj", "up_proj"} and not targets >= {"gate_proj", "up_proj", "down_proj"}:
            raise UserError(
                "--adapter: PEFT drops the factors of experts' gate and up projections unless all three are adapted. "
                "Leave it out, for a merged model."
            )
        if has_experts and any(EXPERTS in place for place in self.adapter.ranks | self.adapter.alphas):
            raise UserError("--adapter: PEFT fuses these experts, and loses their own ranks. Leave it out.")

        def read(name: str) -> Tensor:
            return self._factor(name).to(torch.float32 if name.endswith("_magnitude") else dtype)

        tensors = adapters.peft_tensors(self._weights, self.adapter, read)
        if self._has_grown or self._has_shrunk:
            self.notes.append(
                f"note: the adapter has {'more' if self._has_grown else 'fewer'} tokens than its base. Call "
                f"resize_token_embeddings({self._architecture['vocab_size']}) on the base before loading it."
            )
        writing.write_tensors(folder / adapters.WEIGHTS_FILE, tensors)
        reference = self._record.base or {}
        base = reference["location"] if reference.get("kind") == HfWeights.kind else None
        config = adapters.peft_config(
            self._weights, self.adapter, self._family.model_class, base, reference.get("revision")
        )
        writing.write_json(folder / adapters.CONFIG_FILE, config)
        for name, content in self._stopping_config().items():
            writing.write_json(folder / name, content)
        self._write_tokenizer_and_card(folder, dtype, is_adapter=True)

    def write_model(
        self, folder: Path, dtype: torch.dtype, shard_bytes: int, *, base: str | None, onto_original: bool
    ) -> None:
        source, quantization = self._stored, None
        has_own_base = source is not None and source.has(EMBEDDING)
        if self.adapter and self._record.base and (onto_original or not has_own_base):
            source = open_base(self._record.base, base, self._architecture)
            quantization = None if onto_original else self.adapter.quantization
        if source is None:
            raise UserError(f"{self._checkpoint.folder} holds adapters alone. Name their base too.")
        origin = source if isinstance(source, HfWeights) else None
        if origin is None and self._record.carried_from:
            origin = cast(HfWeights, open_base(self._record.carried_from, base, self._architecture))
        weights, unties = self._weights, HEAD not in self._weights and self.adapter and self.adapter.parts_tables
        if unties:
            weights = self._family.weights_of(self._architecture | {"untie_embeddings_and_output_weights": True})
            self.notes.append("note: the adapters made the LM head differ from the embedding, so it is no longer tied.")
        tensors = _assembled((each, self._cast_tensors(each, source, quantization, dtype)) for each in weights.values())
        others = itertools.chain(self._mtp_copies(source, dtype), origin.carried() if origin else ())
        writing.write_shards(folder, itertools.chain(tensors, others), shard_bytes)
        config = with_context_length(self._family, without_quantization(self._with_mtp(source, origin)), self._length)
        config = without_remote_code(self._family, older_spellings.with_older_spellings(self._family, config))
        config = untied(self._family, config) if unties else config
        saved_as = str(dtype).removeprefix("torch.")
        config |= dict.fromkeys(["dtype", *config.keys() & {"torch_dtype"}], saved_as)
        if isinstance(text := config.get("text_config"), dict) and (stated := text.keys() & {"dtype", "torch_dtype"}):
            config = with_text_fields(self._family, config, dict.fromkeys(stated, saved_as))
        self.notes += filter(None, [older_spellings.note_on(self._family, config)])
        for name, content in (self._files | {"config.json": config} | self._stopping_config()).items():
            writing.write_json(folder / Path(name).name, content)
        self._write_tokenizer_and_card(folder, dtype, is_adapter=False)

    def _mtp_copies(self, source: Source, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        for name, original in self._family.mtp_copies(self._architecture).items():
            weight = self._weights.get(original, self._weights[EMBEDDING])
            (tensor,) = self._cast_tensors(weight, source, None, dtype).values()
            yield name, tensor

    def _with_mtp(self, source: Source, origin: HfWeights | None) -> dict[str, Any]:
        """The config, with the count of the MTP layers that the export holds."""
        table, config, trained = self._family.mtp, self._config, self._architecture.get("mtp_num_layers") or 0
        written = len({weight.parameter.depth for weight in self._weights.values()} - {None})
        if written < trained:
            self.notes.append(
                f"note: a {self._family.model_type} model has no place for {trained - written} MTP layer(s), which "
                "stay in the checkpoint."
            )
        if written and self._architecture.get("mtp_input") == "residual":
            self.notes.append(
                "note: the MTP layers were trained with --mtp-input residual. Transformers gives them the hidden "
                "states after the final norm, so fewer of their drafts may be accepted."
            )
        if table is None:
            return config
        carried = origin.model.carried_mtp_layers() if origin else 0
        is_straight = source is origin or (self._record.started_from and len(self._record.runs) == 1)
        if carried and not is_straight:
            self.notes.append(f"note: {carried} MTP layer(s) are as in {origin and origin.location}, and not trained.")
        stated, present = config.get("text_config", config).get(table.count_field) or 0, written + carried
        if stated == present or (is_straight and not written):  # Then it is as right as its base's was.
            return config
        if stated > present:
            self.notes.append(f"note: it has {present} MTP layer(s), so {table.count_field} is now that, not {stated}.")
        return with_text_fields(self._family, config, {table.count_field: present})

    def _stopping_config(self) -> dict[str, Any]:
        """A base model does not know that a chat template's terminator ends an answer."""
        text = self._config.get("text_config", {})
        tokens = {name: self._config.get(name, text.get(name)) for name in ("bos_token_id", "eos_token_id")}
        config = self._files.get("generation_config.json", tokens)
        known = config.get("eos_token_id")
        known = known if isinstance(known, list) else [] if known is None else [known]
        added = [token for token in self._record.terminators if token not in known]
        # Under this mark, transformers 4.57 may make the settings afresh from config.json.
        config = {name: value for name, value in config.items() if name != "_from_model_config"}
        return {"generation_config.json": config | {"eos_token_id": known + added}} if added else {}

    def _cast_tensors(
        self, weight: TensorMapping, source: Source, quantization: Quantization | None, dtype: torch.dtype
    ) -> dict[str, Tensor]:
        # In 16 bits a router's bias would choose other experts.
        own = torch.float32 if weight.parameter.name.endswith("expert_bias") else dtype
        tensors = self._tensors_of(weight, source, quantization, dtype)
        return {name: _checked_cast(name, tensor, own) for name, tensor in tensors.items()}

    def _tensors_of(
        self, weight: TensorMapping, source: Source, quantization: Quantization | None, dtype: torch.dtype
    ) -> dict[str, Tensor]:
        parameter = weight.parameter
        if quantization and parameter.projections:
            read = functools.partial(read_finite, source, parameter.name, getattr(torch, quantization.dtype), _CPU)
            settings = quantization if parameter.expert is None else quantization.for_experts()
            whole = QuantizedShard(read, parameter.placement, 0, 1, settings).dense()
        else:
            region = Placement(parameter.shape(), None).region(0, 1)
            whole = read_finite(source, parameter.name, torch.float32, _CPU, region)
        parts = parameter.split(whole)
        if not (self.adapter and self._factors):
            return weight.write(parts)
        results = merging.merged(weight, parts, self.adapter, self._factors)
        for part, merged in zip(parts, results, strict=True):
            if merged is not part and parameter.projections:
                self._squared_update += float(torch.dist(merged, part)) ** 2
                self._squared_rounding += float(torch.dist(merged, merged.to(dtype))) ** 2
        return weight.write(results)

    def _factor(self, name: str) -> Tensor:
        if (factor := self._factors and self._factors(name)) is None:
            raise UserError(f"--adapter: there is no {name}, and PEFT would need it. Write a merged model.")
        return factor

    def _token_ids(self) -> dict[str, Any]:
        folder = self._checkpoint.path / "tokenizer"
        if not (folder / "tokenizer_config.json").is_file():
            return {"bos_token_id": None, "eos_token_id": self._record.defaults.get("null_tokenizer_eod_id")}
        return token_ids(folder)

    def _write_tokenizer_and_card(self, folder: Path, dtype: torch.dtype, *, is_adapter: bool) -> None:
        beside = tokenizer_files.read(folder, ("config.json",))
        files, note = base_tokenizer.for_export(self._checkpoint.path, self._record, self._tokenizer_places, beside)
        tokenizer_files.write(folder, files)
        self.notes += filter(None, [note])
        saved_as = str(dtype).removeprefix("torch.")
        card = model_card.text_of(self._record, self._checkpoint.iteration, saved_as, is_adapter=is_adapter)
        (folder / model_card.FILE).write_text(card, encoding="utf-8")


def _assembled(written: Iterable[tuple[TensorMapping, dict[str, Tensor]]]) -> Iterator[tuple[str, Tensor]]:
    """A tensor that several parameters share comes when all of them have."""
    wholes: dict[str, Tensor] = {}
    filled = collections.Counter[str]()
    for weight, tensors in written:
        if weight.place is None:
            yield from tensors.items()
            continue
        ((name, piece),) = tensors.items()
        if name not in wholes:
            wholes[name] = piece.new_empty(weight.source_shapes()[0])
        wholes[name][weight.place] = piece
        filled[name] += piece.numel()
        if filled[name] == wholes[name].numel():
            yield name, wholes.pop(name)


def _checked_cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    result = tensor.to(dtype)
    if not result.isfinite().all():
        raise UserError(f"{name} holds NaN or infinity as {dtype}. Choose another --dtype, or an earlier --ckpt-step.")
    return result
