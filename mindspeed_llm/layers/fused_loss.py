"""The output projection and the cross-entropy as one operation, over a vocabulary split between ranks.

Tokens go through in chunks and the vocabulary in slices, so only one chunk's logits exist at a time.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from megatron.core.tensor_parallel import layers as megatron_layers
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_llm import device
from mindspeed_llm.layers.head_update import NO_UPDATE, OwnRows, Update
from mindspeed_llm.layers.main_grad import main_grad_of, placeholder_grad
from mindspeed_llm.layers.parallel_linear import even_slices

# Each chunk rounds a 16-bit weight gradient once. Past this many, it is summed in fp32 at the price of a buffer.
_MAX_ROUNDINGS = 12


@dataclass(frozen=True, kw_only=True)
class Head:
    """One rank's part of the output layer, apart from its tensors."""

    group: Any
    first_id: int
    real_rows: int  # The rows after these are padding, and take no part.
    multiplier: float
    softcap: float | None
    slices: int | None
    memory_bytes: int

    def at_temperature(self, temperature: float) -> Self:
        """The head whose logits are this one's divided by it."""
        softcap = self.softcap and self.softcap / temperature
        return replace(self, multiplier=self.multiplier / temperature, softcap=softcap)


@dataclass
class Gradients:
    """Where the gradients of a weighted sum of the losses are added. None for those that nobody wants."""

    token_weights: Tensor
    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    update: Update


def token_losses(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, head: Head, update: Update = NO_UPDATE
) -> Tensor:
    """The loss of each row of `hidden`. Backward computes the logits again: four products in all."""
    return _TokenLosses.apply(hidden, weight, bias, labels, head, *update)


@torch.no_grad()
def token_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, head: Head, update: Update = NO_UPDATE
) -> tuple[Tensor, Tensor]:
    """The losses, and whether no other logit is above the label's."""
    computation = _Pass(hidden, weight, bias, head, update)
    computation.is_best = labels.new_empty(len(labels), dtype=torch.bool)
    return computation.run(labels, None), computation.is_best


def weighted_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    token_weights: Tensor,
    head: Head,
    backward_scale: Tensor | None,
    update: Update = NO_UPDATE,
) -> Tensor:
    """The weighted sum of the losses, with the gradients formed on the way: three products in all.

    `backward_scale` is a promise that backward will run once, with that gradient for the result. The weight's
    gradient then goes straight into its `main_grad`.
    """
    differentiable = any(tensor is not None and tensor.requires_grad for tensor in (hidden, weight, bias, *update[:3]))
    # Until the loss scale is known, fp16 gradients would underflow.
    needs_scale = hidden.dtype == torch.float16 and backward_scale is None
    if needs_scale or token_weights.requires_grad or not (differentiable and torch.is_grad_enabled()):
        return (token_losses(hidden, weight, bias, labels, head, update) * token_weights).sum()
    return _WeightedLoss.apply(hidden, weight, bias, labels, token_weights, head, backward_scale, *update)


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        head: Head,
        low: Tensor | None,
        up: Tensor | None,
        values: Tensor | None,
        rows: OwnRows | None,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, labels, low, up, values)
        ctx.head, ctx.parameter, ctx.rows = head, weight, rows
        return _Pass(hidden, weight, bias, head, Update(low, up, values, rows)).run(labels, None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, low, up, values = ctx.saved_tensors
        buffer = main_grad_of(ctx.parameter)
        computation = _Pass(hidden, weight, bias, ctx.head, Update(low, up, values, ctx.rows))
        grads = computation.new_gradients(grad, ctx.needs_input_grad, buffer)
        computation.run(labels, grads)
        grad_weight = grads.weight if buffer is None else placeholder_grad(ctx.parameter)
        return grads.hidden, grad_weight, grads.bias, None, None, *grads.update[:3], None


class _WeightedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        token_weights: Tensor,
        head: Head,
        backward_scale: Tensor | None,
        low: Tensor | None,
        up: Tensor | None,
        values: Tensor | None,
        rows: OwnRows | None,
    ) -> Tensor:
        buffer = None if backward_scale is None else main_grad_of(weight)
        scaled_weights = token_weights if backward_scale is None else token_weights * backward_scale
        computation = _Pass(hidden, weight, bias, head, Update(low, up, values, rows))
        ctx.grads = computation.new_gradients(scaled_weights, ctx.needs_input_grad, buffer)
        ctx.backward_scale, ctx.parameter, ctx.in_main_grad = backward_scale, weight, buffer is not None
        return (computation.run(labels, ctx.grads) * token_weights).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        if grads is None:
            raise RuntimeError("backward can run only once through the weighted loss; use the per-token losses")
        if ctx.backward_scale is None:
            for tensor in (grads.hidden, grads.weight, grads.bias, *grads.update):
                if tensor is not None:
                    tensor.mul_(grad)
        else:
            device.current().check((grad == ctx.backward_scale).all(), "the loss's gradient is not its backward_scale")
        grad_weight = placeholder_grad(ctx.parameter) if ctx.in_main_grad else grads.weight
        return grads.hidden, grad_weight, grads.bias, None, None, None, None, *grads.update


class Walk:
    """Over all tokens, in `chunks`, and this rank's vocabulary, in `parts`."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head, update: Update) -> None:
        self.hidden, self.weight, self.bias, self.head, self.update = hidden, weight, bias, head, update
        self.kernels = device.current()
        self.dtype = self.kernels.product_dtype(hidden.dtype)
        # From the padded size, which all ranks share: they meet once per chunk.
        tokens_that_fit = max(1, head.memory_bytes // (weight.size(0) * hidden.itemsize))
        self.chunks = even_slices(len(hidden), math.ceil(len(hidden) / tokens_that_fit))
        self.longest = math.ceil(len(hidden) / max(1, len(self.chunks)))
        piece_rows = max(1, self.kernels.piece_bytes // (4 * max(self.longest, weight.size(1))))
        self.parts = even_slices(head.real_rows, head.slices or math.ceil(head.real_rows / piece_rows))
        if self.kernels.fuses_loss_steps and not head.slices:
            # One product for nearly all, since an odd number of rows would make it several times slower.
            edges = sorted({0, head.real_rows - head.real_rows % 16, head.real_rows})
            self.parts = list(itertools.starmap(slice, itertools.pairwise(edges)))

    def new_gradients(self, token_weights: Tensor, wanted: tuple[bool, ...], main_grad: Tensor | None) -> Gradients:
        def zeros(like: Tensor | None, is_wanted: bool, dtype: torch.dtype = torch.float32) -> Tensor | None:
            return torch.zeros_like(like, dtype=dtype) if like is not None and is_wanted else None

        dtype = self.weight.dtype if len(self.chunks) <= _MAX_ROUNDINGS else torch.float32
        weight = zeros(self.weight, wanted[1], dtype) if main_grad is None else main_grad
        low, up, values = map(zeros, self.update[:3], wanted[-4:])  # Those are the functions' last arguments.
        update = Update(low, up, values)
        return Gradients(
            token_weights.float(), zeros(self.hidden, wanted[0]), weight, zeros(self.bias, wanted[2]), update
        )

    def add_products(self, piece: Tensor, x: Tensor, chunk: slice, part: slice, grads: Gradients) -> None:
        """`piece` is the gradient of one chunk's products with one part of the vocabulary."""
        if grads.hidden is not None:
            self.kernels.add_matmul(grads.hidden[chunk], piece, self.weight[part])
        if grads.weight is not None:
            self.kernels.add_matmul(grads.weight[part], piece.t(), x)
        if grads.bias is not None:
            grads.bias[part] += piece.sum(0, dtype=torch.float32)
        low, up, _, rows = self.update
        if grads.update.low is not None and up is not None:
            self.kernels.add_matmul(grads.update.low[chunk], piece, up[part])
        if grads.update.up is not None and low is not None:
            self.kernels.add_matmul(grads.update.up[part], piece.t(), low[chunk])
        values = grads.update.values
        if values is not None and rows is not None and (own := rows.within(part)).stop > own.start:
            self.kernels.add_matmul(values[own], piece.index_select(1, rows.places[own] - part.start).t(), x)


class _Pass(Walk):
    """The cross-entropy."""

    columns: Tensor
    is_best: Tensor | None = None

    def run(self, labels: Tensor, grads: Gradients | None) -> Tensor:
        self.columns = labels - self.head.first_id
        losses = self.hidden.new_empty(len(self.hidden), dtype=torch.float32)
        # It serves every chunk. In one block, a CPU would map it afresh at each step, and fault on every page.
        sizes = (self.longest * (part.stop - part.start) for part in self.parts)
        store = [self.hidden.new_empty(size) for size in sizes] if grads else None
        with self.update.written_into(self.weight):
            for chunk in self.chunks:
                losses[chunk] = self._run_chunk(chunk, grads, store)
        return losses

    def _run_chunk(self, chunk: slice, grads: Gradients | None, store: list[Tensor] | None) -> Tensor:
        x, columns, cap = self.hidden[chunk].to(self.dtype), self.columns[chunk], self.head.softcap
        tokens, exponentiate = len(x), self.kernels.loss_steps.exponentiate
        # Allocated up front: small tensors that outlive large ones fragment a CPU's heap.
        peaks, sums = x.new_empty(2, len(self.parts), tokens, 1, dtype=torch.float32)
        target = x.new_zeros(tokens, dtype=torch.float32)
        for number, part in enumerate(self.parts):
            index, inside = _locate(columns, part)
            bias = None if self.bias is None else self.bias[part]
            piece = None if store is None else piece_of(store[number], part, tokens)
            products = self.kernels.matmul(
                x, self.weight[part].t(), out=piece if self.kernels.fuses_loss_steps else None
            )
            if self.update.low is not None and self.update.up is not None:
                self.kernels.add_matmul(products, self.update.low[chunk], self.update.up[part].t())
            peaks[number], sums[number], picked = exponentiate(products, bias, index, piece, self.head.multiplier, cap)
            target = torch.where(inside, picked, target)
        # A rank that holds padding only has no parts, and gets -inf.
        log_sum, target = self._over_ranks(sums.log_().add_(peaks).logsumexp(0).squeeze(1), target)
        if self.is_best is not None:
            beaten = (peaks[:, :, 0] > target).sum(0)
            if self.head.group is not None and self.head.group.size() > 1:
                torch.distributed.all_reduce(beaten, group=self.head.group)
            self.is_best[chunk] = beaten == 0
        if grads is not None and store is not None:
            self._add_gradients(x, chunk, store, peaks, log_sum, target, grads)
        return log_sum - target

    def _over_ranks(self, log_sum: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        group = self.head.group
        if group is None or group.size() == 1:
            return log_sum, target
        gathered = log_sum.new_empty(2 * group.size(), len(log_sum))
        megatron_layers.dist_all_gather_func(gathered, torch.stack([log_sum, target]), group=group)
        return gathered[0::2].logsumexp(0), gathered[1::2].sum(0)

    def _add_gradients(
        self,
        x: Tensor,
        chunk: slice,
        store: list[Tensor],
        peaks: Tensor,
        log_sum: Tensor,
        target: Tensor,
        grads: Gradients,
    ) -> None:
        scale = grads.token_weights[chunk] * self.head.multiplier
        # The label's entry is its probability minus one. In 16 bits that would cancel, so it is formed here.
        at_label = torch.expm1(target - log_sum) * scale
        if cap := self.head.softcap:
            at_label *= 1 - (target / cap).square()
        factors = peaks.sub_(log_sum[:, None]).exp_().mul_(scale[:, None])
        for number, part in enumerate(self.parts):
            index, inside = _locate(self.columns[chunk], part)
            piece = piece_of(store[number], part, len(x)).to(self.dtype)
            self.kernels.loss_steps.to_gradient(piece, factors[number], index, inside, at_label)
            self.add_products(piece, x, chunk, part, grads)


def piece_of(room: Tensor, part: slice, tokens: int) -> Tensor:
    return room[: tokens * (part.stop - part.start)].view(tokens, -1)


def _locate(columns: Tensor, part: slice) -> tuple[Tensor, Tensor]:
    """Each label's column within a slice, clamped, and whether it really lies there."""
    offsets = columns - part.start
    index = offsets.clamp(0, part.stop - part.start - 1)
    return index[:, None], index == offsets
