"""A SwiGLU block with adapters as one autograd function, which keeps neither its input nor its activation."""

import torch
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.device.autograd import Context, first_order
from mindspeed_llm.layers import rebuilding
from mindspeed_llm.layers.mlp import SwiGLUMLP
from mindspeed_llm.peft.matmul import NOTHING_SAVED, AdaptedMatmul


class AdaptedSwiGLUMLP(SwiGLUMLP):
    def forward(
        self, hidden_states: Tensor, per_token_scale: Tensor | None = None, **kwargs: object
    ) -> tuple[Tensor, Tensor | None]:
        first, second = self.linear_fc1, self.linear_fc2
        is_plain = not (self.config.adapter.dora or (self.training and self.config.adapter.dropout))
        if per_token_scale is not None or not is_plain or first.explicit_expert_comm or first.bias is not None:
            return super().forward(hidden_states, per_token_scale, **kwargs)
        matmuls = first.matmul(hidden_states), second.matmul(hidden_states)
        tracked = *matmuls[0].tracked(), *matmuls[1].tracked()
        return second.reduced(_AdaptedMLP.apply(hidden_states, *matmuls, *tracked)), second.bias


class _AdaptedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, first: AdaptedMatmul, second: AdaptedMatmul, *tracked: Tensor) -> Tensor:
        source, ctx.rebuild = rebuilding.what_to_keep(x)
        gate_and_up, saved_first = first.forward(x)
        output, saved_second = second.forward(device.current().swiglu(gate_and_up))
        ctx.matmuls = first, second
        ctx.save_for_backward(source if first.factors else None, gate_and_up, *saved_first, *saved_second)
        return output

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (first, second), (x, gate_and_up, *saved), count = ctx.matmuls, ctx.saved_tensors, len(NOTHING_SAVED)
        grad_activation, finish_second = second.start_backward(grad, saved[count:], wants_input=True)
        grad_both, activation = device.current().swiglu_backward(gate_and_up, grad_activation())
        del grad_activation
        second_grads = finish_second(activation)
        del activation
        # Each collective starts before the matmul that hides it.
        gathered = None if x is None else first.exchange.start_gathering(ctx.rebuild(x) if ctx.rebuild else x)
        reduced, finish_first = first.start_backward(grad_both, saved[:count], wants_input=ctx.needs_input_grad[0])
        first_grads = finish_first(gathered()) if gathered else ()
        return reduced and reduced(), None, None, *first_grads, *second_grads
