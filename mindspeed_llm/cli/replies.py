"""Showing what a model wrote."""

import json
import sys
from typing import Any

from mindspeed_llm import console
from mindspeed_llm.inference.search import Generation


def stream(number: int, text: str) -> None:
    if console.is_speaker():
        print(_shown(text), end="", flush=True)


def print_reply(prompt: Any, result: Generation, *, as_json: bool, is_streamed: bool) -> None:
    if as_json:
        console.emit_json(
            {"prompt": prompt, "text": result.text, "token_ids": result.token_ids, "ended_by": result.ended_by}
        )
    elif is_streamed:
        console.say("")
    else:
        heading = prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)
        console.say(_shown(f">>> {heading}\n{result.text}\n"))
    if result.ended_by == "context" and not as_json:
        console.note("the context is full, so the text ends there. --seq-length sets its size.")


def _shown(text: str) -> str:
    return console.without_controls(text) if sys.stdout.isatty() else text
