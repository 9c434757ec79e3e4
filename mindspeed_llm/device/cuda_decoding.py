"""Triton kernels for generating: attention that reads only each row's own part of the KV cache, and the noise."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mindspeed_llm.device import noise
from mindspeed_llm.device.attention_rule import AttentionRule

MAX_HEADS, MAX_WIDTH = 32, 256
_PROGRAMS, _MOST_SPLITS = 1024, 32  # With few rows, several programs share one row's columns to fill the device.
_NOISE_BLOCK = 1024


@triton.jit(do_not_specialize=["size"])
def _attend_to_cache(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    slopes: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    query_stride: tl.tensor,
    size: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One split of one row's query group: its output, as if there were no other columns, and its log-sum-exp."""
    group, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    heads, features, outputs = tl.arange(0, HEAD_BLOCK), tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    is_head, is_feature, is_output = heads < HEADS, features[None, :] < KEY, outputs[None, :] < VALUE
    position = tl.load(positions + group // GROUPS).to(tl.int32)
    length = tl.minimum(position + 1, size)
    share = tl.cdiv(length, splits * COLUMNS) * COLUMNS
    asking = tl.load(
        query + group * query_stride + heads[:, None] * KEY + features[None, :], is_head[:, None] & is_feature, 0.0
    )
    if slopes is not None:
        slope = tl.load(slopes + group % GROUPS * HEADS + heads, is_head, 0.0)
    peak, total = tl.full([HEAD_BLOCK], float("-inf"), tl.float32), tl.zeros([HEAD_BLOCK], tl.float32)
    output = tl.zeros([HEAD_BLOCK, VALUE_BLOCK], tl.float32)
    for start in range(split * share, tl.minimum(length, (split + 1) * share), COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        is_seen, places = columns < length, (group * size + columns)[:, None]
        key = tl.load(keys + places * KEY + features[None, :], is_seen[:, None] & is_feature, 0.0)
        value = tl.load(values + places * VALUE + outputs[None, :], is_seen[:, None] & is_output, 0.0)
        scores = tl.dot(asking, tl.trans(key)) * scale
        if SOFTCAP is not None:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        if slopes is not None:
            scores -= slope[:, None] * ((position - columns) % size).to(tl.float32)[None, :]
        scores = tl.where(is_seen[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        output = output * decay[:, None] + tl.dot(weights.to(value.dtype), value)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    total = tl.where(total == 0, 1.0, total)  # A split past the row's end.
    own = (group * HEADS + heads) * splits + split
    tl.store(parts + own[:, None] * VALUE + outputs[None, :], output / total[:, None], is_head[:, None] & is_output)
    tl.store(log_sums + own, peak + tl.log(total), is_head)


@triton.jit(do_not_specialize=["splits"])
def _join_splits(
    parts: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    splits: tl.tensor,
    ALL_HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
) -> None:
    head, own, outputs = tl.program_id(0).to(tl.int64), tl.arange(0, SPLIT_BLOCK), tl.arange(0, VALUE_BLOCK)
    places, is_split, is_output = head * splits + own, own < splits, outputs < VALUE
    sums = tl.load(log_sums + places, is_split, float("-inf"))
    peak = tl.max(sums)
    weights = tl.exp(sums - peak)
    total = tl.sum(weights)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head % ALL_HEADS) - peak)
    given = tl.load(parts + places[:, None] * VALUE + outputs[None, :], is_split[:, None] & is_output[None, :], 0.0)
    tl.store(output + head * VALUE + outputs, tl.sum(given * weights[:, None], 0) / total, is_output)


def attend(query: Tensor, keys: Tensor, values: Tensor, positions: Tensor, rule: AttentionRule) -> Tensor:
    (rows, groups, heads, width), value_width = query.shape, values.size(3)
    if query.stride() != (groups * query.stride(1), query.stride(1), width, 1):
        query = query.clone(memory_format=torch.contiguous_format)
    splits = max(1, min(_MOST_SPLITS, _PROGRAMS // (rows * groups)))
    parts = query.new_empty(rows, groups, heads, splits, value_width, dtype=torch.float32)
    log_sums, output = parts.new_empty(parts.shape[:-1]), query.new_empty(rows, groups, heads, value_width)
    head_block, key_block, value_block = (max(16, triton.next_power_of_2(each)) for each in (heads, width, value_width))
    _attend_to_cache[(rows * groups, splits)](
        *(query, keys, values, positions, rule.slopes, parts, log_sums),
        *(query.stride(1), keys.size(2), float(rule.scale), rule.softcap),
        *(groups, heads, width, value_width, head_block, key_block, value_block),
        COLUMNS=64 if max(width, value_width) <= 128 else 32,
    )
    _join_splits[(rows * groups * heads,)](
        parts, log_sums, rule.sinks, output, splits, groups * heads, value_width, value_block, _MOST_SPLITS
    )
    return output


@triton.jit(do_not_specialize=["key_stride"], do_not_specialize_on_alignment=["keys"])
def _gumbel(
    keys: tl.tensor,
    output: tl.tensor,
    key_stride: tl.tensor,
    WIDTH: tl.constexpr,
    MULTIPLIER: tl.constexpr,
    BELOW_ONE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    bits = columns.to(tl.uint32)
    for number in tl.static_range(3):
        bits ^= tl.load(keys + row * key_stride + number).to(tl.uint32)
        bits = (bits ^ (bits >> 16)) * MULTIPLIER
    uniform = tl.minimum(((bits ^ (bits >> 16)).to(tl.float32) + 0.5) / 4294967296.0, BELOW_ONE)
    # -log(1 - u). The small ones win the draws, and 1 - u would round them away.
    series = 1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform * (1 / 5 + uniform / 6))))
    waiting = tl.where(uniform < 1 / 16, uniform * series, -tl.log(1 - uniform))
    tl.store(output + row * WIDTH + columns, -tl.log(waiting), columns < WIDTH)


def gumbel(keys: Tensor, width: int) -> Tensor:
    keys = keys if keys.stride(1) == 1 else keys.contiguous()
    output = keys.new_empty(len(keys), width, dtype=torch.float32)
    _gumbel[(len(keys), triton.cdiv(width, _NOISE_BLOCK))](
        keys, output, keys.stride(0), width, noise.MULTIPLIER, noise.BELOW_ONE, _NOISE_BLOCK
    )
    return output
