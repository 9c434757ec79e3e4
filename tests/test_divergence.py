"""The fused divergence, against TRL's loss on whole logits."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from trl.experimental.gkd import GKDTrainer

from mindspeed_llm import device
from mindspeed_llm.layers.fused_divergence import Divergence, Logits, summed
from mindspeed_llm.layers.fused_loss import Head
from mindspeed_llm.layers.head_update import OwnRows, Update
from tests.support.ranks import my_shard, on_ranks, relative_error

ROWS, TOKENS = 102, 23


def head(multiplier=1.0, cap=None, *, slices=None, memory=2**20):
    group = parallel_state.get_tensor_model_parallel_group()
    rows = ROWS // group.size()
    settings = {"multiplier": multiplier, "softcap": cap, "slices": slices, "memory_bytes": memory}
    return Head(group=group, first_id=group.rank() * rows, real_rows=rows, **settings)


def whole_logits(states, weight, bias, own, entries):
    logits = (states @ weight.t() + bias)[:, :entries] * own.multiplier
    return torch.tanh(logits / own.softcap) * own.softcap if own.softcap else logits


def tensors(width, tokens=TOKENS):
    return [torch.randn(tokens, width), 0.5 * torch.randn(ROWS, width), torch.randn(ROWS)]


def over_ranks(tensor):
    dist.all_reduce(tensor)
    return tensor


def check(kind, own, theirs, scale, change=None, dtype=torch.float32, tolerance=1e-5):
    student, teacher = ([each.to(dtype).float() for each in tensors(width)] for width in (12, 20))
    low, up, values, rows = torch.randn(TOKENS, 3), 0.3 * torch.randn(ROWS, 3), torch.randn(3, 12), [1, 17, 60]
    leaves = [each.requires_grad_() for each in (*student, low, up, values)]
    states, weight, bias = student
    if change == "lora":
        states, weight = torch.cat([states, low], 1), torch.cat([weight, up], 1)
    elif change == "rows":
        weight = weight.index_copy(0, torch.tensor(rows), values)
    logits = whole_logits(states, weight, bias, own, kind.entries)
    options = {"beta": kind.beta, "temperature": kind.temperature, "reduction": "sum"}
    expected = GKDTrainer.generalized_jsd_loss(logits, whole_logits(*teacher, theirs, kind.entries), **options)
    (3 * expected).backward()

    mine = [number for number, row in enumerate(rows) if 0 <= row - own.first_id < own.real_rows]
    listed = [rows[number] - own.first_id for number in mine]
    parts = [lambda each: each, my_shard, my_shard, lambda each: each, my_shard, lambda each: each[mine]]
    ours = [part(each.detach()).to(dtype, copy=True).requires_grad_() for part, each in zip(parts, leaves, strict=True)]
    updates = {"lora": Update(*ours[3:5]), "rows": Update(values=ours[5], rows=OwnRows(listed, torch.tensor(listed)))}
    ours[1].requires_grad_(change is None)
    frozen = Logits(teacher[0].to(dtype), *(my_shard(each).to(dtype) for each in teacher[1:]), theirs)
    loss, entropy = summed(Logits(*ours[:3], own), frozen, kind, scale, updates.get(change, Update()))
    (3 * loss).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance)
    exact = torch.distributions.Categorical(logits=logits / kind.temperature).entropy().sum()
    assert entropy.item() == pytest.approx(exact.item(), rel=tolerance)
    for number in {None: (0, 1, 2), "lora": (0, 2, 3, 4), "rows": (0, 2, 5)}[change]:
        actual = over_ranks(ours[number].grad.float()) if number in (0, 3) else ours[number].grad
        wanted = parts[number](leaves[number].grad)
        assert (actual - wanted).norm() <= tolerance * leaves[number].grad.norm(), (
            kind,
            change,
            number,
            relative_error(actual, wanted),
        )


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_loss_and_its_gradients_equal_trls(ranks):
    """With 65 entries, the last of three ranks has none."""

    def run():
        heads = [(head(), head()), (head(0.7, 4.0, slices=3, memory=1000), head(1.5, 6.0))]
        cases = itertools.product((0, 0.3, 1), ((1, 101), (1.7, 65)), heads, (None, torch.tensor(3.0)))
        for (beta, softmax, pair, scale), change in itertools.product(cases, (None, "lora", "rows")):
            check(Divergence(beta, *softmax), *pair, scale, change)

    on_ranks(run, ranks)


def test_16_bits_are_near():
    def run():
        for dtype, beta in itertools.product((torch.bfloat16, torch.float16), (0, 0.5, 1)):
            tolerance = 4 * torch.finfo(dtype).eps
            check(Divergence(beta, 2, 101), head(memory=1000), head(), torch.tensor(3.0), None, dtype, tolerance)

    on_ranks(run)


def test_no_tokens_a_sure_teacher_and_a_broken_promise():
    def run():
        def loss_of(tokens, beta, scale=None, stretch=1):
            student = [each.requires_grad_() for each in tensors(12, tokens)]
            teacher = Logits(*tensors(20, tokens), head(stretch))
            return summed(Logits(*student, head(stretch)), teacher, Divergence(beta, 1, 101), scale)[0], student

        for tokens, beta in itertools.product((0, TOKENS), (0, 0.5, 1)):
            loss, student = loss_of(tokens, beta, stretch=1000)
            loss.backward()
            assert all(each.isfinite().all() for each in (loss, *(each.grad for each in student)))
            assert (loss > 0) == (tokens > 0)
        with pytest.raises(RuntimeError, match="not its backward_scale"):
            loss_of(TOKENS, 0.5, torch.tensor(2.0))[0].backward()

    on_ranks(run)


@pytest.mark.sweep
def test_the_steps_compile_whole_as_on_a_gpu():
    def run():
        compiled = functools.partial(torch.compile, dynamic=True, fullgraph=True, backend="aot_eager")
        device.current().fused = functools.cache(compiled)
        for beta, own in ((0, head()), (0.3, head(0.7, 4.0, slices=3, memory=1000)), (1, head())):
            torch.compiler.reset()
            check(Divergence(beta, 1.7, 101), own, head(1.5), torch.tensor(3.0))

    on_ranks(run)
