"""Context parallelism against one process, and its blocks against the whole mask."""

import functools
import random

import pytest
import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.enums import AttnMaskType

from mindspeed_llm.device.attention_rule import AttentionRule
from mindspeed_llm.layers.context.attention import ContextParallelAttention
from mindspeed_llm.layers.context.split import ContextSplit, Documents, RingSchedule, tokens_of
from tests.support import families, tiny, tuning
from tests.support.commands import (
    CP2,
    EP2,
    GENERAL,
    HYBRID,
    PP2,
    RECOMPUTE,
    RING,
    SCRATCH_MODEL,
    SHARDED,
    SHORT_RUN,
    SP,
    TP2,
    ULYSSES,
    VIRTUAL,
    assert_refused,
    assert_same_gradients,
    assert_same_run,
    evaluate,
    grid,
    long,
    succeed,
)
from tests.support.ranks import config, on_ranks

TUNING = ("--global-batch-size", 8, "--micro-batch-size", 2, "--split", "80,20,0", *tuning.STEADY_ADAM)
LAYOUTS = {
    "ring": (2, RING),
    "ulysses": (2, ULYSSES),
    "hybrid": (4, HYBRID),
    "ring-tp2": (4, (*RING, *TP2, *SP)),
    "ulysses-tp2": (4, (*ULYSSES, *TP2)),
}
WORKS = {
    "causal": ("text", ()),
    "documents": ("documents", ()),
    "general-recompute": ("documents", (*GENERAL, *RECOMPUTE)),
    "packed-lora": ("packed-lora", ()),
    "packed-lora-general-recompute": ("packed-lora", (*GENERAL, *RECOMPUTE)),
}
IN_CI = {
    "ring": ("causal", "packed-lora-general-recompute"),
    "ulysses": ("documents", "general-recompute"),
    "hybrid": ("packed-lora",),
    "ring-tp2": (),
    "ulysses-tp2": (),
}


@pytest.fixture(scope="module")
def commands(tied_llama, corpus, adapter, chats, pairs):
    text = ("pretrain", "--hf-model", tied_llama, "--data-path", corpus, *SHORT_RUN)
    lora = ("finetune", "--lora-load", adapter, *TUNING)
    return {
        "text": text,
        "documents": (*text, "--reset-attention-mask", "--eod-mask-loss"),
        "per-micro-batch": (*text, "--eod-mask-loss", "--loss-per-micro-batch"),
        "packed-lora": (*lora, "--data-path", chats, "--pack"),
        "rows-of-126": (*lora, "--data-path", chats, "--pack", "--seq-length", 126),
        "qlora": (*lora, "--data-path", chats, "--qlora"),
        "dpo": (*lora, "--data-path", pairs, "--stage", "dpo"),
        "dpo-per-micro-batch": (*lora, "--data-path", pairs, "--stage", "dpo", "--loss-per-micro-batch"),
    }


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    @functools.cache
    def train(*command, ranks=1):
        folder = tmp_path_factory.mktemp("run")
        return succeed(*command, "--train-iters", 2, "--save", folder, ranks=ranks), folder

    def assert_equals_one_process(command, ranks, layout):
        (expected, expected_folder), (actual, folder) = train(*command), train(*command, *layout, ranks=ranks)
        assert_same_run(actual, expected)
        assert_same_gradients(folder, expected_folder, tiny.VOCABULARY)

    return assert_equals_one_process


@pytest.mark.parametrize(("layout", "work"), grid(LAYOUTS, WORKS, IN_CI))
def test_each_algorithm_equals_one_process(compare, commands, layout, work):
    (ranks, flags), (command, options) = LAYOUTS[layout], WORKS[work]
    compare(commands[command], ranks, (*flags, *options))


@pytest.mark.parametrize(
    ("command", "ranks", "layout"),
    [
        ("dpo", 2, RING),
        long("per-micro-batch", 2, RING),
        long("dpo-per-micro-batch", 2, ULYSSES),
        long("qlora", 4, (*RING, *PP2, *RECOMPUTE)),
        long("documents", 4, (*RING, *PP2, *VIRTUAL, *GENERAL, *RECOMPUTE)),
        long("text", 4, (*RING, *SHARDED, "--no-fast-path")),
        long("rows-of-126", 3, ("--context-parallel-size", 3)),
        long("documents", 4, ("--context-parallel-size", 4, "--cp-comm-type", "a2a")),
    ],
)
def test_further_case_equals_one_process(compare, commands, command, ranks, layout):
    compare(commands[command], ranks, layout)


@pytest.mark.long
@pytest.mark.parametrize("name", families.CONFIGS)
@pytest.mark.parametrize("stage", ["pretrain", "finetune"])
def test_each_family_equals_one_process(compare, family_model, corpus, chats, name, stage):
    data = (corpus, *SHORT_RUN, *tuning.STEADY_EPSILON) if stage == "pretrain" else (chats, *TUNING)
    experts = EP2 if name in families.WITH_EXPERTS else ()
    # With the default seed, a token's two best groups tie in step 2, and rounding picks the winner.
    seed = ("--seed", 1) if (stage, name) == ("pretrain", "deepseek_v3") else ()
    command = (stage, *families.flags(family_model(name)), "--data-path", *data, *seed)
    compare(command, 4, (*HYBRID, *RECOMPUTE, *experts))


def test_evaluate_scores_records_of_any_length(llama, corpus):
    flags = ("--hf-model", llama, "--data-path", corpus, "--seq-length", 24, "--micro-batch-size", 5)
    assert evaluate(*flags, *RING, ranks=2) == pytest.approx(evaluate(*flags), rel=1e-5)


@pytest.mark.parametrize("seed", range(40))
def test_blocks_cover_each_visible_pair_once(seed):
    draw = random.Random(seed)
    places = draw.randint(2, 4)
    length = 2 * places * draw.randint(1, 6)
    cuts = [0, *sorted(draw.sample(range(1, length), draw.randint(0, 3))), length]
    sizes = torch.tensor(cuts).diff()
    rule = AttentionRule(scale=1, window=draw.choice([None, draw.randrange(length)]), slopes=torch.ones(1))
    owners, positions = torch.arange(len(sizes)).repeat_interleave(sizes), torch.arange(length)
    ahead = positions - positions[:, None]
    seen = (owners == owners[:, None]) & (ahead <= 0) & (ahead >= -(length if rule.window is None else rule.window))
    total = torch.zeros(length, length)
    for place in range(places):
        schedule = RingSchedule(ContextSplit(place, places, 1), length, rule, Documents([sizes.tolist()]))
        for source in range(places):
            for block in schedule.blocks(source):
                rows = tokens_of(positions, place, places)[block.queries]
                columns = tokens_of(positions, source, places)[block.keys]
                bias = block.rule.bias(len(rows), len(columns), slice(0, len(rows)), slice(0, len(columns)), "cpu")[
                    0, 0
                ]
                assert bias.isfinite().any(1).all()
                total[rows[:, None], columns] += bias.exp()
    torch.testing.assert_close(total, seen * ahead.float().exp(), atol=0, rtol=1e-6)


def test_the_ring_is_balanced():
    def work(place):
        schedule = RingSchedule(ContextSplit(place, 4, 1), 64, AttentionRule(scale=1))
        return [sum(0.5 if block.rule.causal else 1 for block in schedule.blocks(source)) for source in range(4)]

    assert [work(place) for place in range(4)] == [[2, 2, 2, 2]] * 4


def test_the_rings_backward_repeats_its_dropout():
    def check():
        settings = config(context_parallel_size=2, attention_dropout=0.4, attn_logit_softcapping=2.0)
        attention = ContextParallelAttention(settings, 1, AttnMaskType.causal)
        torch.manual_seed(torch.distributed.get_rank())
        inputs, steps = ([torch.randn(80, 2, heads, 4) for heads in (2, 1, 1)] for _ in range(2))
        weights = torch.randn(80, 2, 8)

        def loss(shift):
            tensor_parallel.model_parallel_cuda_manual_seed(torch.distributed.get_rank() + 1)
            moved = [(each + shift * step).requires_grad_() for each, step in zip(inputs, steps, strict=True)]
            return (attention(*moved, None) * weights).double().sum(), moved

        value, moved = loss(0)
        slope = sum((grad * step).sum() for grad, step in zip(torch.autograd.grad(value, moved), steps, strict=True))
        both = torch.stack([slope, (loss(1e-2)[0] - loss(-1e-2)[0]).detach() / 2e-2])
        torch.distributed.all_reduce(both)
        assert float(both[0]) == pytest.approx(float(both[1]), rel=1e-2)
        attention.eval()
        assert abs(loss(0)[0] - value) > 0.1

    on_ranks(check, context=2)


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (("--seq-length", 30), "Use a multiple of 4"),
        (("--context-parallel-algo", "hybrid_cp_algo"), "needs a --ulysses-degree-in-cp"),
        (("--ulysses-degree-in-cp", 2), "needs --context-parallel-algo hybrid_cp_algo"),
        (("--cp-comm-type", "allgather"), "--cp-comm-type takes one of"),
    ],
)
def test_what_cannot_work_is_refused(commands, flags, says):
    assert_refused(*commands["text"], "--train-iters", 1, *CP2, *flags, ranks=2, says=says)


def test_sample_answers_equal_one_process(commands):
    run = (*commands["qlora"], "--train-iters", 1, "--sample-prompt", "w5 w9 w77", "--sample-tokens", 9)
    expected = succeed(*run).series("text")
    assert len(set(expected[0].split())) > 1
    assert succeed(*run, *CP2, ranks=2).series("text") == expected


def test_another_softmax_is_refused():
    job = (*SCRATCH_MODEL, "--vocab-size", 64, "--mock-data", "--train-iters", 1, "--softmax-type", "off-by-one")
    assert_refused("pretrain", *job, *CP2, ranks=2, says="does not work with --softmax-type")
