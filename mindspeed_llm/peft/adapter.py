"""The low-rank factors of one linear: an A and a B for each Hugging Face projection in it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer.module import mark_keep_in_fp32
from torch import Tensor

from mindspeed_llm.peft.settings import AdapterSettings, place_of


def joined(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """`torch.cat`, which would copy even one."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), axis)


class Slots(NamedTuple):
    """Where the rows of the projections' Bs lie in one block matrix, seen as [outputs * As, rank].

    Attributes:
        sources: For each row of that, its row of the Bs end to end. One past their last stands for zeros.
        places: The other way round.
    """

    sources: Tensor
    places: Tensor
    zeros: Tensor


class Magnitudes(NamedTuple):
    """DoRA's length of each row, a vector for each projection.

    Attributes:
        places: The linear's row for each of their entries, end to end. None if those are its rows in order.
        rows: For each A, the linear's rows that it serves.
        squares: Of each row of this rank's frozen weight, summed.
    """

    parameters: list[Tensor]
    places: Tensor | None
    rows: list[Tensor]
    squares: Tensor
    dropout: float


class Factors(NamedTuple):
    """The update is `scale * x @ down.T @ up.T`, with the two `matrices`.

    Attributes:
        parameters: The As, of which there are `downs`, and then the Bs.
        slots: None if there is one of each, and B's rows are the linear's.
        kept: With dropout, which of x's elements each projection sees: [..., projection, width].
        weights: If the projections differ in rank or scale, what each B is multiplied by. Zeros pad the lower ranks.
    """

    parameters: list[Tensor]
    downs: int
    slots: Slots | None
    kept: Tensor | None
    scale: float
    weights: list[float] | None = None
    magnitudes: Magnitudes | None = None

    def matrices(self) -> tuple[Tensor, Tensor]:
        if self.slots is None:
            return self.parameters[0], self.parameters[1]
        downs, ups, rank = self.parameters[: self.downs], self.parameters[self.downs :], self.slots.zeros.size(1)
        if self.weights is not None:
            downs = [F.pad(each, (0, 0, 0, rank - len(each))) for each in downs]
            ups = [F.pad(each * by, (0, rank - each.size(1))) for each, by in zip(ups, self.weights, strict=True)]
        down, rows = joined(downs), torch.cat([*ups, self.slots.zeros])
        return down, rows.index_select(0, self.slots.sources).view(-1, down.size(0))

    def split(self, down: Tensor, up: Tensor) -> list[Tensor]:
        """From gradients of the `matrices`, those of the `parameters`."""
        if self.slots is None:
            return [down, up]
        rows = up.view(-1, down.size(0) // self.downs).index_select(0, self.slots.places)
        grads = [
            *down.chunk(self.downs),
            *rows.split_with_sizes([each.size(0) for each in self.parameters[self.downs :]]),
        ]
        if self.weights is None:
            return grads
        padded = zip(grads, self.parameters, [1.0] * self.downs + self.weights, strict=True)
        return [grad[: own.size(0), : own.size(1)] * by for grad, own, by in padded]


class Adapter(torch.nn.Module):
    """The factor on the linear's split side is split with it. Each rank holds a part of the other's gradient.

    Args:
        rows: For each adapted projection, its rows in this rank's shard of the weight.
        shape: That shard's.
        axis: The axis along which the weight is split, if any.
        shares_a: The projections are one module to PEFT, so the first one's A serves all.
        name: The linear's, in the whole model.
    """

    squares: Tensor  # For DoRA, set once the frozen weight is loaded.

    def __init__(
        self,
        settings: AdapterSettings,
        rows: Mapping[str, Tensor],
        shape: tuple[int, int],
        axis: int | None,
        *,
        shares_a: bool = False,
        name: str = "",
        sequence_parallel: bool,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.enabled = True
        self._settings, self._with_a = settings, list(rows)[:1] if shares_a else list(rows)
        self._names = [*(f"{name}_A" for name in self._with_a), *(f"{name}_B" for name in rows)]
        sizes = [settings.size_at(place_of(name, projection)) for projection in rows]
        self._scale, widest = sizes[0].scale, max(size.rank for size in sizes)
        self._weights = [size.scale / self._scale for size in sizes] if len(set(sizes)) > 1 else None
        self._slots = _slots_of(list(rows.values()), shape[0], len(self._with_a), widest, dtype, device)
        # Under sequence parallelism the whole block draws from each rank's own stream already.
        self._has_own_mask = axis == 1 and not sequence_parallel

        def add(name: str, zeros: Tensor, split: int) -> None:
            factor = torch.nn.Parameter(zeros)
            if axis == split:
                tensor_parallel.set_tensor_model_parallel_attributes(factor, True, split, 1)
            elif axis is not None or sequence_parallel:
                factor.sum_gradients_across_tp_domain = True  # type: ignore[attr-defined]
            self.register_parameter(name, factor)

        for (projection, indices), (rank, _) in zip(rows.items(), sizes, strict=True):
            if projection in self._with_a:
                add(f"{projection}_A", torch.zeros(rank, shape[1], dtype=dtype, device=device), 1)
            add(f"{projection}_B", torch.zeros(len(indices), rank, dtype=dtype, device=device), 0)
        self._magnitudes = [f"{projection}_magnitude" for projection in rows] if settings.dora else []
        for magnitude, indices in zip(self._magnitudes, rows.values(), strict=False):
            add(magnitude, torch.zeros(len(indices), device=device), 0)
            # In bf16, rounding alone would rescale each row by up to 0.4%.
            mark_keep_in_fp32(self.get_parameter(magnitude))
        if settings.dora:
            places = torch.cat(list(rows.values()))
            self._places = None if places.equal(torch.arange(shape[0])) else places.to(device)
            self._rows = [each.to(device) for each in ([places] if shares_a else rows.values())]

    def forward(self, x: Tensor) -> Factors | None:
        """Must be called: Megatron waits for a sharded optimizer's weights in a forward hook."""
        if not self.enabled:
            return None
        dropout = self._settings.dropout if self.training else 0
        kept = self._draw_mask(x, dropout) if dropout else None
        parameters, magnitudes = cast(list[Tensor], [self._parameters[name] for name in self._names]), None
        if self._magnitudes:
            lengths = cast(list[Tensor], [self._parameters[name] for name in self._magnitudes])
            magnitudes = Magnitudes(lengths, self._places, self._rows, self.squares, dropout)
        scale = self._scale / (1 - dropout)
        return Factors(parameters, len(self._with_a), self._slots, kept, scale, self._weights, magnitudes)

    def _draw_mask(self, x: Tensor, dropout: float) -> Tensor:
        mask = x.new_empty(*x.shape[:-1], len(self._with_a), x.size(-1), dtype=torch.bool)
        if not self._has_own_mask:
            return mask.bernoulli_(1 - dropout)
        with tensor_parallel.get_cuda_rng_tracker().fork():
            return mask.bernoulli_(1 - dropout)


def _slots_of(
    rows: Sequence[Tensor], outputs: int, downs: int, rank: int, dtype: torch.dtype, device: torch.device
) -> Slots | None:
    places = torch.cat([indices * downs + number % downs for number, indices in enumerate(rows)])
    if len(rows) == 1 and places.equal(torch.arange(outputs)):
        return None
    sources = torch.full((outputs * downs,), len(places)).index_copy_(0, places, torch.arange(len(places)))
    return Slots(sources.int().to(device), places.int().to(device), torch.zeros(1, rank, dtype=dtype, device=device))
