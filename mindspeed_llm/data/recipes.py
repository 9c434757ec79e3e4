"""The two ways from raw files to tokens: as running text, and as samples with trained answers."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mindspeed_llm.data.chat import ChatEncoder, Runs
from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.data.examples import Conversation
from mindspeed_llm.data.fields import BadRecord
from mindspeed_llm.data.formats import KeyMap, Record, read_examples
from mindspeed_llm.data.manifest import Manifest
from mindspeed_llm.data.prompt_types import PromptType, PromptTypeEncoder
from mindspeed_llm.data.readers import Piece, read_pieces
from mindspeed_llm.data.workers import in_order
from mindspeed_llm.errors import UserError

# A sequence of Megatron's token format, whether it ends a document, and which of the files it comes from.
type Sequences = Iterator[tuple[Sequence[int], bool, int]]

_BATCH_CHARACTERS = 1_000_000
_BATCH_RECORDS = 256


@dataclass(frozen=True)
class TextRecipe:
    encoder: Encoder
    json_keys: Sequence[str]
    append_eod: bool

    kind = "text"

    def identity(self) -> Any:
        return [self.encoder.identity(), list(self.json_keys), self._ending()]

    def _ending(self) -> list[int]:
        if not self.append_eod:
            return []
        if self.encoder.eod is None:
            raise UserError("the tokenizer has no end-of-text token to put between records. Set its eos_token.")
        return [self.encoder.eod]

    def sequences(self, paths: Sequence[Path], manifest: Manifest) -> Sequences:
        ending = self._ending()
        for batch in self._batches(paths, manifest):  # The tokenizer spreads each over the cores.
            for (source, piece), ids in zip(batch, self.encoder.encode([piece for _, piece in batch]), strict=True):
                manifest.records += piece.ends_record
                if piece.ends_record and ending and not self.encoder.is_ended(ids):
                    ids += ending
                yield ids, piece.ends_record, source

    def _batches(self, paths: Sequence[Path], manifest: Manifest) -> Iterator[list[tuple[int, Piece]]]:
        batch: list[tuple[int, Piece]] = []
        characters = 0
        for source, path in enumerate(paths):
            for piece, remarks in read_pieces(path, self.json_keys):
                if remarks:
                    manifest.count(remarks)
                if piece is None or piece.is_empty_record:
                    manifest.empty_records += piece is not None
                    continue
                batch.append((source, piece))
                characters += len(piece.text)
                if characters >= _BATCH_CHARACTERS:
                    yield batch
                    batch, characters = [], 0
        if batch:
            yield batch


class _Batch(NamedTuple):
    records: list[tuple[int, Record]]  # Each after its file's number.
    characters: int


class _Tokenised(NamedTuple):
    source: int
    documents: list[Runs]
    remarks: set[str]


class SampleRecipe:
    """A sample is a document whose sequences are in turn given and trained. A pair is two such documents.

    A labelled sample that is undesirable ends with two empty sequences.
    """

    def __init__(
        self,
        encoder: Encoder,
        key_map: KeyMap,
        *,
        pairs: bool,
        workers: int,
        prompt_type: PromptType | None = None,
        append_eod: bool = False,
        labelled: bool = False,
    ) -> None:
        self.encoder, self.kind = encoder, "pairs" if pairs else "labelled" if labelled else "samples"
        self._key_map, self._workers, self._prompt_type, self._append_eod = key_map, workers, prompt_type, append_eod

    @functools.cached_property
    def chat(self) -> ChatEncoder:
        if self._prompt_type is None:
            return ChatEncoder(self.encoder, to_the_end=self.kind != "samples")
        return PromptTypeEncoder(self.encoder, self._prompt_type, append_eod=self._append_eod)

    def identity(self) -> Any:
        return [self.chat.identity(), asdict(self._key_map)]

    def sequences(self, paths: Sequence[Path], manifest: Manifest) -> Sequences:
        batches = _batches(self._records(paths, manifest))
        results = in_order(self._encode, batches, self._workers, lambda batch: batch.characters > 4 * _BATCH_CHARACTERS)
        for source, documents, remarks in itertools.chain.from_iterable(results):
            manifest.records += bool(documents)
            manifest.empty_records += not documents
            if remarks:
                manifest.count(remarks)
            for runs in documents:
                yield from ((run, number == len(runs), source) for number, run in enumerate(runs, start=1))

    def _records(self, paths: Sequence[Path], manifest: Manifest) -> Iterator[tuple[int, Record]]:
        for source, path in enumerate(paths):
            for record in read_examples(
                path, self._key_map, pairs=self.kind == "pairs", labelled=self.kind == "labelled"
            ):
                if not record.examples:
                    manifest.count(record.remarks)
                    continue
                if self.kind == "pairs" and len(record.examples) != 2:
                    raise UserError(
                        f"{record.place}: --stage dpo needs a 'chosen' and a 'rejected' reply in each record, as do "
                        "simpo and orpo. For records with a 'label', use --stage kto."
                    )
                if record.keys not in manifest.formats:
                    manifest.formats.append(record.keys)
                is_chat = self._prompt_type is not None or isinstance(record.examples[0], Conversation)
                if is_chat and manifest.terminator is None:
                    manifest.chat_template, manifest.terminator = self.chat.template, self.chat.terminator()
                    manifest.has_default_template = self.chat.has_default_template
                yield source, record if self.kind == "pairs" else record._replace(examples=record.examples[:1])

    def _encode(self, batch: _Batch) -> list[_Tokenised]:
        results = []
        for source, record in batch.records:
            try:
                found = [each for example in record.examples if (each := self.chat.encode(example))]
            except BadRecord as error:
                raise UserError(f"{record.place}: {error}. Mend or remove this record.") from None
            ending: Runs = [] if record.is_desirable else [[], []]
            documents: list[Runs] = (
                [[*each.runs, *ending] for each in found] if len(found) == len(record.examples) else []
            )
            results.append(_Tokenised(source, documents, record.remarks.union(*(each.remarks for each in found))))
        return results


def _batches(records: Iterable[tuple[int, Record]]) -> Iterator[_Batch]:
    batch: list[tuple[int, Record]] = []
    characters = 0
    for source, record in records:
        batch.append((source, record))
        characters += record.characters
        if len(batch) == _BATCH_RECORDS or characters >= _BATCH_CHARACTERS:
            yield _Batch(batch, characters)
            batch, characters = [], 0
    if batch:
        yield _Batch(batch, characters)
