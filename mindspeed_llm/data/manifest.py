"""What we know about a `.bin`/`.idx` pair that we wrote."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from mindspeed_llm.data.fields import unused, unused_name
from mindspeed_llm.errors import UserError

FORMAT_VERSION = 2
# In the order of writing, so a prefix that has a manifest is complete.
SUFFIXES = (".bin", ".idx", ".manifest.json")
# Data may have a key of its own in each record.
_MOST_REMARKS = 200


@dataclass(kw_only=True)
class Manifest:
    """
    Attributes:
        kind: "text", "samples", "pairs" or "labelled".
        vocabulary: A digest of the tokenizer's vocabulary.
        formats: The keys by which records were recognised.
        remarks: How many records were skipped, changed or read in part, by the words that say how.
        shortened_records: In format 1, those in which the template left out a part of an answer.
        sources: The raw files in order, each with its name and its number of tokens.
        chat_template: The one that was used, if any record needed one.
        terminator: The token that ends an answer under that template.
    """

    format_version: int = FORMAT_VERSION
    kind: str
    vocabulary: str | None
    records: int = 0
    empty_records: int = 0
    largest_id: int = 0
    formats: list[str] = field(default_factory=list)
    remarks: dict[str, int] = field(default_factory=dict)
    shortened_records: int = 0
    sources: list[tuple[str, int]] = field(default_factory=list)
    chat_template: str | dict[str, str] | None = None
    has_default_template: bool = False
    terminator: int | None = None

    @classmethod
    def find(cls, prefix: str) -> Self | None:
        path = Path(prefix + SUFFIXES[-1])
        if not path.is_file():
            return None
        try:
            stored = json.loads(path.read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise UserError(f"{path} was written by a newer mindspeed_llm. Upgrade to read it.")
            return cls(**stored)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged. Delete it with its .bin and .idx, and tokenise again.") from error

    def count(self, remarks: Iterable[str]) -> None:
        """One record's."""
        is_full = len(self.remarks) >= _MOST_REMARKS
        others = unused("...")
        for remark in sorted(
            {others if is_full and each not in self.remarks and unused_name(each) else each for each in remarks}
        ):
            self.remarks[remark] = self.remarks.get(remark, 0) + 1

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))
