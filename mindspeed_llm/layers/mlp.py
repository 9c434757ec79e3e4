"""The SwiGLU feed-forward block, without keeping its activation for backward."""

from typing import Any

import torch.nn.functional as F
from megatron.core.transformer.mlp import MLP
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.layers import rebuilding


def is_plain_swiglu(config: Any) -> bool:
    variations = (
        config.activation_func_clamp_value,
        config.activation_func_tanh_clamp_scale,
        config.glu_linear_offset or None,
    )
    return config.gated_linear_unit and config.activation_func is F.silu and variations == (None, None, None)


class SwiGLUMLP(MLP):
    def forward(self, hidden_states: Tensor, per_token_scale: Tensor | None = None, **kwargs: Any) -> Any:
        if per_token_scale is not None:
            return super().forward(hidden_states, per_token_scale, **kwargs)
        gate_and_up, bias = self.linear_fc1(hidden_states)
        if bias is not None:
            gate_and_up = gate_and_up + bias
        swiglu = device.current().swiglu
        activation = swiglu(gate_and_up)
        rebuilding.mark(activation, gate_and_up, swiglu)
        return self.linear_fc2(activation)
