"""CSV, Parquet and Arrow files, a row at a time. Only the wanted columns are read."""

import csv
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from mindspeed_llm.data.fields import plain_key
from mindspeed_llm.data.files import check_is_text, open_bytes, open_text
from mindspeed_llm.data.json_records import MAX_RECORD_CHARACTERS
from mindspeed_llm.errors import UserError, one_line

_SEPARATORS = ",;\t|"
_TITLE_LINES = 20
_BATCH_ROWS = 256
_HEAD_CHARACTERS = 100_000
_UNREAD = "a value that was not read"


def read_csv(path: Path, wanted: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    header_line, separator, header = _find_header(path, wanted)
    with open_text(path) as file:
        lines = itertools.islice(_checked_lines(path, file), header_line, None)
        # Where the header has a space after each separator, that space is no part of a cell.
        spaced = all(name.startswith(" ") for name in header[1:]) and len(header) > 1
        rows, done = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=spaced), 0
        while True:
            place = f"{path}, line {header_line + done + 1}"
            try:
                row, done = next(rows, None), rows.line_num
            except csv.Error as error:
                raise UserError(f"{place}: this is not valid CSV ({error}). Mend the quotes of this row.") from error
            if row is None:
                return
            if any(cell.strip() for cell in row[len(header) :]):
                raise UserError(
                    f"{place}: this row has {len(row)} cells and the header has {len(header)}. "
                    f"Put quotes around cells that hold {separator!r}."
                )
            if any(cell.strip() for cell in row) and row != header:  # Joined files repeat their header.
                yield place, dict(zip(header, row, strict=False))


def _checked_lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(file, start=1):
        check_is_text(line, path, number)
        yield line.lstrip("\ufeff")


def _find_header(path: Path, wanted: Collection[str]) -> tuple[int, str, list[str]]:
    """The line near the top, and the separator, that give the most wanted columns. Titles may stand above it."""
    with open_text(path) as file:
        top = file.read(_HEAD_CHARACTERS).split("\n")[:_TITLE_LINES]
    for number, line in enumerate(top, start=1):
        check_is_text(line, path, number)
    top = [line.lstrip("\ufeff") for line in top]
    # A line that begins inside a quoted cell is no header.
    quotes = itertools.accumulate((line.count('"') for line in top), initial=0)
    has_named = False
    candidates = []
    for number, (line, before) in enumerate(zip(top, quotes, strict=False), start=1):
        if line.strip() and not (has_named and before % 2):
            rows = [(number, each, next(csv.reader([line], delimiter=each), [])) for each in _SEPARATORS]
            has_named = has_named or any(plain_key(name) in wanted for *_, row in rows for name in row)
            candidates += rows

    def known(header: list[str]) -> list[str]:
        return [name for name in map(plain_key, header) if name.strip('"') in wanted]

    # Two names make a header for certain; then the first such line wins over any row below it.
    best = max(candidates, key=lambda each: (min(2, len(known(each[2]))), -each[0], len(each[2])), default=None)
    if best is None:
        return 0, ",", []
    if not (names := known(best[2])):
        first = next((line.strip()[:80] for line in top if line.strip()), "")
        raise UserError(
            f"{path}: no header names a column that we know (it starts with {first!r}). "
            "Add a header, or name its columns with --map-keys or --json-keys."
        )
    if len(set(names)) < len(names):
        raise UserError(f"{path}, line {best[0]}: the header has {max(names, key=names.count)!r} twice. Rename one.")
    return best[0], best[1], [name.replace('"', "") for name in best[2]]


def read_columns(
    path: Path, kind: str, wanted: Collection[str], extras: Collection[str] | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    import pyarrow  # Slow to import, and most runs do without.

    with open_bytes(path) as file:
        try:
            batches = _batches(file, kind, wanted, extras)
            rows = (dict.fromkeys(names, _UNREAD) | row for names, batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                yield f"{path}, row {number}", _without_filler(row)
        except (pyarrow.ArrowException, UnicodeError, OverflowError, ValueError) as error:
            problem = one_line(error)
            raise UserError(
                f"{path} is not a whole {kind.title()} file ({problem}). Copy or fetch it again."
            ) from error


def _without_filler(value: Any, is_open: bool = False) -> Any:
    """A column gives each object the keys of all the others, as nulls. In tools and arguments they would be text."""
    if isinstance(value, list):
        return [_without_filler(item, is_open) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {key: item for key, item in value.items() if item is not None or not is_open}
    return {
        key: _without_filler(item, is_open or plain_key(key) in ("tools", "functions", "arguments"))
        for key, item in kept.items()
    }


def _batches(
    file: Any, kind: str, wanted: Collection[str], extras: Collection[str] | None
) -> Iterator[tuple[list[str], Any]]:
    """Each with the names of all the columns."""
    from pyarrow import ipc, parquet

    def chosen(schema: Any) -> list[str]:
        # With none that is wanted, all: the message can then list them.
        if extras is None or not any(plain_key(name) in wanted for name in schema.names):
            return schema.names
        return [name for name in schema.names if plain_key(name) in wanted or plain_key(name) in extras]

    if kind == "parquet":
        table = parquet.ParquetFile(file)
        batches = table.iter_batches(_BATCH_ROWS, columns=chosen(table.schema_arrow), use_threads=False)
        yield from zip(itertools.repeat(table.schema_arrow.names), batches)
        return
    if file.peek(6).startswith(b"ARROW1"):
        reader = ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = ipc.open_stream(file)
    for batch in batches:
        for start in range(0, len(batch), _BATCH_ROWS):
            yield batch.schema.names, batch.slice(start, _BATCH_ROWS).select(chosen(batch.schema))
