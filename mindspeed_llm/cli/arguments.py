"""Megatron's arguments, together with the knowledge of which ones the user gave."""

import argparse
import difflib
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any, NoReturn

from megatron.training import arguments as megatron_arguments

from mindspeed_llm.cli.flags import add_flags
from mindspeed_llm.config import Traits
from mindspeed_llm.errors import UserError

# Arguments that only a model's config or a checkpoint sets.
_WITHOUT_FLAGS = asdict(Traits()) | {
    "attention_output_bias": False,
    "softmax_scale": None,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}


class Arguments:
    def __init__(
        self, words: list[str], add_more_flags: Callable[[argparse.ArgumentParser], None] | None = None
    ) -> None:
        self._add_more_flags = add_more_flags
        self._actions: dict[str, argparse.Action] = {}
        self._words = [
            name for name, _, _ in (word.partition("=") for word in words) if name.startswith("--") and " " not in name
        ]
        argv, sys.argv = sys.argv, ["mindspeed-llm", *words]
        try:
            self.args: argparse.Namespace = megatron_arguments.parse_args(self._extend)
        finally:
            sys.argv = argv
        self._given = {self._actions[word].dest: word for word in self._words if word in self._actions}

    def _extend(self, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        add_flags(parser)
        if self._add_more_flags is not None:
            self._add_more_flags(parser)
        parser.set_defaults(**_WITHOUT_FLAGS)
        self._actions = dict(parser._option_string_actions)
        parser.error = self._refuse  # type: ignore[method-assign]
        for word in self._words:
            if word not in self._actions:
                close = difflib.get_close_matches(word, [*self._actions, "--nproc"], n=1, cutoff=0.75)
                cure = f"Did you mean {close[0]}?" if close else "See --help."
                raise UserError(f"{word} is not a flag of this command. {cure}")
        return parser

    @staticmethod
    def _refuse(message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")

    def given(self, name: str) -> bool:
        return name in self._given

    def as_given(self) -> dict[str, str]:
        """Each given flag's value. Call it before anything has changed them."""
        return {
            self._actions[word].option_strings[0]: repr(getattr(self.args, name)) for name, word in self._given.items()
        }

    def changed(self) -> Iterator[str]:
        """The names of the arguments that the user set to something other than their default."""
        return (name for name, word in self._given.items() if getattr(self.args, name) != self._actions[word].default)

    def flag(self, name: str) -> str:
        """How an argument is spelt on the command line."""
        spellings = (word for word, action in self._actions.items() if action.dest == name)
        return self._given.get(name) or next(spellings, name)

    def spelt(self, name: str) -> str:
        """The flag with its value."""
        flag, value = self.flag(name), getattr(self.args, name)
        return flag if isinstance(value, bool) else f"{flag} {value}"

    def default(self, values: Mapping[str, Any]) -> None:
        """Set the arguments that the user did not give."""
        for name, value in values.items():
            if not self.given(name):
                setattr(self.args, name, value)


def plain(value: Any) -> Any:
    """The form in which a value comes back from a checkpoint's YAML."""
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value
