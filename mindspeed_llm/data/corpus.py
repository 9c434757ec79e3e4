"""Turning the paths that a user gives into tokenised corpora."""

import itertools
import math
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from mindspeed_llm import digests, sharing
from mindspeed_llm.data import cache, first_format
from mindspeed_llm.data.folders import files_in
from mindspeed_llm.data.hub_files import hub_files
from mindspeed_llm.data.manifest import Manifest
from mindspeed_llm.data.packed import PackedFiles, PackedRecipe
from mindspeed_llm.data.parts import MOST_SETS, Parts, names_of
from mindspeed_llm.data.prompt_records import PromptRecipe, PromptRecords
from mindspeed_llm.data.tokens import TokenFile
from mindspeed_llm.errors import UserError

type Place = str | list[Path] | PackedFiles

_CONTENTS = {
    "text": ("text", "`pretrain`"),
    "samples": ("samples without rejected replies", "`finetune`"),
    "pairs": ("preference pairs", "`finetune --stage dpo`"),
    "labelled": ("samples with labels", "`finetune --stage kto`"),
    "prompts": ("prompts, without their other columns", "`finetune --stage grpo`"),
}


@dataclass(frozen=True)
class Corpus:
    """The tokenised form of one data flag. `raw` has the files that each of `files` was made from, if any.

    Attributes:
        joined: If several names' raw files were joined, how many each name stands for.
    """

    names: list[str]
    files: list[TokenFile]
    weights: list[float] | None
    raw: list[list[Path]]
    joined: Sequence[int] = ()

    def as_flag_value(self) -> list[str]:
        if self.weights is None:
            return [file.prefix for file in self.files]
        return [
            word for weight, file in zip(self.weights, self.files, strict=True) for word in (str(weight), file.prefix)
        ]

    def identity(self) -> dict[str, Any]:
        each = digests.of_each([path for file in self.files for path in file.paths])  # At once, for the ranks to share.
        found: dict[str, object] = {
            "digests": list(map(digests.joined, itertools.batched(each, 2))),
            "weights": self.weights,
        }
        if columns := [Path(file.records.text.filename) for file in self.files if file.records]:  # type: ignore[attr-defined]
            found["columns"] = digests.of_all(columns)
        return found

    @property
    def tokens(self) -> int:
        return sum(file.total for file in self.files)

    @property
    def manifests(self) -> list[Manifest]:
        return [file.manifest for file in self.files if file.manifest]

    def sources(self) -> Iterator[list[tuple[str, int]]]:
        """For each token file, the name and the tokens of each file that went into it."""
        for file, raw in zip(self.files, self.raw, strict=True):
            stored = file.manifest.sources if file.manifest else []
            if raw and len(raw) == len(stored):
                yield [(str(path), size) for path, (_, size) in zip(raw, stored, strict=True)]
            else:
                yield stored or [(file.prefix, file.total)]

    def sets(self) -> Parts | None:
        """Each path as a set to report by name, with its tokens. None if they are one set."""
        if not 1 < len(self.names) <= MOST_SETS:
            return None
        if not self.joined:
            return Parts(names_of(self.names), [file.total for file in self.files])
        (sources,) = self.sources()
        if len(sources) != sum(self.joined):  # Tokens of format 1 do not say.
            return None
        edges = np.cumsum([0, *(size for _, size in sources)])[np.cumsum([0, *self.joined])]
        return Parts(names_of(self.names), np.diff(edges).tolist())


@dataclass(frozen=True)
class Sources:
    """What one data flag names. Each place is the prefix of a `.bin`/`.idx` pair, a list of raw files, or
    MindSpeed-LLM's files of samples. `by_name` has them before raw files were joined."""

    flag: str
    names: list[str]
    places: list[Place]
    weights: list[float] | None
    by_name: list[Place]
    splits: Sequence[str]

    @classmethod
    def find(cls, flag: str, words: Sequence[str], splits: Sequence[str], outputs: Collection[str] = ()) -> Self:
        """`words` are paths, or weights and paths in turn. Raw files without weights are joined in order."""
        names, weights = split_weights(flag, words)
        places = by_name = [_locate(flag, name, splits, outputs) for name in names]
        raw = [place for place in places if isinstance(place, list)]
        sharing.once_per_host(f"access to {names}", lambda: _check_readable(flag, *itertools.chain(*raw)))
        if weights is None and raw == places:
            places = [list(itertools.chain(*raw))]
        return cls(flag, names, places, weights, by_name, splits)

    def load(
        self,
        recipe: cache.Recipe,
        cache_folder: Path,
        vocab_size: int,
        *,
        splits_packs: bool = False,
        prefers_first_format: bool = False,
    ) -> Corpus:
        files = []
        for number, place in enumerate(self.places):
            if isinstance(place, PackedFiles):
                files.append(self._load_packed(place, recipe, cache_folder, vocab_size, splits_packs))
            elif isinstance(place, str):
                files.append(TokenFile(place))
            else:
                earlier = self._first_entry(number, recipe, cache_folder) if prefers_first_format else None
                files.append(TokenFile(earlier or cache.tokenise(place, recipe, cache_folder)))
        sharing.dealt(f"sizes of {[file.prefix for file in files]}", files, TokenFile.check_size)
        for file, place in zip(files, self.places, strict=True):
            self._check(file, recipe, vocab_size)
            if isinstance(recipe, PromptRecipe):
                file.records = self._records(file, place, recipe, cache_folder)
        raw = [each if isinstance(each, list) else [] for each in self.places]
        joined = [len(each) for each in self.by_name if isinstance(each, list)] if len(files) < len(self.names) else []
        return Corpus(self.names, files, self.weights, raw, joined)

    def _records(self, file: TokenFile, place: Place, recipe: PromptRecipe, cache_folder: Path) -> PromptRecords:
        if not isinstance(place, list):
            raise UserError(f"{self.flag}: {file.prefix} lacks its records' other columns. Give the raw files.")
        name = f"{Path(file.prefix).name}-records"
        return PromptRecords(*cache.arrays(cache_folder, name, 2, lambda: recipe.records(place)))

    def _first_entry(self, number: int, recipe: cache.Recipe, cache_folder: Path) -> str | None:
        part = slice(number, number + 1) if self.places == self.by_name else slice(None)
        found = [each for each in self.by_name[part] if isinstance(each, list)]
        return first_format.entry(self.names[part], found, self.splits, recipe, cache_folder)

    def _load_packed(
        self, place: PackedFiles, recipe: cache.Recipe, cache_folder: Path, vocab_size: int, splits_packs: bool
    ) -> TokenFile:
        if recipe.kind not in place.kinds:
            holds, cure = _CONTENTS[place.kinds[0]]
            raise UserError(f"{self.flag}: {place.prefix} holds tokenised {holds}. Use {cure}, or give the raw files.")
        reader = PackedRecipe(place, recipe.kind, recipe.encoder, vocab_size, splits_packs=splits_packs)
        file = TokenFile(cache.tokenise(reader.paths(), reader, cache_folder))
        if reader.has_packs:
            name = f"{Path(file.prefix).name}-packs"
            (file.packs,) = cache.arrays(cache_folder, name, 1, lambda: [np.array(reader.pack_of_each_sample())])
        return file

    def _check(self, file: TokenFile, recipe: cache.Recipe, vocab_size: int) -> None:
        if (file.kind or "text") != recipe.kind:
            holds, cure = _CONTENTS[file.kind or "text"]
            raise UserError(f"{self.flag}: {file.prefix} holds tokenised {holds}. Use {cure}, or give the raw files.")
        if file.manifest is None:
            return
        vocabularies = {file.manifest.vocabulary, recipe.encoder.vocabulary_digest}
        if len(vocabularies - {None}) > 1:
            raise UserError(f"{self.flag}: {file.prefix} was made with another tokenizer. Preprocess it again.")
        if file.manifest.largest_id >= vocab_size:
            raise UserError(
                f"{self.flag}: the tokenizer gives the id {file.manifest.largest_id}, but the model's vocabulary has "
                f"{vocab_size} entries. Use the model's own tokenizer."
            )


def split_weights(flag: str, words: Sequence[str]) -> tuple[list[str], list[float] | None]:
    numbers = [_weight(word) for word in words]
    if all(number is None or os.path.isdir(word) for number, word in zip(numbers, words, strict=True)):
        if len(words) > 2 and len(words) % 2 == 0 and None not in numbers[0::2] and None in numbers[1::2]:
            raise UserError(
                f"{flag}: {words[0]} is a folder, and could be a weight. Write ./{words[0]} or +{words[0]}."
            )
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


def _locate(flag: str, name: str, splits: Sequence[str], outputs: Collection[str]) -> Place:
    name = os.path.expanduser(name)
    prefix = name[:-4] if name.endswith((".bin", ".idx")) else name
    if not os.path.isfile(name) or prefix != name:
        if not os.path.isfile(f"{prefix}.manifest.json") and (packed := PackedFiles.find(flag, prefix)):
            return packed
        if not os.path.isfile(f"{prefix}.idx") and os.path.isfile(f"{prefix}_text_document.idx"):
            prefix += "_text_document"
    pair = [prefix + suffix for suffix in (".bin", ".idx")]
    present = [path for path in pair if os.path.isfile(path)]
    if present == pair:
        _check_readable(flag, *pair)
        return prefix
    if prefix == name and os.path.isfile(name):
        return [Path(name)]
    if present:
        raise UserError(f"{flag}: {present[0]} is there, but its partner is missing. Keep the .bin and .idx together.")
    if os.path.isdir(name):
        return files_in(Path(name), name, splits, outputs)
    if fetched := hub_files(flag, name, splits):
        return fetched
    raise UserError(f"{flag}: there is no file {name}, and no {name}.bin with {name}.idx. Check the path.")


def _check_readable(flag: str, *paths: str | Path) -> None:
    if path := next((path for path in paths if not os.access(path, os.R_OK)), None):
        raise UserError(f"{flag}: {path} cannot be read. Check its permissions.")
