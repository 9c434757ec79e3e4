"""What the host knows of each continuation. Every rank of a copy of the model follows its rows."""

import math
from array import array
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from mindspeed_llm.data.messages import Call, Message, Tool
from mindspeed_llm.inference.decoding import Decoding
from mindspeed_llm.inference.text import Decode, TextStream, cut_at_stop
from mindspeed_llm.inference.tool_calls import message_of

STOP, MAX_NEW_TOKENS, CONTEXT, OVERFLOWED = ENDS = "stop", "max_new_tokens", "context", "overflow"


@dataclass(frozen=True)
class Generation:
    """
    Attributes:
        text: Cut before a stop string. It has special tokens only in a chat with tools, whose calls they may mark.
        token_ids: The new ones, with the one that ended them.
        ended_by: "stop", "max_new_tokens" or "context".
        message: The text as the next message of a chat, with any calls of its tools.
    """

    text: str
    token_ids: list[int]
    ended_by: str
    message: Message

    @property
    def tool_calls(self) -> list[Call]:
        return self.message.get("tool_calls", [])


@dataclass(frozen=True)
class Rules:
    decoding: Decoding
    stop_tokens: Collection[int]
    context_length: int
    on_text: Callable[[int, str], object] | None = None


class Row:
    """Its number names its draws."""

    def __init__(self, number: int, prompt: list[int], rules: Rules) -> None:
        self.number, self.prompt, self.rules = number, prompt, rules
        self.room = min(rules.decoding.max_new_tokens, rules.context_length - len(prompt))
        self.tokens, self.scores = array("i"), array("f")
        self.ended_by: str | None = None

    @property
    def ids(self) -> list[int]:
        return [*self.prompt, *self.tokens]

    @property
    def position(self) -> int:
        """Of its last token."""
        return len(self.prompt) + len(self.tokens) - 1

    def take(self, tokens: Sequence[float], scores: Sequence[float]) -> None:
        """Up to its end, since the device may have gone on past that."""
        for token, score in zip(map(int, tokens), scores, strict=True):
            if not math.isfinite(score):
                self.ended_by = OVERFLOWED  # Raising here would leave the model's other copies waiting.
                return
            self.tokens.append(token)
            self.scores.append(score)
            has_stopped = token in self.rules.stop_tokens or self._completes_a_stop(token)
            if has_stopped or len(self.tokens) == self.room:
                self.end(has_stopped=has_stopped)
                return

    def end(self, *, has_stopped: bool) -> None:
        limit = MAX_NEW_TOKENS if len(self.tokens) == self.rules.decoding.max_new_tokens else CONTEXT
        self.ended_by = STOP if has_stopped else limit

    def _completes_a_stop(self, token: int) -> bool:
        return False


class TextRow(Row):
    """Has stop strings, and streams its text."""

    def __init__(self, number: int, prompt: list[int], rules: Rules, decode: Decode, tools: Sequence[Tool]) -> None:
        super().__init__(number, prompt, rules)
        self.decode, self._tools, self._stream = decode, tools, TextStream(decode, rules.decoding.stop)
        self.result: Generation | None = None

    def end(self, *, has_stopped: bool) -> None:
        super().end(has_stopped=has_stopped)
        tokens = self.tokens.tolist()
        written = tokens[:-1] if tokens[-1] in self.rules.stop_tokens else tokens
        text = cut_at_stop(self.decode(written), self.rules.decoding.stop)
        self.result = Generation(text, tokens, str(self.ended_by), message_of(text, self._tools))
        self._show(text[self._stream.given :])

    def _completes_a_stop(self, token: int) -> bool:
        if self.rules.decoding.stop or self.rules.on_text:
            self._show(self._stream.add(token))
        return self._stream.has_stopped

    def _show(self, text: str) -> None:
        if text and self.rules.on_text is not None:
            self.rules.on_text(self.number, text)
