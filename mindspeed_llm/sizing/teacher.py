"""What a teacher adds to each stage's memory."""

import functools
import itertools
from dataclasses import dataclass, replace

from mindspeed_llm.models.settings import Settings
from mindspeed_llm.models.stages import balanced_split, costs
from mindspeed_llm.peft.settings import AdapterSettings
from mindspeed_llm.sizing.layout import Layout
from mindspeed_llm.sizing.memory import Sizer, StageSize
from mindspeed_llm.sizing.settings import RunSettings


@dataclass(frozen=True)
class TeacherSizer:
    """
    Attributes:
        adapter: With its quantisation, if it is in NF4.
        chunks: Its layers on each stage of the job's own layout.
        expert_ranks: None for the student's expert parallelism.
        follows_tensor: Its experts are split as its other layers are, since the student has no say.
    """

    settings: Settings
    adapter: AdapterSettings | None
    chunks: tuple[tuple[range, ...], ...]
    expert_ranks: int | None
    follows_tensor: bool

    def layout_beside(self, student: Layout) -> Layout:
        chunks = self.chunks
        if len(chunks) != student.stages:
            weights = costs(self.settings, self.settings["seq_length"], 1, updates_weights=False)
            edges = itertools.accumulate(balanced_split(*weights, student.stages), initial=0)
            chunks = tuple((range(*pair),) for pair in itertools.pairwise(edges))
        experts = self.expert_ranks or student.expert
        tensor = student.tensor if self.follows_tensor else student.expert_tensor
        return replace(student, chunks=chunks, expert=experts, expert_tensor=tensor, shards=frozenset(), recompute=None)

    def added_to(self, stages: list[StageSize], student: Layout, vocabulary_rows: int) -> list[StageSize]:
        """Its layers never work while the student's do, but allocators keep their freed blocks."""
        sizer, layout, run = self.sizer, self.layout_beside(student), RunSettings.of(self.settings)
        own = sizer.stages(layout, vocabulary_rows)
        tokens = layout.rows_at_once * run.seq_length / layout.context
        # In a pipeline, the final states of the whole step. Then its chunk of logits, beside the student's.
        states = (layout.micro_batches if layout.stages > 1 else 1) * tokens * sizer.architecture.hidden_size
        logits = tokens * vocabulary_rows / layout.tensor * run.item
        at_the_head = run.item * states + logits / -(-logits // run.head_bytes)
        return [
            replace(
                stage,
                weights=stage.weights + each.weights,
                activations=stage.activations + each.activations + at_the_head * (each is own[-1]),
            )
            for stage, each in zip(stages, own, strict=True)
        ]

    @functools.cached_property
    def sizer(self) -> Sizer:
        return Sizer(self.settings, self.adapter, "scoring")
