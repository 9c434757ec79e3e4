"""The frozen model that an objective compares the trained one with. It borrows that one's modules."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.models.gpt import GPTModel
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback, CallbackContext
from torch.nn import Parameter

from mindspeed_llm.models.adapted import AdaptedGPTModel
from mindspeed_llm.patches.checkpoint_keys import REFERENCE
from mindspeed_llm.patches.metadata import keeping_metadata

_OF_THE_OPTIMIZER = ("main_grad", "main_param")

type _Replacement = tuple[dict[str, object], str, object]


@contextlib.contextmanager
def as_reference(stage: GPTModel) -> Iterator[None]:
    """The stage computes with its `reference_weights`, or if it has none with its adapters off. Without dropout."""
    weights = _swapped(stage) if hasattr(stage, "reference_weights") else stage.without_adapters()
    with torch.no_grad(), in_eval_mode(stage), weights:
        yield


def in_eval_mode(stage: GPTModel) -> contextlib.AbstractContextManager[None]:
    return _replaced(_places_in(stage).modes)


class _Places:
    """Found once, since `eval` and `functional_call` walk all modules, which takes the host longer than a pass."""

    def __init__(self, stage: GPTModel) -> None:
        self._stage = stage

    @functools.cached_property
    def modes(self) -> list[_Replacement]:
        return [(vars(module), "training", False) for module in self._stage.modules()]

    @functools.cached_property
    def weights(self) -> list[_Replacement]:
        """A tied tensor has several."""
        own = dict(self._stage.named_parameters()) | dict(self._stage.named_buffers(remove_duplicate=False))
        frozen = {id(own[name]): each for name, each in self._stage.reference_weights.items()}
        tables = (table for module in self._stage.modules() for table in (module._parameters, module._buffers))
        return [(table, key, frozen[id(each)]) for table in tables for key, each in table.items() if id(each) in frozen]


def _places_in(stage: GPTModel) -> _Places:
    return vars(stage).setdefault("_places_of_reference", _Places(stage))


@contextlib.contextmanager
def _replaced(replacements: list[_Replacement]) -> Iterator[None]:
    originals = [(table, key, table[key]) for table, key, _ in replacements]
    try:
        for table, key, value in replacements:
            table[key] = value
        yield
    finally:
        for table, key, value in originals:
            table[key] = value


def _swapped(stage: GPTModel) -> contextlib.AbstractContextManager[None]:
    return _replaced(_places_in(stage).weights)


@dataclass(frozen=True)
class StartingAdapters(Callback):
    """Makes the reference a copy of all that a run with adapters trains, and keeps it in the run's checkpoints.

    Attributes:
        stored: The checkpoint that has the copy. None where the run begins here.
    """

    stored: Path | None = None

    def on_data_init_start(self, context: CallbackContext) -> None:
        """The first event after Megatron has loaded the adapters."""
        stages = unwrap_model(context.model)
        for stage in stages:
            stage.reference_weights = {
                name: _copy_of(each) for name, each in stage.named_parameters() if each.requires_grad
            }
        if self.stored is not None:
            _load(stages, self.stored)
        for stage in stages:
            _save_with_adapters(stage)


def _copy_of(parameter: Parameter) -> Parameter:
    """It never gets a gradient, but requires one, since that is how a stage tells its adapters from its base."""
    copy = Parameter(parameter.detach().clone())
    vars(copy).update({name: mark for name, mark in vars(parameter).items() if name not in _OF_THE_OPTIMIZER})
    return copy


def _entries(stage: AdaptedGPTModel, metadata: dict[str, object] | None) -> ShardedStateDict:
    with _swapped(stage), mock.patch.object(stage, "saves_base", False):
        return type(stage).sharded_state_dict(stage, REFERENCE, metadata=metadata)


def _save_with_adapters(stage: AdaptedGPTModel) -> None:
    own = stage.sharded_state_dict

    def sharded_state_dict(
        prefix: str = "", sharded_offsets: tuple = (), metadata: dict[str, object] | None = None
    ) -> ShardedStateDict:
        return own(prefix, sharded_offsets, metadata) | _entries(stage, metadata)

    stage.sharded_state_dict = sharded_state_dict  # type: ignore[method-assign]


def _load(stages: list[AdaptedGPTModel], path: Path) -> None:
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    wanted = {f"model{number}": _entries(stage, metadata) for number, stage in enumerate(stages)}
    loaded = keeping_metadata(dist_checkpointing.load)(wanted, str(path), validate_access_integrity=False)
    for number, stage in enumerate(stages):
        own = loaded.get(f"model{number}", {})  # A stage may train nothing.
        with _swapped(stage):
            stage.load_state_dict({name.removeprefix(REFERENCE): values for name, values in own.items()})
