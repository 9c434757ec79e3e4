"""Turning the paths that a user gives into tokenised corpora."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindspeed_llm.data import cache
from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.data.tokens import TokenFile
from mindspeed_llm.errors import UserError


@dataclass(frozen=True)
class Corpus:
    """The tokenised form of one data flag."""

    names: list[str]
    files: list[TokenFile]
    weights: list[float] | None
    empty_records: int

    def as_flag_value(self) -> list[str]:
        if self.weights is None:
            return [file.prefix for file in self.files]
        return [
            word for weight, file in zip(self.weights, self.files, strict=True) for word in (str(weight), file.prefix)
        ]

    def identity(self) -> dict[str, Any]:
        return {"digests": [file.digest() for file in self.files], "weights": self.weights}

    @property
    def tokens(self) -> int:
        return sum(file.total for file in self.files)


@dataclass(frozen=True, kw_only=True)
class CorpusLoader:
    encoder: Encoder
    json_keys: Sequence[str]
    append_eod: bool
    cache_folder: Path
    vocab_size: int

    def load(self, flag: str, words: Sequence[str]) -> Corpus:
        """`words` are paths, or weights and paths in turn. Raw files without weights are joined in order."""
        names, weights = split_weights(flag, words)
        found = [_locate(flag, name) for name in names]
        raw = [place for place in found if isinstance(place, Path)]
        groups: list[Any] = (
            [raw]
            if weights is None and raw == found
            else [[place] if isinstance(place, Path) else place for place in found]
        )
        files, empty_records = [], 0
        for group in groups:
            prefix, empty = (group, 0) if isinstance(group, str) else self._tokenise(flag, group)
            files.append(TokenFile(prefix))
            empty_records += empty
        return Corpus(names, files, weights, empty_records)

    def _tokenise(self, flag: str, paths: list[Path]) -> tuple[str, int]:
        prefix, manifest = cache.tokenise(
            paths, self.encoder, json_keys=self.json_keys, append_eod=self.append_eod, folder=self.cache_folder
        )
        if manifest.largest_id >= self.vocab_size:
            raise UserError(
                f"{flag}: the tokenizer gives the id {manifest.largest_id}, but the model's vocabulary has "
                f"{self.vocab_size} entries. Use the model's own tokenizer."
            )
        return prefix, manifest.empty_records


def split_weights(flag: str, words: Sequence[str]) -> tuple[list[str], list[float] | None]:
    numbers = [_weight(word) for word in words]
    if all(number is None for number in numbers):
        return list(words), None
    weights = [number for number in numbers[0::2] if number is not None]
    if 2 * len(weights) != len(words) or not all(0 < weight < math.inf for weight in weights):
        raise UserError(f"{flag}: give paths alone, or a weight above 0 before each path, as in `0.7 a.txt 0.3 b.txt`.")
    return list(words[1::2]), weights


def _weight(word: str) -> float | None:
    try:
        return None if os.path.isfile(word) or os.path.isfile(f"{word}.idx") else float(word)
    except ValueError:
        return None


def _locate(flag: str, name: str) -> str | Path:
    """The prefix of a `.bin`/`.idx` pair, or the path of a raw file."""
    name = os.path.expanduser(name)
    prefix = name[:-4] if name.endswith((".bin", ".idx")) else name
    pair = [prefix + suffix for suffix in (".bin", ".idx")]
    present = [path for path in pair if os.path.isfile(path)]
    is_raw = prefix == name and os.path.isfile(name) and present != pair
    for path in [name] if is_raw else present:
        if not os.access(path, os.R_OK):
            raise UserError(f"{flag}: {path} cannot be read. Check its permissions.")
    if is_raw:
        return Path(name)
    if present == pair:
        return prefix
    if present:
        raise UserError(f"{flag}: {present[0]} is there, but its partner is missing. Keep the .bin and .idx together.")
    if os.path.isdir(name):
        raise UserError(f"{flag}: {name} is a folder. Name the files in it, as in {os.path.join(name, '*.jsonl')}.")
    raise UserError(f"{flag}: there is no file {name}, and no {name}.bin with {name}.idx. Check the path.")
