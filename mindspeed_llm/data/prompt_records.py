"""Prompts for a model to answer, each with its record's other columns, which a reward may need."""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, Self, cast

import numpy as np

from mindspeed_llm.data import examples
from mindspeed_llm.data.chat import ChatEncoder
from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.data.examples import ADDITIONS, BACKGROUND, DIALOGUES, PAIR, REQUESTS, Completion, Conversation
from mindspeed_llm.data.fields import HAS_MEDIA, BadRecord, Fields, with_plain_keys
from mindspeed_llm.data.formats import KeyMap
from mindspeed_llm.data.manifest import Manifest
from mindspeed_llm.data.messages import Message, is_message
from mindspeed_llm.data.readers import Piece, Stored, listed_keys, read_records
from mindspeed_llm.data.recipes import Sequences
from mindspeed_llm.errors import UserError

_ANSWER = {"completion": "answer"}  # So that a prompt is read just as it would be beside an answer.


class PromptRecord(NamedTuple):
    """As a reward sees it. `prompt` is text, or a list of messages."""

    prompt: object
    columns: dict[str, object]


class PromptRecords(NamedTuple):
    """Those of one token file, as lines of JSON that are mapped from the cache. The last lists the columns."""

    text: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, records: Iterator[PromptRecord]) -> Self:
        text, ends, names = bytearray(), [0], dict[str, None]()
        for record in records:
            text += json.dumps(record, default=str).encode()
            ends.append(len(text))
            names |= dict.fromkeys(record.columns)
        text += json.dumps([None, names]).encode()
        return cls(np.frombuffer(text, np.uint8), np.array([*ends, len(text)]))

    def record(self, number: int) -> PromptRecord:
        return PromptRecord(*json.loads(self.text[self.ends[number] : self.ends[number + 1]].tobytes()))

    def column_names(self) -> list[str]:
        return list(self.record(len(self.ends) - 2).columns)


class _Read(NamedTuple):
    source: int
    place: str
    key: str
    prompt: str | Conversation
    stored: Stored


class PromptRecipe:
    """A prompt is stored as a sample whose answer is one end-of-text token, so it is split and mixed as samples are."""

    kind = "prompts"

    def __init__(self, encoder: Encoder, key_map: KeyMap) -> None:
        self.encoder, self._key_map = encoder, key_map

    @functools.cached_property
    def chat(self) -> ChatEncoder:
        return ChatEncoder(self.encoder)

    def identity(self) -> list[object]:
        return [self.chat.identity(), asdict(self._key_map)]

    def sequences(self, paths: Sequence[Path], manifest: Manifest) -> Sequences:
        for source, place, key, prompt, _ in self._prompts(paths, manifest):
            if isinstance(prompt, str):
                (ids,), key = self.encoder.encode([Piece(prompt, ends_record=False)]), f"{key} with no chat template"
            else:
                try:
                    ids = self.chat.prompt(*prompt)
                except BadRecord as error:
                    raise UserError(f"{place}: {error}. Mend or remove this record.") from None
                if manifest.terminator is None:
                    manifest.chat_template, manifest.terminator = self.chat.template, self.chat.terminator()
                    manifest.has_default_template = self.chat.has_default_template
            manifest.records += 1
            manifest.formats += [key] * (key not in manifest.formats)
            yield from ((ids, False, source), ([self.encoder.hugging_face.eos_token_id], True, source))

    def records(self, paths: Sequence[Path]) -> PromptRecords:
        return PromptRecords.of(map(self._as_record, self._prompts(paths, Manifest(kind=self.kind, vocabulary=None))))

    def _as_record(self, read: _Read) -> PromptRecord:
        own = {name: value for name, value in read.stored.items() if name.strip().lower() != "prompt"}
        plain, columns = with_plain_keys(read.stored), self._key_map.columns
        own |= {"answer": plain.get(columns["answer"])} if "answer" in columns else {}
        given = plain.get(columns.get("prompt", "prompt")) if read.key == "prompt" else None
        if isinstance(read.prompt, str) or isinstance(given, list):
            return PromptRecord(read.prompt if isinstance(read.prompt, str) else given, own)
        return PromptRecord(read.prompt.messages, own)

    def _prompts(self, paths: Sequence[Path], manifest: Manifest) -> Iterator[_Read]:
        key_map = self._key_map
        for source, path in enumerate(paths):
            unseen = set(key_map.columns.values())
            for place, stored in read_records(path, key_map.wanted(), None, is_message):
                unseen -= (plain := with_plain_keys(stored)).keys()
                renamed = key_map.renamed(plain, pairs=False)
                key = key_map.request_of(PAIR, renamed)
                key = "prompt" if "prompt" in renamed and key not in key_map.columns else key
                if key is None:
                    raise UserError(
                        f"{place}: it has no 'prompt', only {listed_keys(stored)}. Mend the record, or name that key, "
                        "as in --map-keys prompt=KEY."
                    )
                try:
                    prompt = self._prompt_of(key, renamed, remarks := set[str]())
                except BadRecord as error:
                    raise UserError(f"{place}: {error}. Mend or remove this record.") from error
                if HAS_MEDIA in remarks or Fields(renamed).has_media():
                    manifest.count([HAS_MEDIA])
                elif prompt:
                    yield _Read(source, place, key, prompt, stored)
                else:
                    manifest.empty_records += 1
            if unseen:
                raise UserError(f"--map-keys names {min(unseen)!r}, which no record of {path} has. Check its spelling.")

    def _prompt_of(self, key: str, record: Stored, remarks: set[str]) -> str | Conversation | None:
        """Beside `prompt`, a column such as `context` or `question` is the reward's, as in TRL."""
        used = {key, *BACKGROUND, *examples.SETTINGS, *(() if key == "prompt" else (*REQUESTS, *ADDITIONS))}
        fields = Fields({name: value for name, value in record.items() if name in used} | _ANSWER, remarks)
        keys = (key,) if key in DIALOGUES else (key, *_ANSWER)
        (example,) = examples.Reader(fields, self._key_map.tags, self._key_map.columns).examples(keys, key)
        if not isinstance(example, Conversation):
            return example.prompt if isinstance(example, Completion) else None
        messages = [{name: value for name, value in each.items() if name != "weight"} for each in example.messages]
        if messages and messages[-1]["role"] == "assistant":
            messages.pop()  # The record's own answer.
        if messages and messages[-1]["role"] == "assistant":
            raise BadRecord("its prompt ends with the assistant's turn, and the model would answer itself")
        has_text = any(each.get("content") for each in messages)
        return example._replace(messages=cast(list[Message], messages)) if has_text else None
