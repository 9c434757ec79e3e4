"""A checkpoint's `.metadata` lists every rank's chunks, so it grows with the ranks. One of them reads it, once."""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from torch.distributed.checkpoint import FileSystemReader, Metadata

from mindspeed_llm import libraries
from mindspeed_llm.patching import Patch

_is_shared = ContextVar("is_shared", default=False)
_loads: list[dict[Path, Metadata]] = []


@contextlib.contextmanager
def read_by_rank_zero() -> Iterator[None]:
    """For a program in which all ranks load the same checkpoints."""
    token = _is_shared.set(True)
    try:
        yield
    finally:
        _is_shared.reset(token)


def keeping_metadata[**Given, Result](original: Callable[Given, Result]) -> Callable[Given, Result]:
    @functools.wraps(original)
    def load_checkpoint(*args: Given.args, **kwargs: Given.kwargs) -> Result:
        _loads.append({})
        try:
            return original(*args, **kwargs)
        finally:
            _loads.pop()

    return load_checkpoint


def _from_rank_zero(reader: FileSystemReader) -> Metadata:
    content = [b""]
    with contextlib.suppress(OSError):  # Then all ranks fail alike.
        content = [(Path(reader.path) / ".metadata").read_bytes()] if dist.get_rank() == 0 else content
    dist.broadcast_object_list(content, src=0)
    with mock.patch.object(reader.fs, "create_stream", return_value=io.BytesIO(content[0])):
        return FileSystemReader.read_metadata(reader)  # Megatron has restricted what it unpickles.


def _with_kept_metadata(original: Callable[..., FileSystemReader]) -> Callable[..., FileSystemReader]:
    @functools.wraps(original)
    def _get_filesystem_reader(checkpoint_dir: str | Path, cache_metadata: bool = False) -> FileSystemReader:
        # Megatron's own cache, which --ckpt-assume-constant-structure asks for, is that library's.
        reader = original(checkpoint_dir, cache_metadata and libraries.is_visible("nvidia_resiliency_ext"))
        if _loads and _is_shared.get() and type(reader) is FileSystemReader:
            if (path := Path(checkpoint_dir)) not in _loads[-1]:
                _loads[-1][path] = _from_rank_zero(reader)
            vars(reader)["read_metadata"] = lambda *args, kept=_loads[-1][path], **kwargs: kept
        return reader

    return _get_filesystem_reader


_WHY = "Every rank reads and unpickles a checkpoint's metadata five times in one load."

PATCHES = (
    Patch(
        name="load-metadata-once",
        target="megatron.training.checkpointing:load_checkpoint",
        action="wrap",
        using=keeping_metadata,
        signature="ddp_model, optimizer, opt_param_scheduler, ...",
        why=_WHY,
        until="Megatron keeps it, without nvidia-resiliency-ext.",
    ),
    Patch(
        name="load-kept-metadata",
        target="megatron.core.dist_checkpointing.strategies.torch:_get_filesystem_reader",
        action="wrap",
        using=_with_kept_metadata,
        signature="checkpoint_dir, cache_metadata",
        why=_WHY,
        until="Megatron keeps it, without nvidia-resiliency-ext.",
    ),
)
