"""The rewards that `--reward` knows by name."""

import re
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction

type Score = Callable[[str, Mapping[str, object]], float]  # From a completion's text and its record's columns.

# Where an answer is, unless the reward names a column. The last is verl's.
ANSWERS = ("answer", "solution", "ground_truth", "reward_model.ground_truth")
_NUMBER = re.compile(r"(?:(?<![\w)])[-\u2212])?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,400}|(?=\.\d))(?:\.\d{1,400})?")


def answer_in(columns: Mapping[str, object], places: Sequence[str]) -> str:
    for place in places:
        value: object = columns
        for key in [place] if place in columns else place.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        if value is not None:
            return str(value)
    raise LookupError(f"the record has no {' or '.join(places)}")


def last_number(text: str) -> Fraction | None:
    found = _NUMBER.findall(text)
    return Fraction(found[-1].replace(",", "").replace("\u2212", "-")) if found else None


def exact_match(column: str) -> Score:
    places = [column] if column else ANSWERS
    return lambda text, columns: float(text.strip() == answer_in(columns, places).strip())


def number(column: str) -> Score:
    def score(text: str, columns: Mapping[str, object]) -> float:
        if (wanted := last_number(answer := answer_in(columns, [column] if column else ANSWERS))) is None:
            raise LookupError(f"the record's answer has no number: {answer[:80]!r}")
        return float(last_number(text) == wanted)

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
