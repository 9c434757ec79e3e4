"""What adapters there are, and on which projections."""

from dataclasses import dataclass, field, replace
from typing import Any, Self


@dataclass(frozen=True)
class Quantization:
    """All that the codes of a 4-bit base depend on, beside the weights.

    Attributes:
        tensor_ranks: Each of that many shards of a weight was quantised by itself.
        dtype: The type that the weights had then, and that they are dequantised to.
        expert_tensor_ranks: In place of `tensor_ranks`, for experts.
    """

    tensor_ranks: int
    double: bool
    dtype: str
    expert_tensor_ranks: int = 1

    def for_experts(self) -> Self:
        return replace(self, tensor_ranks=self.expert_tensor_ranks)


@dataclass(frozen=True, kw_only=True)
class AdapterSettings:
    rank: int
    alpha: float
    dropout: float
    targets: list[str]  # Projections, sorted.
    fused: list[str] = field(default_factory=list)  # Megatron's linears whose projections share one A.
    quantization: Quantization | None = None

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        quantization = stored["quantization"] and Quantization(**stored["quantization"])
        return replace(cls(**stored), quantization=quantization)
