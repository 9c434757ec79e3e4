"""Tensor-parallel linears with a frozen weight, dense or 4-bit, and an adapter that shares their collectives."""

from typing import Any

import torch
from megatron.core.tensor_parallel import layers as megatron_layers
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_llm.device.autograd import Context, first_order
from mindspeed_llm.layers import rebuilding
from mindspeed_llm.layers.overlap import Overlap
from mindspeed_llm.layers.parallel_linear import Exchange, FastColumnParallelLinear, OverlappingRowParallelLinear
from mindspeed_llm.peft import dora
from mindspeed_llm.peft.matmul import AdaptedMatmul


class _Adapted:
    """`adapter` and `quantized` are set once the model is built."""

    weight: Any
    config: Any
    quantized: Any = None
    may_overlap: bool
    tp_group: ProcessGroup

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.config.adapter.quantization is not None:
            # Keeps the shape and gives the memory back, so that the whole 16-bit model never exists.
            self.weight.data = self.weight.new_zeros(()).expand_as(self.weight)

    def _forward_impl(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *,
        allreduce_dgrad: bool,
        sequence_parallel: bool,
        tp_group: Any = None,
        **unused: Any,
    ) -> Tensor:
        overlap = Overlap.of(self) if self.may_overlap else None
        exchange = Exchange(tp_group, sequence_parallel, allreduce_dgrad, overlap)
        matmul = self._matmul(input, weight, bias, exchange)
        if not self.config.adapter.dora:
            return _AdaptedLinear.apply(input, matmul, *matmul.tracked())
        return self._through(input, matmul)

    @property
    def column_group(self) -> ProcessGroup | None:
        """The ranks that hold the weight's other columns."""
        return None

    def dense(self) -> Tensor:
        return self.weight.detach() if self.quantized is None else self.quantized.dense()

    def _through(self, x: Tensor, matmul: AdaptedMatmul) -> Tensor:
        if (factors := matmul.factors) is None or (magnitudes := factors.magnitudes) is None:
            return _AdaptedLinear.apply(x, matmul, *matmul.tracked())
        dense, bias, exchange, _ = matmul
        held = [dense()]  # Dequantised once for the norms and the matmul.
        inverses = dora.inverse_norms(factors, magnitudes, held[0], self.column_group)
        unscaled = AdaptedMatmul(lambda: held.pop() if held else dense(), None, exchange, factors)
        output = _AdaptedLinear.apply(x, unscaled, *matmul.tracked())
        copies = self.tp_group.size() if exchange.sums_output and not self.config.sequence_parallel else 1
        if factors.kept is None:
            output = dora.rescaled(output, magnitudes, inverses, copies=copies)
        else:

            def frozen(own: Tensor, weight: dora.Dense) -> Tensor:
                return _AdaptedLinear.apply(own, AdaptedMatmul(weight, None, exchange, None))

            rest = dora.dropped_part(x, factors.kept, magnitudes, dense, frozen)
            output = dora.rescaled(output - rest, magnitudes, inverses, copies=copies) + rest
        return output if bias is None else output + bias

    def _matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None, exchange: Exchange) -> AdaptedMatmul:
        adapter = getattr(self, "adapter", None)
        dense = weight.detach if self.quantized is None else self.quantized.dense
        return AdaptedMatmul(dense, bias, exchange, None if adapter is None else adapter(x))


class AdaptedColumnParallelLinear(_Adapted, FastColumnParallelLinear):  # type: ignore[misc]
    def matmul(self, x: Tensor) -> AdaptedMatmul:
        """What `forward` computes, without the bias."""
        overlap = Overlap.of(self) if self.may_overlap else None
        exchange = Exchange(self.tp_group, self.sequence_parallel, self.allreduce_dgrad, overlap)
        return self._matmul(x, self.weight, None, exchange)


class AdaptedRowParallelLinear(_Adapted, OverlappingRowParallelLinear):
    def matmul(self, x: Tensor) -> AdaptedMatmul:
        """What `forward` computes, without the bias, once it has been through `reduced`."""
        return self._matmul(x, self.weight, None, self.exchange())

    def _summed(self, x: Tensor) -> Tensor:
        return self._through(x, self.matmul(x))

    @property
    def column_group(self) -> ProcessGroup:
        return self.tp_group

    def reduced(self, part: Tensor) -> Tensor:
        if (group := self.tp_group).size() == 1 or self.exchange().sums_output:
            return part
        reduce = (
            megatron_layers.reduce_scatter_to_sequence_parallel_region
            if self.sequence_parallel
            else megatron_layers.reduce_from_tensor_model_parallel_region
        )
        return reduce(part, group=group, ordered=megatron_layers.use_ordered_tp_reduce(group, part.dtype))


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, matmul: AdaptedMatmul, *tracked: Tensor) -> Tensor:
        source, ctx.rebuild = rebuilding.what_to_keep(x)
        output, saved = matmul.forward(x)
        ctx.matmul = matmul
        ctx.save_for_backward(source if tracked else None, *saved)
        return output

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        matmul, (x, *saved) = ctx.matmul, ctx.saved_tensors
        # Each collective starts before the matmul that hides it.
        gathered = None if x is None else matmul.exchange.start_gathering(ctx.rebuild(x) if ctx.rebuild else x)
        reduced, finish = matmul.start_backward(grad, saved, wants_input=ctx.needs_input_grad[0])
        grads = finish(gathered()) if gathered else ()
        return reduced and reduced(), None, *grads
