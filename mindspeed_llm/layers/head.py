"""The output head: logits in vocabulary slices, or the loss without the logits."""

import math
from typing import Any, Self

import torch
from megatron.core import tensor_parallel
from megatron.core.utils import get_pg_rank
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.config import LayerSettings
from mindspeed_llm.errors import UserError
from mindspeed_llm.layers import fused_divergence, fused_loss
from mindspeed_llm.layers.fused_divergence import Divergence, Logits
from mindspeed_llm.layers.head_update import NO_UPDATE, HeadFactors, Update
from mindspeed_llm.layers.parallel_linear import parallel_linear

IGNORED_LABEL = -100


class SegmentedColumnParallelLinear(tensor_parallel.ColumnParallelLinear):
    """A `ColumnParallelLinear` for the vocabulary, with the same arguments, results and checkpoint keys.

    It also applies the config's logit multiplier and soft cap, and gives padded vocabulary rows a logit of -inf.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._configure()

    @classmethod
    def adopt(cls, layer: Any) -> Self:
        """Turn a built `ColumnParallelLinear` into this class, keeping its parameters and their ties."""
        layer.__class__ = cls
        layer._configure()
        return layer

    def _configure(self) -> None:
        settings = LayerSettings.of(self.config)
        if self.config.defer_embedding_wgrad_compute:
            raise UserError("--defer-embedding-wgrad-compute does not work with the segmented head. Leave it out.")
        if self.gtp_remat_size > 1:
            raise UserError("--tensor-parallel-num-weight-shards does not work with the segmented head. Leave it out.")
        reshapes_logits = settings.output_multiplier_scale != 1 or settings.output_logit_softcapping
        if reshapes_logits and self.skip_bias_add and self.bias is not None:
            raise ValueError("a logit multiplier or soft cap applies after the bias, so skip_bias_add must be False")
        rows = self.output_size_per_partition
        first_id = get_pg_rank(self.tp_group) * rows
        self.vocab_size = min(settings.unpadded_vocab_size or self.output_size, self.output_size)
        self.head = fused_loss.Head(
            group=self.tp_group,
            first_id=first_id,
            real_rows=max(0, min(rows, self.vocab_size - first_id)),
            multiplier=settings.output_multiplier_scale,
            softcap=settings.output_logit_softcapping,
            slices=settings.output_layer_slice_num,
            memory_bytes=int(settings.output_layer_memory_mib * 2**20),
        )

    def token_losses(
        self,
        hidden: Tensor,
        labels: Tensor,
        weight: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        rows: Tensor | None = None,
    ) -> Tensor:
        """Each token's cross-entropy in fp32, shaped like `labels`: [sequence, batch] for the whole sequence.

        Tokens with a zero `mask` or the label -100 are skipped, and get 0. Finding them makes the host wait for the
        device, unless `rows` lists the others: ascending indices into the flattened labels.
        """
        return self(hidden, weight, _loss=(labels, mask, False, None, rows))

    def weighted_loss(
        self,
        hidden: Tensor,
        labels: Tensor,
        token_weights: Tensor,
        weight: Tensor | None = None,
        backward_scale: Tensor | None = None,
        *,
        rows: Tensor | None = None,
    ) -> Tensor:
        """`(token_losses * token_weights).sum()` in three products instead of four.

        A `backward_scale` promises that backward will run once with that gradient for the result, which lets the
        weight's gradient go straight into Megatron's buffer. A broken promise is an error.
        """
        return self(hidden, weight, _loss=(labels, token_weights, True, backward_scale, rows))

    def divergence(
        self,
        hidden: Tensor,
        teacher: Logits,
        kind: Divergence,
        weight: Tensor | None = None,
        backward_scale: Tensor | None = None,
        *,
        rows: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """From a teacher's distributions, and this head's own entropy, each summed over the tokens in `rows`.

        `rows` is as for `token_losses`, and `backward_scale` as for `weighted_loss`.
        """
        return self(hidden, weight, _divergence=(teacher, kind, backward_scale, rows))

    def chosen_states(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """[token, width] on every rank, from the [sequence, batch, width] states that the head takes."""
        if self.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, True, group=self.tp_group)
        elif self.allreduce_dgrad:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=self.tp_group)
        states = hidden.reshape(-1, hidden.size(-1))
        return states.index_select(0, rows) if len(rows) < len(states) else states

    def logits_of(self, states: Tensor, weight: Tensor | None = None) -> Logits:
        """Of its `chosen_states`, for a `divergence`. Nothing is computed yet."""
        return Logits(states, self._checked(weight), self.bias, self.head)

    def token_scores(self, states: Tensor, labels: Tensor, weight: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """For [token, width] states that all ranks hold: the losses, and whether each label is the likeliest."""
        return fused_loss.token_scores(
            states, self._checked(weight), self.bias, labels, self.head, self.update_for(states)
        )

    def whole_logits(self, states: Tensor, weight: Tensor | None = None) -> Tensor:
        """For [token, width] states that all ranks hold: fp32 logits of the whole vocabulary, without its padding."""
        weight, update = self._checked(weight), self.update_for(states)
        with update.written_into(weight):
            logits = device.current().few_rows_linear(states, weight)
        if update.low is not None and update.up is not None:
            logits.addmm_(update.low, update.up.t())
        logits = logits if self.bias is None else logits + self.bias
        whole = tensor_parallel.gather_from_tensor_model_parallel_region(logits, group=self.tp_group)
        return self._reshaped(whole[:, : self.vocab_size].float())

    def _factors(self) -> HeadFactors | None:
        adapter = getattr(self, "adapter", None)
        return None if adapter is None else adapter.head_factors()

    def update_for(self, states: Tensor) -> Update:
        factors = self._factors()
        return NO_UPDATE if factors is None else factors.for_states(states)

    def forward(
        self,
        input_: Tensor,
        weight: Tensor | None = None,
        *args: Any,
        _loss: Any = None,
        _divergence: tuple[Logits, Divergence, Tensor | None, Tensor] | None = None,
        **kwargs: Any,
    ) -> Any:
        # The losses come through here because Megatron waits for a sharded optimizer's weights in a forward hook.
        if _divergence is not None:
            teacher, kind, scale, rows = _divergence
            own = self.logits_of(self.chosen_states(input_, rows), weight)
            return fused_divergence.summed(own, teacher, kind, scale, self.update_for(own.states))
        if _loss is None:
            return super().forward(input_, weight, *args, **kwargs)
        return self._loss(input_, self._checked(weight), *_loss)

    def _forward_impl(self, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
        head, factors = self.head, self._factors()
        weight = weight if factors is None else factors.merged_with(weight)
        logits = self._reshaped(parallel_linear(input, weight, slices=head.slices or 1, **options))
        if head.real_rows < logits.size(-1):
            padding = torch.arange(logits.size(-1), device=logits.device) >= head.real_rows
            logits = logits.masked_fill(padding, -math.inf)
        return logits

    def _reshaped(self, logits: Tensor) -> Tensor:
        head = self.head
        if head.multiplier != 1:
            logits = logits * head.multiplier
        return torch.tanh(logits / head.softcap) * head.softcap if head.softcap else logits

    def _checked(self, weight: Tensor | None) -> Tensor:
        weight = self.weight if weight is None else weight
        expected = (self.output_size_per_partition, self.input_size)
        if weight is None:
            raise RuntimeError("this head was built with skip_weight_param_allocation, so pass it a weight")
        if weight.shape != expected:
            raise RuntimeError(f"the head's weight has shape {tuple(weight.shape)}, not {expected}")
        return weight

    def _loss(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        token_weights: Tensor | None,
        summed: bool,
        backward_scale: Tensor | None,
        chosen: Tensor | None,
    ) -> Tensor:
        # The backward of either call is the one reduction that the input's gradient needs.
        if self.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, True, group=self.tp_group)
        elif self.allreduce_dgrad:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=self.tp_group)
        if hidden.shape[:-1] != labels.shape or (token_weights is not None and token_weights.shape != labels.shape):
            raise RuntimeError(f"labels and token weights must have the shape {tuple(hidden.shape[:-1])}")
        if chosen is None:
            counted = labels != IGNORED_LABEL
            if token_weights is not None and not token_weights.requires_grad:
                counted &= token_weights != 0
            chosen = counted.flatten().nonzero().squeeze(1)
        rows, targets = hidden.reshape(-1, hidden.size(-1)), labels.flatten()[chosen].long()
        device.current().check(
            ((targets >= 0) & (targets < self.vocab_size)).all(), "a label is outside the vocabulary"
        )
        if len(chosen) < len(rows):
            rows = rows.index_select(0, chosen)
        update = self.update_for(rows)
        if summed and token_weights is not None:
            weights = token_weights.flatten()[chosen].float()
            return fused_loss.weighted_loss(
                rows, weight, self.bias, targets, weights, self.head, backward_scale, update
            )
        losses = fused_loss.token_losses(rows, weight, self.bias, targets, self.head, update)
        return losses.new_zeros(labels.numel()).index_copy(0, chosen, losses).view(labels.shape)
