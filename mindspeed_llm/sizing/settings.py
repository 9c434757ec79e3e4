"""What a job's memory depends on, beside its model and its layout."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Self

from mindspeed_llm.config import MemorySettings
from mindspeed_llm.models.settings import Settings
from mindspeed_llm.sizing.muon import MuonSettings


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """
    Attributes:
        item: The bytes of one weight or activation.
        head_bytes: The most that one chunk of logits may take.
        offloaded: The share of the optimizer's state that lies on the host.
    """

    device: str
    seq_length: int
    item: int
    fast_path: bool
    has_hidden_dropout: bool
    has_attention_dropout: bool
    head_bytes: float
    keeps_mtp_logits: bool
    has_fp32_gradients: bool
    overlaps_gradient_reduce: bool
    optimizer: str
    muon: MuonSettings | None
    offloaded: float
    saves_optimizer: bool
    saves_base: bool
    saves_in_background: bool
    memory: MemorySettings

    @classmethod
    def of(cls, settings: Settings) -> Self:
        item = 2 if settings["bf16"] or settings["fp16"] else 4
        return cls(
            device=settings.get("device") or "auto",
            seq_length=settings["seq_length"],
            item=item,
            fast_path=settings["fast_path"],
            has_hidden_dropout=bool(settings["hidden_dropout"]),
            has_attention_dropout=bool(settings["attention_dropout"]),
            head_bytes=settings["output_layer_memory_mib"] * 2**20,
            keeps_mtp_logits=not (settings["fast_path"] or settings.get("mtp_mem_efficient_logits")),
            has_fp32_gradients=item == 4 or settings["accumulate_allreduce_grads_in_fp32"],
            overlaps_gradient_reduce=settings["overlap_grad_reduce"],
            optimizer=settings["optimizer"],
            muon=MuonSettings.of(settings) if settings["optimizer"] == "muon" else None,
            offloaded=settings["optimizer_offload_fraction"] if settings["optimizer_cpu_offload"] else 0,
            saves_optimizer=not settings.get("no_save_optim"),
            saves_base=bool(settings.get("qlora_save_dequantize")),
            saves_in_background=bool(settings.get("async_save")),
            memory=MemorySettings.of(SimpleNamespace(**settings)),
        )
