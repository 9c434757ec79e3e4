"""Our own attention kernels, against all of the scores at once."""

import math
import random

import pytest
import torch
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from mindspeed_llm.device import cpu_attention
from mindspeed_llm.device.attention_rule import AttentionRule
from mindspeed_llm.device.cpu import DEVICE as CPU
from mindspeed_llm.layers.attention import alibi_slopes
from tests.support.ranks import assert_close, relative_error


def plain_weights(query, key, rule):
    scores = query @ key.repeat_interleave(query.size(1) // key.size(1), 1).mT * rule.scale
    behind = torch.arange(key.size(2))[-query.size(2) :, None] - torch.arange(key.size(2))
    if rule.softcap:
        scores = (scores / rule.softcap).tanh() * rule.softcap
    if rule.slopes is not None:
        scores = scores - rule.slopes[:, None, None] * behind
    hidden = (behind < 0) | (behind > (math.inf if rule.window is None else rule.window))
    return scores.masked_fill(hidden if rule.visible is None else hidden | ~rule.visible, -math.inf).softmax(-1)


@pytest.mark.parametrize("seed", range(24))
def test_random_rules_equal_plain_attention(monkeypatch, seed):
    monkeypatch.setattr(CPU, "piece_bytes", 1)
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    keys, groups, width = draw.randint(1, 200), draw.choice([1, 2, 6]), draw.choice([4, 8, 12])
    queries = draw.choice([keys, keys, draw.randint(1, keys)])
    scattered = (torch.rand(2, 1, keys, keys) < 0.5) | torch.eye(keys, dtype=torch.bool)
    rule = AttentionRule(
        scale=0.3,
        window=draw.choice([None, 0, 5, 70]),
        softcap=draw.choice([None, 1.5]),
        slopes=draw.choice([None, torch.rand(6)]),
        visible=draw.choice([None, None, scattered[:, :, -queries:]]),
    )
    shapes = (2, 6, queries, 8), (2, groups, keys, 8), (2, groups, keys, width)
    query, key, value = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    actual = CPU.attention(*inputs, rule)
    expected = plain_weights(query, key, rule) @ value.repeat_interleave(6 // groups, 1)
    grad = torch.randn_like(expected)
    assert_close(*((output, torch.autograd.grad(output, inputs, grad)) for output in (actual, expected)))


@pytest.mark.parametrize(("length", "groups", "width"), [(384, 6, 8), (449, 2, 5), (1100, 1, 8)])
def test_causal_tiles_equal_plain_attention(monkeypatch, length, groups, width):
    monkeypatch.setattr(cpu_attention, "_TILE_BYTES", 5 * 2**17)  # So that the groups take several, uneven turns.
    monkeypatch.setattr(cpu_attention, "_MOST_THREADS", math.inf)
    torch.manual_seed(0)
    shapes, rule = ((6, 8), (groups, 8), (groups, width)), AttentionRule(scale=0.3)
    inputs = [torch.randn(length, 2, *shape).permute(1, 2, 0, 3).requires_grad_() for shape in shapes]
    grad = torch.randn(2, 6, length, width)

    def results(attend, dtype):
        tensors = [tensor.to(dtype) for tensor in inputs]
        output = attend(*tensors, rule).float()
        return [output, *torch.autograd.grad(output, inputs, grad)]

    def plain(query, key, value, rule):
        return plain_weights(query, key, rule) @ value.repeat_interleave(6 // groups, 1)

    with torch.profiler.profile() as profile:
        assert_close(results(CPU.attention, torch.float32), exact := results(plain, torch.float32))
    assert "TiledCausalAttention" in {event.name for event in profile.events()}
    with torch.autocast("cpu"):
        under_autocast = results(CPU.attention, torch.float32)
    assert_close(under_autocast, exact)
    for ours, theirs, reference in zip(
        *(results(each, torch.bfloat16) for each in (CPU.attention, plain)), exact, strict=True
    ):
        assert relative_error(ours, reference) <= 2 * relative_error(theirs, reference)


def test_tiles_round_bf16_only_once():
    torch.manual_seed(0)
    *inputs, grad = (torch.randn(2, heads, 449, 64).bfloat16() for heads in (9, 3, 3, 9))
    rule = AttentionRule(scale=0.125)

    def results(attend, dtype):
        tensors = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
        output = attend(*tensors)
        return output.detach(), *torch.autograd.grad(output, tensors[2], grad.to(dtype))

    actual = results(lambda *tensors: cpu_attention.TiledCausalAttention.apply(*tensors, rule.scale), torch.bfloat16)
    exact = results(lambda q, k, v: plain_weights(q, k, rule) @ v.repeat_interleave(3, 1), torch.float32)
    for ours, reference in zip(actual, exact, strict=True):
        assert relative_error(ours.float(), reference) <= 1.02 * relative_error(reference.bfloat16().float(), reference)


@pytest.mark.parametrize(("own", "inherited"), [("none", "none"), ("ieee", "none"), ("bf16", "none"), ("none", "bf16")])
def test_tiles_through_onednn_leave_the_precision_setting_alone(monkeypatch, request, own, inherited):
    products, during, multiply = torch.backends.mkldnn.matmul, set(), torch.bmm
    monkeypatch.setattr(cpu_attention, "_blas_is_half_speed", lambda: True)
    monkeypatch.setattr(torch, "bmm", lambda *pair: during.add(products.fp32_precision) or multiply(*pair))
    request.addfinalizer(lambda: setattr(products, "fp32_precision", "none"))  # monkeypatch would try to delete it.
    products.fp32_precision = own
    inputs = [torch.ones(1, heads, 70, 8, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2, 2)]
    with torch.backends.flags(fp32_precision=inherited):
        cpu_attention.TiledCausalAttention.apply(*inputs, 1.0).sum().backward()
    assert during == {"bf16"}
    assert products.fp32_precision == own


@pytest.mark.parametrize("has_amx", [False, True])
def test_short_bf16_attention_is_as_near_as_plain_attention_with_either_kernel(monkeypatch, has_amx):
    monkeypatch.setattr(CPU, "product_dtype", lambda dtype: dtype)
    monkeypatch.setattr("mindspeed_llm.device.cpu._is_x86", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: has_amx)
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, 101, 8, requires_grad=True) for heads in (6, 2, 2)]
    grad, rule = torch.randn(2, 6, 101, 8), AttentionRule(scale=0.3)

    def results(attend, dtype):
        output = attend(*(tensor.to(dtype) for tensor in inputs), rule).float()
        return [output, *torch.autograd.grad(output, inputs, grad)]

    def plain(query, key, value, rule):
        return plain_weights(query, key, rule) @ value.repeat_interleave(3, 1)

    with torch.profiler.profile() as profile:
        actual = results(CPU.attention, torch.bfloat16)
    assert ("WidenedFlashAttention" in {event.name for event in profile.events()}) != has_amx
    for ours, theirs, exact in zip(actual, results(plain, torch.bfloat16), results(plain, torch.float32), strict=True):
        assert relative_error(ours, exact) <= 2 * relative_error(theirs, exact)


def test_dropout_is_unbiased_and_backward_sees_the_same_draws(monkeypatch):
    monkeypatch.setattr(CPU, "piece_bytes", 1)
    torch.manual_seed(0)
    query, key = (torch.randn(1, 2, 150, 8, requires_grad=True) for _ in range(2))
    value = torch.eye(150).repeat(1, 2, 1, 1).requires_grad_()  # So that the output is the weights.
    rule = AttentionRule(scale=0.3, dropout=0.25)
    actual, weights = CPU.attention(query, key, value, rule), plain_weights(query, key, rule)
    assert (actual[weights > 0] == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    expected, grad = (weights * (actual != 0) / 0.75) @ value, torch.randn_like(actual)
    state = torch.get_rng_state()
    assert_close(*((output, torch.autograd.grad(output, (query, key, value), grad)) for output in (actual, expected)))
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("options", "width"),
    [({"window": 100}, 16), ({"softcap": 2.0}, 16), ({"slopes": torch.ones(2)}, 16), ({"dropout": 0.1}, 16), ({}, 8)],
    ids=["window", "softcap", "alibi", "dropout", "narrow-values"],
)
def test_no_tensor_grows_with_the_square_of_the_length(options, width):
    length = 2048
    inputs = [torch.randn(1, 2, length, size, requires_grad=True) for size in (16, 16, width)]
    with torch.profiler.profile(profile_memory=True) as profile:
        CPU.attention(*inputs, AttentionRule(scale=0.3, **options)).sum().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= CPU.piece_bytes < 4 * length**2 / 2


def test_alibi_slopes_equal_transformers():
    for heads in (*range(1, 34), 112):
        assert_close(alibi_slopes(heads), build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1])
