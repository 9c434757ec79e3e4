"""Gives `GPTModel` the segmented head, and its fused loss."""

import functools
from collections.abc import Callable
from typing import Any

from megatron.core import tensor_parallel
from torch import Tensor

from mindspeed_llm.config import LayerSettings
from mindspeed_llm.errors import UserError
from mindspeed_llm.layers.head import SegmentedColumnParallelLinear
from mindspeed_llm.patching import Patch


def _wants_our_head(settings: LayerSettings, padded_vocab_size: int) -> bool:
    vocab_size = settings.unpadded_vocab_size
    return (
        settings.output_layer_slice_num is not None
        or settings.output_multiplier_scale != 1
        or settings.output_logit_softcapping is not None
        or (vocab_size is not None and (settings.fast_path or vocab_size < padded_vocab_size))
    )


def fuses_loss(model: Any) -> bool:
    """Whether this stage computes its loss without the logits. muP rescales them outside the head, so it cannot."""
    return (
        isinstance(getattr(model, "output_layer", None), SegmentedColumnParallelLinear)
        and LayerSettings.of(model.config).fast_path
        and not model.config.use_mup
    )


def _with_segmented_head(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not (self.post_process and _wants_our_head(LayerSettings.of(self.config), self.vocab_size)):
            return
        if type(self.output_layer) is not tensor_parallel.ColumnParallelLinear:
            raise UserError("--fp8-output-proj does not work with the segmented head. Leave it out.")
        SegmentedColumnParallelLinear.adopt(self.output_layer)

    return init


def _fused_token_losses(
    *, hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, labels: Tensor, loss_mask: Any, **_: Any
) -> Tensor:
    mask = None if loss_mask is None else loss_mask.t()
    return output_layer.token_losses(hidden_states, labels.t(), output_weight, mask).t().contiguous()


def _with_fused_loss(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(original)
    def postprocess(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("labels") is not None and kwargs.get("output_processor") is None and fuses_loss(self):
            kwargs["output_processor"] = _fused_token_losses
        return original(self, *args, **kwargs)

    return postprocess


PATCHES = (
    Patch(
        name="head-segmented",
        target="megatron.core.models.gpt.gpt_model:GPTModel.__init__",
        action="wrap",
        using=_with_segmented_head,
        signature="self, config, ...",
        why="The head's class is fixed. Ours slices, scales and caps the logits, and hides padded vocabulary rows.",
        until="GPTModel takes its output layer from a spec.",
    ),
    Patch(
        name="head-fused-loss",
        target="megatron.core.models.gpt.gpt_model:GPTModel._postprocess",
        action="wrap",
        using=_with_fused_loss,
        signature="self, hidden_states, input_ids, position_ids, labels, ...",
        why="Given labels, the segmented head computes the losses without the full logits, under any training loop.",
        until="A default output_processor can be set on the model.",
    ),
)
