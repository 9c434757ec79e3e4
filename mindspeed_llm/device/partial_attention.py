"""Attention to a part of the keys, with the log-sum-exp that lets the parts be merged. Portable, for any rule.

Only a tile of queries has its scores at one time. Backward draws the same dropout as forward, given the same random
state.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mindspeed_llm.device.attention_rule import AttentionRule

_FEWEST_QUERIES = 32


def forward(query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule, tile_bytes: int) -> tuple[Tensor, Tensor]:
    output = query.new_empty(*query.shape[:3], value.size(3))
    log_sum = query.new_empty(query.shape[:3], dtype=torch.float32)
    key, value = key.float(), value.float()
    for rows, columns, scores, _ in _tiles(query, key, rule, tile_bytes):
        log_sum[:, :, rows] = total = scores.logsumexp(-1)
        weights = scores.sub_(total.nan_to_num(neginf=0.0)[..., None]).exp_()
        if rule.dropout:
            weights *= _kept(weights, rule.dropout)
        output[:, :, rows] = _by_group(weights, value[:, :, columns])
    return output, log_sum


def backward(
    grad: Tensor, inputs: Sequence[Tensor], output: Tensor, log_sum: Tensor, rule: AttentionRule, tile_bytes: int
) -> Sequence[Tensor]:
    (query, key, value), grad = (tensor.float() for tensor in inputs), grad.float()
    grad_query, grad_key, grad_value = map(torch.zeros_like, (query, key, value))
    along_output, groups = (grad * output).sum(-1, keepdim=True), key.size(1)
    for rows, columns, scores, cap_slope in _tiles(query, key, rule, tile_bytes):
        weights = scores.sub_(log_sum[:, :, rows, None]).exp_()
        kept = _kept(weights, rule.dropout) if rule.dropout else 1.0
        grad_value[:, :, columns] += _folded(weights * kept, groups).mT @ _folded(grad[:, :, rows], groups)
        slopes = _by_group(grad[:, :, rows], value[:, :, columns].mT).mul_(kept).sub_(along_output[:, :, rows])
        slopes.mul_(weights).mul_(rule.scale * cap_slope)
        grad_query[:, :, rows] = _by_group(slopes, key[:, :, columns])
        grad_key[:, :, columns] += _folded(slopes, groups).mT @ _folded(query[:, :, rows], groups)
    return grad_query, grad_key, grad_value


def _tiles(
    query: Tensor, key: Tensor, rule: AttentionRule, tile_bytes: int
) -> Iterator[tuple[slice, slice, Tensor, Tensor | float]]:
    """The queries and keys of each tile, its scores, and the soft cap's slope at each."""
    batch, heads, queries, _ = query.shape
    keys = key.size(2)
    size = max(_FEWEST_QUERIES, tile_bytes // (4 * batch * heads * rule.reach(keys)))
    for rows, columns in rule.tiles(queries, keys, size):
        scores = _by_group(query[:, :, rows].float(), key[:, :, columns].mT).mul_(rule.scale)
        cap_slope: Tensor | float = 1.0
        if rule.softcap is not None:
            cap_slope = 1 - scores.div_(rule.softcap).tanh_().square()
            scores *= rule.softcap
        yield rows, columns, scores.add_(rule.bias(queries, keys, rows, columns, query.device)), cap_slope


def _folded(per_head: Tensor, groups: int) -> Tensor:
    """A group's heads become further rows, so that no key is copied."""
    return per_head.reshape(len(per_head), groups, -1, per_head.size(3))


def _by_group(per_head: Tensor, per_group: Tensor) -> Tensor:
    return (_folded(per_head, per_group.size(1)) @ per_group).view(*per_head.shape[:3], -1)


def _kept(like: Tensor, dropout: float) -> Tensor:
    return torch.empty_like(like).bernoulli_(1 - dropout).div_(1 - dropout)
