"""Lets multi-latent attention use `LinearNoTP` for its down-projections."""

from mindspeed_llm.layers.linear_no_tp import LinearNoTPWithBiasSlot
from mindspeed_llm.patching import Patch


class _NoQuantizedTensor:
    pass


_MODULE = "megatron.core.transformer.multi_latent_attention"

PATCHES = (
    Patch(
        name="mla-replicated-linear",
        target=f"{_MODULE}:Linear",
        action="wrap",
        using=lambda original: original or LinearNoTPWithBiasSlot,
        signature=None,
        why="MLA accepts a fixed list of classes as down-projections. This name is its replicated one, unset "
        "without TransformerEngine.",
        until="MLA accepts any linear.",
    ),
    Patch(
        name="mla-quantized-tensor",
        target=f"{_MODULE}:QuantizedTensor",
        action="wrap",
        using=lambda original: original or _NoQuantizedTensor,
        signature=None,
        why="Without TransformerEngine this class is None, and MLA passes it to isinstance.",
        until="Megatron guards that check.",
    ),
)
