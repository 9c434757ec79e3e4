"""Reading records, and running text, from any kind of file."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mindspeed_llm.data.fields import MARKED_OFF, MARKS, BadRecord, Fields, plain_key, set_aside, with_plain_keys
from mindspeed_llm.data.files import NOT_TEXT, check_is_text, kind_of, open_text
from mindspeed_llm.data.json_records import read_json
from mindspeed_llm.data.tables import read_columns, read_csv
from mindspeed_llm.data.values import list_of
from mindspeed_llm.errors import UserError

type Stored = dict[str, object]

# A tokenizer needs about a hundred bytes per character, so a longer text is tokenised in pieces.
PIECE_CHARACTERS = 4_000_000


class Piece(NamedTuple):
    """A record's text, or one part of a long one."""

    text: str
    starts_record: bool = True
    ends_record: bool = True

    @property
    def is_empty_record(self) -> bool:
        return self.starts_record and self.ends_record and not self.text.strip()


def read_records(
    path: Path,
    wanted: Collection[str],
    extras: Collection[str] | None = (),
    is_message: Callable[[object], bool] | None = None,
) -> Iterator[tuple[str, Stored]]:
    """Each record with its place in the file. Keys come back, and are asked for, in lower case.

    Args:
        wanted: The keys by which a header or a record is known.
        extras: Other columns whose values are needed. With None all are, and keys come back as they are spelt.
        is_message: With it, a list of messages is a record.
    """

    def starts_conversation(item: object) -> bool:
        is_alone = isinstance(item, dict) and not any(plain_key(key) in wanted for key in item)
        return is_alone and is_message is not None and is_message(item)

    kind = kind_of(path)
    records: Iterator[tuple[str, object]]
    if kind == "csv":
        records = read_csv(path, wanted)
    elif kind in ("parquet", "arrow"):
        records = read_columns(path, kind, wanted, extras)
    else:
        records = read_json(path, starts_conversation)
    for place, record in records:
        is_conversation = isinstance(record, list) and record and starts_conversation(record[0])
        fields = {"messages": record} if is_conversation else _fields(place, record)
        # As in {"data": [...]}.
        members = members_of(place, fields, wanted) if fields.keys().isdisjoint(wanted) else []
        yield from members or [(place, record if extras is None and isinstance(record, dict) else fields)]


def members_of(place: str, record: Stored, wanted: Collection[str]) -> list[tuple[str, Stored]]:
    """The records in its one list of them, each with its other fields."""
    lists = {}
    for key, value in record.items():
        with contextlib.suppress(BadRecord):
            value = list_of(value, key) if key == "instances" else value
        if key not in wanted and isinstance(value, list) and value and isinstance(value[0], dict):
            lists[key] = value
    names = [key for key in lists if any(plain_key(each) in wanted for each in lists[key][0])]
    if len(names) != 1:
        return []
    if names == ["segments"] and "label" in map(plain_key, lists["segments"][0]):
        raise UserError(
            f"{place}: Axolotl's labelled 'segments' are not supported. Write them as 'prompt' and 'completion', "
            "or as 'messages'."
        )
    members, outer = [], {key: value for key, value in record.items() if key != names[0]}
    for number, member in enumerate(lists[names[0]], start=1):
        own = _fields(at := f"{place}, member {number}", member)
        own |= {key: outer[key] for key in own.keys() & outer.keys() if own[key] is None}
        inherited = {key if own.get(key, value) == value else set_aside(key): value for key, value in outer.items()}
        members.append((at, inherited | own))
    return members


def _fields(place: str, record: object) -> Stored:
    if not isinstance(record, dict):
        raise UserError(f'{place}: this is not a JSON object. Write each record as {{"key": "value", ...}}.')
    return with_plain_keys(record)


def listed_keys(record: Collection[str]) -> str:
    return ", ".join(map(repr, list(record)[:8])) or "none"


def read_pieces(path: Path, json_keys: Sequence[str]) -> Iterator[tuple[Piece | None, Collection[str]]]:
    """A plain text file is one record. Otherwise each of the keys of each row is one; null counts as empty.

    A row's remarks come with its first piece, or with None if it is skipped.
    """
    if kind_of(path) == "text":
        yield from ((piece, ()) for piece in _between_words(_blocks_of(path)))
        return
    keys = [plain_key(key) for key in json_keys]
    for place, record in read_records(path, keys, MARKS):
        fields = Fields(record)
        if fields.mark(key for key in MARKS if key not in keys and not isinstance(record.get(key), list)) is False:
            yield None, [MARKED_OFF]
            continue
        fields.name_the_rest(harmless=keys)
        pieces = (piece for key in keys for piece in pieces_of(_text_of(record, key, place)))
        yield from ((piece, () if number else fields.remarks) for number, piece in enumerate(pieces))


def pieces_of(text: str, size: int | None = None) -> Iterable[Piece]:
    if len(text) <= (size := size or PIECE_CHARACTERS):
        return [Piece(text)]
    return _between_words(text[start : start + size] for start in range(0, len(text), size))


def _blocks_of(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        line = 1
        while block := file.read(PIECE_CHARACTERS):
            check_is_text(block, path, line)
            line += block.count("\n")
            yield block


def _between_words(blocks: Iterator[str]) -> Iterator[Piece]:
    text, first = next(blocks, ""), True
    for more in blocks:
        # Byte-level tokenizers start a new word at a space after a letter, so cutting there changes nothing.
        spaces = [space.start() for space in re.finditer(r"(?<=\w) (?=\w)", text[-10_000:])]
        cut = max(0, len(text) - 10_000) + spaces[-1] if spaces else len(text)
        yield Piece(text[:cut], first, False)
        text, first = text[cut:] + more, False
    yield Piece(text, first, True)


def _text_of(record: Stored, key: str, place: str) -> str:
    if key not in record:
        raise UserError(
            f"{place}: there is no {key!r} key (it has {listed_keys(record)}). Name the text's key with --json-keys; "
            "questions and answers go to `finetune`."
        )
    text = record[key]
    if text is None:
        return ""
    if not isinstance(text, str):
        raise UserError(
            f"{place}: {key!r} holds {type(text).__name__}, not text. Name the text's key with --json-keys."
        )
    if NOT_TEXT.search(text):
        raise UserError(f"{place}: {key!r} holds half of a \\u escape pair. Mend or remove this record.")
    return text
