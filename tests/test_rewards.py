"""Reward functions, advantages, and reading prompts with their columns."""

import asyncio
import csv
import json
import math
import random
import statistics
import sys
import time
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mindspeed_llm.data.formats import KeyMap
from mindspeed_llm.data.prompt_records import PromptRecipe
from mindspeed_llm.errors import UserError
from mindspeed_llm.objectives.grpo_rollout import advantages_of
from mindspeed_llm.rewards import built_in, finding
from mindspeed_llm.rewards.scoring import Group, score
from tests.support.forking import fork_ranks
from tests.support.tuning import save_records, turn


def scored(reward, texts, timeout=60, **columns):
    with finding.named(reward) as words:
        rewards = finding.find([words] if isinstance(words, str) else words, None)
    (found,) = score(rewards, [Group("asked", columns, texts, [[1]] * len(texts))], None, timeout)
    return found


@pytest.mark.parametrize(
    ("reward", "columns", "expected"),
    [
        ("exact_match", {"answer": "Paris"}, {" Paris\n": 1, "paris": 0}),
        ("exact_match:City", {"City": 7, "answer": "x"}, {"7": 1, "x": 0}),
        ("number", {"answer": "3 + 4\n#### 1,200"}, {"It is $1200.00.": 1, "1200 or 5": 0, "": 0, "10-1200": 1}),
        ("number", {"reward_model": {"ground_truth": "-0.5"}}, {"\\boxed{-.5}": 1, "0.5": 0}),
        ("number", {"answer": 0.00001}, {"0.00001": 1, "1e-5": 1, "5": 0}),
        ("number", {" Answer": 1e16}, {"10,000,000,000,000,000": 1, "16": 0}),
        ("exact_match", {"Answer": 7.0}, {"7": 1, "7.0": 1, "70": 0}),
        ("exact_match", {"answer": "", "solution": ["NYC", "New York"]}, {"New York": 1, "NYC": 1, "": 0}),
        ("regex:^<a>.*</a>$", {}, {"<a>\n:</a>": 1, "<a>": 0}),
        ("length:3", {}, {"abc": 0, "abcde": -2, "": -3}),
    ],
)
def test_built_in_rewards(reward, columns, expected):
    assert scored(reward, list(expected), **columns).values == [list(expected.values())]


@pytest.mark.parametrize("answer", [None, " ", math.nan, []])
def test_a_record_without_an_answer_is_not_scored(answer):
    assert np.isnan(scored(["exact_match", "number"], ["", "1"], answer=answer).values).all()


def test_a_column_that_no_record_has_is_refused_before_sampling():
    with finding.named(["number", "exact_match:City", lambda solution_str, ground_truth: 0]) as words:
        rewards = finding.find(words, None)
    for reward in rewards:
        reward.check(["city ", "reward_model"])
        with pytest.raises(UserError, match="the records have only Town"):
            reward.check(["Town"])


def test_any_number_is_read_back_however_it_is_written():
    generator = random.Random(0)
    for _ in range(500):
        value, digits = generator.randrange(-(10**9), 10**9) // 10 ** generator.randrange(9), generator.randrange(3)
        text = format(value / 10**digits, f"{generator.choice(['', ','])}.{digits}f")
        assert built_in.last_number(f"Of 3, we get {text}{generator.choice(['', '.', ', yes'])}") == Fraction(
            value, 10**digits
        )
    assert built_in.last_number("9" * 100_000) is not None


def test_verls_signature_plain_and_async():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": solution_str == ground_truth, "split": extra_info["index"], "pred": data_source}

    async def judged(solution_str, ground_truth):
        return len(solution_str + ground_truth)

    columns = {"data_source": "x", "reward_model": {"ground_truth": "b"}, "extra_info": {"index": 4}}
    found = scored([compute_score, judged], ["aa", "b"], **columns)
    assert (found.values, dict(found.metrics)) == ([[0, 1], [3, 2]], {"split": [4, 4]})


def test_an_async_reward_in_a_process_that_was_forked_after_one():
    async def judged(completions):
        return [1]

    assert scored(judged, ["a"]).values == [[1]]
    assert fork_ranks(lambda: scored(judged, ["a"], timeout=5), 1).status == 0


def swallows(completions):
    while True:
        try:
            time.sleep(1)
        except Exception:
            continue


async def waits(completions):
    await asyncio.sleep(1000)


@pytest.mark.parametrize(
    ("function", "says"),
    [
        (lambda completions: [1], "returned 1 value(s) for 2 completions"),
        (lambda completions: [1, math.nan], "returned nan"),
        (lambda completions: np.array([1, math.inf]), "Return a finite number"),
        (lambda completions: ["1", "2"], "returned '1'"),
        (lambda completions: 1.0, "returned a float"),
        (lambda completions: sys.exit(3), "raised SystemExit"),
        (lambda completions: 9**9 ** (7 + len(completions)), "did not return within 0.2 seconds"),
        (swallows, "did not return"),
        (waits, "did not return"),
        ("exact_match", "has the parts target"),
    ],
)
def test_a_bad_reward_gets_one_message(function, says):
    with pytest.raises(UserError) as error:
        scored(function, ["a", "b"], timeout=0.2 if "did not" in says else 60, answer={"target": "a"})
    assert str(error.value).startswith("--reward ")
    assert says in str(error.value)


@pytest.mark.parametrize(
    ("word", "says"),
    [
        ("accuracy", "give FILE.py:FUNCTION, or one of exact_match"),
        ("absent.py:f", "there is no file"),
        ("{folder}/mine.py:g", "It has f"),
        ("{folder}/mine.py:value", "is not a function"),
        ("{folder}/mine.py:Judge", "is a class"),
        ("{folder}/broken.py:f", "fails with SyntaxError"),
        ("regex:(", "missing )"),
        ("length", "as in length:20"),
        ("python:1:f", "was a callable"),
    ],
)
def test_a_reward_that_cannot_be_found(tmp_path, word, says):
    (tmp_path / "mine.py").write_text("value = 1\nclass Judge: pass\ndef f(completions): return []")
    (tmp_path / "broken.py").write_text("def f(:")
    with pytest.raises(UserError) as error:
        finding.find([word.format(folder=tmp_path)], None)
    assert says in str(error.value)


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_advantages_leave_out_what_no_reward_scored(scale):
    generator = random.Random(1)
    for _ in range(200):
        groups = [generator.choices([None, 0.1, 0.1, 1.0, -2.5], k=3) for _ in range(generator.randint(1, 4))]
        everything, expected = [each for group in groups for each in group if each is not None], []
        for group in groups:
            known = [each for each in group if each is not None]
            among = known if scale == "group" else everything
            divisor = 1 if scale == "none" else statistics.stdev(among) + 1e-4 if len(among) > 1 else math.inf
            expected += [0 if each is None else (each - statistics.mean(known)) / divisor for each in group]
        assert advantages_of(np.array(groups, dtype=float), scale).tolist() == pytest.approx(expected, rel=1e-9, abs=0)


def records_in(path, *mapped):
    found = PromptRecipe(None, KeyMap.parse(mapped)).records([path])
    return [tuple(found.record(number)) for number in range(len(found.ends) - 2)]


def test_each_kind_of_prompt_keeps_its_other_columns(tmp_path):
    asked = [turn("user", "a")]
    records = [
        {"prompt": "a", "context": "b", "Level": 3, "label": False},
        {"Prompt": asked, "question": "c"},
        {"question": "a", "answer": "b"},
        {"messages": [*asked, turn("assistant", "b")]},
        {"prompt": " "},
        {"prompt": "a", "image": "a.png"},
    ]
    assert records_in(save_records(tmp_path / "a.jsonl", records)) == [
        ("a", {"context": "b", "Level": 3, "label": False}),
        (asked, {"question": "c"}),
        (asked, records[2]),
        (asked, records[3]),
    ]
    other = save_records(tmp_path / "b.jsonl", [{"problem": "a"}])
    assert records_in(other, "question=problem") == [(asked, {"problem": "a"})]
    both = save_records(tmp_path / "c.jsonl", [{"prompt": "a", "answer": "long", "Final": "7"}])
    assert records_in(both, "answer=final") == [("a", {"answer": "7", "Final": "7"})]
    with pytest.raises(UserError, match=r"b.jsonl, line 1: it has no 'prompt', only 'problem'"):
        records_in(other)


def test_tables_give_every_column(tmp_path):
    record = {"prompt": [turn("user", "a")], "reward_model": {"ground_truth": "7"}, "Ability": "sums"}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    assert records_in(tmp_path / "a.parquet") == [(record["prompt"], {key: record[key] for key in list(record)[1:]})]
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([["Prompt", "Answer"], [json.dumps(record["prompt"]), "7"]])
    assert records_in(tmp_path / "a.csv") == [(record["prompt"], {"Answer": "7"})]
