"""A model whose weights are frozen, and whose checkpoints hold its adapters."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.utils import ensure_metadata_has_dp_cp_group
from megatron.core.utils import make_sharded_tensor_for_checkpoint, make_tp_sharded_tensor_for_checkpoint
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.layers.experts import GroupedLinear, sharded_experts
from mindspeed_llm.layers.linear_no_tp import LinearNoTP
from mindspeed_llm.layers.placement import Placement
from mindspeed_llm.models import adapted_tables
from mindspeed_llm.models.blocks.parameter import Parameter
from mindspeed_llm.models.shards import EXPERTS, global_name, shards_of
from mindspeed_llm.peft import dora, unsplit
from mindspeed_llm.peft.adapter import Adapter
from mindspeed_llm.peft.experts import ExpertAdapter
from mindspeed_llm.peft.settings import EMBED_TOKENS, LM_HEAD, ONE_EXPERT, TABLE_MODULES, AdapterSettings, key_of_whole
from mindspeed_llm.peft.tables import TableAdapter, TrainedRows

ADAPTER_MARK = ".adapter."
# Tensors with a row for each token, which each layout pads in its own way.
_BY_TOKEN = tuple(f"{module}." for module in TABLE_MODULES.values())

# From a trained tensor's name in a checkpoint, and its whole shape. None starts it from the base.
type FactorReader = Callable[[str, tuple[int, ...]], Tensor | None]


def layer_linears(stage: Any) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    """The name, the module and the projections of each linear in a stage's layers."""
    return ((name, module, weight.projections) for name, module, weight in _declared_linears(stage))


def _declared_linears(stage: GPTModel) -> Iterator[tuple[str, torch.nn.Module, Parameter]]:
    for index, layer in enumerate(stage.decoder.layers):
        parameters = stage.config.architecture.layers[layer.layer_number - 1].parameters()
        weights = {ONE_EXPERT.sub("", each.pattern): each for each in parameters if each.projections}
        for name, module in list(layer.named_modules()):
            if weight := weights.get(ONE_EXPERT.sub("", f"{name}.weight")):
                yield f"decoder.layers.{index}.{name}", module, weight


class AdaptedGPTModel(GPTModel):
    # For --qlora-save-dequantize. Set only after loading, since the base never comes from the checkpoint.
    saves_base = False

    # What the first and the last pipeline stage both train in place of a tied embedding.
    tied_rows = property(adapted_tables.tied_rows)
    _originals: dict[str, torch.nn.Parameter]  # The base's values of what is trained in full.

    @classmethod
    def adopt(cls, stage: Any, settings: AdapterSettings) -> Self:
        """Freeze a built stage, and give it adapters of zeros."""
        stage.__class__ = cls
        stage.requires_grad_(False)
        for name, linear, weight in _declared_linears(stage):
            if not set(weight.projections).isdisjoint(settings.targets):
                _add_adapter(linear, global_name(stage, name), weight, settings)
            if getattr(linear, "quantized", None):  # Megatron may broadcast or hash it, which needs real memory.
                placeholder = linear.get_parameter("weight")
                placeholder.data = placeholder.new_empty(0)
        adapted_tables.adapt(stage, settings)
        stage._settings, stage._originals = settings, {}
        for name, parameter in stage.named_parameters() if settings.whole else ():
            if stage._shared_name(name) in settings.whole:
                values = parameter.detach().to(device.current().torch_device(), stage.config.params_dtype, copy=True)
                stage._originals[name] = original = torch.nn.Parameter(values, requires_grad=False)
                vars(original).update(vars(parameter.requires_grad_()))
        return stage

    def factors(self) -> dict[str, Any]:
        """All that it trains."""
        return {name: each for name, each in self.named_parameters() if ADAPTER_MARK in name or name in self._originals}

    def key_of(self, name: str) -> str:
        """What a checkpoint calls one of `factors`."""
        return key_of_whole(self._shared_name(name)) if name in self._originals else self._shared_name(name)

    def _shared_name(self, name: str) -> str:
        if self._settings.ties_head and name.startswith(head := TABLE_MODULES[LM_HEAD]):
            return name.replace(head, TABLE_MODULES[EMBED_TOKENS], 1)
        return global_name(self, name)

    @torch.no_grad()
    def start_from(self, read: FactorReader) -> None:
        """Every tensor-parallel rank must call it."""
        from_base = set()
        for name, factor in self.factors().items():
            for shard in shards_of(self, name, factor):
                key = shard.name if EXPERTS in name else self.key_of(name)
                if (values := read(key, shard.placement.shape)) is None:
                    from_base.add(name.rpartition(".")[0])
                else:
                    shard.values.copy_(shard.region.of(values))
        for table, module, weight in adapted_tables.tables_of(self):
            if f"{TABLE_MODULES[table]}.adapter" in from_base and isinstance(
                getattr(module, "adapter", 0), TrainedRows
            ):
                module.adapter.start_from(weight, self.tp_group)
        for name, linear, _ in layer_linears(self) if self._settings.dora else ():
            if (adapter := getattr(linear, "adapter", None)) is not None:
                is_split = not isinstance(linear, LinearNoTP)
                weight, group = (
                    (linear.dense(), linear.column_group) if is_split else (unsplit.dense_weight(linear), None)
                )
                dora.prepare(adapter, weight, group, is_fresh=f"{name}.adapter" in from_base)

    @functools.cached_property
    def _adapters(self) -> list[Adapter | ExpertAdapter | TableAdapter]:
        return [each for each in self.modules() if isinstance(each, Adapter | ExpertAdapter | TableAdapter)]

    @contextlib.contextmanager
    def without_adapters(self) -> Iterator[None]:
        with contextlib.ExitStack() as restoring:
            for adapter in self._adapters:
                restoring.callback(setattr, adapter, "enabled", adapter.enabled)
                adapter.enabled = False
            for name, original in self._originals.items():
                module, _, own = name.rpartition(".")
                parameters = self.get_submodule(module)._parameters
                restoring.callback(parameters.__setitem__, own, parameters[own])
                parameters[own] = original
            yield

    @staticmethod
    def loads_key(key: str) -> bool:
        return ADAPTER_MARK in key

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None) -> dict[str, Any]:
        """Each factor is stored whole, under its layer's number in the whole model, in the shape that PEFT gives it."""
        metadata = ensure_metadata_has_dp_cp_group(metadata)
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        state = self._dense_base(prefix, metadata) if self.saves_base else {}
        for name, factor in self.factors().items():
            key, axis = prefix + self.key_of(name), Placement.of(factor, 1).axis
            if EXPERTS in key:
                key, axis = key.replace(EXPERTS, f"{EXPERTS}experts."), Placement.of(factor, 1).of_one_expert().axis
                state[prefix + name] = sharded_experts(factor, key, (), self.pg_collection, axis)
            elif axis is None:
                state[prefix + name] = make_sharded_tensor_for_checkpoint(factor, key, **groups)
            else:
                state[prefix + name] = make_tp_sharded_tensor_for_checkpoint(factor, key, axis, **groups)
                state[prefix + name].allow_shape_mismatch = name.startswith(_BY_TOKEN)
            if getattr(factor, "shared", False):  # The last stage's copy of what the first one saves.
                state[prefix + name].replica_id = (1, *state[prefix + name].replica_id[1:])
        return state

    def _dense_base(self, prefix: str, metadata: Any) -> dict[str, Any]:
        placeholders = {linear: linear.weight for linear in self.modules() if getattr(linear, "quantized", None)}
        try:
            for linear in placeholders:
                linear.weight = torch.nn.Parameter(linear.quantized.dense().cpu(), requires_grad=False)
            with self.without_adapters():
                state = super().sharded_state_dict(prefix, (), metadata)
        finally:
            for linear, placeholder in placeholders.items():
                linear.weight = placeholder
        # Under other names than the trained parameters, which have their own entries.
        return {f"base.{name}": entry for name, entry in state.items() if ADAPTER_MARK not in name}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Tensor], strict: bool = True) -> None:
        for name, factor in self.factors().items():
            factor.copy_(state_dict[name])


def _add_adapter(linear: Any, name: str, weight: Parameter, settings: AdapterSettings) -> None:
    if isinstance(linear, GroupedLinear):
        linear.adapter = ExpertAdapter(settings, weight.projections, linear, shares_a=weight.shares_a(()), name=name)
        return
    config, shape = linear.config, _shard_shape(linear)
    rows = zip(weight.projections, weight.shard(shape[0]).split(torch.arange(shape[0])), strict=True)
    linear.adapter = Adapter(
        settings,
        {projection: indices for projection, indices in rows if projection in settings.targets},
        shape,
        Placement.of(linear.weight, 1).axis,
        shares_a=weight.shares_a(settings.fused),
        name=name,
        sequence_parallel=config.sequence_parallel,
        dtype=config.params_dtype,
        device=device.current().torch_device(),
    )
    if isinstance(linear, LinearNoTP):
        linear.register_forward_hook(unsplit.add_update)


def _shard_shape(linear: Any) -> tuple[int, int]:
    return (linear.out_features, linear.in_features) if isinstance(linear, LinearNoTP) else tuple(linear.weight.shape)
