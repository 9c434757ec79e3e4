"""A record's fields, each of which is used, known to be metadata, or named in the summary. Also its marks."""

import math
from collections.abc import Collection, Iterable, Mapping

# Remarks are counted by record. Each completes "N record(s) ...".
MARKED_OFF = "skipped, being marked as not to be learnt"
HAS_MEDIA = "skipped for an image, audio or video"
_UNUSED = "with the unused field "
_LONGEST_NAME = 60

METADATA = frozenset(
    {"id", "idx", "index", "uid", "uuid", "prompt_id", "conversation_id", "unnamed: 0", "__index_level_0__", ""}
    | {"source", "url", "license", "timestamp", "split", "meta", "metadata", "extra_info", "_dataset_name"}
)
# In other data these name a class or a winner, so they count only where a record has one answer.
VERDICTS = ("label", "kto_tag")
WEIGHTS = ("weight", "loss_weight", "loss_scale", "sample_weight")
_SWITCHES = ("loss", "train", "training", "trainable", "loss_mask", "step_loss_mask", "with_loss", "output_with_loss")
_OPPOSITES = ("mask", "masked", "ignore", "skip")
MARKS = (*WEIGHTS, *_SWITCHES, *_OPPOSITES)
MEDIA = tuple(
    kind + ending for kind in ("image", "audio", "video") for ending in ("", "s", "_url", "_path", "_urls", "_paths")
)
_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "on", "good", "desirable"), True)
_TRUTH |= dict.fromkeys(("false", "f", "no", "n", "off", "bad", "undesirable"), False)


class BadRecord(Exception):
    """What is wrong with a record; whoever read it adds its place."""


def plain_key(key: object) -> str:
    """Keys match whatever their case, and the space around them."""
    return str(key).strip().lower()


def set_aside(key: str) -> str:
    """A spelling that nothing will take, so that the field is named as unused."""
    return f" {key}"


def with_plain_keys[Value](record: Mapping[str, Value]) -> dict[str, Value]:
    """Of "Text" and "text", the one that is spelt plainly wins."""
    plain: dict[str, Value] = {}
    for key in sorted(record, key=lambda key: key != plain_key(key)):
        plain[set_aside(key) if plain_key(key) in plain else plain_key(key)] = record[key]
    return plain


def is_empty(value: object) -> bool:
    """With what a table writes in an empty cell."""
    if isinstance(value, str):
        return len(value) < 100 and value.strip() in ("", "[]", "{}")
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))


def truth_of(value: object) -> bool | None:
    """None if it is neither a yes nor a no."""
    if not isinstance(value, str | int | float):
        return None
    try:
        return {1: True, 0: False, -1: False}.get(float(value))  # type: ignore[call-overload]
    except (ValueError, OverflowError):
        return _TRUTH.get(plain_key(value))


def _is_metadata(key: str, value: object) -> bool:
    """Not if it holds a passage, as a translation's `source` does, or a mark."""
    if isinstance(value, dict):
        return key in METADATA and {*MARKS, *VERDICTS}.isdisjoint(map(plain_key, value))
    is_passage = isinstance(value, str) and (value.count(" ") > 3 or not value.isascii())
    return key in METADATA and not is_passage


def unused(name: str) -> str:
    return f"{_UNUSED}{name[:_LONGEST_NAME]!r}"


def unused_name(remark: str) -> str | None:
    return remark.removeprefix(_UNUSED) if remark.startswith(_UNUSED) else None


class Fields:
    """Of a record, or of something in one. Its keys are plain.

    Attributes:
        remarks: The whole record's.
        no_marks: Keys that mean something else throughout the record.
    """

    def __init__(
        self,
        values: Mapping[str, object],
        remarks: set[str] | None = None,
        inside: str = "",
        no_marks: Collection[str] = (),
    ) -> None:
        self.no_marks = no_marks
        self.values, self.remarks, self._inside = values, set[str]() if remarks is None else remarks, inside
        self._taken: set[str] = set()

    def nested(self, values: Mapping[str, object], inside: str) -> "Fields":
        return Fields(with_plain_keys(values), self.remarks, f"{inside}.", self.no_marks)

    def __contains__(self, key: object) -> bool:
        return key in self.values

    def has(self, key: str) -> bool:
        return key in self.values and not is_empty(self.values[key])

    def take(self, key: str) -> object:
        self._taken.add(key)
        return self.values.get(key)

    def first(self, keys: Collection[str]) -> object:
        """The first that is filled. Others count as used if they only repeat it."""
        if self.values.keys().isdisjoint(keys):
            return None
        value = next((self.values[key] for key in keys if self.has(key)), None)
        self._taken.update(key for key in keys if self.values.get(key) == value)
        return value

    def first_text(self, keys: Collection[str]) -> object:
        """For keys that also have other meanings. Their lists, objects and switches are left, to be named as unused."""
        if self.values.keys().isdisjoint(keys):
            return None
        return self.first([key for key in keys if not isinstance(self.values.get(key), list | dict | bool)])

    def has_media(self) -> bool:
        """A table has false, or a list of nulls, in the rows that have none."""
        found = {key: self.values[key] for key in self.values.keys() & MEDIA}
        for key, value in found.items():
            if value is not False and not all(map(is_empty, value if isinstance(value, list) else [value])):
                return True
            self._taken.add(key)
        return False

    def mark(self, keys: Iterable[str]) -> bool | None:
        """Whether it is to be learnt. None if nothing says."""
        found = []
        for key in self.values.keys() & keys:
            if key in _SWITCHES and key not in self.no_marks and isinstance(self.values[key], list) and self.has(key):
                raise BadRecord(f"its {key!r} is a list, and we take a mark only in the turn that it is for")
            if key not in self.no_marks and (truth := truth_of(self.values[key])) is not None:
                self._taken.add(key)
                found.append(truth != (key in _OPPOSITES))
        return all(found) if found else None

    def verdict(self) -> bool:
        """KTO's label: whether the answer is desirable."""
        if not (given := [key for key in VERDICTS if self.has(key)]):
            raise BadRecord("--stage kto needs a 'label' of true or false, and it has none (--map-keys label=KEY)")
        truths = [truth_of(self.take(key)) for key in given]
        if None in truths:
            raise BadRecord(f"its {given[truths.index(None)]!r} is neither true nor false")
        if len(set(truths)) > 1:
            raise BadRecord(f"its {' and '.join(map(repr, given))} contradict each other")
        return bool(truths[0])

    def name_the_rest(self, harmless: Collection[str] = ()) -> None:
        for key in self.values.keys() - self._taken:
            if key not in harmless and self.has(key) and not _is_metadata(key, self.values[key]):
                self.remarks.add(unused(self._inside + key.strip()))
