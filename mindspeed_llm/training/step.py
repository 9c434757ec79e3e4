"""One micro-batch: fetching it, and the forward pass that Megatron's schedules call."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.utils import unwrap_model
from megatron.training import get_tokenizer
from megatron.training.losses import build_loss_func
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.config import LayerSettings
from mindspeed_llm.errors import UserError
from mindspeed_llm.layers.rotary import dynamic_rope_of
from mindspeed_llm.patches.head import fuses_loss

_FIELDS = ("tokens", "labels", "loss_mask", "position_ids")


class ForwardStep:
    """Returns each micro-batch's summed loss and token count; Megatron divides by the whole batch's count."""

    def __init__(self, run_config: Any) -> None:
        self._run = run_config
        self._config = run_config.model.transformer
        self._vocab_size = LayerSettings.of(self._config).unpadded_vocab_size
        self._separates_documents = run_config.data.dataset.reset_attention_mask
        self._megatron_loss = build_loss_func(run_config)
        # Trained on so far by this rank, if it holds the last stage. A tensor, so that counting needs no wait.
        self.trained_tokens: Any = 0

    def __call__(self, samples: Iterator[dict[str, Tensor]] | None, model: Any) -> tuple[Tensor, Any]:
        stage = unwrap_model(model)
        rope = dynamic_rope_of(stage)
        if not (stage.pre_process or stage.post_process or self._separates_documents or rope):
            return model(None, None, None), None
        tokens, labels, counted, positions = self._next_batch(samples, stage)
        mask = _document_mask(tokens, get_tokenizer().eod) if self._separates_documents else None
        weights = counted.float()
        if rope is not None:
            inputs = (
                counted.sum(1, keepdim=True)
                if self._config.variable_seq_lengths
                else counted.new_full((1, 1), tokens.size(1))
            )
            rope.follow(torch.arange(tokens.size(1), device=tokens.device)[None], inputs + 1)
        head = self._summed_loss if fuses_loss(stage) else None
        output = model(tokens, positions, mask, labels=labels, loss_mask=weights, output_processor=head)
        return output, functools.partial(self._report, weights, stage.training)

    def _next_batch(self, samples: Any, stage: Any) -> Tensor:
        """The fields as one [4, batch, sequence] tensor, so that tensor-parallel ranks need one broadcast."""
        group, where = stage.tp_group, device.current().torch_device()
        if group.rank() == 0:
            sample = next(samples)
            batch = torch.stack([sample[field].long() for field in _FIELDS])
            self._check_ids(batch[:2])
            batch = batch.to(where, non_blocking=True)
        else:
            rows = self._run.train.micro_batch_size if stage.training else self._run.validation.eval_micro_batch_size
            shape = (len(_FIELDS), rows, self._config.max_seq_length_per_sample)
            batch = torch.empty(shape, dtype=torch.long, device=where)
        if group.size() > 1:
            dist.broadcast(batch, dist.get_global_rank(group, 0), group=group)
        if self._config.variable_seq_lengths:
            multiple = group.size() if self._config.sequence_parallel else 1
            longest = max(1, int(batch[2].sum(1).max()))
            batch = batch[:, :, : longest + -longest % multiple].contiguous()
        return batch

    def _check_ids(self, ids: Tensor) -> None:
        # Under tensor parallelism, an id that no rank owns would silently embed as zeros.
        outside = ids[(ids < 0) | (ids >= (self._vocab_size or 2**62))]
        if len(outside):
            raise UserError(
                f"the data holds the token id {int(outside[0])}, but the model's vocabulary has {self._vocab_size} "
                "entries. Tokenise --data-path with the model's own tokenizer."
            )

    def _summed_loss(
        self,
        *,
        hidden_states: Tensor,
        output_layer: Any,
        output_weight: Any,
        labels: Tensor,
        loss_mask: Tensor,
        **_: Any,
    ) -> Tensor:
        if not self._config.calculate_per_token_loss:  # Megatron goes on to divide the result.
            return output_layer.weighted_loss(hidden_states, labels.t(), loss_mask.t(), output_weight)
        scale = loss_mask.new_ones(())
        if self._config.grad_scale_func is not None:
            scale = self._config.grad_scale_func(scale).reshape(())
        return output_layer.weighted_loss(hidden_states, labels.t(), loss_mask.t(), output_weight, backward_scale=scale)

    def _report(self, weights: Tensor, is_training: bool, output: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        # Through Megatron's function for its checks of NaN and spikes. A fused loss is weighted already.
        loss, _, _ = self._megatron_loss(torch.ones_like(output) if output.dim() == 0 else weights, output)
        tokens = weights.sum()
        if is_training:
            self.trained_tokens = self.trained_tokens + tokens.long()
        reported = torch.stack([loss.detach(), tokens])
        if is_training and not self._config.calculate_per_token_loss:
            reported /= tokens.clamp(min=1)
        return loss, tokens.int(), {"lm loss": reported}


def _document_mask(tokens: Tensor, eod: int) -> Tensor:
    """True where a query must not see a key: in its future, or in an earlier document."""
    ends = tokens == eod
    document = ends.cumsum(1) - ends.long()
    return ~(document[:, None, :, None] == document[:, None, None, :]).tril()
