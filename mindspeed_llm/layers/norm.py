"""RMSNorm through the device's kernel, and what every replicated parameter needs under sequence parallelism."""

from typing import Any

import torch
from torch import Tensor

from mindspeed_llm import device


def sum_gradients_over_tensor_ranks(module: torch.nn.Module, sequence_parallel: bool) -> None:
    """Under sequence parallelism each rank sees only its slice of the tokens; this mark has Megatron add them up."""
    for parameter in module.parameters():
        parameter.sequence_parallel = sequence_parallel  # type: ignore[attr-defined]


class RMSNorm(torch.nn.Module):
    returns_residual = False

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.ones(hidden_size))
        self.weight.is_rmsnorm_weight = True  # type: ignore[attr-defined]
        sum_gradients_over_tensor_ranks(self, config.sequence_parallel)

    def forward(self, x: Tensor) -> Tensor:
        return device.current().rms_norm(x, self.weight, self.eps)
