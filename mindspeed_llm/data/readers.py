"""Reading records of text from plain text and JSON Lines files."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from mindspeed_llm.errors import UserError

# A tokenizer needs about a hundred bytes per character, so a longer text file is read in pieces.
PIECE_CHARACTERS = 4_000_000

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_UNREAD_SUFFIXES = (".parquet", ".arrow", ".csv", ".tsv", ".xlsx", ".pdf", ".gz", ".bz2", ".xz", ".zst", ".zip")
# The first are prefixes of none that follow.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Undecodable bytes arrive as lone surrogates, which lets the message name their line.
_NOT_TEXT = re.compile("[\ud800-\udfff]")


class Piece(NamedTuple):
    """A record's text, or one part of a long one."""

    text: str
    starts_record: bool = True
    ends_record: bool = True


def is_json(path: Path) -> bool:
    return path.suffix.lower() in _JSON_SUFFIXES


def read_pieces(path: Path, json_keys: Sequence[str]) -> Iterator[Piece]:
    """A plain text file is one record. In JSON, each of the keys of each object is one; null counts as empty."""
    if path.suffix.lower() in _UNREAD_SUFFIXES:
        raise UserError(f"{path}: {path.suffix} files are not supported. Give plain text or JSON Lines.")
    with _open(path) as file:
        if is_json(path):
            for place, record in _json_records(path, file):
                yield from (Piece(_text_of(record, key, place)) for key in json_keys)
        else:
            yield from _text_pieces(path, file)


def _open(path: Path) -> TextIO:
    with path.open("rb") as file:
        start = file.read(4)
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if start.startswith(mark)), "utf-8-sig")
    return path.open(encoding=encoding, errors="surrogateescape")


def _read(path: Path, read: Any, *args: Any) -> str:
    try:
        return read(*args)
    except UnicodeError as error:
        raise UserError(f"{path}: its encoding is damaged ({error}). Save it as UTF-8.") from error


def _check_is_text(text: str, path: Path, first_line: int) -> None:
    bad = _NOT_TEXT.search(text)
    position = bad.start() if bad else text.find("\0")
    if position >= 0:
        line = first_line + text.count("\n", 0, position)
        raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")


def _text_pieces(path: Path, file: TextIO) -> Iterator[Piece]:
    text, line, first = _read(path, file.read, PIECE_CHARACTERS), 1, True
    while True:
        _check_is_text(text, path, line)
        more = _read(path, file.read, PIECE_CHARACTERS)
        if not more:
            yield Piece(text, first, True)
            return
        # Byte-level tokenizers start a new word at a space that follows a letter, so cutting there changes nothing.
        spaces = [space.start() for space in re.finditer(r"(?<=\w) (?=\w)", text[-10_000:])]
        cut = max(0, len(text) - 10_000) + spaces[-1] if spaces else len(text)
        yield Piece(text[:cut], first, False)
        text, line, first = text[cut:] + more, line + text.count("\n", 0, cut), False


def _json_records(path: Path, file: TextIO) -> Iterator[tuple[str, Any]]:
    number, seen_record = 0, False
    while line := _read(path, file.readline):
        number += 1
        _check_is_text(line, path, number)
        # Files that were joined with cat keep their byte order marks.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        if not seen_record and line.startswith("["):
            rest = _read(path, file.read)
            _check_is_text(rest, path, number + 1)
            for index, record in enumerate(_parse(f"{line}\n{rest}", path, number), start=1):
                yield f"{path}, record {index}", record
            return
        seen_record = True
        yield f"{path}, line {number}", _parse(line, path, number)


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        line, problem = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise UserError(
            f"{path}, line {line}: this is not valid JSON ({problem}). Each line must hold one whole object: "
            "mend or remove this one."
        ) from error


def _text_of(record: Any, key: str, place: str) -> str:
    if not isinstance(record, dict):
        raise UserError(f'{place}: this is not a JSON object. Write each record as {{"{key}": "..."}}.')
    if key not in record:
        found = ", ".join(map(repr, list(record)[:8])) or "none"
        raise UserError(f"{place}: there is no {key!r} key (it has {found}). Name the text's key with --json-keys.")
    text = record[key]
    if text is None:
        return ""
    if not isinstance(text, str):
        raise UserError(
            f"{place}: {key!r} holds {type(text).__name__}, not text. Name the text's key with --json-keys."
        )
    if _NOT_TEXT.search(text):
        raise UserError(f"{place}: {key!r} holds half of a \\u escape pair. Mend or remove this record.")
    return text
