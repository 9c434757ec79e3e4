"""A norm or a multiplier between a block's output and the residual stream."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from torch import Tensor

from mindspeed_llm.config import Traits
from mindspeed_llm.layers.norm import RMSNorm


class ResidualBranch(torch.nn.Module):
    """Takes the place of Megatron's `get_bias_dropout_add` in a layer spec."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        traits = Traits.of(config)
        self.multiplier = traits.residual_multiplier
        self.norm = RMSNorm(config, config.hidden_size, config.layernorm_epsilon) if traits.post_norm else None

    def forward(self, training: bool, fused: bool) -> Callable[..., Tensor]:
        return functools.partial(self._add, get_bias_dropout_add(training, fused))

    def shaped(self, output: Tensor) -> Tensor:
        if self.norm is not None:
            output = self.norm(output)
        return output if self.multiplier == 1 else output * self.multiplier

    def _add(self, add: Any, block: tuple[Tensor, Tensor | None], residual: Tensor, dropout: float) -> Tensor:
        output, bias = block
        return add((self.shaped(output if bias is None else output + bias), None), residual, dropout)
