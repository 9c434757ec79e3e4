"""Keeping as many batches in the pipeline as it has stages."""

import itertools
import math
from collections.abc import Hashable, Sequence

from mindspeed_llm import device
from mindspeed_llm.errors import UserError
from mindspeed_llm.inference.batches import Backlog, InFlightBatch
from mindspeed_llm.inference.beams import BeamBatch
from mindspeed_llm.inference.graphs import StepGraphs, state_of
from mindspeed_llm.inference.pipeline import OVERFLOW, Pipeline
from mindspeed_llm.inference.rows import OVERFLOWED, Generation, Row, Rules, TextRow
from mindspeed_llm.inference.sampling import Sampler
from mindspeed_llm.inference.stepping import Stepper
from mindspeed_llm.models.blocks.base import Feature

# Graphs need their cache to stay. A larger one means a call so long that capturing again costs little beside it.
MOST_KEPT_BYTES = 4 * 2**30


class Engine:
    def __init__(self, pipeline: Pipeline, *, has_graphs: bool) -> None:
        self.pipeline = pipeline
        self._graphs = StepGraphs() if has_graphs and device.current().has_graphs else None
        self._kept: tuple[Hashable, list[Stepper]] = None, []

    def generate(self, rows: Sequence[TextRow], rules: Rules, batch_size: int) -> list[Generation]:
        """Every rank gives all of the rows, and gets all of the results."""
        pipeline, ranks = self.pipeline, self.pipeline.ranks
        # Prompts of like length share a batch, so that few of the columns that it reads are unused.
        own = sorted(rows, key=lambda row: -len(row.prompt))[ranks.copy :: ranks.copies]
        size = max(1, min(batch_size, math.ceil(len(own) / pipeline.depth)))
        if rules.decoding.num_beams > 1:
            waiting = itertools.batched(own, size)
            self._fly([BeamBatch(pipeline, waiting, rules) for _ in range(pipeline.depth)])
        else:
            self.complete([[row] for row in own], Sampler(rules.decoding), size * pipeline.depth)
        found = ranks.from_all({row.number: row.result for row in own} if ranks.decides else {})
        results = {number: result for part in found for number, result in part.items() if result is not None}
        if len(results) < len(rows):
            raise UserError(OVERFLOW)
        return [results[row.number] for row in rows]

    def complete(self, groups: Sequence[Sequence[Row]], sampler: Sampler, most_rows: int) -> None:
        """This copy's rows, in groups that share a prompt, with at most that many in flight."""
        pipeline, backlog = self.pipeline, Backlog(groups)
        rows = min(most_rows, sum(map(len, groups)))
        slots = [len(range(number, rows, pipeline.depth)) for number in range(pipeline.depth)]
        columns = max((len(group[0].prompt) + group[0].room for group in groups), default=0)
        state = state_of(pipeline.stages) if self._graphs else None
        steppers = self._steppers(slots, columns, state)
        self._fly([InFlightBatch(pipeline, *each, backlog, sampler) for each in zip(steppers, slots, strict=True)])
        if self._graphs is None:
            return
        is_spoilt = any(row.ended_by == OVERFLOWED for group in groups for row in group)
        size = sum(each.cache.bytes_up_to(each.most_columns) for each in steppers)
        if not (is_spoilt or self._graphs.has_failed) and size <= MOST_KEPT_BYTES:
            self._kept = state, steppers
        else:
            self._graphs.forget()

    def _steppers(self, slots: Sequence[int], columns: int, state: Hashable) -> list[Stepper]:
        """A call that fails keeps none."""
        (earlier, kept), self._kept = self._kept, (None, [])
        fits = (each.cache.slots >= own and each.most_columns >= columns for each, own in zip(kept, slots, strict=True))
        if kept and earlier == state and all(fits):
            return kept
        if self._graphs is not None:
            self._graphs.forget()
        return [Stepper(self.pipeline, own, columns, self._graphs) for own in slots]

    def _fly(self, batches: Sequence[InFlightBatch | BeamBatch]) -> None:
        pipeline, empty_turns = self.pipeline, 0
        pipeline.config.architecture.require(Feature.GENERATION)
        with pipeline.running():
            for batch in itertools.cycle(batches):
                batch.land()
                has_work = batch.has_work()
                is_busy = pipeline.ranks.in_any_copy(has_work) if pipeline.shares_experts else has_work
                if has_work:
                    batch.take_off()
                elif is_busy:
                    pipeline.idle()
                empty_turns = 0 if is_busy else empty_turns + 1
                if empty_turns == pipeline.depth:
                    break
