"""The memory of each stage's ranks: their tensors, at the peak of a step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from mindspeed_llm.device.adamw import PIECES_ON_THE_DEVICE, piece_length
from mindspeed_llm.layers.nf4 import BLOCK
from mindspeed_llm.models.architecture import Architecture
from mindspeed_llm.models.settings import Settings
from mindspeed_llm.peft.settings import AdapterSettings
from mindspeed_llm.sizing.activations import Activations
from mindspeed_llm.sizing.layout import Layout
from mindspeed_llm.sizing.parameter_count import Holding, ParameterCount
from mindspeed_llm.sizing.settings import RunSettings

type Work = Literal["training", "scoring", "generating"]

_FRAGMENTATION = 1.1  # Between tensors that come and go, as measured on a CPU.
_WIDENING = 13  # Bytes a parameter, while a piece of master weights is put together or taken apart.


@dataclass(frozen=True)
class StageSize:
    """For one of the stage's ranks. Memory is in bytes.

    Attributes:
        in_the_update: What the optimizer's step adds, when the activations are gone.
        at_the_start: What the start adds, before there are any.
        host_optimizer, host_activations: Pinned host memory, for the swap flags.
        written: Its part of a checkpoint.
        save_device: What a save adds, when the activations are gone.
        save_host: The most that a save adds.
    """

    layers: int
    parameters: int
    trained_parameters: int
    weights: float
    gradients: float
    optimizer: float
    activations: float
    in_the_update: float
    at_the_start: float
    host_optimizer: float
    host_activations: float
    written: float
    save_device: float
    save_host: float

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations

    @property
    def peak(self) -> float:
        return self.total + max(0, max(self.save_device, self.in_the_update, self.at_the_start) - self.activations)


class Sizer:
    """
    Args:
        sequences_per_sample: How many sequences a micro-batch holds for each of its samples, such as 2 for pairs.
        has_reference: The loss needs the frozen model that the run started from. With adapters that is their base,
            which takes no more memory.
        keeps_start: With adapters, it is a copy of them as they began, which checkpoints hold too.
    """

    def __init__(
        self,
        settings: Settings,
        adapter: AdapterSettings | None,
        work: Work,
        *,
        sequences_per_sample: int = 1,
        has_reference: bool = False,
        keeps_start: bool = False,
    ) -> None:
        self.architecture, self._run = Architecture.of(settings), RunSettings.of(settings)
        self._adapter, self._work, self._sequences_per_sample = adapter, work, sequences_per_sample
        self._weight_copies = 2 if has_reference and adapter is None else 1
        self._copies_adapters = keeps_start and adapter is not None
        self.parameter_count = ParameterCount(self.architecture, adapter)

    def stages(self, layout: Layout, vocabulary_rows: int) -> list[StageSize]:
        activations = Activations(self.architecture, self._run, self._adapter, layout, self._sequences_per_sample)
        return [self._stage(layout, stage, activations, vocabulary_rows) for stage in range(layout.stages)]

    def _stage(self, layout: Layout, stage: int, activations: Activations, vocabulary_rows: int) -> StageSize:
        run, holdings = self._run, list(self.parameter_count.on_rank(layout, stage, vocabulary_rows))
        trained = [each for each in holdings if each.is_trained and self._work == "training"]

        def spread(what: str, chosen: list[Holding]) -> float:
            shared = what in layout.shards
            return sum(each.size / (layout.copies(of_experts=each.is_experts) if shared else 1) for each in chosen)

        quantized = sum(each.size for each in holdings if each.is_quantized)
        weights = run.item * spread("weights", [each for each in holdings if not each.is_quantized])
        weights *= self._weight_copies
        weights += self._copies_adapters * run.item * sum(each.size for each in holdings if each.is_trained)
        if self._adapter and self._adapter.quantization:
            weights += quantized * (0.5 + (1 + 4 / 256 if self._adapter.quantization.double else 4) / BLOCK)
        # Moments, then a 16-bit run's master weights, and their gradients if it has none in fp32.
        state = (4 if run.optimizer == "sgd" else 8) + 4 * (run.item == 2) + 4 * (not run.has_fp32_gradients)
        memory, updated = run.memory, spread("optimizer", trained)
        state -= 2 * memory.reuse_fp32_param
        swapped = state * updated * memory.swap_optimizer
        optimizer, in_the_update = state * (1 - run.offloaded) * updated - swapped, self._in_the_update(updated, state)
        if muon := run.muon:
            optimizer -= sum((8 - muon.moment_bytes(each)) * spread("optimizer", [each]) for each in trained)
            optimizer += (state - 4) * muon.beyond_a_share(layout, trained)
            in_the_update = muon.in_the_update(layout, trained, run.item)
        written = self._written(layout, holdings, trained)
        # Replicas without sharding deal out whole tensors.
        staged = written + (0 if layout.shards else 4 * max((each.largest for each in trained), default=0))
        # The master weights and second moments, as checkpoints hold them.
        widened = 8 * updated * (memory.reuse_fp32_param and run.saves_optimizer)
        return StageSize(
            layers=sum(map(len, layout.chunks[stage])),
            parameters=sum(each.size for each in holdings),
            trained_parameters=sum(each.size for each in trained),
            weights=weights,
            gradients=(4 if run.has_fp32_gradients else 2) * spread("gradients", trained),
            optimizer=optimizer,
            in_the_update=in_the_update,
            # Megatron copies a sharded run's weights into one buffer. Otherwise, the state's room is free for that.
            at_the_start=run.item * sum(each.size for each in trained) if swapped and layout.shards else 0,
            host_optimizer=swapped,
            host_activations=self._in_flight(layout, stage, activations.offloaded_by),
            activations=_FRAGMENTATION * self._activations(layout, stage, activations, vocabulary_rows, holdings),
            written=written,
            save_device=run.item * spread("gradients", trained) if layout.is_fsdp and run.item == 2 else 0,
            # Torch's writer keeps each tensor's last chunk to the end. --async-save keeps the whole file too.
            save_host=(1 + run.saves_in_background) * staged + widened + run.item * quantized * run.saves_base,
        )

    def _in_the_update(self, parameters: float, state_bytes: int) -> float:
        memory = self._run.memory
        piece = piece_length(parameters, memory.swap_optimizer_times if memory.swap_optimizer else 1)
        return piece * (
            PIECES_ON_THE_DEVICE * state_bytes * memory.swap_optimizer + _WIDENING * memory.reuse_fp32_param
        )

    def _in_flight(self, layout: Layout, stage: int, bytes_of: Callable[[range], float]) -> float:
        chunks = layout.chunks[stage]
        return layout.chunks_in_flight(stage) * sum(map(bytes_of, chunks)) / len(chunks)

    def _written(self, layout: Layout, holdings: list[Holding], trained: list[Holding]) -> float:
        run, is_distributed = self._run, "optimizer" in layout.shards and not layout.is_fsdp
        # The distributed optimizer stores master weights even in fp32.
        masters = 4 * (run.item == 2 or is_distributed)
        moments = run.muon.moment_bytes if run.muon else lambda _: 4 if run.optimizer == "sgd" else 8
        stored = [(each, run.item + (masters + moments(each)) * run.saves_optimizer) for each in trained]
        stored += [(each, run.item) for each in trained if self._copies_adapters]
        stored += [(each, run.item) for each in holdings if run.saves_base and trained and not each.is_trained]
        return sum(size * each.size / layout.copies(of_experts=each.is_experts) for each, size in stored)

    def _activations(
        self, layout: Layout, stage: int, activations: Activations, vocabulary_rows: int, holdings: list[Holding]
    ) -> float:
        run, trains, chunks = self._run, self._work == "training", layout.chunks[stage]
        working = max(activations.in_a_layer(chunk, trains=trains) for chunk in chunks)
        working += run.item * max((each.largest for each in holdings if each.is_quantized), default=0)
        if self._work == "generating":
            return working + layout.stages * activations.cached_by(chunks)
        # Allocators keep a layer's freed blocks, which are too small for the vocabulary's.
        at_the_ends = [activations.at_the_head(vocabulary_rows, trains=trains)] if stage == layout.stages - 1 else [0.0]
        needs_dense_gradients = trains and (run.overlaps_gradient_reduce or layout.is_fsdp)
        if stage == 0 and self._adapter is None and needs_dense_gradients:
            at_the_ends.append(vocabulary_rows / layout.tensor * self.architecture.hidden_size * run.item)
        working += max(at_the_ends)
        if "weights" in layout.shards:  # FSDP gathers all that is outside the layers, and two of those.
            layer = sum(each.size for each in holdings) / max(1, sum(map(len, chunks)))
            working += (run.item + 4) * (max(each.largest for each in holdings) + 2 * layer)
        if not trains:
            return working
        if stage == layout.stages - 1:  # Its last virtual stage runs backward straight after forward.
            working += activations.kept_by_mtp_layers(vocabulary_rows)
        return working + self._in_flight(layout, stage, activations.kept_by)
