"""What adapters there are, and on which projections."""

from dataclasses import dataclass, replace
from typing import Any, Self

# Megatron's linears, and the Hugging Face projections whose rows each holds, in order.
PROJECTIONS = {
    "linear_qkv": ("q_proj", "k_proj", "v_proj"),
    "linear_proj": ("o_proj",),
    "linear_fc1": ("gate_proj", "up_proj"),
    "linear_fc2": ("down_proj",),
}
LATENT_PROJECTIONS = {
    "linear_q_proj": ("q_proj",),
    "linear_q_down_proj": ("q_a_proj",),
    "linear_q_up_proj": ("q_b_proj",),
    "linear_kv_down_proj": ("kv_a_proj_with_mqa",),
    "linear_kv_up_proj": ("kv_b_proj",),
}


def linears_of(*, gated: bool, latent: bool, low_rank_queries: bool) -> dict[str, tuple[str, ...]]:
    """The linears of one layer of a model."""
    linears = PROJECTIONS | ({} if gated else {"linear_fc1": ("up_proj",)})
    if not latent:
        return linears
    absent = ("linear_qkv", *(["linear_q_proj"] if low_rank_queries else ["linear_q_down_proj", "linear_q_up_proj"]))
    return {name: projections for name, projections in (LATENT_PROJECTIONS | linears).items() if name not in absent}


@dataclass(frozen=True)
class Quantization:
    """All that the codes of a 4-bit base depend on, beside the weights.

    Attributes:
        tensor_ranks: Each of that many shards of a weight was quantised by itself.
        dtype: The type that the weights had then, and that they are dequantised to.
    """

    tensor_ranks: int
    double: bool
    dtype: str


@dataclass(frozen=True, kw_only=True)
class AdapterSettings:
    rank: int
    alpha: float
    dropout: float
    targets: list[str]  # Projections, sorted.
    quantization: Quantization | None = None

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        quantization = stored["quantization"] and Quantization(**stored["quantization"])
        return replace(cls(**stored), quantization=quantization)
