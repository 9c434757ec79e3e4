"""The two kinds of file that hold a Hugging Face model's tensors."""

import contextlib
import pickle
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

_FLOAT_TYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    is_float: bool


class UnreadableFile(Exception):
    """Its text follows the file's name."""


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def headers(self) -> dict[str, Header]:
        try:
            with safe_open(self.path, "pt") as file:
                found = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 - not a dict
                return {
                    name: Header(tuple(each.get_shape()), each.get_dtype(), each.get_dtype() in _FLOAT_TYPES)
                    for name, each in found.items()
                }
        except (SafetensorError, OSError) as error:
            raise UnreadableFile(f"is damaged or cut short ({error}). Fetch it again") from error

    @contextlib.contextmanager
    def open(self) -> Iterator[Callable[[str], Any]]:
        """Gives a function from a tensor's name to something that can be sliced."""
        with safe_open(self.path, "pt") as file:
            yield file.get_slice


class PickledFile:
    """A `.bin` file. Only tensors are unpickled, so it can run no code."""

    # Files from before torch 1.6 cannot be mapped, so the last one read stays in memory until `forget`.
    _kept: tuple[Path, dict[str, Tensor]] | None = None

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def forget(cls) -> None:
        cls._kept = None

    def headers(self) -> dict[str, Header]:
        return {
            name: Header(tuple(tensor.shape), str(tensor.dtype), tensor.dtype in _FLOAT_TYPES.values())
            for name, tensor in self._load().items()
        }

    @contextlib.contextmanager
    def open(self) -> Iterator[Callable[[str], Any]]:
        yield self._load().__getitem__

    def _load(self) -> dict[str, Tensor]:
        if self._kept is not None and self._kept[0] == self.path:
            return self._kept[1]
        try:
            can_map = zipfile.is_zipfile(self.path)
            with warnings.catch_warnings(action="ignore"):
                tensors = torch.load(self.path, map_location="cpu", weights_only=True, mmap=can_map)
        except pickle.UnpicklingError as error:
            raise UnreadableFile(
                "is damaged, or holds more than tensors. Use the model's safetensors release"
            ) from error
        except Exception as error:
            raise UnreadableFile("is damaged or cut short. Fetch it again") from error
        if not (isinstance(tensors, dict) and all(isinstance(each, Tensor) for each in tensors.values())):
            raise UnreadableFile("does not hold tensors by name. Use the model's safetensors release")
        if not can_map:
            PickledFile._kept = self.path, tensors
        return tensors


type TensorFile = SafetensorsFile | PickledFile
