"""Modules and autograd functions. They read only their own config, so they work under any training loop."""

# First, because loading Megatron applies the patches, which import the modules below.
import megatron.core  # noqa: F401

from mindspeed_llm.layers.attention import FlashAttention
from mindspeed_llm.layers.head import SegmentedColumnParallelLinear
from mindspeed_llm.layers.linear_no_tp import LinearNoTP
from mindspeed_llm.layers.norm import RMSNorm
from mindspeed_llm.layers.packed_lengths import get_actual_seq_len_list, set_actual_seq_len_list

__all__ = [
    "FlashAttention",
    "LinearNoTP",
    "RMSNorm",
    "SegmentedColumnParallelLinear",
    "get_actual_seq_len_list",
    "set_actual_seq_len_list",
]
