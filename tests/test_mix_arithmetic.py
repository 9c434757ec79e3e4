"""The order of a mix, the division into splits, and the names and sizes of held-out sets."""

import collections
import math
import random

import numpy as np
import pytest

from mindspeed_llm.data.micro_batches import Joining
from mindspeed_llm.data.mixing import Mix
from mindspeed_llm.data.parts import BLANK, Parts, names_of, quotas
from mindspeed_llm.data.splits import Splitting


@pytest.mark.parametrize("seed", range(12))
def test_every_beginning_of_a_mix_has_its_weights_and_each_pass_is_whole(seed):
    generator = random.Random(seed)
    sizes = [generator.randint(1, 90) for _ in range(seed + 1)]
    weights = [generator.choice([0.01, 0.3, 1, 7]) for _ in sizes]
    mix = Mix(sizes, weights, seed)
    items, parts = mix.items(0, 1000), Parts([], sizes)
    owners = parts.owners(items)
    for source, (size, weight) in enumerate(zip(sizes, weights, strict=True)):
        errors = (owners == source).cumsum() - np.arange(1, 1001) * weight / sum(weights)
        assert abs(errors).max() <= math.ceil(math.log2(len(sizes))) / 2 + 1e-5
        own = (items[owners == source] - parts.edges[source]).tolist()
        assert all(sorted(own[at : at + size]) == list(range(size)) for at in range(0, len(own) - size + 1, size))
    assert mix.counts(777) == np.bincount(owners[:777], minlength=len(sizes)).tolist()
    for start in generator.sample(range(990), 5):  # As a rank, a loader or a resumed run asks.
        count = generator.randint(1, 10)
        assert Mix(sizes, weights, seed).items(start, count).tolist() == items[start : start + count].tolist()


def test_a_mix_shuffles_each_pass_and_each_source_anew_unless_told_not_to():
    passes = Mix([20, 20], [1, 1], 0).items(0, 80).reshape(2, 20, 2).transpose(0, 2, 1).reshape(4, 20) % 20
    assert len({tuple(each) for each in passes}) == 4
    assert Mix([3, 2], [1, 1], 0, shuffles=False).items(0, 8).tolist() == [0, 3, 1, 4, 2, 3, 0, 4]


def test_a_mix_far_into_a_run_and_with_extreme_weights():
    assert (Mix([2**16, 2**16], [3, 1], 0).items(2**45, 400) < 2**16).sum() == 300
    assert Mix([5, 5, 5, 5], [1e308, 1e308, 1e-300, 1e-300], 0).counts(100) == [50, 50, 0, 0]


def test_the_orders_that_resumed_runs_rely_on():
    assert Mix([4, 3], [2, 1], 1234).items(0, 9).tolist() == [3, 6, 0, 1, 5, 2, 2, 4, 0]
    assert np.flatnonzero(Splitting("80,20,0", "random").assign([12, 8])).tolist() == [3, 4, 17, 19]


@pytest.mark.parametrize("method", ["each-file", "random"])
@pytest.mark.parametrize("seed", range(6))
def test_each_file_gives_its_share(method, seed):
    generator = random.Random(seed)
    sizes = [generator.choice([0, 1, 1, 2, 37, 400]) for _ in range(30)]
    splits = Splitting("70,20,10", method, seed).assign(sizes)
    assert np.bincount(splits) == pytest.approx(np.array([0.7, 0.2, 0.1]) * sum(sizes), abs=1)
    for size, own in zip(sizes, np.split(splits, np.cumsum(sizes)[:-1]), strict=True):
        assert (own > 0).sum() == pytest.approx(0.3 * size, abs=1)
        assert (own == 2).sum() == pytest.approx(0.1 * size, abs=1.4)
        assert size < 37 or (own.tolist() == sorted(own)) == (method == "each-file")


def test_the_default_split_is_in_file_order_and_a_draw_follows_its_seed():
    assert Splitting("70,20,10").assign([4, 6]).tolist() == [0] * 7 + [1, 1, 2]
    for sizes in ([100], [1] * 100):
        first, again, other = (Splitting("9,1", "random", seed).assign(sizes).tolist() for seed in (0, 0, 1))
        assert first == again != other
        assert sum(first) == sum(other) == 10


def test_names_of_sets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = ["code.jsonl.gz", "a/valid.json", "b/valid.json", "v1.5/", "x.csv", "x.txt", "org/set:main", "数 学.json"]
    expected = ["code", "a/valid", "b/valid", "v1.5", "x", "x-2", "set_main", "数_学"]
    assert names_of(paths) == names_of([str(tmp_path / path) for path in paths]) == expected


def test_sets_share_the_limit_and_fill_whole_micro_batches():
    assert quotas([1000, 10, 0, 500], 256) == [123, 10, 0, 123]
    assert quotas([3, 9], math.inf) == quotas([3, 9], 12) == [3, 9]
    assert sum(quotas([9, 9, 9], 2)) == 2
    assert Parts([], [3, 0, 2]).padded(2).tolist() == [0, 1, 2, BLANK, 3, 4]


@pytest.mark.parametrize("seed", range(5))
def test_joining_keeps_sets_apart(seed):
    generator = random.Random(seed)
    sizes, sets = ([generator.randint(1, most) for _ in range(23)] for most in (40, 3))
    joining = Joining(budget=100, ranks=3, stages=2, multiple=2, in_lockstep=True)
    plans = [joining.plan(sizes, sizes, rank, sets) for rank in range(3)]
    batches = [batch for plan in plans for batch in plan]
    assert len(set(map(len, plans))) == 1
    assert all(len({sets[row] for row in batch}) <= 1 for batch in batches)
    assert collections.Counter(row for batch in batches for row in batch) == collections.Counter(range(23))
