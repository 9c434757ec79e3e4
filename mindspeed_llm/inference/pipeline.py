"""Forward passes through this rank's stages, for sequences that lie end to end."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import MegatronModule
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.inference import direct
from mindspeed_llm.inference.ranks import Ranks, current_ranks
from mindspeed_llm.layers.attention import PackedLengths
from mindspeed_llm.layers.rotary import EACH_ROW, DynamicRotaryEmbedding
from mindspeed_llm.models.blocks.cache import CacheStep, Prefill

type Rows = Sequence[Sequence[int]]

OVERFLOW = "the model's logits are NaN or infinite. Use --bf16 in place of --fp16, or other weights."


class Pipeline:
    """
    Args:
        stages: This rank's unwrapped models: one, or one for each virtual stage.
    """

    def __init__(self, stages: Sequence[GPTModel], ranks: Ranks | None = None) -> None:
        self.stages, self.config, self.ranks = stages, stages[0].config, ranks or current_ranks()
        self._group, self._tensor_group = stages[0].pg_collection.pp, stages[0].tp_group
        self.depth: int = self._group.size()
        self._shards = self._tensor_group.size() if self.config.sequence_parallel else 1
        expert_ranks = self.config.expert_model_parallel_size * self.config.expert_tensor_parallel_size
        # Then no copy of the model can do a pass without the others.
        self.shares_experts = bool(self.config.num_moe_experts) and expert_ranks > 1 and self.ranks.copies > 1
        # Then a step's tokens reach the next one on the device. A CPU has no queue of kernels to keep filled.
        self.runs_ahead = self.depth == 1 and not self.shares_experts and device.current().name != "cpu"
        self.chooses = self.runs_ahead or self.ranks.decides
        self._rotaries = [each for stage in stages for each in stage.modules() if isinstance(each, RotaryEmbedding)]
        # Past this length, LongRoPE turns every token of a sequence by other angles.
        self.switch_length: int | None = next((getattr(each, "switch_length", None) for each in self._rotaries), None)
        self._table: Any = None
        self._angles: Any = None
        self._sending: Any = None
        self._direct: dict[MegatronModule, list[direct.LayerStep]] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Leaves the stages as they were, since they may be in training."""
        with contextlib.ExitStack() as restoring, torch.no_grad():
            for stage in self.stages:
                restoring.callback(stage.train, stage.training)
                restoring.callback(stage.set_input_tensor, None)
                stage.eval()
            for rotary in self._rotaries:
                # With a row of angles for each token, tokens can be at any position.
                rotary.forward = lambda *args, **kwargs: self._angles
                restoring.callback(delattr, rotary, "forward")
            self._direct = direct.layer_steps(self.stages)
            restoring.callback(self._direct.clear)  # They hold copies of the adapters.
            yield
            self._finish_sending()

    def forward(self, rows: Rows, prefill: Prefill | None = None, *, unseen: int = 0) -> Tensor | None:
        """On the last stage, returns the [token, width] states that go into the head.

        Args:
            unseen: How many tokens of each sequence follow its row. Dynamic rope counts them.
        """
        inputs, count = self._inputs(rows, prefill, unseen), sum(map(len, rows))
        output = self.through(lambda stage, received: _called(stage, received, inputs), count)
        return None if output is None else self.gathered(output)[:count]

    def prefill(self, rows: Rows) -> tuple[Prefill, Tensor | None]:
        """On the last stage, with the logits that follow each row."""
        lengths = list(map(len, rows))
        if (states := self.forward(rows, prefill := Prefill(lengths))) is None:
            return prefill, None
        last = device.current().upload(torch.tensor(lengths).cumsum(0) - 1)
        return prefill, self.head("whole_logits", states.index_select(0, last))

    def through(self, compute: Callable[[GPTModel, Tensor | None], Tensor], tokens: int) -> Tensor | None:
        """`compute` takes each stage, and what the one before has sent it. Returns the last stage's result."""
        for stage in self.stages:
            if (received := None if stage.pre_process else self._states(tokens)) is not None:
                dist.recv(received, self._neighbour(-1), self._group)
            output = compute(stage, received)
            if not stage.post_process:
                self._finish_sending()
                sent = output.contiguous()
                self._sending = dist.isend(sent, self._neighbour(1), self._group), sent
        return output if self.stages[-1].post_process else None

    def step(
        self, stage: GPTModel, received: Tensor | None, tokens: Tensor, positions: Tensor, cache: CacheStep
    ) -> Tensor:
        """One stage's pass for one new token a row, which ends in the logits. It takes nothing from the host."""
        if padding := -cache.rows % self._shards:
            tokens, positions = F.pad(tokens, (0, padding)), F.pad(positions, (0, padding))
        tokens, positions = tokens[None], positions[None]
        try:
            self._follow(positions, positions + 1, cache.columns)
            if stage in self._direct:
                states = stage.embedding(tokens, positions) if received is None else received
                output = self._step_directly(stage, states, cache)
            else:
                edges = torch.arange(tokens.size(1) + 1, dtype=torch.int32, device=tokens.device)
                packed = PackedLengths.with_edges([1] * tokens.size(1), edges)
                output = _called(stage, received, _arguments(tokens, positions, packed, cache))
                output = self.gathered(output)[: cache.rows] if stage.post_process else output
        finally:
            self._angles = None  # Under a capture they have no values.
        cache.keep_states()
        return self.head("whole_logits", output) if stage.post_process else output

    def idle(self) -> None:
        """A pass on nothing, for the sake of the other copies' tokens that this rank's experts must serve."""
        inputs = self._inputs([[0]], Prefill([1]), 0)
        for stage in self.stages:
            _called(stage, None if stage.pre_process else self._states(1).zero_(), inputs)

    def gathered(self, states: Any) -> Tensor:
        """[token, width] from a layer's output, of which sequence parallelism leaves each rank a slice."""
        if self._shards > 1:
            states = tensor_parallel.gather_from_sequence_parallel_region(states, group=self._tensor_group)
        return states.squeeze(1)

    def head(self, method: str, *args: Any) -> Any:
        """Call the output layer, with the embedding's weight where they are tied."""
        stage = self.stages[-1]
        weight = stage.shared_embedding_or_output_weight() if stage.share_embeddings_and_output_weights else None
        return getattr(stage.output_layer, method)(*args, weight)

    def _step_directly(self, stage: GPTModel, states: Tensor, cache: CacheStep) -> Tensor:
        """Under sequence parallelism too, each rank has all rows until it hands them to the next stage."""
        x, turn = self.gathered(states)[: cache.rows], None
        if self._rotaries:
            angles = (self._angles[0] if isinstance(self._angles, tuple) else self._angles)[: cache.rows]
            turn = angles.cos().type_as(x), angles.sin().type_as(x)
        # It saves a CPU some bookkeeping, but hides a matmul's parts from a graph's guard and from a trace.
        with torch.inference_mode() if x.is_cpu else contextlib.nullcontext():
            for layer in self._direct[stage]:
                x = layer(x, turn, cache)
            x = x if (norm := stage.decoder.final_layernorm) is None else norm(x)
        if stage.post_process:
            return x
        if self._shards > 1:
            x = F.pad(x, (0, 0, 0, -len(x) % self._shards)).chunk(self._shards)[self._tensor_group.rank()]
        return x.unsqueeze(1)

    def _inputs(self, rows: Rows, prefill: Prefill | None, unseen: int) -> dict[str, Any]:
        rows = [*rows, *[[0]] * (-sum(map(len, rows)) % self._shards)]
        sizes = list(map(len, rows))
        lines = np.concatenate(rows), np.concatenate(list(map(np.arange, sizes))), np.repeat(sizes, sizes) + unseen
        tokens, positions, lengths = device.current().upload(torch.from_numpy(np.stack(lines)[:, None]))
        self._follow(positions, lengths, max(sizes))
        return _arguments(tokens, positions, PackedLengths.of(sizes, tokens.device), prefill)

    def _follow(self, positions: Tensor, lengths: Tensor, longest: int) -> None:
        """Sets what the rotary modules return. All of a model's are alike."""
        if not self._rotaries:
            return
        rotary = self._rotaries[0]
        if isinstance(rotary, DynamicRotaryEmbedding):
            rotary.follow(positions, lengths)
            self._angles = rotary.__dict__.pop("_angles")
            return
        if self._table is None or len(self._table[0]) < longest:
            # Packed, so that context parallelism leaves it whole.
            result = type(rotary).forward(rotary, 2 * longest, packed_seq=True)
            self._table = result if isinstance(result, tuple) else (result,)  # YaRN's comes with a magnitude.
        angles, *magnitude = self._table
        own = angles.index_select(0, positions[0])
        self._angles = (own, *magnitude) if magnitude else own

    def _states(self, tokens: int) -> Tensor:
        dtype = torch.float32 if self.config.fp32_residual_connection else self.config.params_dtype
        widening = self.config.cargo.widening if self.config.cargo else 1
        shape = -(-tokens // self._shards), widening, self.config.hidden_size
        return torch.empty(shape, dtype=dtype, device=device.current().torch_device())

    def _neighbour(self, step: int) -> int:
        return dist.get_global_rank(self._group, (self._group.rank() + step) % self.depth)

    def _finish_sending(self) -> None:
        if self._sending is not None:
            self._sending[0].wait()
            self._sending = None


def _arguments(tokens: Tensor, positions: Tensor, packed: PackedLengths, cache: object) -> dict[str, Any]:
    packed.cache = cache
    packed.take_angles_from(EACH_ROW)
    return {
        "input_ids": tokens,
        "position_ids": positions,
        "attention_mask": None,
        "packed_seq_params": packed,
        "output_processor": _final_states,
    }


def _called(stage: GPTModel, received: Tensor | None, inputs: dict[str, Any]) -> Tensor:
    stage.set_input_tensor(received)
    return stage(**inputs)


def _final_states(*, hidden_states: Tensor, **_: Any) -> Tensor:
    return hidden_states
