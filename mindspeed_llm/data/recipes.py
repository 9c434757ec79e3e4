"""The two ways from raw files to tokens: as running text, and as samples with trained answers."""

import collections
import functools
import itertools
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mindspeed_llm.data.chat import ChatEncoder, Encoded
from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.data.formats import Conversation, KeyMap, Record, read_examples
from mindspeed_llm.data.manifest import Manifest
from mindspeed_llm.data.messages import BadRecord
from mindspeed_llm.data.prompt_types import PromptType, PromptTypeEncoder
from mindspeed_llm.data.readers import Piece, read_pieces
from mindspeed_llm.errors import UserError

# A sequence of Megatron's token format, and whether it ends a document.
type Sequences = Iterator[tuple[list[int], bool]]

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
            for piece, ids in zip(batch, self.encoder.encode(batch), strict=True):
                manifest.records += piece.ends_record
                yield ids + ending if piece.ends_record else ids, piece.ends_record

    def _batches(self, paths: Sequence[Path], manifest: Manifest) -> Iterator[list[Piece]]:
        batch: list[Piece] = []
        characters = 0
        for path in paths:
            for piece in read_pieces(path, self.json_keys):
                if piece.is_empty_record:
                    manifest.empty_records += 1
                    continue
                batch.append(piece)
                characters += len(piece.text)
                if characters >= _BATCH_CHARACTERS:
                    yield batch
                    batch, characters = [], 0
        if batch:
            yield batch


class SampleRecipe:
    """A sample is a document whose sequences are in turn given and trained. A pair is two such documents."""

    def __init__(
        self,
        encoder: Encoder,
        key_map: KeyMap,
        *,
        pairs: bool,
        workers: int,
        prompt_type: PromptType | None = None,
        append_eod: bool = False,
    ) -> None:
        self.encoder, self.kind = encoder, "pairs" if pairs else "samples"
        self._key_map, self._workers, self._prompt_type, self._append_eod = key_map, workers, prompt_type, append_eod

    @functools.cached_property
    def chat(self) -> ChatEncoder:
        if self._prompt_type is None:
            return ChatEncoder(self.encoder, to_the_end=self.kind == "pairs")
        return PromptTypeEncoder(self.encoder, self._prompt_type, append_eod=self._append_eod)

    def identity(self) -> Any:
        return [self.chat.identity(), asdict(self._key_map)]

    def sequences(self, paths: Sequence[Path], manifest: Manifest) -> Sequences:
        batches = _record_batches(self._records(paths, manifest))
        for documents in itertools.chain.from_iterable(_in_order(self._encode, batches, self._workers)):
            manifest.records += bool(documents)
            manifest.empty_records += not documents
            manifest.shortened_records += not all(each.is_whole for each in documents)
            for runs, _ in documents:
                yield from ((run, number == len(runs)) for number, run in enumerate(runs, start=1))

    def _records(self, paths: Sequence[Path], manifest: Manifest) -> Iterator[Record]:
        for path in paths:
            for record in read_examples(path, self._key_map):
                if self.kind == "pairs" and len(record.examples) != 2:
                    raise UserError(
                        f"{record.place}: --stage dpo needs a 'chosen' and a 'rejected' reply in each record."
                    )
                if record.keys not in manifest.formats:
                    manifest.formats.append(record.keys)
                is_chat = self._prompt_type is not None or isinstance(record.examples[0], Conversation)
                if is_chat and manifest.terminator is None:
                    manifest.chat_template, manifest.terminator = self.chat.template, self.chat.terminator()
                    manifest.has_default_template = self.chat.has_default_template
                yield record if self.kind == "pairs" else record._replace(examples=record.examples[:1])

    def _encode(self, records: Sequence[Record]) -> list[list[Encoded]]:
        results = []
        for record in records:
            try:
                documents = [each for example in record.examples if (each := self.chat.encode(example))]
            except BadRecord as error:
                raise UserError(f"{record.place}: {error}. Mend or remove this record.") from None
            results.append(documents if len(documents) == len(record.examples) else [])
        return results


def _record_batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    characters = 0
    for record in records:
        batch.append(record)
        characters += len(record.examples[0].text) if isinstance(record.examples[0], Piece) else 0
        if len(batch) == _BATCH_RECORDS or characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


_work: Any = None


def _start_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _do_work(item: Any) -> Any:
    return _work(item)


def _in_order[Item, Result](work: Callable[[Item], Result], items: Iterator[Item], workers: int) -> Iterator[Result]:
    """`map` over processes, reading only a little ahead. The first item is done here, so a small file starts none."""
    yield from map(work, itertools.islice(items, 1 if workers > 1 else None))
    # Forked, because a new interpreter would spend seconds on imports.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (work,)) as pool:
        pending: collections.deque[Any] = collections.deque()
        for item in items:
            pending.append(pool.submit(_do_work, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
