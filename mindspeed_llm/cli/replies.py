"""Showing what a model wrote."""

import json
import sys

from mindspeed_llm import console
from mindspeed_llm.inference.rows import Generation


def stream(number: int, text: str) -> None:
    if console.is_speaker():
        print(shown(text), end="", flush=True)


def print_reply(prompt: object, result: Generation, *, as_json: bool, is_streamed: bool, has_tools: bool) -> None:
    functions = [call["function"] for call in result.tool_calls]
    calls = "".join(f"\ntool call: {each['name']} {_json(each['arguments'])}" for each in functions)
    if as_json:
        row = {"prompt": prompt, "text": result.text, "token_ids": result.token_ids, "ended_by": result.ended_by}
        console.emit_json(row | ({"tool_calls": result.tool_calls} if has_tools else {}))
    elif is_streamed:
        console.say(shown(calls))
    else:
        console.say(shown(f">>> {prompt if isinstance(prompt, str) else _json(prompt)}\n{result.text}{calls}\n"))
    if result.ended_by == "context" and not as_json:
        console.note("the context is full, so the text ends there. --seq-length sets its size.")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def shown(text: str) -> str:
    return console.without_controls(text) if sys.stdout.isatty() else text
