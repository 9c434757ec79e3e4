"""The training steps that are both timed and traced, and our command for each."""

from dataclasses import dataclass
from pathlib import Path

from works import samples

OURS, WITH_GRAPHS = "mindspeed_llm", "mindspeed_llm, with graphs"
RANK, BATCH = 16, 2


@dataclass(frozen=True)
class Job:
    """
    Attributes:
        peer: The libraries that do the same.
        short_samples: `finetune` with its default batches, in place of `pretrain` on full sequences.
        new_tokens: Their rows of the embedding and the head are trained too.
    """

    peer: str
    adapters: bool = False
    four_bits: bool = False
    short_samples: bool = False
    dora: bool = False
    new_tokens: int = 0

    def command(self, sequence: int, scratch: Path, *, graphs: bool, rows: int = BATCH) -> list[str]:
        """Without the model, its type and the device."""
        flags = ["--device-graphs", "on" if graphs else "off"]
        flags += ["--lora-r", str(RANK)] * self.adapters + ["--qlora"] * self.four_bits
        flags += ["--use-dora"] * self.dora
        if self.new_tokens:  # A trace reads no tokenizer.
            flags += ["--tokenizer-model", str(scratch), "--add-tokens", *map("<{}>".format, range(self.new_tokens))]
        if self.short_samples:
            return ["finetune", *samples.save(scratch), *flags]
        sizes = ["--seq-length", str(sequence), "--micro-batch-size", str(rows)]
        return ["pretrain", "--mock-data", "--split", "100,0,0", *sizes, *flags]


JOBS = {
    "step": Job("transformers"),
    "lora": Job("PEFT", adapters=True),
    "qlora": Job("PEFT + bitsandbytes", adapters=True, four_bits=True),
    "finetune": Job("PEFT", adapters=True, short_samples=True),
}
TRACED = JOBS | {"dora": Job("PEFT", adapters=True, dora=True), "rows": Job("PEFT", adapters=True, new_tokens=16)}
