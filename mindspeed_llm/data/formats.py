"""Recognising a fine-tuning record by its keys."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from mindspeed_llm.data.files import kind_of
from mindspeed_llm.data.json_records import looks_like_json
from mindspeed_llm.data.messages import (
    ROLE_TAGS,
    BadRecord,
    Message,
    holds_messages,
    list_of,
    messages_of,
    shared_start,
    text_of,
    tools_of,
)
from mindspeed_llm.data.readers import Piece, listed_keys, read_pieces, read_records
from mindspeed_llm.data.tables import plain_key
from mindspeed_llm.errors import UserError

_DIALOGUES = ("messages", "conversations", "conversation")
_REQUESTS = ("instruction", "question", "prompt", "query", "input")
_ANSWERS = ("output", "response", "answer", "completion")
_PAIR, _TEXT = ("chosen", "rejected"), ("text",)
# In order of precedence: the keys that a format needs.
_FORMATS = (
    _PAIR,
    *((key,) for key in _DIALOGUES),
    *(("instruction", "output"), ("question", "answer"), ("prompt", "completion")),
    *itertools.product(_REQUESTS, _ANSWERS),
    _TEXT,
)
# Each follows the request on a new line.
_ADDITIONS = ("query", "input", "context")
_SYSTEM = ("system", "system_prompt")
_BACKGROUND = (*_SYSTEM, "history", "tools")
KEYS = frozenset({*_ADDITIONS, *_BACKGROUND, "label"}.union(*_FORMATS))


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]]


class Completion(NamedTuple):
    """Text that is formatted already, and takes no chat template."""

    prompt: str
    completion: str


_NOTHING = Completion("", "")

type Example = Conversation | Completion | Piece


class Record(NamedTuple):
    """One example, or the chosen and the rejected one of a pair."""

    place: str
    keys: str
    examples: list[Example]


@dataclass(frozen=True)
class KeyMap:
    """`--map-keys`: the user's column for each of our keys, and their spelling of messages.

    Attributes:
        ignored: Keys that count only if they are mapped.
    """

    columns: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    ignored: Sequence[str] = ()

    @classmethod
    def parse(cls, words: Sequence[str]) -> Self:
        try:
            is_json = len(words) == 1 and words[0].lstrip().startswith("{")
            given: Any = json.loads(words[0]) if is_json else dict(word.split("=", 1) for word in words)
            tags = dict(given.pop("tags", {}))
            if not all(isinstance(value, str | None) for value in (*given.values(), *tags.values())):
                raise ValueError("a column's name is not text")
        except (ValueError, TypeError) as error:
            raise UserError("--map-keys takes pairs, as in `question=Q answer=A`, or one JSON object.") from error
        for known, names in ((KEYS, given), ({*ROLE_TAGS, "role_tag", "content_tag"}, tags)):
            if unknown := sorted(names.keys() - known):
                raise UserError(
                    f"--map-keys: {unknown[0]!r} is not one of {', '.join(sorted(known))}. Ours come first."
                )
        return cls({key: plain_key(column) for key, column in given.items() if column}, tags)

    def wanted(self) -> frozenset[str]:
        return KEYS.union(self.columns.values())

    def renamed(self, record: Mapping[str, Any]) -> dict[str, Any]:
        taken = {*self.columns, *self.columns.values(), *self.ignored}
        others = {key: value for key, value in record.items() if key not in taken}
        return others | {key: record[column] for key, column in self.columns.items() if column in record}

    def format_of(self, fields: Mapping[str, Any]) -> tuple[str, ...] | None:
        """Mapped keys come first. A table has every column in every row, so then filled ones beat empty ones."""

        def rank(keys: tuple[str, ...]) -> tuple[bool, bool, bool]:
            is_filled = keys != _TEXT and all(fields[key] not in (None, "") for key in keys)
            return keys[-1] in self.columns, keys[0] in self.columns, is_filled

        return max((keys for keys in _FORMATS if all(key in fields for key in keys)), key=rank, default=None)

    def request_of(self, keys: tuple[str, ...], fields: Mapping[str, Any]) -> str | None:
        if keys != _PAIR:
            return keys[0]
        present = [key for key in (*_DIALOGUES, *_REQUESTS) if key in fields]
        return max(present, key=lambda key: (key in self.columns, bool(fields[key])), default=None)


def _has_records(path: Path) -> bool:
    return kind_of(path) != "text" or looks_like_json(path)


def kind_of_records(path: Path, key_map: KeyMap) -> str:
    """Going by the first record: "pairs", "samples", or "text" for anything else."""
    first = next(read_records(path, key_map.wanted()), None) if _has_records(path) else None
    keys = first and key_map.format_of(key_map.renamed(first[1]))
    return "pairs" if keys == _PAIR else "text" if keys in (None, _TEXT) else "samples"


def read_examples(path: Path, key_map: KeyMap) -> Iterator[Record]:
    if not _has_records(path):
        yield from (Record(str(path), "text", [piece]) for piece in read_pieces(path, ()))
        return
    unseen = set(key_map.columns.values())
    for place, stored in read_records(path, key_map.wanted()):
        unseen -= stored.keys()
        fields = key_map.renamed(stored)
        if (keys := key_map.format_of(fields)) is None:
            raise UserError(
                f"{place}: these keys match no format: {listed_keys(stored)}. Mend the record, or name its keys, "
                "as in --map-keys question=KEY answer=KEY."
            )
        request = key_map.request_of(keys, fields)
        used = _used_keys(keys, request)
        if ignored := [key for key in key_map.columns if key in fields and key not in used]:
            raise UserError(f"{place}: it is read as {'/'.join(keys)}, which has no {ignored[0]}. Change --map-keys.")
        try:
            examples = _examples(keys, request, fields, key_map.tags)
        except BadRecord as error:
            raise UserError(f"{place}: {error}. Mend or remove this record.") from error
        yield Record(place, "/".join(keys) + _remark(request, examples[0]), examples)
    if unseen:
        raise UserError(f"--map-keys names {min(unseen)!r}, which no record of {path} has. Check its spelling.")


def _used_keys(keys: tuple[str, ...], request: str | None) -> set[str | None]:
    if keys == _TEXT:
        return {*keys}
    return {*keys, request, *_BACKGROUND, "label", *(_ADDITIONS if request in _REQUESTS else ())}


def _remark(request: str | None, example: Example) -> str:
    if not isinstance(example, Completion) or not example.completion:
        return ""
    return " with no chat template" + ("" if request else ", after the text that they share")


def _examples(
    keys: tuple[str, ...], request: str | None, fields: Mapping[str, Any], tags: Mapping[str, str]
) -> list[Example]:
    if keys == _TEXT:
        return [Piece(text_of(fields["text"], "'text'"))]
    if keys == _PAIR:
        return _pair(request, fields, tags)
    if len(keys) == 1:
        return [_conversation(fields, messages_of(fields[keys[0]], repr(keys[0]), tags))]
    if str(fields.get("label")).lower() == "false":  # How unpaired preferences mark a bad answer.
        return [_NOTHING]
    return [_answered(fields, keys[0], keys[1], tags)]


def _pair(request: str | None, fields: Mapping[str, Any], tags: Mapping[str, str]) -> list[Example]:
    replies = [_messages_or_text(fields, key, tags) for key in _PAIR]
    if all(isinstance(reply, list) and reply and reply[0]["role"] != "assistant" for reply in replies):
        # Each is a whole conversation, and what they share is the prompt.
        shared = min(shared_start(*replies), *(len(reply) - 1 for reply in replies))
        return [_conversation(fields, reply[shared:], prompt=reply[:shared]) for reply in replies]
    if request is not None:
        return [_answered(fields, request, key, tags) for key in _PAIR]
    prompt = replies[0][: shared_start(*replies)] if all(isinstance(reply, str) for reply in replies) else ""
    prompt = prompt[: max(0, prompt.rfind(" "))]  # Not in the middle of a word.
    if not prompt.strip():
        raise BadRecord("'chosen' and 'rejected' have no prompt that we know; --map-keys question=KEY names one")
    return [Completion(prompt, reply[len(prompt) :]) for reply in replies]


def _messages_or_text(fields: Mapping[str, Any], key: str, tags: Mapping[str, str]) -> Any:
    value = fields[key]
    is_encoded = key in ("prompt", "completion", *_PAIR) and holds_messages(value)
    if key in _DIALOGUES or is_encoded or isinstance(value, list | dict):
        return messages_of(value, repr(key), tags)
    return text_of(value, repr(key))


def _answered(fields: Mapping[str, Any], request_key: str, answer_key: str, tags: Mapping[str, str]) -> Example:
    request, answer = (_messages_or_text(fields, key, tags) for key in (request_key, answer_key))
    # By the keys and not their values, so that all rows of a table are read alike.
    is_formatted = request_key == "prompt" and answer_key in ("completion", *_PAIR)
    if is_formatted and fields.keys().isdisjoint({*_BACKGROUND, *_ADDITIONS}) and type(request) is type(answer) is str:
        return Completion(request, answer) if request.strip() else _NOTHING
    if isinstance(request, str):
        additions = [text_of(fields.get(key), repr(key)) for key in _ADDITIONS if key != request_key]
        if not (content := "\n".join(text for text in (request, *additions) if text.strip())):
            return _NOTHING
        request = [{"role": "user", "content": content}]
    if isinstance(answer, str):
        answer = [{"role": "assistant", "content": answer}]
    history = _history(fields.get("history"))
    if answer_key in _PAIR:
        return _conversation(fields, answer, prompt=history + request)
    return _conversation(fields, history + _untrained(request) + answer)


def _history(value: Any) -> list[Message]:
    turns = list_of(value, "'history'")
    if not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise BadRecord("'history' must be a list of [question, answer] pairs")
    return [
        {"role": role, "content": text_of(text, "'history'")}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


def _untrained(messages: Sequence[Message]) -> list[Message]:
    return [message | {"weight": 0} for message in messages]


def _conversation(fields: Mapping[str, Any], messages: list[Message], prompt: Sequence[Message] = ()) -> Conversation:
    messages = _untrained(prompt) + messages
    system = text_of(next(filter(None, map(fields.get, _SYSTEM)), None), "'system'")
    if system and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return Conversation(messages, tools_of(fields.get("tools")))
