"""A conversation on standard input."""

import itertools
import sys
from collections.abc import Iterator

from mindspeed_llm import console
from mindspeed_llm.cli.replies import print_reply, stream
from mindspeed_llm.errors import UserError
from mindspeed_llm.inference.decoding import Decoding
from mindspeed_llm.inference.leader import Leader, lead
from mindspeed_llm.inference.model import LanguageModel
from mindspeed_llm.inference.prompts import Prompts

type Messages = list[dict[str, str]]


def run(
    model: LanguageModel, decoding: Decoding, system: str | None, *, as_json: bool, remembered: int | None = None
) -> None:
    opening = [] if system is None else [{"role": "system", "content": system}]

    def converse(leader: Leader) -> None:
        history: Messages = []
        turns = itertools.count()
        for line in _lines():
            if line.strip() == "/clear":
                history = []
                continue
            try:
                asked, row = _fitted(model.prompts, opening, [*history, {"role": "user", "content": line}], decoding)
            except UserError as error:
                if not sys.stdin.isatty():
                    raise
                console.note(str(error))  # A person can try again.
                continue
            options = {"is_chat": True, "first": next(turns), "on_text": None if as_json else stream}
            (result,) = leader.call("continue_tokens", [row], decoding, **options)
            print_reply(line, result, as_json=as_json, is_streamed=True)
            history = [*asked, {"role": "assistant", "content": result.text}]
            history = history if remembered is None else history[max(0, len(history) - 2 * remembered) :]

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


def _fitted(prompts: Prompts, opening: Messages, turns: Messages, decoding: Decoding) -> tuple[Messages, list[int]]:
    """Drops the oldest exchanges until there is room for an answer."""
    prompts.check_is_text(turns[-1]["content"], "the message")
    room = min(decoding.max_new_tokens, prompts.context_length // 4)
    for dropped in range(0, len(turns), 2):
        row = prompts.encode_chat([*opening, *turns[dropped:]], "the message")
        if len(row) + room <= prompts.context_length:
            break
    row = prompts.encode(row, "the message", spare=1)
    if dropped:
        console.note(f"the context is full, so the oldest {dropped // 2} exchange(s) are forgotten.")
    return turns[dropped:], row
