"""The best checkpoint, early stopping and Ctrl-C, and the state that carries them over a resume."""

import contextlib
import functools
import json
import math
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from megatron.training import dist_signal_handler, get_train_state
from megatron.training.callbacks import Callback

from mindspeed_llm import api, objectives
from mindspeed_llm.checkpoint import saving
from mindspeed_llm.checkpoint.ranking import Ranking
from mindspeed_llm.checkpoint.record import Checkpoint, iterations_in
from mindspeed_llm.checkpoint.save_folder import SaveFolder
from mindspeed_llm.checkpoint.state import State, Stateful
from mindspeed_llm.cluster.presses import ECHO_SECONDS
from mindspeed_llm.errors import UserError
from mindspeed_llm.training.listeners import RecordListener
from mindspeed_llm.training.metrics import TrainingMetrics
from tests.support import families
from tests.support.commands import (
    PP2,
    SHARDED,
    SHORT_RUN,
    TP2,
    assert_refused,
    assert_same_run,
    at_step,
    attempt,
    evaluate,
    finetune,
    joined,
    pretrain,
    saved_tensors,
    succeed,
)
from tests.support.forking import TIMEOUT_SECONDS, fork_ranks
from tests.test_hosts import on
from tests.test_python_training import in_a_program


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def all_of(*actions):
    return lambda: [each() for each in actions]


def in_the_foreground():
    """As a shell starts a job: in a process group of its own, and with SIGINT not ignored."""
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def press(*unused):
    assert os.getpgrp() == os.getpid()
    os.killpg(0, signal.SIGINT)


def scripted(figures):
    """For `before`: the validation losses by iteration, on the ranks that have any."""

    def install():
        real = TrainingMetrics.on_eval_end

        def on_eval_end(self, context):
            if context.total_loss_dict:
                context.total_loss_dict["lm loss"] = torch.tensor(float(figures[get_train_state().iteration]))
            real(self, context)

        TrainingMetrics.on_eval_end = on_eval_end

    return install


def best_in(folder):
    return Checkpoint.find("--load", str(folder), "best").iteration


@pytest.fixture(scope="module")
def text_job(llama, corpus):
    return "--hf-model", llama, "--data-path", corpus, *SHORT_RUN, "--global-batch-size", 4, "--eval-samples", 4


@pytest.fixture(scope="module")
def overfitting(chat_llama, chats):
    data = ("--hf-model", chat_llama, "--data-path", chats, "--split", "70,20,10", "--global-batch-size", 4)
    run = ("--qlora", "--lora-dropout", 0.1, "--lr", 1e-2, "--train-iters", 40, "--eval-interval", 2)
    return *data, *run, "--keep-best", "--early-stopping-patience", 3, "--save-interval", 5, "--keep-last", 1


@pytest.fixture(scope="module")
def unbroken(overfitting, tmp_path_factory):
    """With its folder, its best step and its last, as its printed losses make them."""
    run = finetune(*overfitting, "--save", folder := tmp_path_factory.mktemp("unbroken"))
    losses = {row["iteration"]: row["validation_loss"] for row in run.metrics if "validation_loss" in row}
    return run, folder, min(losses, key=losses.get), max(losses)


def test_a_run_that_overfits_stops_and_keeps_its_best(unbroken):
    run, folder, best, last = unbroken
    assert 2 < best == last - 6 and last < 40
    assert iterations_in(folder) == [best, last] and best_in(folder) == best
    least = min(run.series("validation_loss"))
    report = {"iteration": last, "best_iteration": best, "best_validation_loss": least, "stopped_early": True}
    assert report in run.metrics and run.series("test_loss")
    assert (
        "every 5 steps, at each best validation" in run.stdout and f"stopping early at iteration {last}" in run.stdout
    )


@pytest.mark.parametrize(("ranks", "layout"), [(1, ()), sweep(2, TP2), sweep(2, PP2), sweep(2, ("--async-save",))])
def test_ctrl_c_and_a_resume_give_the_unbroken_run(overfitting, unbroken, tmp_path, ranks, layout):
    expected, folder, best, last = unbroken
    command, options = (*overfitting, *layout, "--save", tmp_path / "run"), {"ranks": ranks}
    if ranks > 1:  # Dropout differs.
        expected = finetune(*command, "--save", folder := tmp_path / "whole", **options)
        best, last = iterations_in(folder)
    pressing = all_of(in_the_foreground, at_step(best + 3, press, rank=0))  # The patience has begun to run out.
    first = attempt("finetune", *command, before=pressing, **options)
    assert first.status == 130 and "Traceback" not in first.stderr and "SIGTERM." not in first.stdout, first.stderr
    assert f"stopped after step {best + 3} of 40" in first.stdout and "same command" in first.stdout
    note = succeed("export", "--load", tmp_path / "run", "--output", tmp_path / "early", "--adapter").stdout
    assert f"unfinished: it has saved step {best + 3} of 40" in note and f"best exports iteration {best}" in note
    assert_same_run(joined(first, finetune(*command, **options)), expected, tolerance=0)
    assert iterations_in(tmp_path / "run") == [best, last] and best_in(tmp_path / "run") == best
    name = f"iter_{best:07d}"
    torch.testing.assert_close(saved_tensors(tmp_path / "run", name), saved_tensors(folder, name), rtol=0, atol=0)


def test_a_stopped_run_goes_on_only_when_told_to(overfitting, unbroken, tmp_path):
    _, folder, best, last = unbroken
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    without_the_flags = (*overfitting[: overfitting.index("--eval-interval")], "--keep-last", 1, "--save", tmp_path)
    for command in (("finetune",), ("plan", "finetune")):
        again = succeed(*command, *without_the_flags)
        assert not again.metrics and f"stopped early at iteration {last}" in again.stdout + again.stderr
    longer = finetune(*without_the_flags, "--early-stopping-patience", 4)
    assert longer.series("iteration")[0] == last + 1 and iterations_in(tmp_path) == [best, last + 2]


def test_switching_keep_best_off_deletes_nothing(text_job, tmp_path):
    command = (*text_job, "--train-iters", 3, "--eval-interval", 1, "--early-stopping-patience", 5)
    command, figures = (*command, "--save", tmp_path / "run"), scripted({1: 1, 2: 2, 3: 2})
    pretrain(*command, "--keep-best", "--exit-interval", 2, before=figures)
    for flags, cure in (((), "The run began with that"), (("--keep-best",), "Leave one out")):
        assert_refused("pretrain", *command, *flags, "--enable-mg2hf-convert", says=("--keep-best would", cure))
    (tmp_path / "off.yaml").write_text("keep_best: false")
    pretrain(*command, "--config", tmp_path / "off.yaml", before=figures)
    assert iterations_in(tmp_path / "run") == [1, 2, 3]


def test_each_command_takes_the_best(unbroken, chats, tmp_path):
    _, folder, best, last = unbroken
    scoring = ("--load", folder, "--data-path", chats)
    assert evaluate(*scoring, "--ckpt-step", "best") == evaluate(*scoring, "--ckpt-step", best) != evaluate(*scoring)
    by_number = succeed("export", "--load", folder, "--output", tmp_path / "number", "--ckpt-step", best)
    assert "unfinished" not in by_number.stdout

    def program():
        api.export(load=folder, output=tmp_path / "best", ckpt_step="best")
        texts = [api.load(load=folder, ckpt_step=step).score(["w5 w6 w7"]) for step in ("best", best, None)]
        assert texts[0] == texts[1] != texts[2]

    in_a_program(program)
    torch.testing.assert_close(*(families.tensors(tmp_path / name) for name in ("best", "number")), rtol=0, atol=0)
    others = {"export": ("--output", tmp_path / "no"), "evaluate": scoring[2:], "chat": ("--prompt", "w5")}
    for command, flags in others.items():
        assert_refused(command, "--load", folder, *flags, "--ckpt-step", 1, says=f"iterations are: {best}, {last}.")


def test_the_best_on_hosts_apart_with_overlapped_saves(text_job, tmp_path):
    """Only the last stage has the loss. The last step is no multiple of either interval."""
    hosts = [tmp_path / "first", tmp_path / "second"]
    for each in hosts:
        each.mkdir()
    figures = {0: 9, 2: math.nan, 4: 5, 6: 4, 8: 4, 10: math.inf, 12: 4.5, 13: 3}
    command = (*text_job, *PP2, "--train-iters", 13, "--eval-interval", 2, "--eval-at-start", "--keep-best")
    command += ("--save", "out", "--no-shared-storage", "--async-save", "--save-interval", 5, "--keep-last", 1)
    options = {"ranks": 2, "before": all_of(on(*hosts), scripted(figures))}
    pretrain(*command, "--exit-interval", 11, **options)
    assert [iterations_in(each / "out") for each in hosts] == [[6, 11]] * 2
    shutil.rmtree(hosts[0] / "out")
    pretrain(*command, "--exit-interval", 12, **options)
    assert [(iterations_in(each / "out"), best_in(each / "out")) for each in hosts] == [([6, 12], 6)] * 2
    assert pretrain(*command, **options).series("validation_loss") == [3]
    assert [(iterations_in(each / "out"), best_in(each / "out")) for each in hosts] == [([13], 13)] * 2


@pytest.mark.parametrize("dying_in", ["delete", sweep("publish")])
def test_a_kill_while_the_best_changes(text_job, tmp_path, dying_in):
    def die_there(context):
        setattr(SaveFolder, dying_in, lambda *args: os.kill(os.getpid(), signal.SIGKILL))

    command = (*text_job, "--train-iters", 4, "--eval-interval", 1, "--keep-best", "--save", tmp_path)
    figures = scripted({1: 3, 2: 2, 3: 5, 4: 5})
    assert attempt("pretrain", *command, before=all_of(figures, at_step(2, die_there))).status == -signal.SIGKILL
    assert best_in(tmp_path) == {"delete": 2, "publish": 1}[dying_in]
    pretrain(*command, before=figures)
    assert iterations_in(tmp_path) == [2, 4] and best_in(tmp_path) == 2


def test_going_back_and_changing_the_validation(text_job, tmp_path):
    command = (*text_job, "--train-iters", 8, "--eval-interval", 1, "--keep-best", "--save", tmp_path)
    pretrain(*command, "--save-interval", 2, "--exit-interval", 4, before=scripted({1: 3, 2: 4, 3: 1, 4: 5}))
    assert iterations_in(tmp_path) == [2, 3, 4]
    back = ("--load", tmp_path, "--ckpt-step", 2, "--exit-interval", 4)
    run = pretrain(*command, *back, before=scripted({3: 4.5, 4: 6}))
    assert "iteration 1 was the best, but its checkpoint is gone" in run.stdout and best_in(tmp_path) == 2
    run = pretrain(*command, "--eval-samples", 2, "--keep-last", 1, before=scripted({5: 9, 6: 8, 7: 9, 8: 9}))
    assert "--eval-samples has changed" in run.stdout
    assert iterations_in(tmp_path) == [2, 6, 8] and best_in(tmp_path) == 6


def test_an_objective_whose_figure_is_better_when_higher(text_job, tmp_path):
    def reward():
        type(objectives.for_data("text")).higher_is_better = True

    command = (*text_job, "--train-iters", 9, "--eval-interval", 1, "--early-stopping-patience", 2)
    run = pretrain(*command, before=all_of(reward, scripted({1: 1, 2: 2, 3: 2, 4: 0})))
    assert run.metrics[-1] == {"iteration": 4, "best_iteration": 2, "best_validation_loss": 2, "stopped_early": True}


def test_the_ranking_against_a_running_minimum():
    generator = random.Random(0)
    for _ in range(200):
        ranking, least, leader, waited = Ranking(), math.inf, None, 0
        for step in range(1, 12):
            ranking.add(step, value := generator.choice([0, 1, 2, 3, 4, math.nan, math.inf]))
            least, leader, waited = (value, step, 0) if value < least else (least, leader, waited + 1)
            assert (ranking.leader(), ranking.waited()) == (leader, waited)


@pytest.mark.parametrize(
    ("keep_last", "retain", "kept", "only_as_best", "doomed"),
    [
        (None, None, {5}, {3, 5}, [3]),
        (2, None, {2}, {3}, [3, 4]),
        (2, None, {6}, {3, 6}, [2, 3]),
        (1, 4, {3}, {3}, [2, 5]),
        (None, 4, {5}, {3, 5}, [3]),
        (None, 4, {3}, {3}, [5]),
    ],
)
def test_what_a_save_deletes(keep_last, retain, kept, only_as_best, doomed):
    policy = saving.SavePolicy(overlaps=False, keep_last=keep_last, retain_interval=retain)
    assert policy.doomed([2, 3, 4, 5, 6], 5, kept, only_as_best) == doomed


@pytest.mark.parametrize("plans", [False, True])
@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--keep-best --eval-interval 1", "without --save"),
        ("--early-stopping-patience 1", "Add --eval-interval"),
        ("--early-stopping-patience 1 --eval-interval 1 --eval-iters 1", "scores other samples"),
        ("--early-stopping-patience 1 --eval-interval 1 --split 100,0,0", "needs validation data"),
        ("--ckpt-step last", "neither an iteration nor `best`"),
    ],
)
def test_refusals(text_job, plans, flags, says):
    assert_refused(*["plan"] * plans, "pretrain", *text_job[:-2], "--train-iters", 2, *flags.split(), says=says)


def test_ctrl_c_in_a_program_whose_data_loader_has_workers(llama, corpus, tmp_path):
    job = {"hf_model": llama, "data_path": corpus, "train_iters": 9, "seq_length": 32, "split": "80,20,0"}
    job |= {"num_workers": 1, "save": tmp_path, "eval_samples": 4, "global_batch_size": 4}

    def at(step, *actions):
        return [lambda row: all_of(*actions)() if row["iteration"] == step and "loss" in row else None]

    def program():
        in_the_foreground()
        with pytest.raises(KeyboardInterrupt):  # A wrapper's echo is no second press.
            api.pretrain(**job, eval_interval=1, callbacks=at(2, press, press))
        assert iterations_in(tmp_path) == [2]
        with pytest.raises(KeyboardInterrupt):
            api.pretrain(**job, callbacks=at(4, press, lambda: time.sleep(ECHO_SECONDS), press))
        assert iterations_in(tmp_path) == [2] and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        heard = []
        signal.signal(signal.SIGINT, lambda *args: heard.append(iterations_in(tmp_path)))
        assert api.pretrain(**job, callbacks=at(5, press)).metrics[-1]["iteration"] == 5
        assert "validation_loss" in api.pretrain(**job, callbacks=at(9, press)).metrics[-1]
        assert heard == [[2, 5], [2, 5, 9]]

    in_a_program(program)
    with pytest.raises(UserError, match=r"without --keep-best\. The saved iterations are: 2, 5, 9"):
        best_in(tmp_path)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), sweep(signal.SIGTERM, 0)])
def test_a_signal_that_comes_after_a_steps_all_reduce(text_job, tmp_path, number, status):
    """It waits for the next step, or for the step's validation. Quiet steps gather nothing."""

    def late_in(step):
        in_the_foreground()
        real, gather = TrainingMetrics.on_log, dist_signal_handler.all_gather_item

        def on_log(self, context):
            real(self, context)
            if context.train_state.iteration == step and os.environ["RANK"] == "0":
                signal.raise_signal(number)

        def all_gather_item(*args, **kwargs):
            assert get_train_state().iteration in (3, 5, 7)
            return gather(*args, **kwargs)

        TrainingMetrics.on_log, dist_signal_handler.all_gather_item = on_log, all_gather_item

    command = ("pretrain", *text_job, *PP2, "--train-iters", 7, "--eval-interval", 5, "--save", tmp_path)
    for step, saved in ((2, [3]), (5, [3, 5])):
        run = attempt(*command, ranks=2, before=functools.partial(late_in, step))
        assert (run.status, iterations_in(tmp_path)) == (status, saved), run.stderr
    if number == signal.SIGINT:  # The next step is the last, so the run finishes.
        run = attempt(*command, ranks=2, before=functools.partial(late_in, 6))
        assert iterations_in(tmp_path) == [3, 5, 7] and "validation_loss" in run.metrics[-1], run.stderr


def test_a_second_ctrl_c_in_the_save_leaves_the_earlier_checkpoints_whole(text_job, tmp_path):
    def press_now_and_among_the_shards(context):
        from torch.distributed.checkpoint import filesystem

        filesystem._write_item = lambda *args, **kwargs: (time.sleep(ECHO_SECONDS), press(), time.sleep(60))
        press()

    command = (*text_job, *SHARDED, "--train-iters", 4, "--save", tmp_path, "--save-interval", 2, "--keep-last", 1)
    pressing = all_of(in_the_foreground, at_step(3, press_now_and_among_the_shards))
    first = attempt("pretrain", *command, ranks=2, before=pressing)
    assert first.status == 130 and "Traceback" not in first.stderr, first.stderr
    assert iterations_in(tmp_path) == [2]
    assert pretrain(*command).series("iteration")[0] == 3


LAUNCHERS = {
    "alone": ("-m", "mindspeed_llm", "pretrain", "--num-workers", 1),
    "nproc": ("-m", "mindspeed_llm", "pretrain", "--nproc", 2),
    "torchrun": (
        *("-m", "torch.distributed.run", "--nproc-per-node", 2, "--local-addr", "127.0.0.1", "--rdzv-backend", "c10d"),
        *("--rdzv-endpoint", "127.0.0.1:0", "-m", "mindspeed_llm", "pretrain"),
    ),
}


@pytest.mark.parametrize(
    ("launcher", "presses"),
    [("nproc", 1), sweep("alone", 1), sweep("torchrun", 1), *(sweep(each, 2) for each in LAUNCHERS)],
)
def test_ctrl_c_as_a_terminal_delivers_it(text_job, tmp_path, launcher, presses):
    """Where there are two, a step is so long that the first cannot end it."""
    flags = (*text_job, "--train-iters", 1000, "--save", tmp_path / "out", "--json", "--device", "cpu")
    flags += ("--global-batch-size", 800, "--save-interval", 1) if presses == 2 else ()
    command = [sys.executable, *map(str, (*LAUNCHERS[launcher], *flags))]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, text=True, stdout=subprocess.PIPE, stderr=log, preexec_fn=in_the_foreground) as job,
    ):
        rows = [json.loads(job.stdout.readline())]
        everyone = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
        try:
            while presses == 2 and "saved iteration 1" not in (tmp_path / "log").read_text() and job.poll() is None:
                time.sleep(0.05)
            for _ in range(presses):
                os.killpg(job.pid, signal.SIGINT)
                time.sleep(2 * ECHO_SECONDS)
            rows += map(json.loads, job.communicate(timeout=TIMEOUT_SECONDS / 3)[0].splitlines())
            assert not psutil.wait_procs(everyone, timeout=60)[1]
        finally:
            for each in everyone:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
    said = (tmp_path / "log").read_text()
    assert job.returncode == (1 if launcher == "torchrun" else 130), said
    assert said.count("Another Ctrl-C") == 1 and (launcher == "torchrun" or "Traceback" not in said), said
    assert ("same command" in said) == (presses == 1), said
    assert Checkpoint.find("--load", str(tmp_path / "out")).iteration == (rows[-1]["iteration"] if presses == 1 else 1)


def test_on_the_accelerator(accelerator, text_job, tmp_path):
    command = (*text_job, *PP2, "--lr", 0.3, "--train-iters", 9, "--eval-interval", 1, "--early-stopping-patience", 2)
    pressing = """
import signal
from mindspeed_llm.training.interrupts import Interrupts
signal.signal(signal.SIGINT, signal.default_int_handler)
real = Interrupts.on_train_step_start
Interrupts.on_train_step_start = lambda *args: (real(*args), signal.raise_signal(signal.SIGINT))
"""
    own = (*command, "--keep-best", "--save", tmp_path)
    first = accelerator.attempt("pretrain", *own, ranks=2, before=pressing)
    assert first.status == 130 and iterations_in(tmp_path) == [1], first.stderr
    run = joined(first, accelerator.succeed("pretrain", *own, ranks=2))
    losses = run.series("validation_loss")
    assert best_in(tmp_path) == 1 + losses.index(min(losses)) == len(losses) - 2 and len(losses) < 9


class Diary(Callback, Stateful, RecordListener):
    state_name = "diary"

    def __init__(self):
        self.steps, self.own, self.parts, self.has_failed = [], torch.zeros(1), {}, None

    def on_train_step_end(self, context):
        self.own += 1 + int(os.environ["RANK"])

    def take_record(self, record):
        self.steps.append(record["iteration"])

    def close(self, *, has_failed):
        self.has_failed = has_failed

    def state_to_save(self):
        return State({"steps": self.steps}, {os.environ["RANK"]: {"own": self.own}})

    def restore_state(self, stored):
        self.steps = stored.values["steps"]
        self.parts = {name: float(stored.part(name)["own"]) for name in stored.part_names()}


def test_a_callbacks_state_reaches_every_host_and_comes_back(llama, corpus, tmp_path):
    job = {"hf_model": llama, "data_path": corpus, "seq_length": 32, "train_iters": 3, "split": "100,0,0"}
    job |= {"save": "out", "no_shared_storage": True, "async_save": True}

    def program():
        (host := tmp_path / os.environ["RANK"]).mkdir()
        os.chdir(host)
        os.environ["LOCAL_RANK"] = "0"
        api.pretrain(**job, exit_interval=2, callbacks=[first := Diary()])
        api.pretrain(**job, callbacks=[second := Diary()])
        assert (first.has_failed, second.has_failed) == (False, False)
        assert second.steps == ([1, 2, 3] if host.name == "1" else [1, 2])
        assert second.parts == {"0": 2, "1": 4}

    outcome = fork_ranks(program, 2)
    assert outcome.status == 0, outcome.stdout + outcome.stderr
