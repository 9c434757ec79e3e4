"""A conversation on standard input."""

import itertools
import sys
from collections.abc import Iterator, Sequence

from mindspeed_llm import console
from mindspeed_llm.cli.replies import print_reply, stream
from mindspeed_llm.data.messages import Call, Message, Tool
from mindspeed_llm.errors import UserError
from mindspeed_llm.inference.decoding import Decoding
from mindspeed_llm.inference.leader import Leader, lead
from mindspeed_llm.inference.model import LanguageModel
from mindspeed_llm.inference.prompts import Prompts

type Messages = list[Message]


def run(
    model: LanguageModel,
    decoding: Decoding,
    system: str | None,
    tools: Sequence[Tool] = (),
    *,
    as_json: bool,
    remembered: int | None = None,
) -> None:
    opening: Messages = [] if system is None else [{"role": "system", "content": system}]

    def converse(leader: Leader) -> None:
        history: Messages = []
        turns = itertools.count()
        for line in _lines():
            if line.strip() == "/clear":
                history = []
                continue
            try:
                model.prompts.check_is_text(line, "the message")
                asked = [*history, _message(line, history, has_tools=bool(tools))]
                if _unanswered(asked):
                    history = asked
                    continue
                asked, row = _fitted(model.prompts, opening, asked, tools, decoding)
            except UserError as error:
                if not sys.stdin.isatty():
                    raise
                console.note(str(error))  # A person can try again.
                continue
            options = {"is_chat": True, "tools": [tools], "first": next(turns), "on_text": None if as_json else stream}
            (result,) = leader.call("continue_tokens", [row], decoding, **options)
            print_reply(line, result, as_json=as_json, is_streamed=True, has_tools=bool(tools))
            history = [*asked, result.message]
            if result.tool_calls and sys.stdin.isatty():
                console.note("give each call's result in turn, as /tool RESULT.")
            if remembered is not None and not result.tool_calls:
                history = history[[*_exchanges(history), len(history)][-remembered - 1 :][0] :]

    lead(model, converse)


def _lines() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        console.note("type a message. /clear forgets the conversation, and /exit or Ctrl-D ends it.")
    while True:
        if is_typed:
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.buffer.readline().decode(sys.stdin.encoding, "surrogateescape").removeprefix("\ufeff")
        if not line or line.strip() == "/exit":
            return
        if line.strip():
            yield line.rstrip("\r\n")
        else:
            console.note("the message is empty. Type some text, or /exit.")


def _message(line: str, history: Messages, *, has_tools: bool) -> Message:
    word, _, result = line.strip().partition(" ")
    if not (has_tools and word == "/tool"):
        return {"role": "user", "content": line}
    if not (waiting := _unanswered(history)):
        raise UserError("/tool gives the result of a tool call, and none is waiting for one. Type a message.")
    if not result:
        raise UserError("/tool has no result after it. Write it on the same line.")
    return {"role": "tool", "content": result, "name": waiting[0]["function"]["name"], "tool_call_id": waiting[0]["id"]}


def _unanswered(history: Messages) -> list[Call]:
    results = len(list(itertools.takewhile(lambda message: message["role"] == "tool", reversed(history))))
    return history[-1 - results].get("tool_calls", [])[results:] if history else []


def _exchanges(turns: Messages) -> list[int]:
    """Where each begins."""
    return [place for place, message in enumerate(turns) if message["role"] == "user"]


def _fitted(
    prompts: Prompts, opening: Messages, turns: Messages, tools: Sequence[Tool], decoding: Decoding
) -> tuple[Messages, list[int]]:
    """Drops the oldest exchanges until there is room for an answer."""
    room, starts = min(decoding.max_new_tokens, prompts.context_length // 4), _exchanges(turns)
    for start in starts:
        row = prompts.encode_chat([*opening, *turns[start:]], "the message", tools)
        if len(row) + room <= prompts.context_length:
            break
    row = prompts.encode(row, "the message", spare=1)
    if start:
        console.note(f"the context is full, so the oldest {starts.index(start)} exchange(s) are forgotten.")
    return turns[start:], row
