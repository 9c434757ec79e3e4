"""What each path of a data flag gives: a source of a mix, or a held-out set that is reported by name."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

BLANK = -1
# More paths than this are the shards of one set.
MOST_SETS = 32
_HANDFUL = 10
_ENDING = re.compile(r"(?i)(?<=.)\.(jsonl?|ndjson|[ct]sv|parquet|arrow|feather|txt|bin|idx)(\.(gz|bz2|xz|zst|lz4))?$")


@dataclass(frozen=True)
class Parts:
    """Items, part after part. Only a mix has `weights`."""

    names: list[str]
    sizes: list[int]
    weights: list[float] | None = None

    @property
    def edges(self) -> np.ndarray:
        return np.cumsum([0, *self.sizes])

    def owners(self, items: np.ndarray) -> np.ndarray:
        """The number of each one's part."""
        return np.searchsorted(self.edges, items, "right") - 1

    def padded(self, multiple: int) -> np.ndarray:
        """All items, with blanks that fill up each part to whole micro-batches of this size."""
        each = zip(self.edges, self.sizes, strict=False)
        return np.concatenate(
            [np.append(np.arange(first, first + size), np.full(-size % multiple, BLANK)) for first, size in each]
        )


def names_of(paths: Sequence[str]) -> list[str]:
    """Each file's name without its ending, after as many folders as tell it from the others.

    They become keys of metrics, so they have only characters that every tracker takes.
    """
    whole = (Path(_ENDING.sub("", os.path.abspath(os.path.expanduser(path)))).parts[1:] for path in paths)
    steps = [tuple(re.sub(r"[^\w.-]", "_", step) for step in each) for each in whole]
    names: list[str] = []
    for own in steps:
        others, depth = set(steps) - {own}, 1
        while depth < len(own) and any(each[-depth:] == own[-depth:] for each in others):
            depth += 1
        name, number = "/".join(own[-depth:]), 1
        while (free := f"{name}-{number}" if number > 1 else name) in names:
            number += 1
        names.append(free)
    return names


def quotas(sizes: Sequence[int], limit: float) -> list[int]:
    """Equal shares of `limit`. What a small set cannot use goes to the others."""
    counts = list(sizes)
    for done, part in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        counts[part] = int(min(sizes[part], limit / (len(sizes) - done)))
        limit -= counts[part]
    return counts


def too_small_warning(names: Sequence[str], counts: Sequence[int], unit: str, cure: str) -> str | None:
    """Of validation sets. A single one has no names."""
    if not (few := [number for number, count in enumerate(counts) if count < _HANDFUL]):
        return None
    listed = ", ".join(f"{counts[number]} {unit}" + (f" of {names[number]}" if names else "") for number in few)
    return f"warning: validation scores only {listed}: too few for a loss to rely on. {cure}."
