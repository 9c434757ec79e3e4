"""The bytes that one micro-batch takes on one rank, between its forward and backward passes and during them."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from mindspeed_llm.models.architecture import Architecture, Layer
from mindspeed_llm.models.blocks.base import MicroBatch
from mindspeed_llm.models.savings import Savings
from mindspeed_llm.peft.settings import AdapterSettings
from mindspeed_llm.sizing.layout import Layout
from mindspeed_llm.sizing.settings import RunSettings


class _LayerSize(NamedTuple):
    kept: float
    offloaded: float
    in_backward: float


class Activations:
    """Each block gives its own. What lies between the blocks, and the head, is counted here."""

    def __init__(
        self,
        architecture: Architecture,
        run: RunSettings,
        adapter: AdapterSettings | None,
        layout: Layout,
        sequences_per_sample: int,
    ) -> None:
        self._hidden_size, self._run, self._adapter, self._layout = architecture.hidden_size, run, adapter, layout
        self._batch = batch = MicroBatch(
            tokens=layout.rows_at_once * run.seq_length * sequences_per_sample / layout.context,
            token_share=1 / (layout.tensor if layout.sequence_parallel else 1),
            seq_length=run.seq_length,
            item=run.item,
            tensor_ranks=layout.tensor,
            expert_tensor_ranks=layout.expert_tensor,
            context_ranks=layout.context,
            fast_path=run.fast_path,
            has_attention_dropout=run.has_attention_dropout,
            memory=run.memory,
            device=run.device,
        )
        self._stream = batch.bytes(self._hidden_size * batch.token_share)  # One copy of the residual stream.
        self._layers = architecture.layers
        self._savings = {
            number: Savings.of(run.memory, layout.recompute, layout.recomputed_layers, place, virtual, layout.virtual)
            for chunks in layout.chunks
            for virtual, chunk in enumerate(chunks)
            for place, number in enumerate(chunk)
        }
        known = functools.cache(self._of_layer)
        self._sizes = {number: known(self._layers[number], each) for number, each in self._savings.items()}
        self._mtp_layers, self._mtp_savings = (
            architecture.mtp_layers,
            Savings.of_mtp_layer(run.memory, layout.recompute),
        )
        self._mtp = known(architecture.mtp_layer, self._mtp_savings) if self._mtp_layers else _LayerSize(0, 0, 0)

    def kept_by(self, chunk: range) -> float:
        """On the device, until backward."""
        if self._recomputes_in_groups:
            return -(-len(chunk) // self._layout.recomputed_layers) * self._stream
        return sum(self._stream if self._savings[each].is_recomputed else self._sizes[each].kept for each in chunk)

    def kept_by_mtp_layers(self, vocabulary_rows: int) -> float:
        """With their norms' and projection's inputs, and the head's gradient for each."""
        own = 2 * self._stream if self._mtp_savings.is_recomputed else self._mtp.kept + 5 * self._stream
        again = self._mtp.kept if self._mtp_savings.is_recomputed else 0
        softmax = self._run.keeps_mtp_logits * 4 * self._batch.tokens * vocabulary_rows / self._batch.tensor_ranks
        return self._mtp_layers * (own + self._around_the_head + softmax) + again

    @property
    def _around_the_head(self) -> float:
        return 2 * self._stream + self._batch.tokens * self._hidden_size * (4 + self._batch.item)

    def offloaded_by(self, chunk: range) -> float:
        is_last = chunk.stop == len(self._layers)
        return sum(self._sizes[number].offloaded for number in chunk) + is_last * self._mtp_layers * self._mtp.offloaded

    @property
    def _recomputes_in_groups(self) -> bool:
        return self._layout.recompute == "uniform" and not self._run.memory.swap_attention

    def in_a_layer(self, chunk: range, *, trains: bool) -> float:
        """What comes on top while one layer works: its gradients, and what it recomputes or has fetched."""
        sizes = [self._sizes[number] for number in chunk]
        whole = max((each.kept for each in sizes), default=0)
        if not trains:
            return whole
        again = int(any(self._savings[number].is_recomputed for number in chunk))
        again *= min(len(chunk), self._layout.recomputed_layers) if self._recomputes_in_groups else 1
        fetched = sum(sorted(each.offloaded for each in sizes)[-2:])  # Its own, and the next layer's.
        gradients = max((each.in_backward for each in sizes), default=0)
        return again * whole + fetched + gradients + self._batch.bytes(3 * self._hidden_size)

    def at_the_head(self, vocabulary_rows: int, *, trains: bool) -> float:
        batch = self._batch
        logits = batch.bytes(vocabulary_rows / batch.tensor_ranks)
        if not batch.fast_path:  # Its own type, and then fp32.
            return logits * (1 + 4 / batch.item)
        chunks = -(-logits // self._run.head_bytes)
        return self._around_the_head + (logits / chunks if trains else 0)

    def cached_by(self, chunks: Iterable[range]) -> float:
        """The KV cache, while generating."""
        return sum(self._layers[number].mixer.cache_bytes(self._batch) for chunk in chunks for number in chunk)

    def _of_layer(self, layer: Layer, savings: Savings) -> _LayerSize:
        memory = replace(self._run.memory, recompute_activation_function=savings.drops_activation)
        batch, stream = replace(self._batch, memory=memory), self._stream
        # Each block keeps the input of its norm. Our plain linears make the output of our RMSNorm again from that.
        is_rebuilt = batch.fast_path and layer.norm.kind == "RMSNorm" and not self._layout.is_fsdp
        mixer, mlp = (
            block.activation_bytes(batch) + stream * ((block.keeps_input or not is_rebuilt) and not savings.drops_norms)
            for block in layer.blocks
        )
        outside_mlp = mixer + 2 * stream * (1 + layer.has_post_norms)
        if layer.per_layer_table is not None:
            outside_mlp += 2 * stream + batch.bytes(5 * layer.per_layer_table[1] / batch.tensor_ranks)
        in_backward = sum(block.backward_bytes(batch) for block in layer.blocks)
        if savings.recomputes_mlp:
            outside_mlp, in_backward, mlp = outside_mlp + stream, in_backward + mlp, 0
        staying = mlp + 2 * stream * self._run.has_hidden_dropout
        if self._adapter is not None:
            staying += batch.bytes(len(self._adapter.targets) * self._adapter.rank)
        if self._adapter is not None and self._adapter.dora:
            staying += _kept_by_dora(layer, self._adapter, batch)
        offloaded = outside_mlp if savings.swaps else savings.swaps_output * layer.mixer.output_bytes(batch)
        return _LayerSize(staying + outside_mlp - offloaded, offloaded, in_backward)


def _kept_by_dora(layer: Layer, adapter: AdapterSettings, batch: MicroBatch) -> float:
    """Each adapted linear keeps its output, and the MLP its activation."""
    adapted = [each for each in layer.parameters() if not set(each.projections).isdisjoint(adapter.targets)]
    outputs = sum(sum(each.parts) / (batch.tensor_ranks if each.split_axis == 0 else 1) for each in adapted)
    inputs = sum((each.columns or 0) / batch.tensor_ranks for each in adapted if each.module == "linear_fc2")
    return batch.bytes(outputs + inputs)
