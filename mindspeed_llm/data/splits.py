"""Dividing items among training, validation and test. It sees only their numbers, whatever they are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self, cast

import numpy as np
from megatron.core.datasets.blended_megatron_dataset_config import (
    convert_split_vector_to_split_matrix,
    parse_and_normalize_split,
)
from megatron.core.datasets.utils import Split

from mindspeed_llm.data.datasets import share_of

type Share = tuple[float, float]


def shares_of(split: str) -> list[Share | None]:
    return convert_split_vector_to_split_matrix(parse_and_normalize_split(split))


@dataclass(frozen=True)
class Splitting:
    """`--split`, `--split-method` and `--split-seed`. Runs that resume rely on its results never changing."""

    split: str
    method: str = "end"
    seed: int = 0

    @classmethod
    def of(cls, settings: Mapping[str, object]) -> Self:
        """From a job's arguments, or a run record's `training`."""
        method, seed = settings.get("split_method") or "end", settings.get("split_seed") or 0
        return cls(str(settings["split"]), str(method), cast(int, seed))

    def assign(self, sizes: Sequence[int]) -> np.ndarray:
        """The value of each item's `Split`, for files of these sizes, end to end."""
        splits, shares = np.full(sum(sizes), Split.train.value, np.int8), shares_of(self.split)
        if self.method == "end":
            for split, share in zip(Split, shares, strict=True):
                span = share_of(len(splits), share or (0, 0))
                splits[span.start : span.stop] = split.value
            return splits
        _, valid, test = (share[1] - share[0] if share else 0 for share in shares)
        is_random = self.method == "random"
        # RandomState, because NumPy promises that its stream will never change.
        turns = np.random.RandomState(self.seed).permutation(len(sizes)) if is_random else np.arange(len(sizes))
        held = _apportioned(np.array(sizes), valid + test, turns)
        tested, starts = _apportioned(held, test and test / (valid + test), turns), np.cumsum([0, *sizes])
        for file in np.flatnonzero(held).tolist():
            size = sizes[file]
            order = np.random.RandomState([self.seed, size]).permutation(size) if is_random else np.arange(size)
            splits[starts[file] + order[size - held[file] :]] = Split.valid.value
            splits[starts[file] + order[size - tested[file] :]] = Split.test.value
        return splits


def _apportioned(sizes: np.ndarray, share: float, turns: np.ndarray) -> np.ndarray:
    """That share of each. What rounding leaves is carried to the next in turn, so that tiny files give theirs too."""
    counts = np.empty_like(sizes)
    counts[turns] = np.diff(np.round(sizes[turns].cumsum() * share), prepend=0)
    return counts.clip(max=sizes)
