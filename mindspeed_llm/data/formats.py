"""Recognising a fine-tuning record by its keys."""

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
# In order of precedence: the keys that a format needs.
_FORMATS = (
    ("chosen", "rejected"),
    *((key,) for key in _DIALOGUES),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "response"),
    ("query", "response"),
    ("input", "output"),
    ("text",),
)
_PAIR, _TEXT = _FORMATS[0], _FORMATS[-1]
# What follows a request on a new line.
_ADDITIONS = {"instruction": ("input", "context"), "prompt": ("query",)}
_REQUESTS = ("instruction", "prompt", "question", "query", "input")
KEYS = frozenset({"system", "history", "tools", "context"}.union(*_FORMATS))


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]]


class Completion(NamedTuple):
    """Text that is formatted already, and takes no chat template."""

    prompt: str
    completion: str


type Example = Conversation | Completion | Piece


class Record(NamedTuple):
    """One example, or the chosen and the rejected one of a pair."""

    place: str
    keys: str
    examples: list[Example]


@dataclass(frozen=True)
class KeyMap:
    """`--map-keys`: the user's column for each of our keys, and their spelling of messages."""

    columns: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)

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
        """Where the mapped keys are a whole format, no other format can take its place."""
        mapped = {key: record[column] for key, column in self.columns.items() if column in record}
        others = {key: value for key, value in record.items() if key not in self.columns.values()}
        if _format_of(self.columns):
            others = {key: others[key] for key in ("system", "history", "tools") if key in others} | (
                {key: others[key] for key in (*_DIALOGUES, *_REQUESTS) if key in others} if "chosen" in mapped else {}
            )
            if "instruction" in mapped and "input" in record and "input" not in self.columns.values():
                others["input"] = record["input"]
        return others | mapped


def kind_of_records(path: Path, key_map: KeyMap) -> str:
    """Going by the first record: "pairs", "samples", or "text" for anything else."""
    first = None if kind_of(path) == "text" else next(read_records(path, key_map.wanted()), None)
    keys = first and _format_of(key_map.renamed(first[1]))
    return "pairs" if keys == _PAIR else "text" if keys in (None, _TEXT) else "samples"


def read_examples(path: Path, key_map: KeyMap) -> Iterator[Record]:
    if kind_of(path) == "text" and not looks_like_json(path):
        yield from (Record(str(path), "text", [piece]) for piece in read_pieces(path, ()))
        return
    unseen = set(key_map.columns.values())
    for place, stored in read_records(path, key_map.wanted()):
        unseen -= stored.keys()
        fields = key_map.renamed(stored)
        # A table has every column in every row, so a filled format beats an empty one.
        keys = _format_of({key: value for key, value in fields.items() if value not in (None, "")})
        if keys in (None, _TEXT):
            keys = _format_of(fields)
        if keys is None:
            raise UserError(
                f"{place}: these keys match no format: {listed_keys(stored)}. Mend the record, or name its keys, "
                "as in --map-keys question=KEY answer=KEY."
            )
        try:
            yield Record(place, "/".join(keys), _examples(keys, fields, key_map.tags))
        except BadRecord as error:
            raise UserError(f"{place}: {error}. Mend or remove this record.") from error
    if unseen:
        raise UserError(f"--map-keys names {min(unseen)!r}, which no record of {path} has. Check its spelling.")


def _format_of(fields: Mapping[str, Any]) -> tuple[str, ...] | None:
    return next((keys for keys in _FORMATS if all(key in fields for key in keys)), None)


def _examples(keys: tuple[str, ...], fields: Mapping[str, Any], tags: Mapping[str, str]) -> list[Example]:
    if keys == _TEXT:
        return [Piece(text_of(fields["text"], "'text'"))]
    if keys == _PAIR:
        return _pair(fields, tags)
    if len(keys) == 1:
        return [_conversation(fields, messages_of(fields[keys[0]], repr(keys[0]), tags))]
    return [_answered(fields, keys[0], keys[1], tags)]


def _pair(fields: Mapping[str, Any], tags: Mapping[str, str]) -> list[Example]:
    replies = [_messages_or_text(fields, key, tags) for key in _PAIR]
    if all(isinstance(reply, list) and reply and reply[0]["role"] != "assistant" for reply in replies):
        # Each is a whole conversation, and what they share is the prompt.
        shared = min(shared_start(*replies), *(len(reply) - 1 for reply in replies))
        return [_conversation(fields, reply[shared:], prompt=reply[:shared]) for reply in replies]
    request = next((key for key in (*_DIALOGUES, *_REQUESTS) if fields.get(key)), None)
    if request is not None:
        return [_answered(fields, request, key, tags) for key in _PAIR]
    if not all(isinstance(reply, str) for reply in replies):
        raise BadRecord("'chosen' and 'rejected' have no prompt")
    prompt = replies[0][: shared_start(*replies)]
    prompt = prompt[: max(0, prompt.rfind(" "))]  # Not in the middle of a word.
    return [Completion(prompt, reply[len(prompt) :]) for reply in replies]


def _messages_or_text(fields: Mapping[str, Any], key: str, tags: Mapping[str, str]) -> Any:
    value = fields[key]
    is_encoded = isinstance(value, str) and value.startswith(('[{"role"', '[{"from"', '{"role"', '{"from"'))
    if key in _DIALOGUES or is_encoded or isinstance(value, list | dict):
        return messages_of(value, repr(key), tags)
    return text_of(value, repr(key))


def _answered(fields: Mapping[str, Any], request_key: str, answer_key: str, tags: Mapping[str, str]) -> Example:
    request, answer = (_messages_or_text(fields, key, tags) for key in (request_key, answer_key))
    is_formatted = request_key == "prompt" and answer_key != "response"
    has_context = any(fields.get(key) for key in ("system", "history", "tools", "query"))
    if is_formatted and isinstance(request, str) and isinstance(answer, str) and not has_context:
        return Completion(request, answer)
    if isinstance(request, str):
        additions = [text_of(fields.get(key), repr(key)) for key in _ADDITIONS.get(request_key, ())]
        request = [{"role": "user", "content": "\n".join(text for text in (request, *additions) if text.strip())}]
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
    system = text_of(fields.get("system"), "'system'")
    if system and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return Conversation(messages, tools_of(fields.get("tools")))
