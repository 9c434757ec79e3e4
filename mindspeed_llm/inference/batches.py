"""Continuous batching: a row that ends gives its slot to one that waits."""

import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.inference import sampling, stepping
from mindspeed_llm.inference.pipeline import Pipeline
from mindspeed_llm.inference.ranks import Decision
from mindspeed_llm.inference.rows import Row
from mindspeed_llm.inference.sampling import Sampler
from mindspeed_llm.inference.stepping import FIRST_KEY, LINES, POSITION, TOKEN, Stepper
from mindspeed_llm.models.blocks.cache import Prefill

# In one pass over prompts, unless one alone is longer.
PREFILL_TOKENS = 8192
# Between two waits of the host. A row that stops keeps its slot for the rest of them.
STEPS_AHEAD = 8
# Seating rows takes a few launches in each layer, however many they are.
_SEATED_SHARE = 1 / 16


class _Ready(NamedTuple):
    row: Row
    prefill: Prefill
    prompt: int


class Backlog:
    """What a copy's batches share.

    Attributes:
        waiting: Groups of rows that have the same tokens.
        ready: Rows that have been through a prefill, and have no slot yet.
    """

    def __init__(self, groups: Iterable[Sequence[Row]]) -> None:
        self.waiting = deque(groups)
        self.ready = deque[_Ready]()

    def next_groups(self, rows: int) -> list[Sequence[Row]]:
        """Enough for that many rows, as far as one pass takes them."""
        groups: list[Sequence[Row]] = []
        tokens = 0
        while self.waiting and rows > 0:
            tokens += self.waiting[0][0].position + 1
            if groups and tokens > PREFILL_TOKENS:
                break
            groups.append(self.waiting.popleft())
            rows -= len(groups[-1])
        return groups


class InFlightBatch:
    """A turn is one pass over prompts, or some steps of the seated rows."""

    def __init__(self, pipeline: Pipeline, stepper: Stepper, slots: int, backlog: Backlog, sampler: Sampler) -> None:
        self._pipeline, self._stepper, self._backlog, self._sampler = pipeline, stepper, backlog, sampler
        self._slots = slots
        self._seated: dict[int, Row] = {}
        self._prefilled: list[_Ready] = []
        self._steps: dict[int, int] = {}  # Of this turn, for each slot.
        self._decision: Decision | None = None

    def has_work(self) -> bool:
        return bool(self._slots and (self._seated or self._backlog.ready or self._backlog.waiting))

    def take_off(self) -> None:
        backlog = self._backlog
        if backlog.ready and self._has_room():
            self._seat()
        if backlog.waiting and not backlog.ready and self._has_room():
            self._prefill(backlog.next_groups(self._slots))
            return
        if not (backlog.waiting or backlog.ready):
            self._close_up()
        self._decode()

    def land(self) -> None:
        if self._decision is None:
            return
        tokens, scores = self._decision.result().permute(1, 2, 0).tolist()
        for place, ready in enumerate(self._prefilled):
            if self._goes_on(ready.row, tokens[place], scores[place]):
                self._backlog.ready.append(ready)
        for slot, steps in self._steps.items():
            if not self._goes_on(self._seated[slot], tokens[slot][:steps], scores[slot][:steps]):
                del self._seated[slot]
        self._decision, self._prefilled, self._steps = None, [], {}

    def _goes_on(self, row: Row, tokens: Sequence[float], scores: Sequence[float]) -> bool:
        row.take(tokens, scores)
        if row.ended_by is None and row.position == self._pipeline.switch_length:
            self._backlog.waiting.appendleft([row])  # What is cached of it no longer holds.
            return False
        return row.ended_by is None

    def _has_room(self) -> bool:
        return self._slots - len(self._seated) >= self._slots * _SEATED_SHARE

    def _seat(self) -> None:
        ready, free = self._backlog.ready, [slot for slot in range(self._slots) if slot not in self._seated]
        taken = [(slot, ready.popleft()) for slot in free[: len(ready)]]
        for prefill, part in itertools.groupby(taken, lambda each: each[1].prefill):
            slots, own = zip(*part, strict=True)
            rows, _, prompts = zip(*own, strict=True)
            self._stepper.seat(rows, prefill, prompts, slots, is_last=not (ready and ready[0].prefill is prefill))
            self._seated |= zip(slots, rows, strict=True)

    def _close_up(self) -> None:
        """A step computes every slot up to the last one in use."""
        seated, rows = self._seated, self._stepper.rows_for(len(self._seated), self._slots)
        if sources := [slot for slot in seated if slot >= rows]:
            targets = [slot for slot in range(rows) if slot not in seated][: len(sources)]
            self._stepper.copy_slots(sources, targets, max(seated[slot].position for slot in sources))
            seated |= {target: seated.pop(source) for source, target in zip(sources, targets, strict=True)}

    def _prefill(self, groups: Sequence[Sequence[Row]]) -> None:
        pipeline, sampler, here, choices = self._pipeline, self._sampler, device.current(), None
        prefill, logits = pipeline.prefill([group[0].ids for group in groups])
        self._prefilled = [_Ready(row, prefill, prompt) for prompt, group in enumerate(groups) for row in group]
        if logits is not None and pipeline.chooses:
            rows, _, prompts = zip(*self._prefilled, strict=True)
            logits, seen = logits.index_select(0, here.upload(torch.tensor(prompts))), None
            if sampler.penalises:
                seen = torch.zeros_like(logits, dtype=torch.bool)
                sampling.mark_seen(seen, range(len(rows)), [row.ids for row in rows])
            keys = sampling.keys_of(sampler.decoding.seed, [(row.number, len(row.tokens)) for row in rows])
            choices = sampler.choose(logits, here.upload(torch.from_numpy(keys)), seen)
            if pipeline.runs_ahead:
                stepping.agree(pipeline, choices)
        self._share([choices], len(self._prefilled))

    def _decode(self) -> None:
        most, switch = STEPS_AHEAD if self._pipeline.runs_ahead else 1, self._pipeline.switch_length or 0
        starts = {slot: row.position for slot, row in self._seated.items()}
        self._steps = {
            slot: min(most, row.room - len(row.tokens), switch - starts[slot] if starts[slot] < switch else most)
            for slot, row in self._seated.items()
        }
        width = self._stepper.rows_for(max(self._seated) + 1, self._slots)
        decoding, choices = self._sampler.decoding, []
        for step in range(max(self._steps.values())):
            # A slot without a row computes token 0 at position 0.
            table, slots = np.zeros((LINES, width), np.int64), [slot for slot in starts if step < self._steps[slot]]
            rows = [self._seated[slot] for slot in slots]
            table[TOKEN, slots] = -1 if step else [row.tokens[-1] for row in rows]
            table[POSITION, slots] = [starts[slot] + step for slot in slots]
            if decoding.samples:
                draws = [(row.number, len(row.tokens) + step) for row in rows]
                table[FIRST_KEY:, slots] = sampling.keys_of(decoding.seed, draws).T
            choices.append(self._stepper.step(table, self._sampler))
        self._share(choices, width)

    def _share(self, choices: Sequence[Tensor | None], rows: int) -> None:
        made = [each for each in choices if each is not None]
        ranks = None if self._pipeline.runs_ahead else self._pipeline.ranks
        self._decision = Decision(ranks, torch.stack(made) if made else None, (len(choices), 2, rows))
