"""From `--reward` to functions."""

import contextlib
import functools
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Literal

from mindspeed_llm.errors import UserError, one_line
from mindspeed_llm.rewards import built_in

_FROM_PYTHON = "python:"
# What a function may ask for, beside the columns.
_OFFERED = {
    "trl": ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"),
    "verl": ("data_source", "solution_str", "ground_truth", "extra_info"),
}
_given: dict[str, Callable[..., object]] = {}


@dataclass(frozen=True)
class Reward:
    """`spelt` is the flag's value, and `name` goes into the metrics."""

    spelt: str
    name: str
    weight: float
    function: Callable[..., object]
    style: Literal["trl", "verl", "built-in"]

    def error(self, problem: str) -> UserError:
        return UserError(f"--reward {self.spelt} {problem}.")

    @functools.cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    def call(self, offered: dict[str, object]) -> object:
        """With those that it takes."""
        if all(each.kind is not each.VAR_KEYWORD for each in self._parameters):
            offered = {each.name: offered[each.name] for each in self._parameters if each.name in offered}
        return self.function(**offered)

    def check(self, columns: Collection[str]) -> None:
        """That it can be called on records with these columns."""
        named = (each for each in self._parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL))
        needed = [each for each in named if each.default is each.empty]
        places = built_in.places_of(self.spelt) if self.style == "built-in" else ()
        if self.style == "verl" and "ground_truth" in (each.name for each in needed):
            places = built_in.ANSWERS
        if places and not any(built_in.key_in(columns, name) for each in places for name in (each, each.split(".")[0])):
            cure = "Name the column, as in --map-keys answer=KEY" if len(places) > 1 else "Check its spelling"
            present = ", ".join(columns) or "prompts"
            raise self.error(f"needs {' or '.join(places)}, and the records have only {present}. {cure}")
        if self.style == "built-in":
            return
        known = [*_OFFERED[self.style], *(columns if self.style == "trl" else ())]
        for each in needed:
            if each.name not in known or each.kind is each.POSITIONAL_ONLY:
                raise self.error(f"needs {each.name!r}. It is called by keyword, and can have {', '.join(known)}")


@contextlib.contextmanager
def named(rewards: object) -> Iterator[object]:
    """For a program's `reward`: the flag's values, with a name in place of each callable."""
    listed = list(rewards) if isinstance(rewards, list | tuple) else [rewards]
    if not any(map(callable, listed)):
        yield rewards
        return
    before = dict(_given)
    for number, each in enumerate(listed):
        if callable(each):
            listed[number] = name = f"{_FROM_PYTHON}{number + 1}:{_name_of(each)}"
            _given[name] = each
    try:
        yield listed
    finally:
        _given.clear()
        _given.update(before)


def from_anywhere(word: str) -> str:
    """The same reward, whatever the working directory is."""
    file, _, name = word.rpartition(":")
    is_file = file.endswith(".py") and word.partition(":")[0] not in built_in.BY_NAME
    return f"{os.path.abspath(os.path.expanduser(file))}:{name}" if is_file else word


def _name_of(function: object) -> str:
    inner = getattr(function, "func", function)
    return str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")


def find(words: Sequence[str], weights: Sequence[float] | None) -> list[Reward]:
    """Runs the files that they name."""
    rewards, modules = list[Reward](), dict[Path, ModuleType]()
    for word, weight in zip(words, weights or [1.0] * len(words), strict=True):
        name, function, is_built_in = _function_of(word, modules)
        if inspect.isclass(function):
            raise UserError(f"--reward {word} is a class. Name an instance of it.")
        try:
            style = "verl" if "solution_str" in inspect.signature(function).parameters else "trl"
        except (TypeError, ValueError) as error:
            raise UserError(f"--reward {word} is not a function. Name one.") from error
        name += f"_{len(rewards) + 1}" * (name in ("std", *(each.name for each in rewards)))  # For `reward_std`.
        rewards.append(Reward(word, name, weight, function, "built-in" if is_built_in else style))  # type: ignore[arg-type]
    return rewards


def _function_of(word: str, modules: dict[Path, ModuleType]) -> tuple[str, Callable[..., object], bool]:
    kind, _, rest = word.partition(":")
    if kind in built_in.BY_NAME:
        try:
            return kind, built_in.BY_NAME[kind](rest), True
        except (ValueError, re.error) as error:
            raise UserError(f"--reward {word}: {error}.") from error
    file, _, name = word.rpartition(":")
    if word in _given:
        return name, _given[word], False
    if word.startswith(_FROM_PYTHON):
        raise UserError(
            f"--reward {word} was a callable of the program that began the run. Give it as FILE.py:FUNCTION."
        )
    if not file.endswith(".py"):
        raise UserError(f"--reward {word}: give FILE.py:FUNCTION, or one of {', '.join(built_in.BY_NAME)}.")
    if (path := Path(file).expanduser().resolve()) not in modules:
        modules[path] = _module_of(word, path)
    if not hasattr(modules[path], name):
        own = [key for key, each in vars(modules[path]).items() if inspect.isfunction(each) and key[0] != "_"]
        raise UserError(f"--reward {word}: the file has no {name!r}. It has {', '.join(own) or 'no function'}.")
    return name, getattr(modules[path], name), False


def _module_of(word: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"mindspeed_reward_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"--reward {word}: there is no file {path}. Check the path.")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:  # For the modules beside it.
        sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"--reward {word}: its file fails with {type(error).__name__}: {one_line(error)}. Mend it."
        ) from error
    return module
