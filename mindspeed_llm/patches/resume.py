"""Corrections to how Megatron stores and restores an optimizer."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedBase,
    ShardedTensor,
    ShardedTensorFactory,
)
from megatron.core.dist_checkpointing.serialization import load_common_state_dict
from megatron.training.global_vars import get_run_config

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


def _chain_length(optimizer_state: Any) -> int:
    return len(optimizer_state) if isinstance(optimizer_state, dict) and 0 in optimizer_state else 1


def _holders_of(node: Any, key: str) -> Iterator[dict[Any, Any]]:
    """The dictionaries, at any depth, that have it."""
    if isinstance(node, dict) and key in node:
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _holders_of(child, key)


def _has_new_rates(saved: Any, wanted: Any) -> bool:
    old, new = (
        {(group["max_lr"], group.get("min_lr")) for group in _holders_of(each, "max_lr")} for each in (saved, wanted)
    )
    with contextlib.suppress(AssertionError):  # Under someone else's loop there is no run config.
        return old != new and get_run_config().scheduler.override_opt_param_scheduler
    return False


def _copy_counters(saved: Any, loaded: Any) -> None:
    """The distributed optimizer counts steps in its groups, and the others beside their state."""
    for name in ("step", "grad_scaler"):
        for node in _holders_of(loaded, name):
            node[name] = copy.deepcopy(next(_holders_of(saved, name))[name])
    for group in _holders_of(loaded, "bias_correction"):  # TransformerEngine's Adam has no count before its first step.
        group["step"] = max((each["step"] for each in _holders_of(saved, "step")), default=0)
    steps = [each["common_step"] for each in _holders_of(saved, "common_step")]
    if _is_sharded(saved) and not _is_sharded(loaded):
        steps = [torch.tensor(float(each["step"])) for each in _holders_of(saved, "step")]
    for node in _holders_of(loaded, "param_groups") if steps else ():
        node.setdefault("state", {})["common_step"] = steps[0]


def _is_sharded(optimizer_state: object) -> bool:
    return any(_holders_of(optimizer_state, "param_state_sharding_type"))


def _with_sharded_key(entry: object) -> object:
    """The two optimizers store the same tensors, but name the master weights differently."""
    if not isinstance(entry, ShardedTensor | ShardedTensorFactory):
        return entry
    return dataclasses.replace(entry, key=entry.key.replace("optimizer.state.fp32_param.", "optimizer.state.param."))


def _regrouping(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def load(sharded_state_dict: Any, checkpoint_dir: Any, *args: Any, **kwargs: Any) -> Any:
        wanted = sharded_state_dict.get("optimizer")
        saved = wanted and load_common_state_dict(checkpoint_dir).get("optimizer")
        if stops_sharding := _is_sharded(saved) and not _is_sharded(wanted):
            wanted = dict_list_map_outplace(_with_sharded_key, wanted)
        if not (
            saved and (stops_sharding or _chain_length(saved) != _chain_length(wanted) or _has_new_rates(saved, wanted))
        ):
            return original(sharded_state_dict, checkpoint_dir, *args, **kwargs)
        # The tensors are stored by parameter. The groups' settings follow from the flags, and stay as they are.
        is_marked = ShardedBase | LocalNonpersistentObject
        own = dict_list_map_outplace(
            lambda each: each if isinstance(each, is_marked) else LocalNonpersistentObject(each), wanted
        )
        request = {key: value for key, value in sharded_state_dict.items() if key != "optimizer"}
        result = original(request | {"regrouped": own}, checkpoint_dir, *args, **kwargs)
        loaded = result[0] if isinstance(result, tuple) else result
        loaded["optimizer"] = loaded.pop("regrouped")
        _copy_counters(saved, loaded["optimizer"])
        return result

    return load


def _whatever_will_be_saved[**Given, Result](original: Callable[Given, Result]) -> Callable[Given, Result]:
    @functools.wraps(original)
    def load_checkpoint(*args: Given.args, **kwargs: Given.kwargs) -> Result:
        with mock.patch.multiple(get_run_config().checkpoint, save_optim=True, save_rng=True):
            return original(*args, **kwargs)

    return load_checkpoint


def _through_fsdp(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def load_checkpoint(ddp_model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        hooks = [
            each.before_loading for chunk in ddp_model for each in chunk.modules() if "before_loading" in vars(each)
        ]
        if not hooks:
            return original(ddp_model, optimizer, *args, **kwargs)
        hooks[0](ddp_model[0], optimizer)
        # Its state is stored in the form without sharding.
        with mock.patch.object(get_run_config().optimizer, "use_distributed_optimizer", False):
            return original(ddp_model, optimizer, *args, **kwargs | {"skip_load_to_model_and_opt": False})

    return load_checkpoint


PATCHES = (
    Patch(
        name="resume-without-saving-state",
        target="megatron.training.checkpointing:load_checkpoint",
        action="wrap",
        using=_whatever_will_be_saved,
        signature=_SIGNATURE,
        why="Under --no-save-optim no optimizer state is loaded either, and Adam starts from undefined memory. Silent.",
        until="Megatron asks for the state that --no-load-optim allows.",
    ),
    Patch(
        name="resume-fsdp",
        target="megatron.training.checkpointing:load_checkpoint",
        action="wrap",
        using=_through_fsdp,
        signature=_SIGNATURE,
        why="No callback comes between building the optimizer and loading it, where FSDP's checkpoints are set up.",
        until="One does, or FSDP's own checkpoints resume in any layout.",
    ),
    Patch(
        name="resume-other-groups",
        target="megatron.core.dist_checkpointing.serialization:load",
        action="wrap",
        using=_regrouping,
        signature="sharded_state_dict, checkpoint_dir, ...",
        why="The optimizer's groups must be the saved ones, so a run cannot resume with another --lr, nor move into "
        "expert parallelism or out of it, nor from the distributed optimizer to FSDP.",
        until="Megatron matches optimizer state by parameter.",
    ),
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
