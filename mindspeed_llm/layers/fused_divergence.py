"""A student's and a teacher's output projections, and the divergence between their softmaxes, as one operation.

As in `fused_loss`, only one chunk of tokens has logits at a time. With S and T the two softmaxes and
M = beta T + (1 - beta) S, a token's loss is KL(T || S) at beta 0, KL(S || T) at beta 1, and between them
beta KL(T || M) + (1 - beta) KL(S || M).
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import layers as megatron_layers
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_llm import device
from mindspeed_llm.device.autograd import Context
from mindspeed_llm.layers.fused_loss import Gradients, Head, Walk, piece_of
from mindspeed_llm.layers.head_update import NO_UPDATE, OwnRows, Update
from mindspeed_llm.layers.main_grad import main_grad_of, placeholder_grad

_ALIGNMENT = 16  # A matmul over an odd number of rows is several times slower on a GPU.


@dataclass(frozen=True)
class Divergence:
    """Both softmaxes are over the first `entries` of the vocabulary."""

    beta: float
    temperature: float
    entries: int


class Logits(NamedTuple):
    """What they would be made from: [token, width] states that all ranks hold, and this rank's part of a head."""

    states: Tensor
    weight: Tensor
    bias: Tensor | None
    head: Head


def summed(
    student: Logits, teacher: Logits, kind: Divergence, backward_scale: Tensor | None, update: Update = NO_UPDATE
) -> tuple[Tensor, Tensor]:
    """The divergence and the student's entropy, each summed over the tokens. Only the first has a gradient.

    `backward_scale` is a promise that backward will run once, with that gradient for the divergence. The gradients are
    then formed on the way, in four products. Without it, backward computes both models' logits again.
    """
    if len(student.weight) != len(teacher.weight) or len(student.states) != len(teacher.states):
        raise RuntimeError("the student's and the teacher's heads must have the same rows and the same tokens")
    head = replace(student.head, real_rows=max(0, min(len(student.weight), kind.entries - student.head.first_id)))
    scale = backward_scale if torch.is_grad_enabled() else None
    return _Summed.apply(*student[:3], head, teacher, kind, scale, *update)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        teacher: Logits,
        kind: Divergence,
        backward_scale: Tensor | None,
        low: Tensor | None,
        up: Tensor | None,
        values: Tensor | None,
        rows: OwnRows | None,
    ) -> tuple[Tensor, Tensor]:
        walk = _Walk(Logits(states, weight, bias, head), teacher, kind, Update(low, up, values, rows))
        ctx.parameter, ctx.backward_scale, ctx.grads = weight, backward_scale, None
        if backward_scale is None:
            ctx.save_for_backward(states, weight, bias, low, up, values)
            ctx.others = head, teacher, kind, rows
        else:
            ctx.grads = walk.new_gradients(backward_scale, ctx.needs_input_grad, main_grad_of(weight))
        loss, entropy = walk.run(ctx.grads)
        ctx.mark_non_differentiable(entropy)
        return loss, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        buffer, grads, ctx.grads = main_grad_of(ctx.parameter), ctx.grads, None
        if ctx.backward_scale is None:
            (states, weight, bias, low, up, values), (head, teacher, kind, rows) = ctx.saved_tensors, ctx.others
            walk = _Walk(Logits(states, weight, bias, head), teacher, kind, Update(low, up, values, rows))
            walk.run(grads := walk.new_gradients(grad, ctx.needs_input_grad, buffer))
        elif grads is None:
            raise RuntimeError("with a backward_scale, backward can run only once through the divergence")
        else:
            device.current().check((grad == ctx.backward_scale).all(), "the loss's gradient is not its backward_scale")
        grad_weight = grads.weight if buffer is None else placeholder_grad(ctx.parameter)
        return grads.hidden, grad_weight, grads.bias, None, None, None, None, *grads.update


class _Shaping(NamedTuple):
    """From a head's products to its logits at the temperature."""

    multiplier: float
    cap: float | None

    @classmethod
    def of(cls, head: Head, temperature: float) -> "_Shaping":
        head = head.at_temperature(temperature)
        return cls(head.multiplier, head.softcap)


class _Side(NamedTuple):
    """One model's products of a chunk with a part of the vocabulary."""

    products: Tensor
    bias: Tensor | None
    shaping: _Shaping


class _Walk(Walk):
    """Three rounds over a chunk's products: the softmaxes' sums, the divergence, and its gradient."""

    def __init__(self, student: Logits, teacher: Logits, kind: Divergence, update: Update) -> None:
        super().__init__(*student, update)
        self._models, self._kind, rows = (student, teacher), kind, student.head.real_rows
        widest = max(self.longest, student.weight.size(1), teacher.weight.size(1))
        size = math.ceil(rows / self.head.slices) if self.head.slices else self.kernels.piece_bytes // (4 * widest)
        size, aligned = max(_ALIGNMENT, size + -size % _ALIGNMENT), rows - rows % _ALIGNMENT
        edges = sorted({*range(0, aligned, size), aligned, rows})
        self.parts = list(map(slice, edges, edges[1:]))
        group = self.head.group
        self._group = group if group is not None and group.size() > 1 else None

    def run(self, grads: Gradients | None) -> tuple[Tensor, Tensor]:
        # They serve every chunk.
        sizes = [self.longest * (part.stop - part.start) for part in self.parts]
        stores = [[self.hidden.new_empty(size) for _ in self._models] for size in sizes]
        terms = self.hidden.new_zeros(3, len(self.hidden), dtype=torch.float32)
        with self.update.written_into(self.weight):
            for chunk in self.chunks:
                terms[:, chunk] = self._run_chunk(chunk, grads, stores)
        from_teacher, from_student, entropy = terms.sum(1).unbind()
        beta = self._kind.beta
        weights = (1, 0) if beta == 0 else (0, 1) if beta == 1 else (beta, 1 - beta)
        return weights[0] * from_teacher + weights[1] * from_student, entropy.clone()

    def _run_chunk(self, chunk: slice, grads: Gradients | None, stores: list[list[Tensor]]) -> Tensor:
        inputs, fused, beta = (
            [each.states[chunk].to(self.dtype) for each in self._models],
            self.kernels.fused,
            self._kind.beta,
        )
        tokens, sides = len(inputs[0]), []
        # Allocated up front: small tensors that outlive large ones fragment a CPU's heap.
        by_part = inputs[0].new_empty(len(self.parts), 2, tokens, dtype=torch.float32)
        terms = inputs[0].new_zeros(3, tokens, dtype=torch.float32)
        for number, (part, store) in enumerate(zip(self.parts, stores, strict=True)):
            sides.append(self._products(inputs, chunk, part, store))
            by_part[number] = fused(_log_sums)(*sides[-1])
        log_sums = self._over_ranks(by_part.logsumexp(0))[:, :, None]  # A rank without parts has -inf.
        for pair in sides:
            terms += fused(_terms)(*pair, log_sums, beta)
        if self._group is not None:
            dist.all_reduce(terms, group=self._group)
        for part, pair in zip(self.parts, sides, strict=True) if grads else ():
            assert grads is not None
            piece = fused(_gradient)(*pair, log_sums, terms[1, :, None], grads.token_weights, beta, self.dtype)
            self.add_products(piece, inputs[0], chunk, part, grads)
        return terms

    def _products(self, inputs: list[Tensor], chunk: slice, part: slice, store: list[Tensor]) -> tuple[_Side, _Side]:
        student, teacher = (
            _Side(
                self.kernels.matmul(x, model.weight[part].t(), out=piece_of(room, part, len(x))),
                None if model.bias is None else model.bias[part],
                _Shaping.of(model.head, self._kind.temperature),
            )
            for model, x, room in zip(self._models, inputs, store, strict=True)
        )
        if self.update.low is not None and self.update.up is not None:
            self.kernels.add_matmul(student.products, self.update.low[chunk], self.update.up[part].t())
        return student, teacher

    def _over_ranks(self, log_sums: Tensor) -> Tensor:
        if self._group is None:
            return log_sums
        gathered = log_sums.new_empty(2 * self._group.size(), log_sums.size(1))
        megatron_layers.dist_all_gather_func(gathered, log_sums, group=self._group)
        return gathered.unflatten(0, (-1, 2)).logsumexp(0)


def _logits(side: _Side) -> Tensor:
    logits, (multiplier, cap) = side.products.float(), side.shaping
    if side.bias is not None:
        logits = logits + side.bias
    if cap:
        return torch.tanh(logits * (multiplier / cap)) * cap
    return logits if multiplier == 1 else logits * multiplier


def _log_sums(student: _Side, teacher: _Side) -> Tensor:
    return torch.stack([_logits(student).logsumexp(1), _logits(teacher).logsumexp(1)])


def _log_mixture(log_s: Tensor, log_t: Tensor, beta: float) -> Tensor:
    if beta in (0, 1):
        return log_t if beta else log_s
    return torch.logaddexp(log_s + math.log1p(-beta), log_t + math.log(beta))


def _terms(student: _Side, teacher: _Side, log_sums: Tensor, beta: float) -> Tensor:
    """This part's share of each token's KL(T || M), KL(S || M) and entropy of S."""
    log_s, log_t = _logits(student) - log_sums[0], _logits(teacher) - log_sums[1]
    log_m, s = _log_mixture(log_s, log_t, beta), log_s.exp()
    entropy = -(s * log_s).sum(1)
    from_teacher = torch.zeros_like(entropy) if beta == 1 else (log_t.exp() * (log_t - log_m)).sum(1)
    from_student = torch.zeros_like(entropy) if beta == 0 else (s * (log_s - log_m)).sum(1)
    return torch.stack([from_teacher, from_student, entropy])


def _gradient(
    student: _Side,
    teacher: _Side,
    log_sums: Tensor,
    from_student: Tensor,
    scale: Tensor,
    beta: float,
    dtype: torch.dtype,
) -> Tensor:
    """Of the student's products. It is scaled in fp32, since it would underflow in fp16."""
    logits, (multiplier, cap) = _logits(student), student.shaping
    log_s, log_t = logits - log_sums[0], _logits(teacher) - log_sums[1]
    if beta == 0:
        slope = log_s.exp() - log_t.exp()
    else:
        slope = log_s.exp() * (log_s - _log_mixture(log_s, log_t, beta) - from_student)
    if cap:
        slope = slope * (1 - (logits / cap).square())
    return (slope * (scale * (multiplier * (1 if beta == 1 else 1 - beta)))).to(dtype)
