"""One micro-batch: fetching it, and the forward pass that Megatron's schedules call."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.training import get_tokenizer
from megatron.training.losses import build_loss_func
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.config import LayerSettings
from mindspeed_llm.errors import UserError
from mindspeed_llm.layers.context.split import ContextSplit, Documents
from mindspeed_llm.layers.rotary import dynamic_rope_of
from mindspeed_llm.models.gpt import stage_of
from mindspeed_llm.patches.head import fuses_loss

_FIELDS = ("tokens", "labels", "loss_mask", "position_ids")


class ForwardStep:
    """Returns each micro-batch's summed loss and token count; Megatron divides by the whole batch's count."""

    def __init__(self, run_config: Any, *, general_mask: bool = False) -> None:
        self._run, self._general_mask = run_config, general_mask
        self._config = run_config.model.transformer
        self._vocab_size = LayerSettings.of(self._config).unpadded_vocab_size
        self._separates_documents = run_config.data.dataset.reset_attention_mask
        self._megatron_loss = build_loss_func(run_config)
        # Trained on so far by this rank, if it holds the last stage. A tensor, so that counting needs no wait.
        self.trained_tokens: Any = 0

    def __call__(self, samples: Iterator[dict[str, Tensor]] | None, model: Any) -> tuple[Tensor, Any]:
        stage = stage_of(model)
        rope = dynamic_rope_of(stage)
        if not (stage.pre_process or stage.post_process or self._separates_documents or rope):
            return model(None, None, None), None
        batch, split = self._next_batch(samples, stage), self._split()
        mask = self._document_mask(batch[0]) if self._separates_documents else None
        if rope is not None:
            length = batch.size(2)
            inputs = (
                batch[2].sum(1, keepdim=True) if self._config.variable_seq_lengths else batch.new_full((1, 1), length)
            )
            rope.follow(split.own(torch.arange(length, device=batch.device))[None], inputs + 1)
        tokens, labels, counted, positions = split.own(batch)
        weights = counted.float()
        head = self._summed_loss if fuses_loss(stage) else None
        output = model(tokens, positions, mask, labels=labels, loss_mask=weights, output_processor=head)
        return output, functools.partial(self._report, batch[2], stage.training)

    def _split(self) -> ContextSplit:
        return ContextSplit.of(self._config, parallel_state.get_context_parallel_rank())

    def _length_multiple(self) -> int:
        config = self._config
        chunks = 2 * config.context_parallel_size if config.context_parallel_size > 1 else 1
        return chunks * (config.tensor_model_parallel_size if config.sequence_parallel else 1)

    def _document_mask(self, tokens: Tensor) -> Any:
        """What keeps a query from its future and from earlier documents, in the form that the attention takes."""
        ends, split = tokens == get_tokenizer().eod, self._split()
        documents = ends.cumsum(1) - ends.long()
        if split.ranks == 1:
            return split.document_masks(documents)[0]
        if self._general_mask:
            return split.document_masks(documents)
        return Documents([row.bincount().tolist() for row in documents.cpu()])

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
            longest = max(1, int(batch[2].sum(1).max()))
            batch = batch[:, :, : longest + -longest % self._length_multiple()].contiguous()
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

    def _report(self, counted: Tensor, is_training: bool, output: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """`counted` covers the whole sequences, and `output` only this rank's tokens."""
        split = self._split()
        weights = split.own(counted).float()
        # Through Megatron's function for its checks of NaN and spikes. A fused loss is weighted already.
        loss, _, _ = self._megatron_loss(torch.ones_like(output) if output.dim() == 0 else weights, output)
        tokens = weights.sum()
        if is_training:
            self.trained_tokens = self.trained_tokens + tokens.long()
        reported = torch.stack([loss.detach(), tokens])
        if is_training and not self._config.calculate_per_token_loss:
            # Megatron divides by this count, and then averages over the context-parallel ranks too.
            loss, tokens = loss * split.ranks, counted.sum()
            reported /= tokens.clamp(min=1)
        return loss, tokens.int(), {"lm loss": reported}
