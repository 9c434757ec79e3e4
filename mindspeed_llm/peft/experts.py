"""Adapters on experts: each expert has factors of its own, stacked and multiplied in groups like its weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mindspeed_llm.device.routing import Groups
from mindspeed_llm.layers.experts import GroupedExperts, GroupedLinear, expert_parameter, grouped_linear
from mindspeed_llm.peft.settings import AdapterSettings, place_of


class ExpertAdapter(torch.nn.Module):
    """
    Args:
        projections: All of the linear's, adapted or not. They have equal shares of its outputs.
        shares_a: The first one's A serves all.
        name: The linear's, in the whole model.
    """

    def __init__(
        self,
        settings: AdapterSettings,
        projections: Sequence[str],
        linear: GroupedLinear,
        *,
        shares_a: bool,
        name: str = "",
    ) -> None:
        super().__init__()
        self.enabled = True
        self._settings, self._projections, config = settings, projections, linear.config
        self._shares_a = shares_a
        experts, outputs, inputs = linear.weight.shape
        self._sizes = {projection: settings.size_at(place_of(name, projection)) for projection in projections}
        for projection in filter(settings.targets.__contains__, projections):
            rank = self._sizes[projection].rank
            shapes = {"A": (rank, inputs), "B": (outputs // len(projections), rank)}
            for letter, split in (("A", 1), ("B", 0)):
                if letter == "A" and shares_a and projection != projections[0]:
                    continue
                is_split = linear.axis == split or config.expert_tensor_parallel_size == 1
                zeros = linear.weight.new_zeros(experts, *shapes[letter])
                factor = expert_parameter(zeros, config, split if is_split else None)
                factor.sum_gradients_across_tp_domain = not is_split  # type: ignore[attr-defined]
                self.register_parameter(f"{projection}_{letter}", factor)

    def forward(self, output: Tensor, rows: Tensor, groups: Groups) -> Tensor:
        if not self.enabled:
            return output
        parts = list(output.chunk(len(self._projections), 1))
        dropout = self._settings.dropout if self.training else 0
        low = None
        for index, projection in enumerate(self._projections):
            if projection in self._settings.targets:
                if low is None or not self._shares_a:
                    dropped, down = torch.nn.functional.dropout(rows, dropout), getattr(self, f"{projection}_A")
                    low = grouped_linear(dropped, down, groups) * self._sizes[projection].scale
                parts[index] = parts[index] + grouped_linear(low, getattr(self, f"{projection}_B"), groups)
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class AdaptedGroupedLinear(GroupedLinear):
    """`adapter` and `quantized` are set once the model is built."""

    quantized: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.config.adapter.quantization is not None:
            self.weight.data = self.weight.new_zeros(()).expand_as(self.weight)

    def forward(self, rows: Tensor, groups: Groups) -> Tensor:
        output = grouped_linear(rows, self.weight if self.quantized is None else self.quantized.dense, groups)
        adapter = getattr(self, "adapter", None)
        return output if adapter is None else adapter(output, rows, groups)


class AdaptedGroupedExperts(GroupedExperts):
    linear = AdaptedGroupedLinear

    def _has_dropout(self) -> bool:
        return self.training and bool(self.config.adapter.dropout)
