"""Muon's memory: one moment for a matrix, which is never divided among data-parallel ranks."""

from dataclasses import dataclass
from typing import Self

from mindspeed_llm.device.muon import BATCH_ELEMENTS, WORKING_BYTES, is_matrix_name
from mindspeed_llm.models.settings import Settings
from mindspeed_llm.sizing.layout import Layout
from mindspeed_llm.sizing.parameter_count import Holding


@dataclass(frozen=True, kw_only=True)
class MuonSettings:
    skips_routers: bool
    others_have_lion: bool
    has_nesterov: bool
    gathers_into_gradients: bool

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(
            skips_routers=settings["moe_router_skip_muon"],
            others_have_lion=settings["muon_scalar_optimizer"] == "lion",
            has_nesterov=settings["muon_nesterov"],
            gathers_into_gradients=settings["overlap_param_gather"],
        )

    def takes(self, holding: Holding) -> bool:
        if (parameter := holding.parameter) is None:
            return True
        is_skipped = self.skips_routers and parameter.module == "router"
        is_in_a_layer = parameter.pattern.startswith(("self_attention.", "mlp.", "per_layer_input.", "eh_proj."))
        return is_in_a_layer and parameter.columns is not None and is_matrix_name(parameter.pattern) and not is_skipped

    def moment_bytes(self, holding: Holding) -> int:
        return 4 if self.others_have_lion or self.takes(holding) else 8

    def beyond_a_share(self, layout: Layout, trained: list[Holding]) -> float:
        """The parameters that the busiest rank may step beyond an even share, since whole tensors are dealt out."""
        if "optimizer" not in layout.shards:
            return 0
        matrices = filter(self.takes, trained)
        return max((each.largest * (1 - 1 / layout.copies(of_experts=each.is_experts)) for each in matrices), default=0)

    def in_the_update(self, layout: Layout, trained: list[Holding], item: int) -> float:
        matrices = list(filter(self.takes, trained))
        is_gathered = "optimizer" in layout.shards and not self.gathers_into_gradients
        gathered = item * sum(each.size for each in matrices) * is_gathered
        return max([gathered, *(self._working_on(layout, each) for each in matrices)])

    def _working_on(self, layout: Layout, holding: Holding) -> float:
        """This rank's update, and the iteration on whole matrices."""
        whole = holding.parameter.size if holding.parameter else 0
        stacked = holding.parameter.experts // layout.expert if holding.parameter else 1
        batch = whole * min(stacked, max(1, BATCH_ELEMENTS // max(1, whole)))
        return 4 * (1 + self.has_nesterov) * holding.largest + WORKING_BYTES * batch
