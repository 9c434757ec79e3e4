"""The rewards that `--reward` knows by name."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction

# From a completion's text and its record's columns. None if the record has no answer.
type Score = Callable[[str, Mapping[str, object]], float | None]

# Where an answer is, unless the reward names a column. The last is verl's.
ANSWERS = ("answer", "solution", "ground_truth", "reward_model.ground_truth")
_NUMBER = re.compile(
    r"(?:(?<![\w)])[-\u2212])?(?:\d{1,3}(?:,\d{3}){1,130}(?!\d)|\d{1,400}|(?=\.\d))(?:\.\d{1,400})?"
    r"(?:[eE][-+]?\d{1,3}(?!\d))?"
)


def key_in(columns: Collection[str], name: str) -> str | None:
    """As the data's reader finds its own keys: whatever their case, and the space around them."""
    plain = name.strip().lower()
    return name if name in columns else next((key for key in columns if key.strip().lower() == plain), None)


def answer_in(columns: Mapping[str, object], places: Sequence[str]) -> object:
    """The first that is filled in, or None."""
    for place in places:
        value: object = columns
        for name in [place] if key_in(columns, place) else place.split("."):
            value = value[key] if isinstance(value, Mapping) and (key := key_in(value, name)) else None
        if _texts_of(value):
            return value
    return None


def _texts_of(answer: object) -> list[str]:
    """A list has several right answers. Tables turn a column of whole numbers into floats if it has a gap."""
    if isinstance(answer, list):
        return [text for each in answer for text in _texts_of(each)]
    if isinstance(answer, float):
        return [format(Decimal(repr(answer)).normalize(), "f")] if math.isfinite(answer) else []
    return [text] if answer is not None and (text := str(answer).strip()) else []


def places_of(word: str) -> Sequence[str]:
    """Where the built-in reward that is spelt so looks for an answer, if it does."""
    kind, _, column = word.partition(":")
    return () if kind not in ("exact_match", "number") else [column] if column else ANSWERS


def last_number(text: str) -> Fraction | None:
    found = _NUMBER.findall(text)
    return Fraction(found[-1].replace(",", "").replace("\u2212", "-")) if found else None


def exact_match(column: str) -> Score:
    def score(text: str, columns: Mapping[str, object]) -> float | None:
        answer = answer_in(columns, [column] if column else ANSWERS)
        if isinstance(answer, Mapping):
            raise LookupError(f"the answer has the parts {', '.join(answer)}, so name one as COLUMN.PART")
        return None if answer is None else float(text.strip() in (*_texts_of(answer), str(answer)))

    return score


def number(column: str) -> Score:
    def score(text: str, columns: Mapping[str, object]) -> float | None:
        answers = _texts_of(answer_in(columns, [column] if column else ANSWERS))
        wanted = set(map(last_number, answers)) - {None}
        return float(last_number(text) in wanted) if wanted else None

    return score


def regex(pattern: str) -> Score:
    if not pattern:
        raise ValueError("it needs a pattern, as in regex:PATTERN")
    compiled = re.compile(pattern, re.DOTALL)
    return lambda text, _: float(compiled.search(text) is not None)


def length(characters: str) -> Score:
    if not characters.isdecimal():
        raise ValueError("it needs a number of characters, as in length:20")
    return lambda text, _: float(-abs(len(text) - int(characters)))


# Each takes what follows the colon.
BY_NAME: dict[str, Callable[[str], Score]] = {each.__name__: each for each in (exact_match, number, regex, length)}
