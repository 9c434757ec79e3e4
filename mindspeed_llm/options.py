"""Settings declared once, as typed fields. Their flags, and so their YAML keys and Python keywords, follow."""

import argparse
import copy
import math
import types
import typing
from collections.abc import Callable, Collection, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import ClassVar, Literal, Self

_LARGEST_COUNT = 2**31 - 1


def option[Value](
    default: Value,
    help: str,
    metavar: str | None = None,
    parse: Callable[[str], object] | None = None,
    *,
    choices: Sequence[str] | None = None,
    repeats: bool = False,
    extends: bool = False,
) -> Value:
    """A field of `Options`. `parse` turns one word into its value.

    Each use of a flag that `repeats` adds one value, and of one that `extends`, several.
    """
    action = "append" if repeats else "extend" if extends else None
    details = {"help": help, "metavar": metavar, "type": parse, "choices": choices, "action": action}
    return field(
        default_factory=lambda: copy.copy(default), metadata={key: each for key, each in details.items() if each}
    )


def required(help: str, metavar: str) -> str:
    return field(metadata={"help": help, "metavar": metavar, "required": True})


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group of settings. A `bool` is a switch, spelt `--no-name` if it is on by default."""

    title: ClassVar[str]

    @classmethod
    def names(cls) -> tuple[str, ...]:
        return tuple(each.name for each in fields(cls))

    @classmethod
    def of(cls, args: argparse.Namespace) -> Self:
        return cls(**{name: getattr(args, name) for name in cls.names()})

    @classmethod
    def add_to(cls, parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
        group, hints = parser.add_argument_group(cls.title), typing.get_type_hints(cls)
        for each in fields(cls):
            if only is not None and each.name not in only:
                continue
            default = None if each.default_factory is MISSING else each.default_factory()
            details, kind, flag = dict(each.metadata), _without_none(hints[each.name]), each.name.replace("_", "-")
            if kind is bool:
                details["action"], flag = ("store_false", f"no-{flag}") if default else ("store_true", flag)
            elif typing.get_origin(kind) is Literal:
                details["choices"] = typing.get_args(kind)
            elif kind in (list[str], list[float]) and details.get("action") != "append":
                details["nargs"] = "+"
            group.add_argument(f"--{flag}", dest=each.name, default=default, **details)


def _without_none(hint: object) -> object:
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    return typing.get_args(hint)[0] if is_union else hint


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    if int(text) > _LARGEST_COUNT:
        raise argparse.ArgumentTypeError(f"{text!r} is past the limit of {_LARGEST_COUNT}")
    return int(text)


def not_negative(text: str) -> int:
    return 0 if text == "0" else positive(text)


def step_or_best(text: str) -> int | Literal["best"]:
    if text == "best":
        return "best"
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither an iteration nor `best`") from None


def counts(text: str) -> list[int]:
    return [positive(word.strip()) for word in text.split(",")]


def _number(is_allowed: Callable[[float], bool], allowed: str) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not is_allowed(float(text)):
            raise argparse.ArgumentTypeError(f"{text!r} is not {allowed}")
        return float(text)

    return number


above_zero = _number(lambda value: 0 < value < math.inf, "a number above 0")


def below(limit: float) -> Callable[[str], float]:
    return _number(lambda value: 0 <= value < limit, f"at least 0 and below {limit}")


def up_to(limit: float) -> Callable[[str], float]:
    return _number(lambda value: 0 < value <= limit, f"a number above 0, up to {limit:g}")
