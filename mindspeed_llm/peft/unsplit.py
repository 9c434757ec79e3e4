"""An adapter on a linear that tensor parallelism does not split, as a forward hook."""

import torch.nn.functional as F
from torch import Tensor

from mindspeed_llm.layers import nf4
from mindspeed_llm.layers.linear_no_tp import LinearNoTP
from mindspeed_llm.peft import dora


def dense_weight(linear: LinearNoTP) -> Tensor:
    return nf4.dequantize(linear.weight) if linear.is_quantized else linear.weight.detach()


def add_update(linear: LinearNoTP, inputs: tuple[Tensor], result: tuple[Tensor, None]) -> tuple[Tensor, None]:
    (x,), (output, _) = inputs, result
    if (factors := linear.get_submodule("adapter")(x)) is None:
        return result
    seen = x if factors.kept is None else x * factors.kept.squeeze(-2)  # Such a linear has one projection.
    down, up = factors.matrices()
    output = output + F.linear(F.linear(seen.to(down.dtype), down) * factors.scale, up)  # The stream may be in fp32.
    if (magnitudes := factors.magnitudes) is None:
        return output, None
    weight = dense_weight(linear)
    rest: Tensor | None = linear.bias
    inverses = dora.inverse_norms(factors, magnitudes, weight, None)
    if factors.kept is not None:
        rest = dora.dropped_part(
            x, factors.kept, magnitudes, weight.detach, lambda own, _: F.linear(own, weight.to(own.dtype))
        ) + (0 if rest is None else rest)
    if rest is None:
        return dora.rescaled(output, magnitudes, inverses), None
    return dora.rescaled(output - rest, magnitudes, inverses) + rest, None
