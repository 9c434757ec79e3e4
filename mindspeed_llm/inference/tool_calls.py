"""Finding the calls of known tools in what a model wrote, whichever of the usual markups it has learnt."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

from mindspeed_llm.data.messages import Call, Function, Message, Tool

type Schemas = Mapping[str, Mapping[str, object]]  # Of each tool's parameters, by its name.
type Found = Iterator[tuple[int, Function]]  # Each call, after its place in the text.

_THOUGHT = re.compile(r".*</think>|\s*<think>.*|", re.DOTALL)
_MARK = r"<[^<>]*>|\[[A-Z_]+\]"
_OPENING = re.compile(r"<[^<>]*(?:tool|call|function|channel)[^<>]*>|\[TOOL_CALLS\]|```", re.IGNORECASE)
_BEFORE_JSON = rf"(?:\s|{_MARK}|(?<=\[CALL_ID\])\w+|```|json|commentary)*+(?=\{{)"
_TAGGED_ARGUMENT = re.compile(
    r"\s*<parameter=([^>]+)>\n?(.*?)\n?</parameter>|\s*<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
    re.DOTALL,
)


def message_of(text: str, tools: Sequence[Tool]) -> Message:
    """An answer as a message: the words before its first call, and the calls. `text` has its special tokens."""
    functions = [cast(dict, tool["function"]) for tool in tools]
    schemas = {each["name"]: _properties(each.get("parameters")) for each in functions}
    first = cast(re.Match, _THOUGHT.match(text)).end()  # A call that is only thought about is not made.
    for find in (_objects, _tagged, _named) if schemas else ():
        if found := list(find(text, first, schemas)):
            opening = _OPENING.search(text, first, found[0][0] + 1) or _OPENING.match(text, found[0][0])
            words = text[: opening.start() if opening else found[0][0]].rstrip().removesuffix("[").rstrip()
            # Mistral's template takes only ids of nine letters and digits.
            calls = [Call(type="function", id=f"call{at:05}", function=each) for at, (_, each) in enumerate(found, 1)]
            return {"role": "assistant", "content": words, "tool_calls": calls}
    return {"role": "assistant", "content": text}


def _properties(parameters: object) -> Mapping[str, object]:
    found = parameters.get("properties") if isinstance(parameters, dict) else None
    return found if isinstance(found, dict) else {}


def _object_at(text: str, place: int) -> tuple[dict[str, object] | None, int]:
    """With the place after it."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.JSONDecoder(parse_constant=str).raw_decode(text, place)
    return None, place + 1


def _objects(text: str, place: int, schemas: Schemas) -> Found:
    """`{"name": NAME, "arguments": {...}}`, as Qwen and Mistral write it. Llama says `parameters`."""
    while (start := text.find("{", place)) >= 0:
        value, place = _object_at(text, start)
        if value and isinstance(name := value.get("name"), str) and name in schemas:
            arguments = value.get("arguments", value.get("parameters"))
            if isinstance(arguments, dict):
                yield start, Function(name=name, arguments=arguments)


def _tagged(text: str, place: int, schemas: Schemas) -> Found:
    """A tag for each argument, as Qwen3-Coder and GLM write them."""
    call = re.compile(r"<function=([^>]+)>(.*?)</function>|<tool_call>\s*([^\s<]+)(.*?)</tool_call>", re.DOTALL)
    for found in call.finditer(text, place):
        name, body = (each for each in found.groups() if each is not None)
        if name in schemas and not _TAGGED_ARGUMENT.sub("", body).strip():
            pairs = ([each for each in tag.groups() if each is not None] for tag in _TAGGED_ARGUMENT.finditer(body))
            arguments = {key: _typed(value, schemas[name].get(key)) for key, value in pairs}
            yield found.start(), Function(name=name, arguments=arguments)


def _typed(value: str, schema: object) -> object:
    """Tags have no quotes, so only the tool's schema tells 7 from "7"."""
    kind = schema.get("type", "string") if isinstance(schema, dict) else "string"
    if kind != "string":
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value.lower() if value in ("True", "False") else value, parse_constant=str)
    return value


def _named(text: str, place: int, schemas: Schemas) -> Found:
    """The name between marks, and then the arguments as JSON: DeepSeek, gpt-oss and the later Mistrals."""
    call = re.compile(rf"(?:{_MARK}|to=functions\.)({'|'.join(map(re.escape, schemas))}){_BEFORE_JSON}")
    while found := call.search(text, place):
        arguments, place = _object_at(text, found.end())
        if arguments is not None:
            yield found.start(), Function(name=found[1], arguments=arguments)
