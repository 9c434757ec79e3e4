"""What we know about a `.bin`/`.idx` pair that we wrote."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from mindspeed_llm.errors import UserError

FORMAT_VERSION = 1
# In the order of writing, so a prefix that has a manifest is complete.
SUFFIXES = (".bin", ".idx", ".manifest.json")


@dataclass(kw_only=True)
class Manifest:
    """
    Attributes:
        kind: "text", "samples" or "pairs".
        vocabulary: A digest of the tokenizer's vocabulary.
        formats: The keys by which records were recognised.
        shortened_records: Those in which the template left out a part of an answer.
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
    shortened_records: int = 0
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

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))
