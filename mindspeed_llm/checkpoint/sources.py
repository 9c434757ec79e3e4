"""Putting weights into Megatron's pipeline stages: the starting ones, a frozen base, adapters, a reference."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mindspeed_llm import device, digests
from mindspeed_llm.checkpoint import new_rows
from mindspeed_llm.checkpoint.blanks import BlankWeights
from mindspeed_llm.checkpoint.legacy.folder import RankFolder, has_rank_files
from mindspeed_llm.checkpoint.legacy.weights import RankWeights
from mindspeed_llm.checkpoint.new_rows import NewRows
from mindspeed_llm.checkpoint.record import Checkpoint, iteration_of
from mindspeed_llm.checkpoint.replicas import Replicas
from mindspeed_llm.checkpoint.stored import StoredWeights
from mindspeed_llm.errors import UserError
from mindspeed_llm.hf.loading import HfWeights
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.hub import session
from mindspeed_llm.hub.names import Name
from mindspeed_llm.layers import nf4
from mindspeed_llm.layers.linear_no_tp import LinearNoTP
from mindspeed_llm.layers.placement import Region
from mindspeed_llm.models.adapted import AdaptedGPTModel, FactorReader, layer_linears
from mindspeed_llm.models.parameters import EMBEDDING, EMBEDDING_NORM, HEAD, Settings
from mindspeed_llm.models.shards import EXPERTS, Shard, shards_of, stored_tensors
from mindspeed_llm.peft.quantized import QuantizedExperts, QuantizedShard
from mindspeed_llm.peft.settings import EMBED_TOKENS, AdapterSettings, Quantization, key_in_table

type Source = HfWeights | StoredWeights | RankWeights | BlankWeights


def reference_to(source: Source, rows: NewRows | None = None) -> dict[str, str]:
    """What a checkpoint stores in place of the weights."""
    reference = {"kind": source.kind, "location": source.location, "digest": source.digest()}
    reference |= new_rows.as_reference(rows or {})
    if isinstance(source, HfWeights) and source.model.revision:
        reference["revision"] = source.model.revision
    return reference | ({"experts": "extended"} if getattr(source, "extends_experts", False) else {})


def open_stored(path: Path, architecture: Settings) -> StoredWeights | RankWeights:
    return RankWeights(RankFolder(path), architecture) if has_rank_files(path) else StoredWeights(path)


def open_base(reference: dict[str, str], moved_to: str | None, architecture: Settings) -> Source:
    location = moved_to or reference["location"]
    cure = "Say where the base is now with --base, or in converting with --load-dir"
    source: Source
    try:
        if reference["kind"] == HfWeights.kind:
            if "revision" in reference and (name := Name.parse("model", reference["location"])):
                session.current().follow({name.key: reference["revision"]})
            model = HfModel(location, flag="--base")
            if layers := architecture.get("mtp_num_layers"):
                model.include_mtp(layers)
            source = HfWeights(model)
        else:
            found = Checkpoint.find("--base", location, iteration_of(Path(reference["location"])))
            architecture = {**architecture, "moe_tp_extend_ep": "experts" in reference}
            source = open_stored(found.path if found else Path(location), architecture)
    except UserError as error:
        raise UserError(f"the checkpoint needs its base model, {location}. {cure}. ({error})") from error
    digest = source.digest()
    if digests.brought_up_to_date(reference["digest"], source.weight_paths(), digest) != digest:
        raise UserError(f"{location} holds other weights than the base that the checkpoint was trained on. {cure}.")
    return source


def fresh_factor(seed: int, name: str, shape: tuple[int, ...]) -> Tensor | None:
    """As PEFT starts them. Each is drawn whole, from its own name, so that the layout plays no part."""
    if not name.endswith(("_A", "_B")):
        return None
    is_embeddings = name in (key_in_table(EMBED_TOKENS, letter) for letter in "AB")
    if name.endswith("_A" if is_embeddings else "_B"):
        return torch.zeros(shape)
    random = torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:7]))
    if is_embeddings:
        return torch.empty(shape).normal_(generator=random)
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=random)


def read_finite(source: Source, name: str, dtype: torch.dtype, where: torch.device, region: Region) -> Tensor:
    return torch.cat(list(_finite_pieces(source, name, dtype, where, region)))


def _finite_pieces(
    source: Source, name: str, dtype: torch.dtype, where: torch.device, region: Region
) -> Iterator[Tensor]:
    if not source.has(name):
        raise UserError(f"{source.label} has no weights for {name}. Leave out the flag that adds it.")
    for piece in source.pieces(name, region):
        values = piece.to(where, dtype)
        if not values.isfinite().all():
            raise UserError(
                f"{source.label}: {source.describe(name)} holds NaN or infinity as {dtype}. "
                "Fetch the model again, or use --bf16 in place of --fp16."
            )
        yield values


@dataclass(frozen=True, kw_only=True)
class Weights:
    """`install` runs before Megatron wraps the stages, so that its buffers and master weights follow from these.

    Attributes:
        initial: Fills the model. None where Megatron initialises it, or loads it whole.
        factors: The adapters' starting values.
        reference: Kept frozen beside a model that DPO trains in full.
        is_read_once: Replicas share the reading, so every rank must be installing.
        new_rows: The tokens that `initial` and `reference` lack.
    """

    initial: Source | None = None
    adapter: AdapterSettings | None = None
    factors: FactorReader | None = None
    reference: Source | None = None
    is_read_once: bool = False
    new_rows: NewRows = field(default_factory=dict)

    @torch.no_grad()
    def install(self, stages: list[Any]) -> list[Any]:
        with (replicas := Replicas(share=self.is_read_once)).reading():
            for stage in stages:
                if self.initial is not None:
                    self._fill(stage, self.initial, replicas)
                if self.reference is not None:
                    stage.reference_weights = _copy_of(stage, self.reference, replicas, self.new_rows)
        for stage in stages:
            if self.adapter is not None and self.factors is not None:
                AdaptedGPTModel.adopt(stage, self.adapter).start_from(self.factors)
        for source in filter(None, (self.initial, self.reference)):
            source.close()
        return stages

    def _fill(self, stage: Any, source: Source, replicas: Replicas) -> None:
        quantization = self.adapter and self.adapter.quantization
        quantized = {f"{name}.weight": linear for name, linear, _ in layer_linears(stage)} if quantization else {}
        for name, tensor in stored_tensors(stage).items():
            shards = list(shards_of(stage, name, tensor))
            if quantization and name in quantized:
                _quantize(quantized[name], shards, source, quantization)
            elif replicas.must_read(stage, name, tensor):
                _read_into(shards, source, self.new_rows)


def _read_into(shards: list[Shard], source: Source, rows: NewRows) -> None:
    for shard in shards:
        if shard.name.startswith(EMBEDDING_NORM) and not source.has(shard.name):
            continue
        _check_stored_shape(shard, source)
        rest = shard.values
        for piece in _finite_pieces(source, shard.name, rest.dtype, rest.device, shard.region):
            if piece.shape[1:] != rest.shape[1:] or len(piece) > len(rest):
                raise _misfit(shard, source)
            rest[: len(piece)], rest = piece, rest[len(piece) :]
        if len(rest):
            raise _misfit(shard, source)
        if rows and shard.name in (EMBEDDING, HEAD):
            new_rows.start(shard, source, rows)


def _check_stored_shape(shard: Shard, source: Source) -> None:
    """A region of a tensor of another shape would be cropped, or filled with zeros. Other sources check on opening."""
    if isinstance(source, StoredWeights) and (shape := source.shape(shard.name)):
        first = int(shard.name in (EMBEDDING, HEAD))  # Each layout pads the vocabulary in its own way.
        if shape[first:] != shard.placement.shape[first:]:
            raise _misfit(shard, source)


def _misfit(shard: Shard, source: Source) -> UserError:
    return UserError(f"{source.label}: {source.describe(shard.name)} does not fit the model that the flags describe.")


def _copy_of(stage: Any, source: Source, replicas: Replicas, rows: NewRows) -> dict[str, Tensor]:
    """On the device and in the types that the stage will have, once Megatron has moved and cast it."""
    copies = {}
    for name, tensor in stored_tensors(stage).items():
        dtype = stage.config.params_dtype if isinstance(tensor, torch.nn.Parameter) else tensor.dtype
        copies[name] = tensor.detach().to(device.current().torch_device(), dtype, copy=True)
        vars(copies[name]).update(vars(tensor))  # The marks of its placement.
        if replicas.must_read(stage, name, copies[name]):
            _read_into(list(shards_of(stage, name, copies[name])), source, rows)
    return copies


def _quantize(linear: Any, shards: list[Shard], source: Source, quantization: Quantization) -> None:
    def reader(shard: Shard) -> Callable[[Region], Tensor]:
        _check_stored_shape(shard, source)
        return functools.partial(
            read_finite, source, shard.name, getattr(torch, quantization.dtype), shard.values.device
        )

    def quantized(shard: Shard, settings: Quantization) -> QuantizedShard:
        return QuantizedShard(reader(shard), shard.placement, shard.group.rank(), shard.group.size(), settings)

    if isinstance(linear, LinearNoTP):
        linear.weight = nf4.quantize(reader(shards[0])(shards[0].region), double=quantization.double)
    elif EXPERTS in shards[0].name:
        linear.quantized = QuantizedExperts([quantized(shard, quantization.for_experts()) for shard in shards])
    else:
        linear.quantized = quantized(shards[0], quantization)
