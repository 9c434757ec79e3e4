"""What can be checked of the CUDA kernels without a GPU: that they compile whole, and that their calls bind."""

import functools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from mindspeed_llm import device
from mindspeed_llm.device import cuda
from mindspeed_llm.device.attention_rule import AttentionRule
from mindspeed_llm.layers import fused_loss
from tests.support.ranks import assert_close, on_ranks


@pytest.mark.parametrize("options", [{"multiplier": 1, "softcap": None}, {"multiplier": 0.5, "softcap": 3.0}])
def test_the_loss_and_rotary_steps_compile_as_whole_graphs_with_the_same_results(options):
    def results():
        torch.manual_seed(0)
        x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((9, 8), (31, 8), (31,)))
        head = fused_loss.Head(group=None, first_id=0, real_rows=29, slices=3, memory_bytes=600, **options)
        turned = device.current().rotary(x.view(9, 1, 2, 4), *torch.rand(2, 9, 1, 1, 4), interleaved=bool(head.softcap))
        losses = fused_loss.token_losses(turned.view(9, 8), weight, bias, torch.randint(29, (9,)), head)
        return losses, torch.autograd.grad(losses.sum(), (x, weight, bias))

    def check():
        expected = results()
        compiling = functools.partial(torch.compile, backend="aot_eager", dynamic=True, fullgraph=True)
        device.current().fused = functools.cache(compiling)
        assert_close(results(), expected)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 3

    on_ranks(check)


@pytest.mark.parametrize(("window", "sides"), [(None, (-1, 0)), (5, (5, 0))])
def test_packed_attention_binds_to_torchs_variable_length_kernel(monkeypatch, window, sides):
    real, seen = cuda.varlen_attn, []
    monkeypatch.setattr(cuda, "varlen_attn", lambda *args, **kwargs: seen.append(kwargs) or real(*args, **kwargs))
    with FakeTensorMode():
        query, key = (torch.empty(9, heads, 16, dtype=torch.bfloat16) for heads in (4, 2))
        rule, edges = AttentionRule(scale=0.1, window=window), torch.empty(3, dtype=torch.int32)
        assert cuda.DEVICE.packed_attention(query, key, key, [4, 5], edges, rule).shape == query.shape
    assert [(call["scale"], call["window_size"]) for call in seen] == [(0.1, sides)]
