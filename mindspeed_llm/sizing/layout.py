"""How a job lies on its ranks."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Layout:
    """
    Attributes:
        chunks: For each pipeline stage, the layers of each of its virtual stages.
        shards: What the data-parallel ranks divide: none, or some of "weights", "gradients" and "optimizer".
        recompute: None, or Megatron's "uniform" or "block", with `recomputed_layers`.
    """

    world: int
    tensor: int
    context: int
    expert: int
    expert_tensor: int
    sequence_parallel: bool
    chunks: tuple[tuple[range, ...], ...]
    global_batch: int
    micro_batch: int
    shards: frozenset[str] = frozenset()
    is_fsdp: bool = False
    recompute: str | None = None
    recomputed_layers: int = 0

    @property
    def stages(self) -> int:
        return len(self.chunks)

    @property
    def virtual(self) -> int:
        return len(self.chunks[0])

    @property
    def data(self) -> int:
        return self.world // (self.tensor * self.context * self.stages)

    @property
    def micro_batches(self) -> int:
        return max(1, self.global_batch // (self.micro_batch * self.data))

    @property
    def bubble(self) -> float:
        """The share of a step in which a stage waits, if all take equally long."""
        return (self.stages - 1) / (self.virtual * self.micro_batches + self.stages - 1)

    def copies(self, *, of_experts: bool) -> int:
        """How many ranks hold the same shard."""
        return self.world // (self.stages * (self.expert * self.expert_tensor if of_experts else self.tensor))

    def chunks_in_flight(self, stage: int) -> int:
        """How many forward passes through a virtual stage wait for their backward, at most."""
        ahead = self.stages - stage - 1
        if self.virtual > 1:
            ahead = 2 * ahead + (self.virtual - 1) * self.stages
        return min(ahead + 1, self.micro_batches * self.virtual)
