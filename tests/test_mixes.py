"""Mixed fine-tuning data, held-out shares of every file, and validation sets that are reported by name."""

import collections
import json
import math
import os
import re

import pytest
import torch

from mindspeed_llm import api
from mindspeed_llm.checkpoint.record import Checkpoint
from mindspeed_llm.training.sample_step import SampleStep
from tests.support import tuning
from tests.support.commands import (
    CP2,
    PP2,
    TP2,
    VIRTUAL,
    Run,
    assert_refused,
    assert_same_run,
    evaluate,
    finetune,
    pretrain,
    succeed,
)
from tests.support.tiny import BOS, EOS
from tests.test_python_training import in_a_program

SIZES = {"big": 60, "mid": 25, "small": 10}
WEIGHTS = {"big": 2, "mid": 5, "small": 3}


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def key_of(record):
    """A chat's tokens, which end with its last answer, or all those of a pair's chosen side."""
    ids = tuning.ids_and_labels(record.get("messages") or record["prompt"] + record["chosen"])[0][0].tolist()
    return tuple(ids[:-1] if "messages" in record else ids)


class Files:
    def __init__(self, folder, make=tuning.chats):
        self.records = {name: make(size, seed=size) for name, size in SIZES.items()}
        self.paths = [tuning.save_records(folder / f"{name}.jsonl", each) for name, each in self.records.items()]
        self.weighted = [word for pair in zip(WEIGHTS.values(), self.paths, strict=True) for word in pair]
        self.places = {
            key_of(record): (name, number) for name, each in self.records.items() for number, record in enumerate(each)
        }
        assert len(self.places) == sum(SIZES.values())

    def watch(self, folder, *flags, **options):
        """The run; for each step, the (file, record)s that its ranks trained on; and those that were held out."""
        folder.mkdir()

        def install():
            from megatron.core import parallel_state
            from megatron.training import get_train_state

            real = SampleStep._laid_out

            def spy(self, sides, stage):
                is_first = not (stage.tp_group.rank() or parallel_state.get_context_parallel_rank())
                if stage.post_process and is_first:
                    step = get_train_state().iteration if stage.training else None
                    with (folder / os.environ["RANK"]).open("a") as file:
                        print(json.dumps([step, [ids.tolist() for ids, _ in sides]]), file=file)
                return real(self, sides, stage)

            SampleStep._laid_out = spy

        run, seen = finetune(*flags, before=install, **options), collections.defaultdict(list)
        for step, sides in (json.loads(line) for path in folder.iterdir() for line in path.read_text().splitlines()):
            seen[step] += [self.places[tuple(ids)] for ids in sides if tuple(ids) in self.places]
        held_out = set(seen.pop(None, ()))
        return run, [sorted(seen[step]) for step in sorted(seen)], held_out

    def losses(self, model, held_out):
        """As a validation's row has them, by transformers."""
        chosen = {f"/{name}": [each for each in held_out if each[0] == name] for name in SIZES} | {"": held_out}
        with torch.no_grad():
            return {
                f"validation_loss{ending}": tuning.answer_loss(model, [self.records[n][at] for n, at in own])[0].item()
                for ending, own in chosen.items()
            }


def by_file(places):
    return collections.Counter(name for name, _ in places)


def held_out_rows(run):
    return [row for row in run.metrics if "loss" not in row]


def assert_same_sets(actual, expected):
    assert any("/" in key for row in held_out_rows(expected) for key in row)
    assert held_out_rows(actual) == [pytest.approx(row, rel=0, abs=1e-5) for row in held_out_rows(expected)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("mix"))


@pytest.fixture(scope="module")
def job(files, chat_llama):
    data = ("--data-path", *files.weighted, "--split", "70,20,10", "--global-batch-size", 12)
    return "--hf-model", chat_llama, *data, *tuning.STEADY_ADAM, "--eval-at-start", "--eval-interval", 3


@pytest.fixture(scope="module")
def unbroken(files, job, tmp_path_factory):
    return files.watch(tmp_path_factory.mktemp("unbroken") / "seen", *job, "--split-method", "random", "--epochs", 1.5)


def test_a_mix_has_its_weights_and_each_source_a_validation_loss(unbroken):
    run, steps, held_out = unbroken
    trained = [place for step in steps for place in step]
    assert [len(step) for step in steps] == [12] * 9
    assert {name: count / 108 for name, count in by_file(trained).items()} == pytest.approx(
        {name: weight / 10 for name, weight in WEIGHTS.items()}, abs=0.01
    )
    assert by_file(held_out) == {"big": 18, "mid": 7, "small": 3}
    assert held_out.isdisjoint(trained)
    for name, size in {"big": 42, "mid": 18, "small": 7}.items():
        repeats = collections.Counter(place for place in trained if place[0] == name)
        assert len(repeats) == min(size, repeats.total())
        assert max(repeats.values()) == math.ceil(repeats.total() / size)
        share, passes = repeats.total() / 108, repeats.total() / size
        assert re.search(rf"{name}.jsonl: {share:.1%} of the samples, .* {passes:.2f} passes over its", run.stdout)
    assert "an epoch is 67" in run.stdout
    assert "warning: validation scores only 5 sample(s) of mid, 2 sample(s) of small:" in run.stdout
    assert list(run.metrics[-1]) == ["iteration", "test_loss", *(f"test_loss/{name}" for name in SIZES)]
    assert f"\n  mid: {run.metrics[0]['validation_loss/mid']:.4f} (perplexity" in run.stdout


LAYOUTS = {
    "dp2-pp2": (4, (*PP2, "--micro-batch-size", 2)),
    "dp3-joined": (3, ("--num-workers", 1)),
    "tp2": (2, TP2),
    "cp2": (2, CP2),
    "virtual": (2, (*PP2, *VIRTUAL)),
}


@pytest.mark.parametrize("layout", ["dp2-pp2", "dp3-joined", sweep("tp2"), sweep("cp2"), sweep("virtual")])
def test_a_mix_and_its_sets_are_the_same_in_each_layout(files, job, unbroken, tmp_path, layout):
    ranks, flags = LAYOUTS[layout]
    run, *seen = files.watch(tmp_path / "seen", *job, "--split-method", "random", "--epochs", 1.5, *flags, ranks=ranks)
    assert seen == list(unbroken[1:])
    assert_same_run(run, unbroken[0])
    assert_same_sets(run, unbroken[0])


def test_a_mix_resumes_with_another_batch_size_and_keeps_its_split(files, job, unbroken, tmp_path):
    job, (expected, steps, held_out) = (*job, "--epochs", 1.5, "--save", tmp_path / "run"), unbroken
    _, early, _ = files.watch(tmp_path / "a", *job, "--split-method", "random", "--exit-interval", 3)
    assert Checkpoint.find("--save", str(tmp_path / "run")).record.training["split_method"] == "random"
    assert_refused("finetune", *job, "--split-method", "end", says="its --split-method was random")
    assert_refused("finetune", *job, "--split-method", "random", "--split-seed", 1, says="its --split-seed was 0")
    assert_refused("finetune", *job, "--data-path", 9, *files.weighted[1:], says="had the weights 2, 5, 3")
    # With the weights left alone, its validations are the unbroken run's at step 3.
    frozen = ("--lr", 0, "--override-opt-param-scheduler", "--global-batch-size", 9, "--micro-batch-size", 3)
    run, late, still_held_out = files.watch(tmp_path / "b", *job, *frozen)
    assert (early, still_held_out) == (steps[:3], held_out)
    assert [len(step) for step in late] == [9] * 8  # 1.5 epochs are 101 samples.
    assert sorted(place for step in late[:4] for place in step) == sorted(
        place for step in steps[3:6] for place in step
    )
    assert "the run draws 108 samples" in run.stdout
    assert held_out_rows(run)[0] == pytest.approx(held_out_rows(expected)[1] | {"iteration": 6}, rel=0, abs=1e-5)
    assert "split_method: random" in (tmp_path / "run" / "job.yaml").read_text()


def test_a_mix_from_python_and_yaml_and_in_a_plan(files, chat_llama, unbroken, tmp_path):
    settings = {"hf_model": str(chat_llama), "split": "70,20,10", "split_method": "random", "global_batch_size": 12}
    settings |= {"seq_length": 128, "train_iters": 1, "eval_at_start": True}
    mix = [word if isinstance(word, int) else str(word) for word in files.weighted]
    (file := tmp_path / "job.yaml").write_text(json.dumps(settings | {"data_path": mix}))

    def program():
        for result in (api.finetune(**settings, data_path=files.weighted), api.finetune(config=file)):
            assert result.metrics[0] == unbroken[0].metrics[0]
            assert result.metrics[1]["loss"] == unbroken[0].metrics[1]["loss"]

    in_a_program(program)
    succeed("plan", "finetune", "--config", file)


def test_each_sets_loss_is_transformers(files, chat_llama, tmp_path):
    job = ("--hf-model", chat_llama, "--seq-length", 128, "--train-iters", 1, "--eval-at-start", "--lr", 0)
    model = tuning.load(chat_llama).eval()
    flags = ("--data-path", files.paths[0], "--valid-data-path", *files.paths, "--eval-samples", 40, "--pack", "--json")
    run, _, held_out = files.watch(tmp_path / "named", *job, *flags)
    assert held_out == {(name, at) for name, size in SIZES.items() for at in range(min(15, size))}
    assert run.metrics[0] == pytest.approx({"iteration": 0} | files.losses(model, held_out), rel=0, abs=1e-5)
    assert json.loads(run.stdout.splitlines()[0]) == run.metrics[0]
    assert "warning" not in run.stderr

    flags = ("--data-path", *files.paths, "--split", "80,20,0", "--split-method", "each-file", "--micro-batch-size", 5)
    run, _, held_out = files.watch(tmp_path / "ends", *job, *flags)
    assert held_out == {(name, at) for name, size in SIZES.items() for at in range(size - size // 5, size)}
    assert run.metrics[0] == pytest.approx({"iteration": 0} | files.losses(model, held_out), rel=0, abs=1e-5)

    result = evaluate("--hf-model", chat_llama, "--data-path", *files.paths)
    figures = {f"validation_{key}": value for key, value in result.items() if key.startswith("loss")}
    assert figures == pytest.approx(files.losses(model, list(files.places.values())), rel=0, abs=1e-5)


def test_a_random_share_is_the_same_at_any_seed_and_length(files, chat_llama, tmp_path):
    job = ("--hf-model", chat_llama, "--data-path", *files.paths, "--split", "80,20,0", "--split-method", "random")
    *_, held_out = files.watch(tmp_path / "a", *job, "--train-iters", 1, "--seq-length", 128)
    assert by_file(held_out) == {"big": 12, "mid": 5, "small": 2}
    run, _, shorter = files.watch(tmp_path / "b", *job, "--train-iters", 1, "--seq-length", 16, "--seed", 5)
    assert "skipped because the answer begins past" in run.stdout
    assert shorter == {place for ids, place in files.places.items() if place in held_out and len(ids) <= 16} != set()


def test_packed_pairs_are_mixed_by_rows_under_qlora(chat_llama, tmp_path):
    files = Files(tmp_path, tuning.pairs)
    job = ("--hf-model", chat_llama, "--stage", "dpo", "--qlora", "--pack", *tuning.STEADY_ADAM, "--train-iters", 2)
    job += ("--global-batch-size", 10, "--data-path", *files.weighted, "--valid-data-path", *files.paths[1:])
    run, steps, _ = files.watch(tmp_path / "rows", *job, "--micro-batch-size", 1)
    lines = map(json.loads, (tmp_path / "rows" / "0").read_text().splitlines())
    rows = [by_file(files.places[tuple(ids)] for ids in sides[::2]) for step, sides in lines if step is not None]
    assert collections.Counter(name for (name,) in rows) == {name: 2 * weight for name, weight in WEIGHTS.items()}
    assert sum(map(len, steps)) > 40
    last = run.metrics[-1]
    for figure in ("loss", "reward_accuracy", "reward_margin"):
        mid, small = (last[f"validation_{figure}/{name}"] for name in ("mid", "small"))
        assert (25 * mid + 10 * small) / 35 == pytest.approx(last[f"validation_{figure}"], rel=0, abs=1e-6)
    assert last["validation_reward_margin/mid"] != last["validation_reward_margin/small"]


def test_a_source_with_nothing_to_train_on_is_refused(files, chat_llama, tmp_path):
    long = [{"messages": [tuning.turn("user", "w5 " * 200), tuning.turn("assistant", "w6")]}]
    data = ("--data-path", 1, files.paths[0], 1, tuning.save_records(tmp_path / "long.jsonl", long))
    assert_refused("finetune", "--hf-model", chat_llama, *data, "--seq-length", 128, says="long.jsonl has a weight")


@pytest.mark.parametrize("is_weighted", [False, True])
def test_pretrain_reports_each_set_of_text(llama, corpus, tmp_path, is_weighted):
    texts = {"one": range(10, 86), "two": range(100, 140)}
    paths = [tmp_path / f"{name}.txt" for name in texts]
    for path, numbers in zip(paths, texts.values(), strict=True):
        path.write_text(" ".join(f"w{number}" for number in numbers))
    sets = (3, paths[0], 2, paths[1], "--eval-samples", 5) if is_weighted else paths
    job = (
        "--hf-model",
        llama,
        "--data-path",
        corpus,
        "--valid-data-path",
        *sets,
        "--seq-length",
        32,
        "--eval-at-start",
    )
    layout = () if is_weighted else TP2
    run = pretrain(*job, "--train-iters", 1, "--micro-batch-size", 2, *layout, ranks=2)

    model, losses = tuning.load(llama).eval(), []
    each = [[BOS, *(number + 3 for number in numbers), EOS] for numbers in texts.values()]
    for ids in map(torch.tensor, each if is_weighted else [each[0] + each[1]]):
        for window in (ids[at : at + 33] for at in range(0, len(ids) - 1, 32)):
            logits = model(window[None, :-1]).logits[0]
            losses += torch.nn.functional.cross_entropy(logits, window[1:], reduction="none").tolist()
    parts = {"": losses, "/one": losses[:77], "/two": losses[77:]}
    expected = {f"validation_loss{ending}": sum(own) / len(own) for ending, own in parts.items()}
    assert run.metrics[0] == pytest.approx({"iteration": 0} | expected, rel=0, abs=1e-5)
    assert "warning: validation scores only 3 sequence(s) of one, 2 sequence(s) of two" in run.stdout
    if not is_weighted:
        both, alone = (evaluate("--hf-model", llama, "--data-path", *own) for own in (paths, paths[1:]))
        assert both["loss/two"] == pytest.approx(alone["loss"], rel=0, abs=1e-5)


def test_a_mix_on_the_accelerator(accelerator, job, unbroken):
    flags = ("--split-method", "random", "--epochs", 1.5, "--exit-interval", 3)
    run, expected = accelerator.succeed("finetune", *job, *flags, ranks=2), Run(0, "", "", unbroken[0].metrics[:5])
    assert_same_run(run, expected)
    assert_same_sets(run, expected)
