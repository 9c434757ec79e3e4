"""The frozen model that an objective compares the trained one with. It borrows that one's modules."""

import contextlib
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
from torch.nn.utils.stateless import _reparametrize_module

from mindspeed_llm.models.adapted import AdaptedGPTModel
from mindspeed_llm.patches.checkpoint_keys import REFERENCE
from mindspeed_llm.patches.metadata import keeping_metadata

_OF_THE_OPTIMIZER = ("main_grad", "main_param")


@contextlib.contextmanager
def as_reference(stage: GPTModel) -> Iterator[None]:
    """The stage computes with its `reference_weights`, or if it has none with its adapters off. Without dropout."""
    with contextlib.ExitStack() as restoring, torch.no_grad():
        if stage.training:  # Each change of mode walks all modules.
            restoring.callback(stage.train)
            stage.eval()
        restoring.enter_context(_swapped(stage) if hasattr(stage, "reference_weights") else stage.without_adapters())
        yield


def _swapped(stage: GPTModel) -> contextlib.AbstractContextManager[None]:
    """What `torch.func.functional_call` does around one call."""
    return _reparametrize_module(stage, stage.reference_weights, tie_weights=True)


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
