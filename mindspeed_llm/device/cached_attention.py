"""Attention of one new token a row over a KV cache, in plain PyTorch."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mindspeed_llm.device.attention_rule import AttentionRule


@dataclass
class Columns:
    """What each row sees of a ring of `size` columns, in which a token lies at its position modulo that size.

    Attributes:
        positions: Of each row's new token, which is in the cache already.
        span: No row sees a column from here on.
        is_full: Every row sees all columns before that.
    """

    positions: Tensor
    size: int
    span: int
    is_full: bool = False

    @functools.cached_property
    def hidden(self) -> Tensor:
        return torch.arange(self.span, device=self.positions.device) > self.positions[:, None, None, None]

    @functools.cached_property
    def behind(self) -> Tensor:
        """How far each column's token is before the new one."""
        return (self.positions[:, None, None, None] - torch.arange(self.span, device=self.positions.device)) % self.size


def attend(query: Tensor, keys: Tensor, values: Tensor, columns: Columns, rule: AttentionRule) -> Tensor:
    """Plain products: flash kernels gain little on one query, and some would be built anew for every length."""
    scores = (query * rule.scale) @ keys.mT
    if rule.softcap is not None:
        scores = scores.float().div_(rule.softcap).tanh_().mul_(rule.softcap)
    if rule.slopes is not None:
        scores = scores - rule.slopes.view(keys.size(1), -1, 1) * columns.behind
    if not columns.is_full:
        scores.masked_fill_(columns.hidden, -math.inf)
    if rule.sinks is not None:
        sinks = rule.sinks.view(keys.size(1), -1, 1).expand(len(scores), -1, -1, -1)
        return torch.cat([scores.float(), sinks], 3).softmax(-1)[..., :-1].type_as(values) @ values
    return scores.softmax(-1).type_as(values) @ values
