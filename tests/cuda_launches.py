"""Each way in which we launch a Triton kernel, on meta tensors of Llama 3 8B's and Qwen3-30B-A3B's sizes.

Every function takes first what changes from step to step, which is mostly the number of tokens.
"""

import torch

from mindspeed_llm.device.adamw import Buffers, Hyperparameters
from mindspeed_llm.device.attention_rule import AttentionRule
from mindspeed_llm.device.cached_attention import Columns
from mindspeed_llm.device.cuda import DEVICE as GPU
from mindspeed_llm.device.qkv import Angles, HeadNorms
from mindspeed_llm.device.routing import Groups

FP32, BF16 = torch.float32, torch.bfloat16
INT16 = torch.int16


def meta(*shape, dtype=BF16, trained=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=trained)


def backward(*outputs):
    torch.autograd.backward(outputs, [meta(*each.shape, dtype=each.dtype) for each in outputs])


def norm(tokens, width=4096, has_branch=True, trained=True, gain=BF16, dtype=BF16):
    x, branch = (meta(tokens, 1, width, dtype=dtype, trained=True) for _ in range(2))
    backward(*GPU.add_rms_norm(x, branch if has_branch else None, meta(width, dtype=gain, trained=trained), 1e-5))


def split_qkv(tokens, width=128, batch=1, gain=None, trained=True, turns=True):
    norms = gain and HeadNorms(*(meta(width, dtype=gain, trained=trained) for _ in range(2)), 1e-6)
    angles = Angles(meta(tokens, 1, 1, width), meta(tokens, 1, 1, width), False) if turns else None
    backward(*GPU.split_qkv(meta(tokens, batch, 8, 6, width, trained=True), norms, angles))


def rotary(tokens, width=128, batch=1, interleaved=False):
    x, table = meta(tokens, batch, 32, width, trained=True), meta(tokens, 1, 1, width)
    # Attention may hand its gradient back head by head.
    GPU.rotary(x, table, table, interleaved=interleaved).backward(meta(batch, 32, tokens, width).permute(2, 0, 1, 3))


def swiglu(tokens):
    backward(GPU.swiglu(meta(tokens, 1, 2 * 14336, trained=True)))
    GPU.swiglu_backward(meta(tokens, 2 * 14336), meta(tokens, 14336))


def weighted_swiglu(tokens, weights=FP32, trained=True):
    backward(GPU.weighted_swiglu(meta(tokens, 2 * 768, trained=True), meta(tokens, dtype=weights, trained=trained)))


def loss(tokens, width=128256, has_bias=False, cap=None, trained=True):
    products, index, each = meta(tokens, width), meta(tokens, 1, dtype=torch.int64), meta(tokens, dtype=FP32)
    GPU.loss_steps.exponentiate(
        products, meta(width) if has_bias else None, index, products if trained else None, 1, cap
    )
    GPU.loss_steps.to_gradient(products, each[:, None], index, meta(tokens, dtype=torch.bool), each)


def permute(tokens):
    backward(GPU.unpermute(*GPU.permute(meta(tokens, 2048, trained=True), meta(tokens, 8, dtype=torch.int64))))


def grouped_products(tokens, overwrite=False, totals=FP32, shape=(8, 1536, 2048)):
    groups = Groups(meta(shape[0], dtype=torch.int64), torch.device("meta"))
    rows = meta(tokens, shape[1]), meta(tokens, shape[2])
    GPU.add_grouped_products(meta(*shape, dtype=totals), *rows, groups, overwrite=overwrite)


def adamw(step, has_copy=True, count=2**33 + 16, master=FP32):
    run = Buffers(*(meta(count, dtype=each) for each in (FP32, master, FP32, FP32)), meta(count) if has_copy else None)
    GPU.adamw([run], Hyperparameters(1, 0.9, 0.95, 1e-8, 0, step), meta(dtype=FP32))


def attend_to_cache(rows, heads=4, key=128, value=128, has_extras=False):
    """Its queries lie beside the keys. As the rows change, so does the cache's length."""
    query, columns = meta(rows, 8, heads + 1, key)[:, :, :-1], min(1024, rows)
    cached = [meta(rows, 8, columns, width) for width in (key, value)]
    extras = {"softcap": 30.0, "slopes": meta(8 * heads, dtype=FP32), "sinks": meta(8 * heads, dtype=FP32)}
    rule = AttentionRule(scale=0.1, **extras if has_extras else {})
    GPU.attend_to_cache(query, *cached, Columns(meta(rows, dtype=torch.int64), columns, columns), rule)


def gumbel_noise(rows):
    GPU.gumbel_noise(meta(rows, 3, dtype=torch.int64), 128256)


KERNELS = {
    norm: {"_add_rms_norm", "_add_rms_norm_backward"},
    split_qkv: {"_split_qkv", "_split_qkv_backward"},
    rotary: {"_rotate"},
    swiglu: {"_swiglu"},
    weighted_swiglu: {"_swiglu"},
    loss: {"_exponentiate", "_to_gradient"},
    permute: {"_spread", "_collect"},
    grouped_products: {"_grouped_weight_grads"},
    adamw: {"_adamw"},
    attend_to_cache: {"_attend_to_cache", "_join_splits"},
    gumbel_noise: {"_gumbel"},
}
