"""Conversations in OpenAI's and ShareGPT's spellings, as the messages that chat templates take."""

import ast
import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from mindspeed_llm.data.files import NOT_TEXT

type Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    "function_call": "function_call",
}
# The names under "tags" in --map-keys.
ROLE_TAGS = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "observation_tag": "tool",
    "function_tag": "function_call",
}


class BadRecord(Exception):
    """What is wrong with a record; whoever read it adds its place."""


def shared_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the prefix that the two have in common."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # Comparing slices is far quicker than a loop over characters.
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def text_of(value: Any, what: str) -> str:
    """Numbers count as text, since that is how an answer such as 42 gets stored."""
    if value is None:
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return "" if value != value else str(value)  # NaN is how pandas writes an empty cell.
    if not isinstance(value, str):
        raise BadRecord(f"{what} holds {type(value).__name__}, not text")
    if NOT_TEXT.search(value):
        raise BadRecord(f"{what} holds half of a \\u escape pair")
    return value


def structure_of(value: Any, what: str) -> Any:
    """Tables keep lists and objects as JSON text, or if pandas wrote them, as Python's."""
    if not isinstance(value, str):
        return value
    for parse in (functools.partial(json.loads, strict=False), ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value.strip()) if value.strip() else None
    raise BadRecord(f"{what} is text that is not valid JSON")


def holds_messages(value: Any) -> bool:
    """Whether a text is a message or a list of them, written out."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return False
    try:
        items = list_of(value, "")
    except BadRecord:
        return False
    spellings = ({"role", "content"}, {"from", "value"})
    return bool(items) and all(
        isinstance(item, dict) and any(item.keys() >= keys for keys in spellings) for item in items
    )


def list_of(value: Any, what: str) -> list[Any]:
    value = structure_of(value, what)
    if isinstance(value, dict):
        return [value]
    if not isinstance(value, list | None):
        raise BadRecord(f"{what} holds {type(value).__name__}, not a list")
    return value or []


def messages_of(value: Any, what: str, tags: Mapping[str, str]) -> list[Message]:
    """Each has a role and a content. "weight" is 0 on an answer that is not to be trained."""
    return [_message(item, f"message {number} of {what}", tags) for number, item in enumerate(list_of(value, what), 1)]


def tools_of(value: Any) -> list[dict[str, Any]]:
    return [{"type": "function", "function": _function(tool, "a tool")} for tool in list_of(value, "'tools'")]


def _message(item: Any, what: str, tags: Mapping[str, str]) -> Message:
    if not isinstance(item, dict):
        raise BadRecord(f"{what} is not an object")
    role_key = next((key for key in (tags.get("role_tag"), "role", "from") if key in item), None)
    content_key = next((key for key in (tags.get("content_tag"), "content", "value") if key in item), None)
    calls = item.get("tool_calls") or item.get("function_call")
    if role_key is None or (content_key is None and not calls):
        raise BadRecord(f"{what} needs 'role' and 'content', or 'from' and 'value'")
    roles = _ROLES | {tags[tag].lower(): role for tag, role in ROLE_TAGS.items() if tag in tags}
    if (role := roles.get(str(item[role_key]).strip().lower())) is None:
        raise BadRecord(f"{what} has the role {item[role_key]!r}, not system, user, assistant or tool")
    content = item.get(content_key)
    if role == "function_call":
        role, calls, content = "assistant", content, None
    elif role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {"role": role, "content": _content(content, what)}
    message |= {key: item[key] for key in ("name", "tool_call_id", "reasoning_content") if item.get(key)}
    if item.get("weight") not in (None, 0, 1):
        raise BadRecord(f"{what} has the weight {item['weight']!r}, not 0 or 1")
    if item.get("weight") == 0:
        message["weight"] = 0
    if calls:
        message["tool_calls"] = [_call(call, what) for call in list_of(calls, f"the tool call in {what}")]
    return message


def _content(value: Any, what: str) -> str:
    if not isinstance(value, list):
        return text_of(value, what)
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        raise BadRecord(f"{what} has a part that is not text")
    return "".join(text_of(part["text"], what) for part in value)


def _function(item: Any, what: str) -> dict[str, Any]:
    function = item.get("function") or item if isinstance(item, dict) else None
    if not (isinstance(function, dict) and function.get("name")):
        raise BadRecord(f"{what} has no name")
    return function


def _call(item: Any, what: str) -> dict[str, Any]:
    function = _function(item, f"the tool call in {what}")
    arguments = structure_of(function.get("arguments"), f"'arguments' in {what}") or {}
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call | ({"id": item["id"]} if item.get("id") else {})
