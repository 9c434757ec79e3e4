"""The low-rank factors of one linear: an A and a B for each Hugging Face projection in it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor

from mindspeed_llm.peft.settings import AdapterSettings


def joined(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """`torch.cat`, which would copy even one."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), axis)


class Factors(NamedTuple):
    """The update is `scale * x @ down.T @ up.T`.

    Attributes:
        kept: With dropout, which of x's elements each projection sees: [..., projection, width].
    """

    down: Tensor
    up: Tensor
    kept: Tensor | None
    scale: float


class Adapter(torch.nn.Module):
    """The factor on the linear's split side is split with it. Each rank holds a part of the other's gradient.

    Args:
        rows: For each adapted projection, its rows in this rank's shard of the weight.
        shape: That shard's.
        axis: The axis along which the weight is split, if any.
        shares_a: The projections are one module to PEFT, so the first one's A serves all.
    """

    def __init__(
        self,
        settings: AdapterSettings,
        rows: Mapping[str, Tensor],
        shape: tuple[int, int],
        axis: int | None,
        *,
        shares_a: bool = False,
        sequence_parallel: bool,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.enabled = True
        self._settings, self._projections, self._outputs = settings, list(rows), shape[0]
        self._with_a = self._projections[:1] if shares_a else self._projections
        self._rows = (order := torch.cat(list(rows.values()))).to(device)
        self._has_all_rows_in_order = order.tolist() == list(range(self._outputs))
        # Under sequence parallelism the whole block draws from each rank's own stream already.
        self._has_own_mask = axis == 1 and not sequence_parallel
        for projection, indices in rows.items():
            for letter, sizes, split in (("A", (settings.rank, shape[1]), 1), ("B", (len(indices), settings.rank), 0)):
                if letter == "A" and projection not in self._with_a:
                    continue
                factor = torch.nn.Parameter(torch.zeros(sizes, dtype=dtype, device=device))
                if axis == split:
                    tensor_parallel.set_tensor_model_parallel_attributes(factor, True, split, 1)
                elif axis is not None or sequence_parallel:
                    factor.sum_gradients_across_tp_domain = True  # type: ignore[attr-defined]
                self.register_parameter(f"{projection}_{letter}", factor)

    def forward(self, x: Tensor) -> Factors | None:
        """Must be called: Megatron waits for a sharded optimizer's weights in a forward hook."""
        if not self.enabled:
            return None
        down = [getattr(self, f"{name}_A") for name in self._with_a]
        up = [getattr(self, f"{name}_B") for name in self._projections]
        blocks = joined(up) if len(down) == 1 else torch.block_diag(*up)
        if not self._has_all_rows_in_order:
            blocks = blocks.new_zeros(self._outputs, blocks.size(1)).index_copy_(0, self._rows, blocks)
        dropout = self._settings.dropout if self.training else 0
        kept = self._draw_mask(x, dropout) if dropout else None
        return Factors(joined(down), blocks, kept, self._settings.scale / (1 - dropout))

    def _draw_mask(self, x: Tensor, dropout: float) -> Tensor:
        mask = x.new_empty(*x.shape[:-1], len(self._with_a), x.size(-1), dtype=torch.bool)
        if not self._has_own_mask:
            return mask.bernoulli_(1 - dropout)
        with tensor_parallel.get_cuda_rng_tracker().fork():
            return mask.bernoulli_(1 - dropout)

    def added_to(self, output: Tensor, x: Tensor) -> Tensor:
        """For a linear that is not split."""
        if (factors := self(x)) is None:
            return output
        if factors.kept is not None:  # Such a linear has one projection.
            x = x * factors.kept.squeeze(-2)
        return output + F.linear(F.linear(x, factors.down) * factors.scale, factors.up)
