"""Putting weights into Megatron's pipeline stages: the starting ones, a frozen base, adapters, a reference."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mindspeed_llm.errors import UserError
from mindspeed_llm.hf.loading import HfWeights
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.layers import nf4
from mindspeed_llm.layers.linear_no_tp import LinearNoTP
from mindspeed_llm.layers.placement import Placement, Region
from mindspeed_llm.models.adapted import AdaptedGPTModel, layer_linears
from mindspeed_llm.models.gpt import global_name
from mindspeed_llm.peft.quantized import QuantizedShard
from mindspeed_llm.peft.settings import AdapterSettings, Quantization
from mindspeed_llm.training.checkpoints import Checkpoint
from mindspeed_llm.training.stored import StoredWeights

type Source = HfWeights | StoredWeights
type FactorReader = Callable[[str, tuple[int, ...]], Tensor]

# --embed-layernorm may be added to a model that was trained without it.
_STARTS_FRESH = "embedding.word_embeddings.norm."


def reference_to(source: Source) -> dict[str, str]:
    """What a checkpoint stores in place of the weights."""
    return {"kind": source.kind, "location": source.location, "digest": source.digest()}


def open_base(reference: dict[str, str], moved_to: str | None) -> Source:
    location = moved_to or reference["location"]
    cure = "Say where the base is now with --base"
    source: Source
    try:
        if reference["kind"] == HfWeights.kind:
            source = HfWeights(HfModel(location))
        elif found := Checkpoint.find("--base", location, _iteration_of(reference["location"])):
            source = StoredWeights(found.path)
        else:
            source = StoredWeights(Path(location))
    except UserError as error:
        raise UserError(f"the checkpoint needs its base model, {location}. {cure}. ({error})") from error
    if source.digest() != reference["digest"]:
        raise UserError(f"{location} holds other weights than the base that the checkpoint was trained on. {cure}.")
    return source


def _iteration_of(location: str) -> int | None:
    number = Path(location).name.removeprefix("iter_")
    return int(number) if number.isdecimal() else None


def fresh_factor(seed: int, name: str, shape: tuple[int, ...]) -> Tensor:
    """As PEFT starts them. Each is drawn whole, from its own name, so that the layout plays no part."""
    if name.endswith("_B"):
        return torch.zeros(shape)
    own_seed = int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:7])
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(own_seed))


def read_finite(source: Source, name: str, dtype: torch.dtype, where: torch.device, region: Region) -> Tensor:
    if not source.has(name):
        raise UserError(f"{source.label} has no weights for {name}. Leave out the flag that adds it.")
    values = source.read(name, region).to(where, dtype)
    if not values.isfinite().all():
        raise UserError(
            f"{source.label}: {source.describe(name)} holds NaN or infinity as {dtype}. "
            "Fetch the model again, or use --bf16 in place of --fp16."
        )
    return values


@dataclass(frozen=True, kw_only=True)
class Weights:
    """`install` runs before Megatron wraps the stages, so that its buffers and master weights follow from these.

    Attributes:
        initial: Fills the model. None where Megatron initialises it, or loads it whole.
        factors: The adapters' starting values.
        reference: Kept frozen beside a model that DPO trains in full.
    """

    initial: Source | None = None
    adapter: AdapterSettings | None = None
    factors: FactorReader | None = None
    reference: Source | None = None

    @torch.no_grad()
    def install(self, stages: list[Any]) -> list[Any]:
        for stage in stages:
            if self.initial is not None:
                self._fill(stage, self.initial)
            if self.reference is not None:
                stage.reference_weights = {
                    name: _shard(stage, name, parameter, self.reference) for name, parameter in stage.named_parameters()
                }
            if self.adapter is not None and self.factors is not None:
                for name, factor in AdaptedGPTModel.adopt(stage, self.adapter).factors().items():
                    placement, region = _place(stage, factor)
                    factor.copy_(region.of(self.factors(global_name(stage, name), placement.shape)))
        return stages

    def _fill(self, stage: Any, source: Source) -> None:
        quantization = self.adapter and self.adapter.quantization
        quantized = {f"{name}.weight": linear for name, linear, _ in layer_linears(stage)} if quantization else {}
        for name, parameter in list(stage.named_parameters()):
            if quantization and name in quantized:
                _quantize(stage, name, quantized[name], source, quantization)
            else:
                parameter.copy_(_shard(stage, name, parameter, source))


def _place(stage: Any, parameter: Tensor) -> tuple[Placement, Region]:
    placement = Placement.of(parameter, stage.tp_group.size())
    return placement, placement.region(stage.tp_group.rank(), stage.tp_group.size())


def _shard(stage: Any, local_name: str, parameter: Tensor, source: Source) -> Tensor:
    name = global_name(stage, local_name)
    if name.startswith(_STARTS_FRESH) and not source.has(name):
        return parameter.clone()
    return read_finite(source, name, parameter.dtype, parameter.device, _place(stage, parameter)[1])


def _quantize(stage: Any, local_name: str, linear: Any, source: Source, quantization: Quantization) -> None:
    dtype, where = getattr(torch, quantization.dtype), linear.weight.device
    read = functools.partial(read_finite, source, global_name(stage, local_name), dtype, where)
    placement, region = _place(stage, linear.weight)
    if isinstance(linear, LinearNoTP):
        linear.weight = nf4.quantize(read(region), double=quantization.double)
    else:
        linear.quantized = QuantizedShard(read, placement, stage.tp_group.rank(), stage.tp_group.size(), quantization)
