"""Activation checkpointing that takes nested arguments, and remembers each micro-batch's packed lengths."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.activation_policy.recompute import checkpointing
from torch import Tensor
from torch.utils import _pytree as pytree

from mindspeed_llm.layers.packed_lengths import get_actual_seq_len_list, set_actual_seq_len_list
from mindspeed_llm.patching import Patch

_TENSOR = object()


class _Skeleton:
    """A nested value without its tensors, which must reach autograd as plain arguments and results."""

    def take_tensors(self, value: Any) -> list[Tensor]:
        leaves, self._structure = pytree.tree_flatten(value)
        self._leaves = [_TENSOR if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        # Some versions of pytree hold this list in a reference cycle, which would keep activations alive.
        leaves.clear()
        return tensors

    def fill(self, tensors: Any) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is _TENSOR else leaf for leaf in self._leaves]
        return pytree.tree_unflatten(leaves, self._structure)


def _with_nested_arguments(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def checkpoint(function: Callable[..., Any], distribute_saved_activations: bool, *args: Any) -> Any:
        if not torch.is_grad_enabled():
            return function(*args)
        inputs, outputs = _Skeleton(), _Skeleton()
        tensors = inputs.take_tensors(args)
        # Autograd visits the region only if some input needs a gradient, and weights inside it may need one anyway.
        anchor = torch.empty(0, device=tensors[0].device if tensors else None, requires_grad=True)

        def flat_function(*flat: Tensor) -> tuple[Tensor, ...]:
            return *outputs.take_tensors(function(*inputs.fill(flat))), flat[-1].clone()

        return outputs.fill(original(flat_function, distribute_saved_activations and bool(tensors), *tensors, anchor))

    return checkpoint


@contextlib.contextmanager
def _restoring_state() -> Iterator[None]:
    lengths, was_checkpointing = get_actual_seq_len_list(), checkpointing.IS_CHECKPOINTING
    try:
        yield
    finally:
        set_actual_seq_len_list(lengths)
        checkpointing.IS_CHECKPOINTING = was_checkpointing


def checkpoint_forward_wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def forward(ctx: Any, *args: Any) -> Any:
        # A copy, since the next micro-batch may refill the same list or tensor.
        ctx.actual_seq_len = copy.deepcopy(get_actual_seq_len_list())
        with _restoring_state():
            return original(ctx, *args)

    return forward


def checkpoint_backward_wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def backward(ctx: Any, *grads: Any) -> Any:
        with _restoring_state():
            set_actual_seq_len_list(ctx.actual_seq_len)
            return original(ctx, *grads)

    return backward


def _refill_storage(released: Tensor, rebuilt: Tensor) -> None:
    """Through the storage, so that every view of it sees the values, and autograd sees no write."""
    storage, source = released.untyped_storage(), rebuilt.untyped_storage()
    storage.resize_(source.nbytes())
    storage.copy_(source)


_MODULE = "megatron.core.activation_policy.recompute.checkpointing"

PATCHES = (
    Patch(
        name="recompute-nested-arguments",
        target=f"{_MODULE}:checkpoint",
        action="wrap",
        using=_with_nested_arguments,
        signature="function, distribute_saved_activations, args",
        why="Megatron takes only tensors, and skips the region's weights when no input needs a gradient.",
        until="Megatron flattens the arguments itself.",
    ),
    Patch(
        name="recompute-forward",
        target=f"{_MODULE}:CheckpointFunction.forward",
        action="wrap",
        using=checkpoint_forward_wrapper,
        signature="ctx, run_function, distribute_saved_activations, args",
        why="Records the packed lengths in force, and leaves no state behind after an exception.",
        until="Nothing reads the packed lengths from a global.",
    ),
    Patch(
        name="recompute-backward",
        target=f"{_MODULE}:CheckpointFunction.backward",
        action="wrap",
        using=checkpoint_backward_wrapper,
        signature="ctx, args",
        why="Under pipelining, other micro-batches change the packed lengths before this one is recomputed.",
        until="Nothing reads the packed lengths from a global.",
    ),
    Patch(
        name="recompute-without-a-compiler",
        target=f"{_MODULE}:_get_share_storage",
        action="replace",
        using=lambda: _refill_storage,
        signature="",
        why=(
            "`--recompute-modules` would build C++ in the first backward, which takes a minute, a compiler and ninja. "
            "Copying instead keeps a module's rebuilt outputs twice, until that module's backward."
        ),
        until="Megatron shares a storage through torch's own calls.",
    ),
)
