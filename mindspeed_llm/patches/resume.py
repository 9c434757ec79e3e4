"""Corrections to how Megatron stores and restores an optimizer."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace

from mindspeed_llm.patching import Patch

_SIGNATURE = "ddp_model, optimizer, opt_param_scheduler, ..."


def _keeping_group_rates(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def load_checkpoint(ddp_model: Any, optimizer: Any, opt_param_scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        overrides = optimizer is not None and getattr(opt_param_scheduler, "override_opt_param_scheduler", False)
        rates = (
            [{key: group[key] for key in ("max_lr", "min_lr")} for group in optimizer.param_groups] if overrides else []
        )
        result = original(ddp_model, optimizer, opt_param_scheduler, *args, **kwargs)
        if overrides:
            for group, own in zip(optimizer.param_groups, rates, strict=True):
                group.update(own)
            opt_param_scheduler.step(increment=0)
        return result

    return load_checkpoint


def _add_momentum_buffers(sgd: torch.optim.SGD, config: Any = None) -> None:
    for group in sgd.param_groups:
        for parameter in group["params"] if group["momentum"] else ():
            sgd.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))


def _with_sgd_state(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def load_checkpoint(ddp_model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        for wrapper in getattr(optimizer, "chained_optimizers", [optimizer]):
            if isinstance(getattr(wrapper, "optimizer", None), torch.optim.SGD) and wrapper.init_state_fn is None:
                wrapper.init_state_fn = _add_momentum_buffers
        return original(ddp_model, optimizer, *args, **kwargs)

    return load_checkpoint


def _with_loose_tensors_on_host(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def save(sharded_state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        moved = dict_list_map_outplace(lambda each: each.cpu() if torch.is_tensor(each) else each, sharded_state_dict)
        return original(moved, *args, **kwargs)

    return save


PATCHES = (
    Patch(
        name="save-for-any-device",
        target="megatron.core.dist_checkpointing.serialization:save",
        action="wrap",
        using=_with_loose_tensors_on_host,
        signature="sharded_state_dict, ...",
        why="Step counts and loss scales are pickled with their device, so no other kind of machine can load them.",
        until="Megatron loads them with a map_location.",
    ),
    Patch(
        name="resume-group-rates",
        target="megatron.training.checkpointing:load_checkpoint",
        action="wrap",
        using=_keeping_group_rates,
        signature=_SIGNATURE,
        why="Overriding the schedule gives every parameter --lr, whatever --decoupled-lr and muP say. Silent.",
        until="Megatron applies each group's own overrides again.",
    ),
    Patch(
        name="resume-sgd",
        target="megatron.training.checkpointing:load_checkpoint",
        action="wrap",
        using=_with_sgd_state,
        signature=_SIGNATURE,
        why="Megatron has no function that creates SGD's state, so its checkpoints cannot be resumed.",
        until="Megatron has one.",
    ),
)
