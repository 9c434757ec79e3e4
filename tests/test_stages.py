"""Uneven pipeline splits."""

import itertools
import random

import pytest

from mindspeed_llm.models.stages import balanced_split, costs
from tests.support import tiny
from tests.support.commands import PP2, SHORT_RUN, assert_refused, assert_same_run, joined, long, pretrain


@pytest.mark.parametrize("seed", range(40))
def test_no_other_split_has_a_faster_slowest_stage(seed):
    draw = random.Random(seed)
    layers = [draw.choice([1, 1, 3, 7]) for _ in range(draw.randint(1, 11))]
    embedding, head, stages = draw.randint(0, 4), draw.randint(0, 20), draw.randint(1, len(layers))

    def slowest(edges):
        spans = itertools.pairwise([0, *edges, len(layers)])
        return max(sum(layers[a:b]) + embedding * (a == 0) + head * (b == len(layers)) for a, b in spans)

    counts = balanced_split(embedding, layers, head, stages)
    assert len(counts) == stages and sum(counts) == len(layers) and min(counts) >= 1
    best = min(map(slowest, itertools.combinations(range(1, len(layers)), stages - 1)))
    assert slowest(list(itertools.accumulate(counts))[:-1]) == best


def test_the_head_and_the_experts_that_a_token_meets_count():
    smollm2 = {"num_layers": 30, "hidden_size": 576, "ffn_hidden_size": 1536, "num_attention_heads": 9, "swiglu": True}
    smollm2 |= {"group_query_attention": True, "num_query_groups": 3, "vocab_size": 49152}
    smollm2 |= {"window_size": None, "window_attn_skip_freq": None}
    # Its head is as large as eight layers' weights, and costs as much as seven layers with their attention.
    assert balanced_split(*costs(smollm2, 1024, 64, updates_weights=True), 4) == [9, 9, 9, 3]
    sparse = smollm2 | {"num_experts": 64, "moe_router_topk": 2, "moe_ffn_hidden_size": 768, "moe_layer_freq": 2}
    _, layers, _ = costs(sparse, 1024, 64, updates_weights=False)
    assert layers[0] == pytest.approx(layers[1], rel=0.01)


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    model = tiny.save_llama(tmp_path_factory.mktemp("five"), num_hidden_layers=5, tie_word_embeddings=True)
    return "--hf-model", model, "--data-path", corpus, *SHORT_RUN, "--train-iters", 2, "--eval-samples", 4


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ((), "stages of 3, 2 layers"),
        long(("--num-virtual-stages-per-pipeline-rank", 2), "stages of "),
        long(("--num-layer-list", "1,1,2,1"), "stages of 1, 1, 2, 1 layers"),
    ],
)
def test_uneven_splits_equal_one_process_and_resume_in_another(run, tmp_path, flags, says):
    first = pretrain(*run, *PP2, *flags, "--save", tmp_path, "--exit-interval", 1, ranks=2)
    assert says in first.stdout
    second = pretrain(*run, *PP2, "--num-layer-list", "1,4", "--save", tmp_path, ranks=2)
    assert_same_run(joined(first, second), pretrain(*run))


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (("--num-layer-list", "2,2"), "adds up to 4, and the model has 5"),
        (("--num-layer-list", "2,2,1"), "names 3 stages"),
        (("--num-layer-list", "5,0"), "'0' is not a whole number above 0"),
        (("--balance-stages", "--decoder-first-pipeline-num-layers", 1), "both split the layers"),
    ],
)
def test_a_split_that_cannot_be_is_refused(run, flags, says):
    assert_refused("pretrain", *run, *PP2, *flags, ranks=2, says=says)
