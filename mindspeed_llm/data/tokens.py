"""A tokenised corpus in Megatron's `.bin`/`.idx` format."""

import functools
import struct
from pathlib import Path

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDataset

from mindspeed_llm import digests
from mindspeed_llm.data.manifest import Manifest
from mindspeed_llm.data.prompt_records import PromptRecords
from mindspeed_llm.errors import UserError


class TokenFile:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.manifest = Manifest.find(prefix)
        self.kind = self.manifest.kind if self.manifest else None  # None if Megatron's tools wrote it.
        self.packs: np.ndarray | None = None  # Each record's row, if it was packed ahead of time.
        self.shared: np.ndarray | None = None  # If equal pairs are to be skipped, `shared_starts`.
        self.records: PromptRecords | None = None  # Of prompts.
        self.paths = [Path(f"{prefix}.idx"), Path(f"{prefix}.bin")]
        size = self.paths[1].stat().st_size
        if size == 0:
            raise UserError(f"{prefix}.bin is empty. Give a corpus that holds some text.")
        try:
            self._dataset = IndexedDataset(prefix)
        except (AssertionError, KeyError, ValueError, struct.error) as error:
            raise UserError(f"{prefix}.idx is damaged, or is not a Megatron index. Tokenise the data again.") from error
        self._dtype = np.dtype(self._dataset.index.dtype)
        self.sequence_lengths: np.ndarray = self._dataset.sequence_lengths
        self.total = size // self._dtype.itemsize

    def check_size(self) -> None:
        """It reads the whole index, so one rank is enough."""
        if int(self.sequence_lengths.sum(dtype=np.int64)) * self._dtype.itemsize != self.paths[1].stat().st_size:
            raise UserError(
                f"{self.prefix}.bin does not have the size that {self.prefix}.idx states. Copy or tokenise it again."
            )

    def __reduce__(self) -> tuple[type, tuple[str]]:
        # A data worker that is spawned, not forked, must not be sent a copy of the corpus.
        return TokenFile, (self.prefix,)

    @functools.cached_property
    def tokens(self) -> np.ndarray:
        """All of the records, end to end."""
        return np.memmap(self.paths[1], self._dtype, mode="r")

    @functools.cached_property
    def _offsets(self) -> np.ndarray:
        return np.concatenate([[0], self.sequence_lengths.cumsum(dtype=np.int64)])

    def record_offsets(self) -> np.ndarray:
        """Where each record starts in `tokens`, and then where the last one ends."""
        return self._offsets[self._dataset.document_indices]

    def first_sequence_lengths(self) -> np.ndarray:
        return self.sequence_lengths[self._dataset.document_indices[:-1]]

    def last_sequence_lengths(self) -> np.ndarray:
        return self.sequence_lengths[self._dataset.document_indices[1:] - 1]

    def shared_starts(self) -> np.ndarray:
        """In a file of pairs, how many first tokens the two sides of each have in common. It reads every token."""
        offsets, tokens = self.record_offsets(), np.asarray(self.tokens)
        sizes = np.diff(offsets).reshape(-1, 2).min(1)
        for number, (chosen, rejected, size) in enumerate(zip(offsets[:-1:2], offsets[1::2], sizes, strict=True)):
            if (differs := tokens[chosen : chosen + size] != tokens[rejected : rejected + size]).any():
                sizes[number] = differs.argmax()
        return sizes

    def is_trained(self, start: int, stop: int) -> np.ndarray:
        """In a file of samples, every second sequence is trained."""
        return np.searchsorted(self._offsets, np.arange(start, stop), "right") % 2 == 0

    def trained_before(self, positions: np.ndarray) -> np.ndarray:
        trained = self.sequence_lengths * (np.arange(len(self.sequence_lengths)) % 2)
        sequence = np.searchsorted(self._offsets, positions, "right") - 1
        return np.concatenate([[0], trained.cumsum()])[sequence] + (positions - self._offsets[sequence]) * (
            sequence % 2
        )

    def digest(self) -> str:
        return digests.of_all(self.paths)
