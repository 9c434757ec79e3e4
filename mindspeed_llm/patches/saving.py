"""Letting a run decide when and where a checkpoint is written, and when it counts. Inert outside the contexts."""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from megatron.training import training
from torch.distributed.checkpoint.filesystem import FileSystem

from mindspeed_llm.patching import Patch

type StepEnder = Callable[[Callable[[], bool], Callable[[], None]], bool]

_enders: list[StepEnder] = []
_savers: list[Callable[..., None]] = []
_holds: list[dict[Path, io.BytesIO]] = []


@contextlib.contextmanager
def saving_through(saver: Callable[..., None]) -> Iterator[None]:
    """It gets Megatron's function, which lacks only its `save` folder; the iteration; the model; and `on_saved`."""
    _savers.append(saver)
    try:
        yield
    finally:
        _savers.pop()


@contextlib.contextmanager
def holding_shards(*, enabled: bool) -> Iterator[dict[Path, io.BytesIO]]:
    """Yields the files that were kept in memory, and are still to be written."""
    held: dict[Path, io.BytesIO] = {}
    _holds.extend([held] if enabled else [])
    try:
        yield held
    finally:
        _holds.clear()


@contextlib.contextmanager
def ending_steps_through(ender: StepEnder) -> Iterator[None]:
    """After each step and its validation, it says whether to exit.

    It gets Megatron's function, which makes any save that is due and says the same, and a function that saves.
    """
    _enders.append(ender)
    try:
        yield
    finally:
        _enders.pop()


class _OpenForGood(io.BytesIO):
    def close(self) -> None:
        pass


class _ShardsInMemory(FileSystem):
    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Any:
        if Path(path).suffix == ".distcp":
            yield _holds[-1].setdefault(Path(path), _OpenForGood())
            return
        with super().create_stream(path, mode) as stream:
            yield stream


def _through_the_saver(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def save_checkpoint(iteration: int, model: Any, *args: Any, **kwargs: Any) -> None:
        if not _savers or kwargs.get("save") is not None:
            return original(iteration, model, *args, **kwargs)
        on_saved = kwargs.pop("on_saved", None)
        return _savers[-1](functools.partial(original, iteration, model, *args, **kwargs), iteration, model, on_saved)

    return save_checkpoint


def _through_the_enders(original: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(original)
    def checkpoint_and_decide_exit(*args: Any, **kwargs: Any) -> bool:
        def save() -> None:
            model, optimizer, scheduler, iteration, operations, context, data = args
            training.save_checkpoint_and_time(
                iteration, model, optimizer, scheduler, operations, context, train_data_iterator=data, **kwargs
            )

        decide = functools.partial(original, *args, **kwargs)
        for ender in _enders:
            decide = functools.partial(ender, decide, save)
        return decide()

    return checkpoint_and_decide_exit


def _writing_to_memory(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def _get_filesystem_writer(*args: Any, **kwargs: Any) -> Any:
        writer = original(*args, **kwargs)
        if _holds:
            writer.fs = _ShardsInMemory()
        return writer

    return _get_filesystem_writer


def _failing_aloud(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def save_tokenizer_assets(*args: Any, raise_on_error: bool = False) -> None:
        original(*args, raise_on_error=raise_on_error or bool(_savers))

    return save_tokenizer_assets


PATCHES = (
    Patch(
        name="save-whole-or-not",
        target="megatron.training.checkpointing:save_checkpoint",
        action="wrap",
        using=_through_the_saver,
        signature="iteration, model, ...",
        why="Megatron writes checkpoints and their tracker in place, so a crash can spoil one or hide them all.",
        until="Megatron saves atomically, with checksums, and on hosts that share no storage.",
    ),
    Patch(
        name="save-when-asked",
        target="megatron.training.training:checkpoint_and_decide_exit",
        action="wrap",
        using=_through_the_enders,
        signature="model, optimizer, opt_param_scheduler, iteration, num_floating_point_operations_so_far, "
        "checkpointing_context, train_data_iterator, callback_manager",
        why="Megatron saves at intervals and when it exits, so a validation cannot have its step saved as the best.",
        until="A callback can ask for a save.",
    ),
    Patch(
        name="save-to-memory",
        target="megatron.core.dist_checkpointing.strategies.torch:_get_filesystem_writer",
        action="wrap",
        using=_writing_to_memory,
        signature="checkpoint_dir, ...",
        why="Megatron's --async-save needs nvidia-resiliency-ext, and so a GPU.",
        until="It runs without.",
    ),
    Patch(
        name="save-tokenizer-or-fail",
        target="megatron.training.checkpointing:save_tokenizer_assets",
        action="wrap",
        using=_failing_aloud,
        signature="tokenizer, config, checkpoint_path, ...",
        why="On a full disk Megatron logs the error, and calls the checkpoint complete without its tokenizer.",
        until="Megatron lets the error through.",
    ),
)
