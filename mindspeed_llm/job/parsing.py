"""Giving entries their meaning, by the declarations of a parser. All that is wrong with them is reported at once."""

import os
from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from mindspeed_llm.errors import UserError, all_at_once
from mindspeed_llm.job import hints
from mindspeed_llm.job.config import Given, JobConfig
from mindspeed_llm.job.entries import Entry
from mindspeed_llm.job.features import TUNING
from mindspeed_llm.job.ranges import out_of_range

# Each of these overrides the others where a file has them.
_ALTERNATIVES = (
    {"epochs", "train_iters", "train_samples"},
    {"bf16", "fp16"},
    {"micro_batch_size", "micro_batch_tokens"},
    {"global_batch_size", "step_batch_size_schedule"},
    {"eval_samples", "eval_iters", "full_validation"},
    {"lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction"},
    {"data_path", "train_data_path", "mock_data"},
    {"split", "valid_data_path"},
    {"split", "train_data_path"},
)
_PATH_ENDINGS = ("-path", "-dir", "-file", "-prefix")
_PATHS = {"--save", "--load", "--pretrained-checkpoint", "--lora-load", "--base", "--output", "--chat-template"}
_PATHS |= {"--hf-model", "--tokenizer-model", "--teacher", "--log-completions"}
_LAYER_PATTERNS = {"moe_layer_freq", "window_attn_skip_freq", "no_rope_freq", "linear_attention_freq"}
_TRUTH = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)

type Refusal = Callable[[str, Sequence[str]], str | None]


@dataclass(frozen=True)
class _Use:
    """An entry as a use of a flag. Without `words`, it only cancels what a file says."""

    entry: Entry
    flag: str
    action: Action
    words: list[str] | None


def parse(command: str, entries: Sequence[Entry], parser: ArgumentParser, refusal: Refusal | None = None) -> JobConfig:
    """`refusal` takes a flag and its words, and gives the reason if it is refused whatever else is given."""
    reader, problems, uses = _Reader(parser), list[str](), list[_Use]()
    for entry in entries:
        try:
            use = reader.use_of(entry, refusal)
            # For `load`, False has always meant "leave it out".
            if entry.value is False and use.words is None and use.action.nargs in (None, "+") and command != "load":
                raise UserError(f"{entry.name} takes a value, not False. Give one, or None to leave it out.")
            reader.apply(use, Namespace())
            _check_is_new(use, uses)
            uses.append(use)
        except UserError as error:
            problems.append(f"{entry.place}: {error}" if entry.place else str(error))
    uses = [use for use in uses if not any(_overrides(other, use) for other in uses)]
    given, values = dict[str, Given](), Namespace()
    for use in uses:
        if use.words is not None:
            name = use.action.dest
            reader.apply(use, values)
            earlier = given[name].words if name in given and accumulates(use.action) else ()
            given[name] = Given(use.flag, getattr(values, name), (*earlier, *use.words))
    if problems:
        raise all_at_once(problems + [hints.MAX_STEPS] * ("max_steps" in given))
    if missing := [each.option_strings[0] for each in parser._actions if each.required and each.dest not in given]:
        raise UserError(f"the following arguments are required: {', '.join(missing)}. See --help.")
    declined = {
        use.action.dest: " ".join(filter(None, (use.entry.name, use.entry.place and f"({use.entry.place})")))
        for use in uses
        if use.words is None and use.entry.value is not None and use.action.nargs == 0 and use.action.dest not in given
    }
    return JobConfig(command, parser, given, declined, tuple(_warnings(uses)))


class _Reader:
    def __init__(self, parser: ArgumentParser) -> None:
        self._parser, self._actions = parser, parser._option_string_actions

    def use_of(self, entry: Entry, refusal: Refusal | None) -> _Use:
        if not entry.name:
            raise _unrecognized(entry.value)
        flag, is_opposite = entry.flag, False
        if entry.is_key and flag not in self._actions:
            if f"--{entry.name}" in self._actions:
                flag = f"--{entry.name}"
            elif _opposite(flag) in self._actions and self._actions[_opposite(flag)].nargs == 0:
                flag, is_opposite = _opposite(flag), True
        action = self._actions.get(flag)
        if action is None or action.dest == "help":
            reason = refusal(flag, entry.value if isinstance(entry.value, list) else []) if refusal else None
            raise UserError(reason or self._unknown(entry))
        if not entry.is_key:
            use = _Use(entry, flag, action, entry.value if isinstance(entry.value, list) else [])
        elif action.nargs == 0:
            use = self._switch(entry, flag, is_opposite=is_opposite)
        else:
            use = _Use(entry, flag, action, _words_of(entry, action))
        if refusal and use.words is not None and (reason := refusal(use.flag, use.words)):
            raise UserError(reason)
        return use

    def _unknown(self, entry: Entry) -> str:
        known = [*(self._actions.keys() - {"-h", "--help"}), "--config"]
        cure = hints.cure_for(entry.flag, known, as_key=entry.place is not None)
        return f"{entry.name if entry.place else entry.flag} is not a flag of this command. {cure}"

    def _switch(self, entry: Entry, flag: str, *, is_opposite: bool) -> _Use:
        action, value = self._actions[flag], entry.value
        if value is None:
            return _Use(entry, flag, action, None)
        is_true = value if isinstance(value, bool) else _TRUTH.get(value.lower()) if isinstance(value, str) else None
        if is_true is None:
            raise UserError(f"{entry.name} is a switch. Give true or false.")
        if is_true != is_opposite:
            return _Use(entry, flag, action, [])
        if (opposite := self._actions.get(_opposite(flag))) and opposite.dest == action.dest:
            return _Use(entry, _opposite(flag), opposite, [])
        return _Use(entry, flag, action, None)

    def apply(self, use: _Use, values: Namespace) -> None:
        action, words = use.action, use.words
        if words is None:
            return
        is_single = action.nargs in (None, "?")
        for part in ([word] for word in words) if is_single and accumulates(action) and use.entry.is_key else [words]:
            _check_count(use, part)
            converted = [_converted(use, word) for word in part]
            is_left_open = converted == [0] and action.dest in TUNING  # Scripts zero what they do not use.
            if not is_left_open and (problem := out_of_range(action.dest, converted)):
                raise UserError(f"{use.flag} {' '.join(part)}: {problem}")
            value = (*converted, action.const)[0] if is_single else converted
            action(self._parser, values, value, use.flag)  # type: ignore[arg-type]


def _opposite(flag: str) -> str:
    return f"--{flag.removeprefix('--no-')}" if flag.startswith("--no-") else f"--no-{flag.removeprefix('--')}"


def accumulates(action: Action) -> bool:
    return type(action).__name__ in ("_AppendAction", "_ExtendAction")


def is_path(action: Action) -> bool:
    return action.nargs != 0 and any(each in _PATHS or each.endswith(_PATH_ENDINGS) for each in action.option_strings)


def _words_of(entry: Entry, action: Action) -> list[str] | None:
    """What the flag would be given on a command line."""
    value = entry.value
    if isinstance(value, bool):
        if (word := str(value).lower()) in (action.choices or ()):
            return [word]
        return [] if value else None
    if isinstance(value, dict):
        if action.dest not in ("map_keys", "chat_template_kwargs", "lora_rank_pattern", "lora_alpha_pattern"):
            raise UserError(f"{entry.name} takes no mapping. Give a value, or a list of values.")
        return [f"{ours}={yours}" for ours, yours in value.items()] or None
    if not isinstance(value, list):
        if isinstance(value, str) and action.help == SUPPRESS and action.nargs == "*" and value.lower() in _TRUTH:
            return [] if _TRUTH[value.lower()] else None  # A flag that is only named may be a switch.
        return None if value is None else [value]
    if action.nargs is not None or accumulates(action):
        return value or None
    if is_path(action):
        raise UserError(f"{entry.name} takes one path, not a list. Give one.")
    return [f"[{','.join(value)}]" if action.dest in _LAYER_PATTERNS else ",".join(value)]


def _unrecognized(words: object, after: str = "") -> UserError:
    text = " ".join(words) if isinstance(words, list) else words
    return UserError(f"unrecognized arguments: {text}{after}. See --help.")


def _check_count(use: _Use, words: list[str]) -> None:
    nargs = use.action.nargs
    least = nargs if isinstance(nargs, int) else 0 if nargs in ("*", "?") else 1
    most = nargs if isinstance(nargs, int) else len(words) if nargs in ("*", "+") else 1
    if len(words) < least:
        wanted = "at least one argument" if nargs == "+" else "one argument" if least == 1 else f"{least} arguments"
        raise UserError(f"argument {use.flag}: expected {wanted}. See --help.")
    if len(words) > most:
        raise _unrecognized(words[most:], f", after {use.flag}" + ", which is a switch" * (most == 0))


def _converted(use: _Use, word: str) -> object:
    action = use.action
    try:
        value = action.type(word) if callable(action.type) else word
    except ArgumentTypeError as error:
        raise UserError(f"argument {use.flag}: {error}. See --help.") from error
    except Exception as error:  # Megatron's own conversions assert, look up and evaluate.
        kind = "int " if action.type is int else "float " if action.type is float else ""
        raise UserError(f"argument {use.flag}: invalid {kind}value: {word!r}. See --help.") from error
    if action.choices is not None and value not in action.choices:
        choices = ", ".join(str(getattr(each, "name", each)) for each in action.choices)
        raise UserError(f"argument {use.flag}: invalid choice: {word!r} (choose from {choices}). See --help.")
    # A shell leaves the tilde in `--save=~/run`, and a file has no shell.
    return os.path.expanduser(word) if is_path(action) and value == word else value


def _check_is_new(use: _Use, earlier: Sequence[_Use]) -> None:
    for other in earlier:
        if use.entry.place and (other.entry.layer, other.action.dest) == (use.entry.layer, use.action.dest):
            raise UserError(f"{use.entry.name} repeats {other.entry.name} of {other.entry.place}. Leave one out.")


def _overrides(upper: _Use, lower: _Use) -> bool:
    if upper.entry.layer <= lower.entry.layer:
        return False
    if (upper.action.dest, lower.action.dest) == ("split", "train_data_path"):  # It names no data in its place.
        return False
    names = {upper.action.dest, lower.action.dest}
    return len(names) == 1 or (upper.words is not None and any(names <= each for each in _ALTERNATIVES))


def _warnings(uses: Sequence[_Use]) -> Iterator[str]:
    last = {use.action.dest: use for use in uses if use.words is not None}
    for use in uses:
        final, is_list = last.get(use.action.dest), use.action.nargs in ("*", "+") and not accumulates(use.action)
        if use.words and final and is_list and use.words != final.words:
            yield f"warning: {use.flag} is given again, so `{' '.join(use.words)}` is dropped. One flag takes them all."
    for use in last.values():
        for word in (use.words or ()) if is_path(use.action) else ():
            if not word:
                effect = "nothing is saved" if use.flag == "--save" else "it names nothing"
                yield f"warning: {use.flag} is empty, so {effect}. Is a shell variable unset?"
            elif word.startswith("~") and os.path.exists(word):
                yield f"warning: {use.flag} {word} means {os.path.expanduser(word)}. For the one here, give ./{word}."
    if "max_steps" in last:
        yield f"warning: {hints.MAX_STEPS}"
