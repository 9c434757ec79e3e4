"""DoRA: each row of the adapted weight is scaled to a trained length. As in the paper, its norm has no gradient."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.device.autograd import Context, first_order
from mindspeed_llm.layers.main_grad import main_grad_of, placeholder_grad, take_stale
from mindspeed_llm.peft.adapter import Adapter, Factors, Magnitudes, joined

type Dense = Callable[[], Tensor]


@torch.no_grad()
def inverse_norms(factors: Factors, magnitudes: Magnitudes, weight: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """For each magnitude. The square is expanded, so that the updated weight never exists.

    Args:
        group: The ranks that hold the weight's other columns.
    """
    kernels, (down, up), scale = device.current(), factors.matrices(), factors.scale * (1 - magnitudes.dropout)
    cross = kernels.matmul(weight.to(down.dtype), down.t())
    kernels.add_matmul(cross, up, kernels.matmul(down, down.t()), scale / 2)
    squares = magnitudes.squares.add((cross * up).sum(1, dtype=torch.float32), alpha=2 * scale)
    if group is not None and group.size() > 1:
        dist.all_reduce(squares, group=group)
    # A row of zeros has a magnitude of zero too, and stays as it is.
    inverses = squares.rsqrt_().nan_to_num_(0, 0)
    return inverses if magnitudes.places is None else inverses.index_select(0, magnitudes.places)


@torch.no_grad()
def prepare(adapter: Adapter, weight: Tensor, group: dist.ProcessGroup | None, *, is_fresh: bool) -> None:
    """Fresh magnitudes are the rows' own lengths."""
    adapter.squares = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square_()
    if not is_fresh:
        return
    was_training = adapter.training
    factors = adapter.eval()(weight)  # Without dropout they do not depend on the input.
    adapter.train(was_training)
    lengths = inverse_norms(factors, factors.magnitudes, weight, group).reciprocal_().nan_to_num_(0, 0)
    device.current().copy_all(factors.magnitudes.parameters, _by_projection(lengths, factors.magnitudes))


def gains(magnitudes: Magnitudes, inverses: Tensor) -> Tensor:
    """For each of the linear's rows, in fp32."""
    own = joined(magnitudes.parameters) * inverses
    if magnitudes.places is None:
        return own
    return torch.ones_like(magnitudes.squares).index_copy_(0, magnitudes.places, own)


def rescaled(output: Tensor, magnitudes: Magnitudes, inverses: Tensor, *, copies: int = 1) -> Tensor:
    """`copies` ranks have the same output, and each takes a share of the gradient that they sum."""
    return _Rescaled.apply(output, magnitudes, inverses, copies, *magnitudes.parameters)


def dropped_part(
    x: Tensor, kept: Tensor, magnitudes: Magnitudes, dense: Dense, linear: Callable[[Tensor, Dense], Tensor]
) -> Tensor:
    """What dropout takes from the frozen linear's output. PEFT does not rescale that part."""
    inputs = [x.addcmul(x, mask.to(x.dtype), value=-1 / (1 - magnitudes.dropout)) for mask in kept.unbind(-2)]
    if len(inputs) == 1:
        return linear(inputs[0], dense)

    def through(own: Tensor, rows: Tensor) -> Tensor:
        return linear(own, lambda: dense().index_select(0, rows))

    parts = torch.cat(list(map(through, inputs, magnitudes.rows)), -1)
    if magnitudes.places is None:
        return parts
    return parts.new_zeros(*parts.shape[:-1], len(magnitudes.squares)).index_copy(-1, magnitudes.places, parts)


def _by_projection(values: Tensor, magnitudes: Magnitudes) -> list[Tensor]:
    return list(values.split_with_sizes([len(each) for each in magnitudes.parameters]))


class _Rescaled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, output: Tensor, magnitudes: Magnitudes, inverses: Tensor, copies: int, *_: Tensor
    ) -> Tensor:
        scales = gains(magnitudes, inverses)
        ctx.save_for_backward(output, scales, inverses if copies == 1 else inverses / copies)
        ctx.magnitudes = magnitudes
        return torch.mul(output, scales, out=torch.empty_like(output))

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (output, scales, inverses), magnitudes = ctx.saved_tensors, ctx.magnitudes
        sums = (grad * output).flatten(0, -2).sum(0, dtype=torch.float32)
        sums = sums if magnitudes.places is None else sums.index_select(0, magnitudes.places)
        grads, parameters = _by_projection(sums.mul_(inverses), magnitudes), magnitudes.parameters
        grad_output = torch.mul(grad, scales, out=torch.empty_like(output))
        if main_grad_of(parameters[0]) is None:
            return grad_output, None, None, None, *grads
        buffers = [each.main_grad for each in parameters]
        if {take_stale(each) for each in parameters} == {True}:
            device.current().copy_all(buffers, grads)
        else:
            torch._foreach_add_(buffers, grads)
        return grad_output, None, None, None, *(placeholder_grad(each, sole_user=True) for each in parameters)
