"""A checkpoint must hold exactly the model's weights."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.models.gpt import GPTModel
from megatron.core.utils import unwrap_model

from mindspeed_llm.errors import UserError
from mindspeed_llm.patching import Patch

REFERENCE = "reference."  # Begins the keys of a run's starting adapters, which are loaded by themselves.

_KEYS_SHOWN = 4


def _refuse_mismatch(source: str, missing: Collection[str], surplus: Collection[str]) -> None:
    problems = []
    for label, all_keys in (("it lacks", missing), ("the model has no place for", surplus)):
        if keys := sorted(key for key in all_keys if "_extra_state" not in key):
            more = f" and {len(keys) - _KEYS_SHOWN} more" if len(keys) > _KEYS_SHOWN else ""
            problems.append(f"{label} {', '.join(keys[:_KEYS_SHOWN])}{more}")
    if problems:
        raise UserError(
            f"the checkpoint in {source} does not match the model: {'; '.join(problems)}. "
            "Give the architecture flags that it was trained with."
        )


def _check_distributed_checkpoint(path: str, chunks: list[Any]) -> None:
    """Megatron reads only what the model asks for, so it never notices weights left over."""
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    entries = nested_values([chunk.sharded_state_dict(metadata=metadata) for chunk in chunks])
    local = {entry.key for entry in entries if isinstance(entry, ShardedTensor | ShardedTensorFactory)}
    per_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(per_rank, local)
    wanted = set().union(*per_rank)
    loads_key = getattr(chunks[0], "loads_key", lambda key: True)  # A model with adapters loads only those.
    stored = {
        key for key in dist_checkpointing.load_tensors_metadata(path) if "optimizer." not in key and loads_key(key)
    }
    stored = {key for key in stored if not key.startswith(REFERENCE)}
    if not chunks[0].config.mtp_num_layers:  # Only training has a use for them.
        stored = {key for key in stored if not key.startswith("mtp.")}
    _refuse_mismatch(path, wanted - stored, stored - wanted)


def _with_matching_keys(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def load_checkpoint(
        ddp_model: Any, optimizer: Any, opt_param_scheduler: Any, strict: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        from megatron.training import checkpointing, get_run_config

        chunks = unwrap_model(ddp_model)
        partial = not strict or any(
            kwargs.get(name) for name in ("adapter_key_filter", "model_sharded_state_dict_modifier")
        )
        with contextlib.ExitStack() as hooks:
            if not partial and all(isinstance(chunk, GPTModel) for chunk in chunks):
                config = get_run_config().checkpoint
                folder, _ = checkpointing.resolve_checkpoint_load_dir(
                    config, load_dir=kwargs.get("load_dir", config.load)
                )
                if checkpointing.checkpoint_exists(folder):
                    path = checkpointing.get_load_checkpoint_path(folder, config)
                    if dist_checkpointing.check_is_distributed_checkpoint(path):
                        _check_distributed_checkpoint(path, chunks)
                # Megatron answers a failed strict load with a lenient one. This hook fails both.
                for chunk in chunks:
                    hooks.enter_context(
                        chunk.register_load_state_dict_post_hook(lambda _, keys: _refuse_mismatch(folder, *keys))
                    )
            return original(ddp_model, optimizer, opt_param_scheduler, strict, *args, **kwargs)

    return load_checkpoint


PATCHES = (
    Patch(
        name="checkpoint-keys-must-match",
        target="megatron.training.checkpointing:load_checkpoint",
        action="wrap",
        using=_with_matching_keys,
        signature="ddp_model, optimizer, opt_param_scheduler, strict, ...",
        why="When keys do not match, Megatron prints a line or nothing, and trains on with random weights. Silent.",
        until="Megatron's strict load raises.",
    ),
)
