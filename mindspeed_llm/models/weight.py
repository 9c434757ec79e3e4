"""How one of Megatron's parameters lies in a Hugging Face model's tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mindspeed_llm.models.parameters import Parameter


@dataclass(frozen=True)
class Weight:
    """
    Attributes:
        sources: A tensor for each of the parameter's parts, or one that holds them all, end to end.
        is_interleaved: The one tensor has its parts in Megatron's order instead.
        is_transposed: The tensors are stored as [inputs, outputs].
    """

    parameter: Parameter
    sources: tuple[str, ...]
    is_interleaved: bool = False
    is_transposed: bool = False

    @property
    def is_fused(self) -> bool:
        return len(self.sources) < len(self.parameter.parts)

    def source_shapes(self) -> list[tuple[int, ...]]:
        parameter = self.parameter
        shapes = [parameter.shape()] if self.is_fused else [parameter.shape(rows) for rows in parameter.parts]
        return [shape[::-1] if self.is_transposed else shape for shape in shapes]

    def parts_of(self, whole: Tensor) -> list[Tensor]:
        """From rows in Megatron's order."""
        groups = self.parameter.groups
        shares = whole.unflatten(0, (groups, -1)).split([rows // groups for rows in self.parameter.parts], 1)
        return [share.flatten(0, 1) for share in shares]

    def parts_of_fused(self, source: Tensor) -> list[Tensor]:
        """From rows in the order of the one source."""
        return self.parts_of(source) if self.is_interleaved else list(source.split(self.parameter.parts))

    def fuse(self, parts: Sequence[Tensor]) -> Tensor:
        """Rows in the order of the one source."""
        groups = self.parameter.groups if self.is_interleaved else 1
        return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], 1).flatten(0, 1)

    def stored(self, parts: Sequence[Tensor]) -> dict[str, Tensor]:
        tensors = [self.fuse(parts)] if self.is_fused else parts
        # Copies, because safetensors refuses tensors that share memory.
        return {
            name: (tensor.t() if self.is_transposed else tensor).clone(memory_format=torch.contiguous_format)
            for name, tensor in zip(self.sources, tensors, strict=True)
        }
