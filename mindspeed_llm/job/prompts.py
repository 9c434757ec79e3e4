"""The prompts of `generate` and `chat`, from flags and files."""

import itertools
import os
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

from mindspeed_llm.data.fields import MEDIA, BadRecord, Fields, plain_key
from mindspeed_llm.data.files import check_is_text, kind_of, open_text
from mindspeed_llm.data.messages import Message, Tool, is_message, messages_of
from mindspeed_llm.data.readers import listed_keys, read_records
from mindspeed_llm.data.values import text_of
from mindspeed_llm.errors import UserError
from mindspeed_llm.inference.decoding import Decoding
from mindspeed_llm.inference.prompts import Prompts, checked_tools
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.environment import Environment
from mindspeed_llm.job.options import CHAT_TOKENS, TEMPLATE_FLAGS

_KEYS = ("prompt", "messages", "conversations", "question", "text")

type Prompt = str | list[Message]


class GivenPrompt(NamedTuple):
    label: str  # Names it in a message.
    prompt: Prompt
    tools: Sequence[Tool] = ()


def decoding_of(args: Namespace) -> Decoding:
    given = {field.name: getattr(args, field.name) for field in fields(Decoding)}
    if getattr(args, "chat", False) and args.max_new_tokens is None:
        given["max_new_tokens"] = CHAT_TOKENS
    return Decoding.of(given)


def _read_tools(args: Namespace, environment: Environment) -> list[Tool]:
    """`--tools` is JSON, or a file of it, which gives way to its text."""
    label = "--tools"
    if args.tools is None:
        return []
    if not args.tools.lstrip().startswith(("[", "{")):
        if environment.is_absent(label, args.tools):
            return []
        label, path = f"--tools {args.tools}", os.path.expanduser(args.tools)
        if not os.path.isfile(path):
            raise UserError(f"{label} is not a file. Give a JSON list of tools, or a file of it.")
        with open_text(Path(path)) as file:
            args.tools = file.read()
    Prompts.check_is_text(args.tools, label)
    if not (tools := checked_tools(args.tools, label)):
        raise UserError(f"{label} holds no tool. List them as JSON, or leave it out.")
    return tools


def given_prompts(arguments: Arguments, environment: Environment) -> list[GivenPrompt]:
    args, several = arguments.args, len(arguments.args.prompt or ()) > 1
    if not args.chat and (name := next(filter(arguments.given, ("system", "tools", *TEMPLATE_FLAGS)), None)):
        raise UserError(f"{arguments.flag(name)} would be ignored in plain text. Use `chat`, or leave it out.")
    if args.prompt_file is None and arguments.given("json_keys"):
        raise UserError("--json-keys would be ignored without --prompt-file. Add that, or leave it out.")
    given = [
        GivenPrompt(f"--prompt number {number}" if several else "--prompt", text)
        for number, text in enumerate(args.prompt or (), 1)
    ]
    if args.prompt_file is not None and not environment.is_absent("--prompt-file", args.prompt_file):
        path, keys = Path(args.prompt_file).expanduser(), args.json_keys if arguments.given("json_keys") else _KEYS
        if not path.is_file():
            raise UserError(f"--prompt-file {args.prompt_file} is not a file. Check the path.")
        try:
            found = list(_lines(path) if kind_of(path) == "text" else _records(path, list(map(plain_key, keys))))
        except OSError as error:
            raise UserError(f"--prompt-file {path} cannot be read ({error.strerror or error}). Check it.") from error
        if not found:
            raise UserError(f"--prompt-file {path} holds no prompt. Write one on each line.")
        given += found
    if not (given or args.prompt_file or args.chat):
        lack = "there is nothing to continue. Give --prompt TEXT or --prompt-file FILE"
        if environment.reads_files:
            raise UserError(f"{lack}.")
        arguments.tell(f"note: {lack} to the job itself.")
    tools = _read_tools(args, environment)
    return [each._replace(tools=each.tools or tools) for each in given]


def _lines(path: Path) -> Iterator[GivenPrompt]:
    with open_text(path) as file:
        for number, line in zip(itertools.count(1), file):
            check_is_text(line, path, number)
            if line.strip():
                yield GivenPrompt(f"{path}, line {number}", line.removesuffix("\n"))


def _records(path: Path, keys: Sequence[str]) -> Iterator[GivenPrompt]:
    for place, record in read_records(path, [*keys, "system", "history", "tools"], MEDIA, is_message):
        if (key := next((key for key in keys if record.get(key) is not None), None)) is None:
            raise UserError(
                f"{place}: there is no {keys[0]!r} (it has {listed_keys(record)}). Name the key with --json-keys."
            )
        try:
            yield GivenPrompt(place, _prompt_of(record, key), checked_tools(record.get("tools"), place))
        except BadRecord as error:
            raise UserError(f"{place}: {error}. Mend or remove this record.") from error


def _prompt_of(record: Mapping[str, object], key: str) -> Prompt:
    given = Fields(record)
    if unread := next(filter(given.has, ("history", *MEDIA)), None):
        raise BadRecord(f"its {unread!r} would be ignored")
    is_chat = isinstance(record[key], list) or key in ("messages", "conversations")
    prompt = messages_of(given, key, {}) if is_chat else text_of(record[key], repr(key))
    if key == "system" or not record.get("system"):
        return prompt
    turns: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return [{"role": "system", "content": text_of(record["system"], "'system'")}, *turns]


def tokens_of(prompts: Prompts, given: GivenPrompt, args: Namespace) -> list[int]:
    label, prompt, tools = given
    if not args.chat:
        if tools or not isinstance(prompt, str):
            raise UserError(f"{label} is a conversation. Use `chat`.")
        return prompts.encode(prompt, label, spare=1)
    messages: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if messages and messages[-1]["role"] == "assistant":  # As in training data: the model answers in its place.
        messages.pop()
    if args.system is not None and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": args.system})
    return prompts.encode(prompts.encode_chat(messages, label, tools), label, spare=1)
