"""Attention for a block of queries at a time, for what a device's flash kernel cannot compute.

Only one block's scores exist at once: backward computes each again. Keys outside a block's window are never touched.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_llm.device.attention_rule import AttentionRule

_FEWEST_QUERIES, _MOST_QUERIES = 64, 512


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rule: AttentionRule,
    dtype: torch.dtype,
    block_bytes: int,
    set_rng_state: Callable[[Tensor], None],
) -> Tensor:
    """Over [batch, heads, sequence, width] tensors, with the products in `dtype`."""
    batch, heads, queries, _ = query.shape
    reach = key.size(2) if rule.window is None else min(key.size(2), rule.window + 1)
    size = min(max(block_bytes // max(1, 4 * batch * heads * reach), _FEWEST_QUERIES), _MOST_QUERIES)
    return _InBlocks.apply(query, key, value, _Plan(rule, queries, key.size(2), size, dtype, set_rng_state))


@dataclass(frozen=True)
class _Plan:
    rule: AttentionRule
    queries: int
    keys: int
    size: int
    dtype: torch.dtype
    set_rng_state: Callable[[Tensor], None]

    def blocks(self) -> Iterator[tuple[slice, slice, slice]]:
        """What each block takes of the queries, the keys and the values."""
        earlier, window = self.keys - self.queries, self.rule.window
        for start in range(0, self.queries, self.size):
            stop = min(start + self.size, self.queries)
            first = 0 if window is None else max(0, earlier + start - window)
            seen = slice(first, earlier + stop if self.rule.causal else self.keys)
            yield slice(start, stop), seen, seen

    def bias(self, rows: slice, columns: slice, where: torch.device) -> Tensor:
        """What is added to a block's scores, in fp32."""
        rule = self.rule
        positions = torch.arange(rows.start, rows.stop, device=where) + (self.keys - self.queries)
        ahead = torch.arange(columns.start, columns.stop, device=where) - positions[:, None]
        hidden = ahead > (0 if rule.causal else self.keys)
        if rule.window is not None:
            hidden |= ahead < -rule.window
        if rule.visible is not None:
            hidden = hidden | ~rule.visible[..., rows, columns]
        bias = torch.zeros((), device=where) if rule.slopes is None else rule.slopes[None, :, None, None] * ahead
        return torch.where(hidden, -math.inf, bias)

    def compute(self, spans: tuple[slice, ...], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rule, bias = self.rule, self.bias(spans[0], spans[1], query.device)
        if rule.softcap is None and not rule.dropout:
            grouped = query.size(1) != key.size(1)
            return F.scaled_dot_product_attention(
                query, key, value, bias.to(query.dtype), scale=rule.scale, enable_gqa=grouped
            )
        # A group's heads are folded into its rows, so that no key is copied.
        batch, heads, rows, _ = query.shape
        scores = (query.reshape(batch, key.size(1), -1, query.size(3)) @ key.mT).view(batch, heads, rows, -1).float()
        if rule.softcap is None:
            scores = bias.add(scores, alpha=rule.scale)
        else:
            scores = bias.add(torch.tanh(scores * (rule.scale / rule.softcap)), alpha=rule.softcap)
        weights = scores.softmax(-1).to(value.dtype)
        if rule.dropout:
            weights = weights * torch.empty_like(weights).bernoulli_(1 - rule.dropout)
        output = (weights.reshape(batch, key.size(1), -1, key.size(2)) @ value).view(batch, heads, rows, -1)
        return output / (1 - rule.dropout) if rule.dropout else output


class _InBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: _Plan) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.plan, ctx.rng_state = plan, torch.cuda.get_rng_state() if plan.rule.dropout else None
        inputs = [tensor.to(plan.dtype) for tensor in (query, key, value)]
        output = value.new_empty(*query.shape[:3], value.size(3))
        for spans in plan.blocks():
            output[:, :, spans[0]] = plan.compute(spans, *_parts(inputs, spans))
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan = ctx.plan
        inputs = [tensor.to(plan.dtype) for tensor in ctx.saved_tensors]
        totals = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in inputs]
        if ctx.rng_state is not None:  # The blocks draw their dropout again, in the same order.
            later_state = torch.cuda.get_rng_state()
            plan.set_rng_state(ctx.rng_state)
        for spans in plan.blocks():
            parts = [part.detach().requires_grad_() for part in _parts(inputs, spans)]
            with torch.enable_grad():
                output = plan.compute(spans, *parts)
            grads = torch.autograd.grad(output, parts, grad[:, :, spans[0]].to(plan.dtype))
            for total, part in zip(_parts(totals, spans), grads, strict=True):
                total += part
        if ctx.rng_state is not None:
            plan.set_rng_state(later_state)
        return *(total.to(grad.dtype) for total in totals), None


def _parts(tensors: list[Tensor], spans: tuple[slice, ...]) -> list[Tensor]:
    return [tensor[:, :, span] for tensor, span in zip(tensors, spans, strict=True)]
