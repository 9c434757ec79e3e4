"""Both FSDP back ends with the checkpoints of plain data parallelism, which resume in any layout and export.

Megatron's own lose Adam's step count or the ranks' random state, and fail in fp32 or on rows that do not divide by the
ranks. So each parameter's place in a checkpoint is noted while it is whole, and a rank stores its own rows there.
"""

import dataclasses
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedTensor, ShardedTensorFactory
from megatron.core.utils import unwrap_model
from megatron.training import get_args, get_run_config
from megatron.training.callbacks import Callback
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

_MOMENTS = ("exp_avg", "exp_avg_sq")


class PlainCheckpoints(Callback):
    """For one stage, whose parameters no other parallelism splits, under Adam."""

    def note_places(self, stages: list[Any]) -> list[Any]:
        """Before the stage is wrapped."""
        (stage,) = stages
        get_args().ckpt_format = get_run_config().checkpoint.ckpt_format = "torch_dist"
        metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        self._others = stage.sharded_state_dict(metadata=metadata)
        self._places = {name: _place_of(self._others.pop(name)) for name, _ in stage.named_parameters()}
        self._dtype, stage.before_loading = stage.config.params_dtype, self._attach
        return stages

    def on_data_init_start(self, context: Any) -> None:
        self._attach(context.model[0], context.optimizer)

    def _attach(self, model: Any, optimizer: Any) -> None:
        (self._wrapper,) = getattr(optimizer, "chained_optimizers", [optimizer])
        self._stage, self._buffer = model.module, getattr(model, "param_and_grad_buffer", None)
        unwrap_model(model).sharded_state_dict, model.load_state_dict = self._model_entries, self._load_model
        optimizer.sharded_state_dict, optimizer.load_state_dict = self._optimizer_entries, self._load_optimizer
        if self._buffer is not None:
            optimizer.reload_model_params = lambda: None  # The weights that were loaded are the master weights.

    def _weights(self) -> dict[str, Any]:
        """Those of which this rank has rows."""
        if self._buffer is None:
            for module in self._stage.modules():  # A validation may leave weights whole.
                if isinstance(module, FSDPModule):
                    module.reshard()
            named = self._stage.named_parameters()
        else:
            named = self._buffer.optimizer_named_parameters
        return {name.removeprefix("module."): weight for name, weight in named if _rows(weight).numel()}

    def _masters(self) -> dict[str, Any]:
        return {name: getattr(weight, "main_param", weight) for name, weight in self._weights().items()}

    def _entry(self, name: str, weight: Any, rows: Tensor, prefix: str = "") -> ShardedTensor:
        place, mesh = self._places[name], weight.device_mesh
        offset = list(place.global_offset)
        if self._buffer is None:
            offset[place.prepend_axis_num] = mesh.get_local_rank() * -(-len(weight) // mesh.size())
        else:
            offset[place.prepend_axis_num] = weight.megatron_fsdp_slice.start // rows[0].numel()
        shard = {"data": rows, "dtype": rows.dtype, "local_shape": tuple(rows.shape), "global_offset": tuple(offset)}
        return dataclasses.replace(place, key=prefix + place.key, **shard, axis_fragmentations=None, replica_id=0)

    def _model_entries(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        weights = self._weights().items()
        own = {name: self._entry(name, weight, _rows(weight).to(self._dtype)) for name, weight in weights}
        return own | {name: dataclasses.replace(entry) for name, entry in self._others.items()}

    def _load_model(self, loaded: dict[str, Any], strict: bool = True) -> None:
        for name, weight in self._weights().items():
            _rows(weight).copy_(loaded[name])
        self._spread_masters()

    def _optimizer_entries(self, model_entries: Any, is_loading: bool = False, **unused: Any) -> dict[str, Any]:
        """In the form of Megatron's optimizers without sharding."""
        adam, masters = self._wrapper.optimizer, self._masters()
        state: dict[str, Any] = {}
        for name, master in masters.items():
            own = adam.state[master]
            own.update({key: torch.zeros_like(master) for key in _MOMENTS if key not in own})
            rows = {key: _rows(own[key]) for key in _MOMENTS}
            if self._dtype != torch.float32:  # Loading the rounded weights writes over the masters.
                rows["fp32_param"] = _rows(master).clone() if is_loading else _rows(master)
            state[name] = {key: self._entry(name, master, rows[key], f"optimizer.state.{key}.") for key in rows}
            if "step" in own:
                state["common_step"] = own["step"]
        groups = [group | {"params": LocalNonpersistentObject([])} for group in adam.param_groups]
        entries = {"state": state, "param_groups": groups}
        return entries if self._dtype == torch.float32 else {"optimizer": entries}

    def _load_optimizer(self, loaded: dict[str, Any]) -> None:
        adam, loaded = self._wrapper.optimizer, loaded.get("optimizer", loaded)
        for name, master in self._masters().items():
            own = adam.state[master]
            for key, rows in loaded["state"][name].items():
                _rows(own.get(key, master)).copy_(rows)
            if "common_step" in loaded["state"]:  # Apex's Adam counts in its groups.
                own["step"] = loaded["state"]["common_step"].clone()
        saved_groups = self._wrapper._filter_and_reorder_param_groups(adam.param_groups, loaded["param_groups"])
        for group, saved in zip(adam.param_groups, saved_groups, strict=True):
            group.update(saved, params=group["params"])
        self._spread_masters()

    def _spread_masters(self) -> None:
        if self._buffer is not None:
            self._buffer.copy_main_weights_to_model_weights()


def _rows(sharded: Any) -> Tensor:
    return sharded._local_tensor.detach()


def _place_of(entry: Any) -> ShardedTensor:
    """A gated layer's weight comes as its two halves, one after the other."""
    first = entry.build()[0] if isinstance(entry, ShardedTensorFactory) else entry
    return dataclasses.replace(first, key=entry.key).without_data()
