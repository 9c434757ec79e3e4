"""The samples that training, validation and evaluation see."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.core.datasets.utils import Split
from torch import Tensor

from mindspeed_llm.data import cache
from mindspeed_llm.data.parts import BLANK, Parts
from mindspeed_llm.data.tokens import TokenFile

type Sample = dict[str, Tensor]

# The length of a dataset that starts again whenever it ends.
ENDLESS = 2**48

_PADDING = -1


def tokens_in_share(file: TokenFile, share: tuple[float, float]) -> int:
    """How many tokens a part of `--split` gets. Raw text is cut by tokens, and `.bin` files by Megatron's rule."""
    if file.kind == "text":
        return len(share_of(file.total, share))
    sequences = share_of(len(file.sequence_lengths), share)
    return int(file.sequence_lengths[sequences.start : sequences.stop].sum(dtype=np.int64))


def share_of(count: int, share: tuple[float, float]) -> range:
    return range(round(share[0] * count), round(share[1] * count))


def positions_in(files: Sequence[TokenFile], numbers: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Of tokens, were the files joined."""
    return np.cumsum([0, *(file.total for file in files)])[numbers] + starts


def consecutive_windows(starts: np.ndarray, stops: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut spans of tokens into ones that predict at most `length`. Neighbours share one token."""
    counts = -(-np.maximum(stops - starts - 1, 0) // length)
    span = np.repeat(np.arange(len(counts)), counts)
    window_starts = starts[span] + (np.arange(len(span)) - (counts.cumsum() - counts)[span]) * length
    return window_starts, np.minimum(window_starts + length + 1, stops[span])


class EpochOrder:
    """A shuffle for each epoch that depends on nothing but the seed. `stream` tells apart those of one run."""

    def __init__(self, count: int, seed: int, *stream: int) -> None:
        self._count, self._seed, self._stream = count, seed, stream
        self._epoch, self._order = -1, np.empty(0, dtype=np.int64)

    def at(self, epoch: int, position: int) -> int:
        return int(self.of(epoch)[position])

    def of(self, epoch: int) -> np.ndarray:
        if epoch != self._epoch:
            # RandomState, because NumPy promises that its stream will never change.
            random = np.random.RandomState([self._seed, epoch, *self._stream])
            self._epoch, self._order = epoch, random.permutation(self._count)
        return self._order


class TextWindows:
    """Consecutive windows over a span of the text, in a new order each epoch.

    Megatron splits by documents, which would leave a one-file corpus without validation. Its order also changes with
    the length of the run; this one does not, so a run can be extended.

    Args:
        overlap_last: The last window reaches back into its neighbour, rather than be padded.
    """

    def __init__(self, file: TokenFile, span: range, length: int, seed: int, *, overlap_last: bool) -> None:
        self._file, self._span, self._length, self._overlap_last = file, span, length, overlap_last
        self.per_epoch = max(1, math.ceil((len(span) - 1) / length))
        self._order = EpochOrder(self.per_epoch, seed)

    def start_of(self, index: int) -> int:
        start = self._span.start + self._order.at(*divmod(int(index), self.per_epoch)) * self._length
        return max(self._span.start, min(start, self._span.stop - self._length - 1)) if self._overlap_last else start

    def __getitem__(self, index: int) -> np.ndarray:
        start = self.start_of(index)
        text = self._file.tokens[start : min(start + self._length + 1, self._span.stop)].astype(np.int64)
        return np.pad(text, (0, self._length + 1 - len(text)), constant_values=_PADDING)


class CorpusDataset(GPTDataset):
    """Megatron's dataset for `.bin` files, and `TextWindows` for raw text. One class, as a blend requires."""

    _pad_token_id: int | None

    def __init__(self, dataset: Any, prefix: str, indices: Any, samples: int | None, split: Split, config: Any) -> None:
        file, self._text = TokenFile(prefix), None
        if file.kind == "text":
            span = share_of(file.total, config.split_matrix[split.value] if config.blend else (0, 1))
            self._text = TextWindows(
                file, span, config.sequence_length, config.random_seed, overlap_last=split == Split.train
            )
        # Megatron keys its index cache on this name, and would reuse a stale index for a rewritten file.
        super().__init__(dataset, f"{prefix}@{file.digest()}", indices, samples, split, config)
        if self._text is not None or self._pad_token_id is None:
            self._pad_token_id = _PADDING

    def __len__(self) -> int:
        if self._text is None:
            return super().__len__()
        return self._text.per_epoch if self.num_samples is None else ENDLESS

    def starts(self, count: int) -> np.ndarray:
        """Where in raw text the first windows begin."""
        return np.array(list(map(cast(TextWindows, self._text).start_of, range(count))))

    def _build_document_sample_shuffle_indices(self) -> tuple[Any, Any, Any]:
        if self._text is not None:
            return None, None, None
        build, name = super()._build_document_sample_shuffle_indices, f"index-{self.unique_description_hash}"
        documents, samples, shuffle = cache.arrays(Path(self.config.index_folder), name, 3, build)
        return documents, samples, shuffle

    def _query_document_sample_shuffle_indices(self, idx: int) -> tuple[np.ndarray, Any, Any]:
        if self._text is None:
            return super()._query_document_sample_shuffle_indices(idx)
        return self._text[idx], None, None


class WindowsBySet:
    """The first `count` windows of held-out text, set after set. `sets` has their sizes in tokens.

    A window that runs from one set into the next is in both, each time with the loss on that set's tokens.
    """

    def __init__(self, windows: CorpusDataset | BlendedDataset, count: int, sets: Parts, length: int) -> None:
        self._windows, pieces = windows, []
        for number in range(len(sets.names)):
            if isinstance(windows, BlendedDataset):
                spans = np.outer(windows.dataset_index[:count] == number, [0, length])
            else:
                spans = (sets.edges[number : number + 2] - windows.starts(count)[:, None] - 1).clip(0, length)
            pieces.append(np.column_stack([np.arange(count), spans])[spans[:, 0] < spans[:, 1]])
        self._pieces, self.sets = np.concatenate(pieces), replace(sets, sizes=list(map(len, pieces)))

    def __getitem__(self, index: int) -> Sample:
        window, start, stop = self._pieces[index].tolist()
        sample = dict(self._windows[window])
        mask = torch.zeros_like(sample["loss_mask"])
        mask[start:stop] = sample["loss_mask"][start:stop]
        return sample | {"loss_mask": mask}


class RecordWindows:
    """Each record by itself, a long one in consecutive windows. Every token but a record's first is predicted once.

    Args:
        sets: With their sizes in tokens. The attribute counts windows.
    """

    def __init__(self, files: list[TokenFile], length: int, sets: Parts | None = None) -> None:
        self._files, self._length = files, length
        windows = np.concatenate([self._windows_of(number, file) for number, file in enumerate(files)])
        owners = sets.owners(positions_in(files, *windows.T[:2])) if sets else np.zeros(len(windows), int)
        self.sets = sets and replace(sets, sizes=np.bincount(owners, minlength=len(sets.names)).tolist())
        # Longest first, so that the rows of a batch need little padding.
        self._windows = windows[np.lexsort((-windows[:, 2], owners))]
        self.predicted_tokens = int(windows[:, 2].sum())

    def _windows_of(self, number: int, file: TokenFile) -> np.ndarray:
        offsets = file.record_offsets()
        starts, stops = consecutive_windows(offsets[:-1], offsets[1:], self._length)
        return np.stack([np.full_like(starts, number), starts, stops - starts - 1], axis=1)

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> Sample:
        number, start, size = self._windows[index]
        text = torch.from_numpy(self._files[number].tokens[start : start + size + 1].astype(np.int64))
        sample = blank_sample(self._length)
        sample["tokens"][:size], sample["labels"][:size], sample["loss_mask"][:size] = text[:-1], text[1:], 1
        return sample


def blank_sample(length: int) -> Sample:
    return {
        "tokens": torch.zeros(length, dtype=torch.long),
        "labels": torch.zeros(length, dtype=torch.long),
        "loss_mask": torch.zeros(length),
        "position_ids": torch.arange(length),
    }


class Passes:
    """The first `count` samples, then blank ones up to `period`, over and over.

    With a period of whole batches, each validation scores each sample once, however the batches fall on the ranks.

    Args:
        places: The samples' numbers in turn, with blanks among them. `count` counts those too.
    """

    index_split = Split.valid

    def __init__(self, samples: Any, count: int, period: int, length: int, places: np.ndarray | None = None) -> None:
        self._samples, self._count, self._period, self._length = samples, count, period, length
        self._places = places

    def __len__(self) -> int:
        return ENDLESS

    def __getitem__(self, index: int) -> Sample:
        index %= self._period
        number = BLANK if index >= self._count else index if self._places is None else int(self._places[index])
        if number == BLANK:
            return blank_sample(self._length)
        sample = self._samples[number]
        return {key: sample[key] for key in ("tokens", "labels", "loss_mask", "position_ids")}
