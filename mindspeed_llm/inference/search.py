"""A batch of prompts on their way to becoming texts. Every rank follows it on the host; one sees the logits."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mindspeed_llm.data.messages import Call, Message, Tool
from mindspeed_llm.device.pinned import upload
from mindspeed_llm.inference import sampling
from mindspeed_llm.inference.decoding import Decoding
from mindspeed_llm.inference.text import Decode, TextStream, cut_at_stop
from mindspeed_llm.inference.tool_calls import message_of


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


@dataclass
class Request:
    number: int
    prompt: list[int]
    room: int  # For how many new tokens.
    decode: Decode
    tools: Sequence[Tool] = ()
    result: Generation | None = None
    log_probs: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Rules:
    decoding: Decoding
    stop_tokens: Collection[int]
    on_text: Callable[[int, str], object] | None


@dataclass
class _Row:
    request: Request
    tokens: list[int] = field(default_factory=list)
    score: float = 0.0


class Search(ABC):
    def __init__(self, requests: Sequence[Request], rules: Rules) -> None:
        self._rules, self._decoding = rules, rules.decoding
        self.rows = [_Row(request) for request in requests]
        self._seen: Tensor | None = None

    def inputs(self) -> tuple[list[list[int]], list[int]]:
        """Each row's tokens that the model has not met yet, and the position of the first."""
        if not self.rows[0].tokens:
            return [row.request.prompt for row in self.rows], [0] * len(self.rows)
        return [row.tokens[-1:] for row in self.rows], [
            len(row.request.prompt) + len(row.tokens) - 1 for row in self.rows
        ]

    def decision(self, logits: Tensor | None) -> Tensor:
        """[row, choice, (token, score)] on the host. Without logits, an empty one to receive it in."""
        if logits is None:
            return torch.empty(len(self.rows), self._choices(), 2)
        scores, tokens = self._choose(logits)
        # Every token's number is exact in fp32, and one tensor is one wait for the device.
        return torch.stack([tokens.float(), scores], 2).cpu()

    def apply(self, decision: Tensor) -> list[int]:
        """Returns the row that each of the remaining rows continues."""
        if not decision[:, 0, 1].isfinite().all():
            return []  # Left without a result. Raising here would leave the model's other copies waiting.
        continued = self._continue(decision.tolist())
        self.rows, parents = [row for _, row in continued], [parent for parent, _ in continued]
        if self._seen is not None and parents:
            self._seen = self._seen[upload(torch.tensor(parents), self._seen.device)]
        return parents

    def _penalised(self, scores: Tensor) -> Tensor:
        if self._decoding.repetition_penalty == 1:
            return scores
        if self._seen is None:
            self._seen = torch.zeros_like(scores, dtype=torch.bool)
        places = torch.tensor([(row, token) for row, tokens in enumerate(self.inputs()[0]) for token in tokens])
        self._seen[*upload(places, scores.device).t()] = True
        return sampling.penalised(scores, self._seen, self._decoding.repetition_penalty)

    def _finish(self, row: _Row, *, has_stopped: bool, given: int = 0) -> None:
        rules, tokens = self._rules, row.tokens
        written = tokens[:-1] if tokens[-1] in rules.stop_tokens else tokens
        text = cut_at_stop(row.request.decode(written), self._decoding.stop)
        limit = "max_new_tokens" if len(tokens) == self._decoding.max_new_tokens else "context"
        row.request.result = Generation(
            text, tokens, "stop" if has_stopped else limit, message_of(text, row.request.tools)
        )
        self._show(row, text[given:])

    def _show(self, row: _Row, text: str) -> None:
        if text and self._rules.on_text is not None:
            self._rules.on_text(row.request.number, text)

    @abstractmethod
    def _choices(self) -> int: ...

    @abstractmethod
    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The [row, choice] scores and tokens."""

    @abstractmethod
    def _continue(self, choices: list[list[list[float]]]) -> list[tuple[int, _Row]]: ...


class SingleSearch(Search):
    """Greedy or sampled."""

    def __init__(self, requests: Sequence[Request], rules: Rules) -> None:
        super().__init__(requests, rules)
        self._streams = {request.number: TextStream(request.decode, rules.decoding.stop) for request in requests}

    def _choices(self) -> int:
        return 1

    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._penalised(logits)
        peaks, tokens = logits.max(1, keepdim=True)
        if self._decoding.samples:
            draws = [(row.request.number, len(row.tokens)) for row in self.rows]
            tokens = sampling.sample(logits, self._decoding, draws)[:, None]
        scaled = (logits - peaks) / (self._decoding.temperature or 1)
        return scaled.log_softmax(1).gather(1, tokens), tokens

    def _continue(self, choices: list[list[list[float]]]) -> list[tuple[int, _Row]]:
        continued = []
        for parent, (row, ((token, log_prob),)) in enumerate(zip(self.rows, choices, strict=True)):
            row.tokens.append(int(token))
            row.request.log_probs.append(log_prob)
            stream, has_stopped = self._streams[row.request.number], int(token) in self._rules.stop_tokens
            if not has_stopped and (self._decoding.stop or self._rules.on_text):
                self._show(row, stream.add(int(token)))
                has_stopped = stream.has_stopped
            if has_stopped or len(row.tokens) == row.request.room:
                self._finish(row, has_stopped=has_stopped, given=stream.given)
            else:
                continued.append((parent, row))
        return continued


class BeamSearch(Search):
    """With the results of transformers' default: it ends once the best open beam, as it stands, beats no ended one."""

    def __init__(self, requests: Sequence[Request], rules: Rules) -> None:
        super().__init__(requests, rules)
        self._ended: dict[int, list[tuple[float, _Row, bool]]] = {request.number: [] for request in requests}

    def _choices(self) -> int:
        """So many that enough remain when each beam's best are all stop tokens."""
        return max(2, 1 + len(self._rules.stop_tokens)) * self._decoding.num_beams

    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = self._penalised(logits.log_softmax(1))
        scores = torch.nn.functional.pad(scores, (0, max(0, self._choices() - scores.size(1))), value=-math.inf)
        return scores.topk(self._choices())

    def _continue(self, choices: list[list[list[float]]]) -> list[tuple[int, _Row]]:
        continued = []
        for _, beams in itertools.groupby(enumerate(self.rows), lambda each: each[1].request.number):
            candidates = [
                (row.score + score, parent, int(token)) for parent, row in beams for token, score in choices[parent]
            ]
            best = sorted((each for each in candidates if each[0] > -math.inf), key=lambda each: -each[0])
            continued += self._continue_prompt(best[: self._choices()])
        return continued

    def _continue_prompt(self, candidates: list[tuple[float, int, int]]) -> list[tuple[int, _Row]]:
        first, width = self.rows[candidates[0][1]], self._decoding.num_beams
        request, length = first.request, len(first.tokens) + 1
        ended, scale = self._ended[request.number], length**self._decoding.length_penalty
        running: list[tuple[int, _Row]] = []
        for place, (score, parent, token) in enumerate(candidates):
            if len(running) == width:
                break
            row = _Row(request, [*self.rows[parent].tokens, token], score)
            has_stopped = token in self._rules.stop_tokens or self._has_stop_string(row)
            if not (has_stopped or length == request.room):
                running.append((parent, row))
            elif place < width:
                ended.append((score / scale, row, has_stopped))
        ended[:] = sorted(ended, key=lambda each: -each[0])[:width]
        if running and (len(ended) < width or running[0][1].score / scale > ended[-1][0]):
            return running
        self._finish(ended[0][1], has_stopped=ended[0][2])
        return []

    def _has_stop_string(self, row: _Row) -> bool:
        stops, tokens = self._decoding.stop, row.tokens
        # A token has a byte at least, and the extra one keeps a leading space.
        recent = row.request.decode(tokens[-1 - max(len(stop.encode()) for stop in stops) :]) if stops else ""
        return any(stop in recent for stop in stops)
