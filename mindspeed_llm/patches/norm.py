"""Torch's norms under sequence parallelism."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from mindspeed_llm.layers.norm import sum_gradients_over_tensor_ranks
from mindspeed_llm.patching import Patch


def _with_sequence_parallelism(original: Callable[..., torch.nn.Module]) -> Callable[..., torch.nn.Module]:
    @functools.wraps(original)
    def new(cls: type, config: Any, *args: Any, **kwargs: Any) -> torch.nn.Module:
        plain = copy.copy(config)
        plain.sequence_parallel = plain.persist_layer_norm = False
        norm = original(cls, plain, *args, **kwargs)
        sum_gradients_over_tensor_ranks(norm, config.sequence_parallel)
        return norm

    return new


PATCHES = (
    Patch(
        name="norm-sequence-parallel",
        target="megatron.core.ops.norm.torch_norm:WrappedTorchNorm.__new__",
        action="wrap",
        using=_with_sequence_parallelism,
        signature="cls, config, ...",
        why="Megatron refuses sequence parallelism with torch's norms, and would not sum their gradients.",
        until="Megatron marks these parameters as sequence-parallel.",
    ),
)
