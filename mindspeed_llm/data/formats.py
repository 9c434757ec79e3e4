"""Recognising a fine-tuning record by its keys."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from mindspeed_llm.data import examples
from mindspeed_llm.data.examples import ADDITIONS, BACKGROUND, DIALOGUES, PAIR, REQUESTS, Completion, Example
from mindspeed_llm.data.fields import (
    HAS_MEDIA,
    MARKED_OFF,
    MARKS,
    MEDIA,
    VERDICTS,
    BadRecord,
    Fields,
    plain_key,
    set_aside,
    with_plain_keys,
)
from mindspeed_llm.data.files import kind_of
from mindspeed_llm.data.json_records import looks_like_json
from mindspeed_llm.data.messages import REASONING, ROLE_TAGS, is_message
from mindspeed_llm.data.readers import Stored, listed_keys, members_of, pieces_of, read_pieces, read_records
from mindspeed_llm.data.values import characters_in, text_of
from mindspeed_llm.errors import UserError

_ANSWERS = ("output", "response", "answer", "completion")
_TEXT = ("text",)
# In order of precedence: the keys that a format needs.
_FORMATS = (
    PAIR,
    *((key,) for key in DIALOGUES),
    *(("instruction", "output"), ("question", "answer"), ("prompt", "completion")),
    *itertools.product(REQUESTS, _ANSWERS),
    _TEXT,
)
# Other spellings of a pair. With one of the halves, the record is a sample too, and so a pair only for DPO.
_PAIRS = (
    ("chosen_messages", "rejected_messages"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
)
_HALVES = (
    *((key, "rejected_messages") for key in DIALOGUES),
    *((key, "rejected_response") for key in (*DIALOGUES, *_ANSWERS)),
)
KEYS = frozenset({*ADDITIONS, *BACKGROUND, "label"}.union(*_FORMATS))
# They have a use, but do not tell a format or a table's header.
_EXTRAS = frozenset({*MARKS, *VERDICTS, *MEDIA, *REASONING, *examples.SETTINGS, "functions", "instances"})


class Record(NamedTuple):
    """One example, or the chosen and the rejected one of a pair. None if it is skipped, and then a remark says why."""

    place: str
    keys: str
    examples: list[Example]
    remarks: set[str]
    characters: int = 0
    is_desirable: bool = True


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
        for known, names in ((KEYS | _EXTRAS, given), ({*ROLE_TAGS, "role_tag", "content_tag"}, tags)):
            if unknown := sorted(names.keys() - known):
                raise UserError(
                    f"--map-keys: {unknown[0]!r} is not one of {', '.join(sorted(known))}. Ours come first."
                )
        ignored = tuple(key for key, column in given.items() if not column and key in _EXTRAS)
        return cls({key: plain_key(column) for key, column in given.items() if column}, tags, ignored)

    def wanted(self) -> frozenset[str]:
        return KEYS.union(self.columns.values(), *_PAIRS)

    def renamed(self, record: Stored, *, pairs: bool) -> Stored:
        displaced, mapped = {*self.columns, *self.ignored}, self.columns.values()
        fields = {set_aside(key) if key in displaced else key: record[key] for key in record if key not in mapped}
        fields |= {key: record[column] for key, column in self.columns.items() if column in record}
        if "preferred_output" in fields and isinstance(request := fields.get("input"), dict):  # OpenAI's pairs.
            fields = {key: each for key, each in fields.items() if key != "input"} | with_plain_keys(request)
        if "chosen" not in fields and "rejected" not in fields:
            for spelling in (*_PAIRS, *(_HALVES if pairs else ())):
                if all(key in fields for key in spelling):
                    fields.update(zip(PAIR, [fields.pop(key) for key in spelling], strict=True))
                    break
        return fields

    def format_of(self, fields: Stored) -> tuple[str, ...] | None:
        """Mapped keys come first. A table has every column in every row, so then filled ones beat empty ones."""

        def rank(keys: tuple[str, ...]) -> tuple[bool, bool, bool]:
            is_filled = keys != _TEXT and all(fields[key] not in (None, "") for key in keys)
            return keys[-1] in self.columns, keys[0] in self.columns, is_filled

        return max((keys for keys in _FORMATS if all(key in fields for key in keys)), key=rank, default=None)

    def request_of(self, keys: tuple[str, ...], fields: Stored) -> str | None:
        if keys != PAIR:
            return keys[0]
        present = [key for key in (*DIALOGUES, *REQUESTS) if key in fields]
        return max(present, key=lambda key: (key in self.columns, bool(fields[key])), default=None)


def _has_records(path: Path) -> bool:
    return kind_of(path) != "text" or looks_like_json(path)


def _records(path: Path, key_map: KeyMap, *, pairs: bool) -> Iterator[tuple[str, Stored, Stored]]:
    """Each as it is stored, and with our keys."""
    for place, stored in read_records(path, key_map.wanted(), _EXTRAS, is_message):
        fields = key_map.renamed(stored, pairs=pairs)
        members = [] if key_map.format_of(fields) else members_of(place, stored, key_map.wanted())
        found = [(at, each, key_map.renamed(each, pairs=pairs)) for at, each in members]
        # Beside a question, a list of texts holds answers or turns, and would be trained without it.
        if found and key_map.format_of(found[0][2]) != _TEXT:
            yield from found
        else:
            yield place, stored, fields


def kind_of_records(path: Path, key_map: KeyMap) -> str:
    """Going by the first record: "pairs", "samples", or "text" for anything else."""
    first = next(_records(path, key_map, pairs=False), None) if _has_records(path) else None
    keys = first and key_map.format_of(first[2])
    return "pairs" if keys == PAIR else "text" if keys in (None, _TEXT) else "samples"


def read_examples(path: Path, key_map: KeyMap, *, pairs: bool = False, labelled: bool = False) -> Iterator[Record]:
    if not _has_records(path):
        if labelled:
            raise UserError(f"{path} is plain text, and --stage kto needs records with a 'label'. Give those.")
        yield from (
            Record(str(path), "text", [piece], set(), len(piece.text))
            for piece, _ in read_pieces(path, ())
            if piece is not None
        )
        return
    unseen = set(key_map.columns.values())
    for place, stored, renamed in _records(path, key_map, pairs=pairs):
        unseen -= stored.keys()
        if (keys := key_map.format_of(renamed)) is None:
            raise UserError(
                f"{place}: these keys match no format: {listed_keys(stored)}. Mend the record, or name its keys, "
                "as in --map-keys question=KEY answer=KEY."
            )
        request = key_map.request_of(keys, renamed)
        used = _used_keys(keys, request)
        if ignored := [key for key in key_map.columns if key in renamed and key not in used]:
            raise UserError(f"{place}: it is read as {'/'.join(keys)}, which has no {ignored[0]}. Change --map-keys.")
        no_marks = (*key_map.ignored, *(VERDICTS if labelled or keys in (PAIR, _TEXT) else ()))
        read = _read_labelled if labelled else _read
        try:
            yield from read(place, keys, request, Fields(renamed, no_marks=no_marks), key_map)
        except BadRecord as error:
            raise UserError(f"{place}: {error}. Mend or remove this record.") from error
        except RecursionError as error:
            raise UserError(f"{place}: it is nested too deeply. Mend or remove this record.") from error
    if unseen:
        raise UserError(f"--map-keys names {min(unseen)!r}, which no record of {path} has. Check its spelling.")


def _used_keys(keys: tuple[str, ...], request: str | None) -> set[str | None]:
    if keys == _TEXT:
        return {*keys, *MARKS, *MEDIA}
    additions = (*ADDITIONS, "instruction", "question") if request in REQUESTS else ()
    return {*keys, request, *BACKGROUND, *_EXTRAS, *additions}


def _read_labelled(
    place: str, keys: tuple[str, ...], request: str | None, fields: Fields, key_map: KeyMap
) -> Iterator[Record]:
    """A pair gives a desirable record and an undesirable one."""
    if keys == _TEXT:
        raise BadRecord("--stage kto needs a prompt and an answer, and it has only a 'text'")
    labels = [True, False] if keys == PAIR else [fields.verdict()]
    (record,) = _read(place, keys, request, fields, key_map)
    if not record.examples:
        yield record
    for number, example in enumerate(record.examples):
        own, remarks = [examples.last_reply_only(example)], set() if number else record.remarks
        yield Record(place, record.keys, own, remarks, characters_in(own), labels[number])


def _read(place: str, keys: tuple[str, ...], request: str | None, fields: Fields, key_map: KeyMap) -> Iterator[Record]:
    name = "/".join(keys)
    if fields.mark((*MARKS, *VERDICTS)) is False:
        yield Record(place, name, [], {MARKED_OFF})
    elif fields.has_media():
        yield Record(place, name, [], {HAS_MEDIA})
    elif keys == _TEXT:
        pieces = pieces_of(text_of(fields.take("text"), "'text'"))
        fields.name_the_rest()
        yield from (
            Record(place, name, [each], fields.remarks if each.starts_record else set(), len(each.text))
            for each in pieces
        )
    else:
        found = examples.Reader(fields, key_map.tags, key_map.columns).examples(keys, request)
        fields.name_the_rest()
        if isinstance(found[0], Completion) and found[0].completion:
            name += " with no chat template" + ("" if request else ", after the text that they share")
        if HAS_MEDIA in fields.remarks:
            yield Record(place, name, [], {HAS_MEDIA})
        else:
            yield Record(place, name, found, fields.remarks, characters_in(found))
