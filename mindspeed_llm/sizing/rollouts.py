"""What sampling adds to a training job's memory."""

from dataclasses import replace

from mindspeed_llm.inference.batches import PREFILL_TOKENS
from mindspeed_llm.inference.generation import MOST_KEPT_BYTES
from mindspeed_llm.models.settings import Settings
from mindspeed_llm.peft.settings import AdapterSettings
from mindspeed_llm.sizing.activations import Activations
from mindspeed_llm.sizing.layout import Layout
from mindspeed_llm.sizing.memory import Sizer, StageSize, Work

_LOGIT_COPIES = 4  # In fp32, while the sampler works.


class RolloutSizer(Sizer):
    """For rows that fill --seq-length. The KV cache takes the activations' place, unless graphs keep it."""

    def __init__(
        self,
        settings: Settings,
        adapter: AdapterSettings | None,
        work: Work,
        *,
        has_graphs: bool,
        sequences_per_sample: int,
        has_reference: bool,
        keeps_start: bool,
    ) -> None:
        super().__init__(
            settings,
            adapter,
            work,
            sequences_per_sample=sequences_per_sample,
            has_reference=has_reference,
            keeps_start=keeps_start,
        )
        self._most_rows, self._has_graphs = settings["rollout_batch_size"], has_graphs
        is_grouped = settings["stage"] == "grpo"
        self._steps = settings["grpo_steps_per_rollout"] if is_grouped else 1
        self._group_size = settings["grpo_group_size"] if is_grouped else 1

    def rows(self, layout: Layout) -> int:
        """In flight on the busiest replica."""
        prompts, copies = layout.global_batch * self._steps // self._group_size, layout.data * layout.context
        own = -(-prompts // copies) * -(-self._group_size // max(1, copies // prompts))
        return min(self._most_rows, own)

    def cache_bytes(self, layout: Layout, stage: int) -> float:
        return self.rows(layout) * self._one_row(layout).cached_by(layout.chunks[stage])

    def stages(self, layout: Layout, vocabulary_rows: int) -> list[StageSize]:
        row, rows, sizes = self._one_row(layout), self.rows(layout), []
        prefilled = min(rows, max(1, PREFILL_TOKENS / self._run.seq_length))
        for number, stage in enumerate(super().stages(layout, vocabulary_rows)):
            cache, chunks = self.cache_bytes(layout, number), layout.chunks[number]
            working = prefilled * (row.cached_by(chunks) + max(row.in_a_layer(each, trains=False) for each in chunks))
            working += (number == layout.stages - 1) * _LOGIT_COPIES * 4 * rows * vocabulary_rows
            kept = min(cache, MOST_KEPT_BYTES) * self._has_graphs
            sizes.append(replace(stage, activations=max(stage.activations + kept, cache + working)))
        return sizes

    def _one_row(self, layout: Layout) -> Activations:
        whole = replace(layout, context=1, micro_batch=1, joins=0)
        return Activations(self.architecture, self._run, self._adapter, whole, 1)
