"""Weights and samples that have shapes and no values, for a traced job."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mindspeed_llm.data.samples import Samples
from mindspeed_llm.layers.placement import Region
from mindspeed_llm.models.parameters import Settings, parameters_of


class BlankWeights:
    kind = label = location = "blank weights"

    def __init__(self, architecture: Settings) -> None:
        self._columns = {parameter.name: parameter.columns for parameter in parameters_of(architecture)}
        self._hidden_size = architecture["hidden_size"]

    def weight_paths(self) -> list[Path]:
        return []

    def digest(self) -> str:
        return ""

    def has(self, name: str) -> bool:
        return True

    def describe(self, name: str) -> str:
        return name

    def pieces(self, name: str, region: Region) -> Iterator[Tensor]:
        # Not listed are the last stage's copy of a tied embedding, and quantile balancing's vectors.
        columns = self._columns.get(name, None if ".router." in name else self._hidden_size)
        widths = [] if columns is None else [len(range(columns)[region.columns or slice(None)])]
        yield torch.empty(sum(map(len, region.rows)), *widths, device="meta")

    def close(self) -> None:
        pass


def blank_factor(name: str, shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, device="meta")


class BlankSamples(Samples):
    """Each has `length` tokens, and trains on all of them."""

    @classmethod
    def filling(cls, length: int, count: int, *, pairs: bool) -> "BlankSamples":
        spans = np.tile([0, 0, length], (count, 2 if pairs else 1, 1))
        return cls([], spans, 0, 0, labels=np.ones(count, bool), replies=spans[:, 0, 1:])

    def stretch(self, file: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(stop - start, dtype=np.int64), np.ones(stop - start, dtype=bool)
