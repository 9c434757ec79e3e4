"""Attention for a block of queries at a time, for what a device's flash kernel cannot compute.

Only one block's scores exist at once: backward computes each again. Keys outside a block's window are never touched.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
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
    drawing_again: Callable[[Tensor | None], AbstractContextManager[None]],
) -> Tensor:
    """Over [batch, heads, sequence, width] tensors, with the products in `dtype`."""
    batch, heads, queries, _ = query.shape
    size = min(max(block_bytes // max(1, 4 * batch * heads * rule.reach(key.size(2))), _FEWEST_QUERIES), _MOST_QUERIES)
    return _InBlocks.apply(query, key, value, _Plan(rule, queries, key.size(2), size, dtype, drawing_again))


@dataclass(frozen=True)
class _Plan:
    rule: AttentionRule
    queries: int
    keys: int
    size: int
    dtype: torch.dtype
    drawing_again: Callable[[Tensor | None], AbstractContextManager[None]]

    def blocks(self) -> Iterator[tuple[slice, slice, slice]]:
        """What each block takes of the queries, the keys and the values."""
        return ((rows, seen, seen) for rows, seen in self.rule.tiles(self.queries, self.keys, self.size))

    def compute(self, spans: tuple[slice, ...], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rule, bias = self.rule, self.rule.bias(self.queries, self.keys, spans[0], spans[1], query.device)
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
        with plan.drawing_again(ctx.rng_state):
            for spans in plan.blocks():
                parts = [part.detach().requires_grad_() for part in _parts(inputs, spans)]
                with torch.enable_grad():
                    output = plan.compute(spans, *parts)
                grads = torch.autograd.grad(output, parts, grad[:, :, spans[0]].to(plan.dtype))
                for total, part in zip(_parts(totals, spans), grads, strict=True):
                    total += part
        return *(total.to(grad.dtype) for total in totals), None


def _parts(tensors: list[Tensor], spans: tuple[slice, ...]) -> list[Tensor]:
    return [tensor[:, :, span] for tensor, span in zip(tensors, spans, strict=True)]
