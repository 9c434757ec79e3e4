"""Beam search, with the results of transformers' default: it ends once the best open beam beats no ended one."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.inference import sampling
from mindspeed_llm.inference.pipeline import Pipeline
from mindspeed_llm.inference.ranks import Decision
from mindspeed_llm.inference.rows import Rules, TextRow
from mindspeed_llm.inference.stepping import with_headroom
from mindspeed_llm.models.blocks.cache import CacheStep, KeyValueCache, Prefill


@dataclass
class _Beam:
    row: TextRow
    tokens: list[int] = field(default_factory=list)
    score: float = 0.0

    @property
    def position(self) -> int:
        return len(self.row.prompt) + len(self.tokens) - 1


class BeamBatch:
    """Takes the next prompts when all of its own have ended."""

    def __init__(self, pipeline: Pipeline, waiting: Iterator[Sequence[TextRow]], rules: Rules) -> None:
        self._pipeline, self._waiting, self._rules, self._decoding = pipeline, waiting, rules, rules.decoding
        # So many that enough remain when each beam's best are all stop tokens.
        self._choices = max(2, 1 + len(rules.stop_tokens)) * rules.decoding.num_beams
        self._beams: list[_Beam] = []
        self._seen: Tensor | None = None

    def has_work(self) -> bool:
        if not self._beams and (rows := next(self._waiting, ())):
            self._beams, self._seen = [_Beam(row) for row in rows], None
            self._ended: dict[int, list[tuple[float, _Beam, bool]]] = {row.number: [] for row in rows}
            self._cache = KeyValueCache(len(rows) * self._decoding.num_beams)
        return bool(self._beams)

    def take_off(self) -> None:
        pipeline, beams, positions = self._pipeline, self._beams, [beam.position for beam in self._beams]
        if (span := max(positions) + 1) > self._cache.columns:
            self._cache.grow_to(with_headroom(span))
        self._prefill: Prefill | None = None
        if not beams[0].tokens or pipeline.switch_length in positions:
            new = [beam.row.prompt + beam.tokens for beam in beams]
            self._prefill, logits = pipeline.prefill(new)
        else:
            new = [beam.tokens[-1:] for beam in beams]
            tokens, places = device.current().upload(torch.tensor([[token for (token,) in new], positions]))
            step = CacheStep(self._cache, places, span, is_even=min(positions) == span - 1)
            logits = pipeline.through(lambda stage, given: pipeline.step(stage, given, tokens, places, step), len(new))
        best = self._best(logits, new) if logits is not None and pipeline.ranks.decides else None
        self._decision = Decision(pipeline.ranks, best, (len(beams), self._choices, 2))

    def land(self) -> None:
        if not self._beams:
            return
        decision, span = self._decision.result(), max(beam.position for beam in self._beams) + 1
        # After an overflow they are left without a result. Raising here would leave the model's other copies waiting.
        continued = self._continue(decision.tolist()) if decision[:, 0, 1].isfinite().all() else []
        self._beams, parents = [beam for _, beam in continued], [parent for parent, _ in continued]
        if not parents:
            del self._cache, self._prefill
        elif self._prefill is not None:
            self._cache.seat(self._prefill, parents, range(len(parents)), is_last=True)
        elif moved := [slot for slot, parent in enumerate(parents) if slot != parent]:
            self._cache.copy_slots([parents[slot] for slot in moved], moved, span)
        if self._seen is not None and parents:
            self._seen = self._seen[device.current().upload(torch.tensor(parents))]

    def _best(self, logits: Tensor, new: Sequence[list[int]]) -> Tensor:
        """[beam, choice, (token, score)]. Every token's number is exact in fp32."""
        scores = logits.log_softmax(1)
        if self._decoding.repetition_penalty != 1:
            self._seen = torch.zeros_like(scores, dtype=torch.bool) if self._seen is None else self._seen
            sampling.mark_seen(self._seen, range(len(new)), new)
            scores = sampling.penalised(scores, self._seen, self._decoding.repetition_penalty)
        scores = torch.nn.functional.pad(scores, (0, max(0, self._choices - scores.size(1))), value=-math.inf)
        scores, tokens = scores.topk(self._choices)
        return torch.stack([tokens.float(), scores], 2)

    def _continue(self, choices: list[list[list[float]]]) -> list[tuple[int, _Beam]]:
        continued = []
        for _, beams in itertools.groupby(enumerate(self._beams), lambda each: each[1].row.number):
            candidates = [
                (beam.score + score, parent, int(token)) for parent, beam in beams for token, score in choices[parent]
            ]
            best = sorted((each for each in candidates if each[0] > -math.inf), key=lambda each: -each[0])
            continued += self._continue_prompt(best[: self._choices])
        return continued

    def _continue_prompt(self, candidates: list[tuple[float, int, int]]) -> list[tuple[int, _Beam]]:
        first, width = self._beams[candidates[0][1]], self._decoding.num_beams
        row, length = first.row, len(first.tokens) + 1
        ended, scale = self._ended[row.number], length**self._decoding.length_penalty
        running: list[tuple[int, _Beam]] = []
        for place, (score, parent, token) in enumerate(candidates):
            if len(running) == width:
                break
            beam = _Beam(row, [*self._beams[parent].tokens, token], score)
            has_stopped = token in self._rules.stop_tokens or self._has_stop_string(beam)
            if not (has_stopped or length == row.room):
                running.append((parent, beam))
            elif place < width:
                ended.append((score / scale, beam, has_stopped))
        ended[:] = sorted(ended, key=lambda each: -each[0])[:width]
        if running and (len(ended) < width or running[0][1].score / scale > ended[-1][0]):
            return running
        row.tokens.extend(ended[0][1].tokens)
        row.end(has_stopped=ended[0][2])
        return []

    def _has_stop_string(self, beam: _Beam) -> bool:
        stops, tokens = self._decoding.stop, beam.tokens
        # A token has a byte at least, and the extra one keeps a leading space.
        recent = beam.row.decode(tokens[-1 - max(len(stop.encode()) for stop in stops) :]) if stops else ""
        return any(stop in recent for stop in stops)
