"""Reading records, and running text, from any kind of file."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mindspeed_llm.data.files import NOT_TEXT, check_is_text, kind_of, open_text
from mindspeed_llm.data.json_records import read_json
from mindspeed_llm.data.tables import plain_key, read_columns, read_csv
from mindspeed_llm.errors import UserError

# A tokenizer needs about a hundred bytes per character, so a longer text file is read in pieces.
PIECE_CHARACTERS = 4_000_000


class Piece(NamedTuple):
    """A record's text, or one part of a long one."""

    text: str
    starts_record: bool = True
    ends_record: bool = True

    @property
    def is_empty_record(self) -> bool:
        return self.starts_record and self.ends_record and not self.text.strip()


def read_records(path: Path, wanted: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record with its place in the file. Keys come back, and are `wanted`, in lower case."""
    kind = kind_of(path)
    records: Iterator[tuple[str, Any]]
    if kind == "csv":
        records = read_csv(path, wanted)
    elif kind in ("parquet", "arrow"):
        records = read_columns(path, kind, wanted)
    else:
        records = read_json(path)
    for place, record in records:
        fields = _fields(place, record)
        lists = [value for value in fields.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        if (
            fields.keys().isdisjoint(wanted)
            and len(lists) == 1
            and any(plain_key(key) in wanted for key in lists[0][0])
        ):
            # As in {"data": [...]}.
            for number, member in enumerate(lists[0], start=1):
                yield f"{place}, member {number}", _fields(f"{place}, member {number}", member)
        else:
            yield place, fields


def _fields(place: str, record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise UserError(f'{place}: this is not a JSON object. Write each record as {{"key": "value", ...}}.')
    # Of "Text" and "text", the one that is spelt plainly wins.
    return {plain_key(key): value for key, value in record.items()} | {
        key: value for key, value in record.items() if key == plain_key(key)
    }


def listed_keys(record: Collection[str]) -> str:
    return ", ".join(map(repr, list(record)[:8])) or "none"


def read_pieces(path: Path, json_keys: Sequence[str]) -> Iterator[Piece]:
    """A plain text file is one record. Otherwise each of the keys of each row is one; null counts as empty."""
    if kind_of(path) == "text":
        yield from _text_pieces(path)
        return
    keys = [plain_key(key) for key in json_keys]
    for place, record in read_records(path, keys):
        yield from (Piece(_text_of(record, key, place)) for key in keys)


def _text_pieces(path: Path) -> Iterator[Piece]:
    with open_text(path) as file:
        text, line, first = file.read(PIECE_CHARACTERS), 1, True
        while True:
            check_is_text(text, path, line)
            more = file.read(PIECE_CHARACTERS)
            if not more:
                yield Piece(text, first, True)
                return
            # Byte-level tokenizers start a new word at a space after a letter, so cutting there changes nothing.
            spaces = [space.start() for space in re.finditer(r"(?<=\w) (?=\w)", text[-10_000:])]
            cut = max(0, len(text) - 10_000) + spaces[-1] if spaces else len(text)
            yield Piece(text[:cut], first, False)
            text, line, first = text[cut:] + more, line + text.count("\n", 0, cut), False


def _text_of(record: dict[str, Any], key: str, place: str) -> str:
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
