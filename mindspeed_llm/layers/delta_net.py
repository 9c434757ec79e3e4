"""Gated DeltaNet, the linear attention of Qwen3.5 and Qwen3-Next. Megatron's does not build without fla."""

import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttentionSubmodules
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.device import delta_rule
from mindspeed_llm.device.autograd import recomputed
from mindspeed_llm.device.delta_rule import DeltaInputs, Documents
from mindspeed_llm.layers.attention import PackedLengths
from mindspeed_llm.layers.context import split
from mindspeed_llm.layers.context.ulysses import to_own_heads, to_own_tokens
from mindspeed_llm.layers.split_module import SplitModule


@dataclass(frozen=True, kw_only=True)
class DeltaNetPlan:
    """The input projection has, for each key head, its query, key, values, output gates, rates and decays.

    Attributes:
        has_two_projections: PEFT sees it as Qwen3-Next's two, and not as Qwen3.5's four.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_size: int
    has_two_projections: bool

    @property
    def convolved(self) -> tuple[int, int, int]:
        """The rows of the queries, the keys and the values."""
        return self.key_heads * self.key_size, self.key_heads * self.key_size, self.value_heads * self.value_size

    @property
    def parts(self) -> tuple[int, int, int, int]:
        """The rows of what is convolved, of the gates, the rates and the decays."""
        return sum(self.convolved), self.convolved[2], self.value_heads, self.value_heads


class GatedDeltaNet(SplitModule):
    """Under context parallelism, ranks trade tokens for heads, as in Ulysses."""

    def __init__(
        self,
        config: TransformerConfig,
        submodules: SelfAttentionSubmodules,
        layer_number: int,
        plan: DeltaNetPlan,
        pg_collection: ProcessGroupCollection,
        **unused: object,
    ) -> None:
        super().__init__(config, pg_collection)
        self.layer_number, self._plan = layer_number, plan
        self.in_proj = self.column_linear(submodules.linear_qkv, sum(plan.parts))
        self.conv = self.new_parameter([sum(plan.convolved), plan.conv_size], 0)
        self.A_log, self.dt_bias = (self.new_parameter([plan.value_heads], 0) for _ in range(2))
        self.gain = self.new_parameter([plan.value_size], None, 1.0)
        self.out_proj = self.row_linear(submodules.linear_proj, plan.convolved[2])
        if config.perform_initialization:
            self._initialize()

    @torch.no_grad()
    def _initialize(self) -> None:
        """As Qwen3-Next starts. Each rank draws the whole from the generator that they share."""
        plan, reach = self._plan, self._plan.conv_size**-0.5
        taps = torch.empty(sum(plan.convolved), plan.conv_size, device="cpu").uniform_(-reach, reach)
        rates = torch.empty(plan.value_heads, device="cpu").uniform_(0.01, 16)
        for parameter, whole in ((self.conv, taps), (self.A_log, rates.log()), (self.dt_bias, torch.ones_like(rates))):
            parameter.copy_(whole.chunk(self.tp_group.size())[self.tp_group.rank()])

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: object,
        packed_seq_params: PackedLengths | None = None,
        **unused: object,
    ) -> tuple[Tensor, Tensor | None]:
        plan, context, (mixed, _) = self._plan, self.pg_collection.cp, self.in_proj(hidden_states)
        mixed = mixed.unflatten(2, (plan.key_heads // self.tp_group.size(), -1))
        if (cache := packed_seq_params and packed_seq_params.cache) is not None:
            output = self._mixed(cache.in_rows(mixed.squeeze(1)), None, cache.states.setdefault(self.layer_number, []))
            return self.out_proj(cache.in_tokens(output.flatten(2), len(mixed)).unsqueeze(1))
        if context.size() > 1:
            mixed = to_own_heads(mixed, context)
        documents = _documents(mixed, attention_mask, packed_seq_params)
        output = self._mixed(mixed.transpose(0, 1), documents, None).transpose(0, 1)
        if context.size() > 1:
            output = to_own_tokens(output, context)
        return self.out_proj(output.flatten(2).contiguous())

    def _mixed(self, mixed: Tensor, documents: Documents | None, state: list[Tensor] | None) -> Tensor:
        """Over [batch, sequence, key head, width]. While generating, it reads and replaces `state`."""
        plan, here, context = self._plan, device.current(), self.pg_collection.cp
        rank, ranks = (context.rank(), context.size()) if state is None else (0, 1)  # Generating splits no heads.
        taps, log_rates, offsets = (each.chunk(ranks)[rank] for each in (self.conv, self.A_log, self.dt_bias))
        inputs, gate, rate, decay = mixed.split([rows // plan.key_heads for rows in plan.parts], 3)
        earlier = state[0] if state else inputs.new_zeros(len(inputs), plan.conv_size - 1, *inputs.shape[2:])
        starts = documents and documents.starts
        convolved = recomputed(here.fused(_convolution), earlier, inputs, taps.view(*inputs.shape[2:], -1), starts)
        query, key, value = convolved.split([rows // plan.key_heads for rows in plan.convolved], 3)
        log_decay = -log_rates.float().exp() * F.softplus(decay.flatten(2).float() + offsets)
        value = value.reshape(*value.shape[:2], -1, plan.value_size)
        heads = DeltaInputs(query, key, value, log_decay, rate.flatten(2).sigmoid())
        output, last = delta_rule.one_token(heads, state[1]) if state else here.delta_rule(heads, documents)
        if state is not None:
            state[:] = torch.cat([earlier, inputs], 1)[:, inputs.size(1) :].clone(), last
        return recomputed(self._gated_norm, output, gate, self.gain)

    def _gated_norm(self, output: Tensor, gate: Tensor, gain: Tensor) -> Tensor:
        return device.current().rms_norm(output, gain, self.config.layernorm_epsilon).reshape(gate.shape) * F.silu(gate)


def _convolution(earlier: Tensor, inputs: Tensor, taps: Tensor, starts: Tensor | None) -> Tensor:
    """Causal and by channel, with SiLU. The last tap is on a token itself, and none reaches into another document."""
    length, reach = inputs.size(1), earlier.size(1)
    padded, taps = torch.cat([earlier, inputs], 1), taps.float()
    total, is_inside = inputs * taps[..., reach], None
    for back in range(1, reach + 1):
        shifted = padded[:, reach - back : reach - back + length]
        if starts is not None:
            continues = ~F.pad(starts, (back - 1, 0))[:, :length, None, None]
            is_inside = continues if is_inside is None else is_inside & continues
            shifted = shifted * is_inside
        total = torch.addcmul(total, shifted, taps[..., reach - back])
    return F.silu(total).to(inputs.dtype)


def _documents(mixed: Tensor, mask: object, lengths: PackedLengths | None) -> Documents | None:
    """From whichever form the attention is given them in."""
    if lengths is not None:
        edges = lengths.cu_seqlens_q
        if not hasattr(edges, "documents"):  # Every layer needs the same.
            starts = (torch.arange(len(mixed), device=edges.device) == edges[:, None]).any(0, keepdim=True)
            edges.__dict__["documents"] = Documents(starts, lengths.sizes)
        return edges.__dict__["documents"]
    if isinstance(mask, Tensor):  # A first token cannot see the one before it.
        return Documents(F.pad(mask[:, 0].diagonal(-1, 1, 2), (1, 0)))
    if isinstance(mask, split.Documents):
        starts = torch.zeros(len(mask.sizes), len(mixed), dtype=torch.bool, device="cpu")
        for row, sizes in zip(starts, mask.sizes, strict=True):
            row[list(itertools.accumulate(sizes[:-1]))] = True
        return Documents(device.current().upload(starts))
    assert mask is None
    return None
