"""RMSNorm through the device's kernel, and what every replicated parameter needs under sequence parallelism."""

from typing import Any

import torch
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.layers import rebuilding
from mindspeed_llm.layers.main_grad import main_grad_of


def sum_gradients_over_tensor_ranks(module: torch.nn.Module, sequence_parallel: bool) -> None:
    """Under sequence parallelism each rank sees only its slice of the tokens; this mark has Megatron add them up."""
    for parameter in module.parameters():
        parameter.sequence_parallel = sequence_parallel  # type: ignore[attr-defined]


class RMSNorm(torch.nn.Module):
    returns_residual = False

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.is_zero_centered = getattr(config, "layernorm_zero_centered_gamma", False)
        self.weight = torch.nn.Parameter(torch.full((hidden_size,), 0.0 if self.is_zero_centered else 1.0))
        self.weight.is_rmsnorm_weight = True  # type: ignore[attr-defined]
        sum_gradients_over_tensor_ranks(self, config.sequence_parallel)

    def forward(self, x: Tensor) -> Tensor:
        output = self._normalized(x)
        if main_grad_of(self.weight) is not None or not self.weight.requires_grad:  # FSDP may free it before backward.
            rebuilding.mark(output, x, self._normalized)
        return output

    def _normalized(self, x: Tensor) -> Tensor:
        # In 16 bits, adding the 1 would round away most of a small weight.
        gain = self.weight.float() + 1 if self.is_zero_centered else self.weight
        return device.current().rms_norm(x, gain, self.eps)
