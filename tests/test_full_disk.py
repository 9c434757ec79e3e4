"""A full disk: outputs are whole or absent, and logs never stop a run.

A limit on the size of files gives EFBIG, and /dev/full gives ENOSPC.
"""

import errno
import json
import os
import resource
import sys
from pathlib import Path

import modelscope_hub._download
import pytest
import torch
from tensorboard.compat.tensorflow_stub.io import gfile

from mindspeed_llm import staging
from mindspeed_llm.errors import UserError
from mindspeed_llm.hf import writing
from mindspeed_llm.training.metrics import append_metrics
from tests.support.commands import (
    EXPERTS,
    SCRATCH_MODEL,
    SHORT_RUN,
    assert_refused,
    at_step,
    attempt,
    long,
    pretrain,
    succeed,
)
from tests.support.forking import fork_ranks

FULL = ("cannot be written (File too large)", "Make room")


def room_for(size):
    def limit(*_):
        sys.dont_write_bytecode = True  # Python would keep a truncated .pyc, and fail on it ever after.
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    return limit


def full_stream(number):
    return lambda: os.dup2(os.open("/dev/full", os.O_WRONLY), number)


def over_quota(*_, **__):
    raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))


def assert_went_on(run, *logs):
    assert run.status == 0, run.stderr
    assert "Traceback" not in run.stderr
    warnings = [line for line in run.stderr.splitlines() if "cannot be written" in line]
    assert len(warnings) == len(logs), run.stderr
    assert all(any(line.startswith(f"warning: {log}") for line in warnings) for log in logs), run.stderr


@pytest.fixture(scope="module")
def job(llama, corpus):
    return ("--hf-model", llama, "--data-path", corpus, *SHORT_RUN, "--train-iters", 3, "--log-interval", 1)


@pytest.fixture(scope="module")
def saved(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    pretrain(*job, "--save", folder / "run", "--metrics-file", folder / "metrics.jsonl")
    return folder


@pytest.mark.parametrize("case", ["export", "to-mg", "to-hf", "mg-to-mg", "preprocess", "mindspeed-files", "report"])
def test_an_output_is_whole_or_absent(saved, llama, corpus, tmp_path, case):
    output, from_mg = tmp_path / "out", ("convert", "--load-model-type", "mg", "--load-dir", saved / "run")
    tokenising = ("preprocess", "--hf-model", llama, "--data-path", corpus)
    *command, flag = {
        "export": ("export", "--load", saved / "run", "--output"),
        "to-mg": ("convert", "--load-model-type", "hf", "--load-dir", llama, "--save-dir"),
        "to-hf": (*from_mg, "--save-model-type", "hf", "--save-dir"),
        "mg-to-mg": (*from_mg, "--save-model-type", "mg", "--save-dir"),
        "preprocess": (*tokenising, "--output-prefix"),
        "mindspeed-files": (*tokenising, "--tokenizer-type", "PretrainedFromHF", "--output-prefix"),
        "report": ("report", saved / "metrics.jsonl", "--output"),
    }[case]
    if flag == "--output-prefix":  # So that the tokens are cached.
        succeed(*command, flag, saved / case)
    named = f"{flag}: {tmp_path} cannot" if flag == "--output-prefix" else f"{flag} {output} cannot"
    assert_refused(*command, flag, output, before=room_for(1500), says=(named, *FULL))
    assert list(tmp_path.iterdir()) == []


def test_a_full_token_cache_keeps_nothing(llama, corpus, tmp_path):
    flags = ("--hf-model", llama, "--data-path", corpus, "--data-cache-path", tmp_path)
    assert_refused("preprocess", *flags, before=room_for(1500), says=("File too large", "--data-cache-path"))
    assert [path for path in tmp_path.iterdir() if path.suffix != ".lock"] == []


@pytest.mark.parametrize("failing", ["fsync", "rename"])
def test_a_quota_that_shows_late_leaves_nothing(tmp_path, monkeypatch, failing):
    def rename_only_the_first(source, target, real=os.rename):
        (real if Path(source).name == "a" else over_quota)(source, target)

    (output := tmp_path / "out").mkdir()
    monkeypatch.setattr(os, failing, over_quota if failing == "fsync" else rename_only_the_first)
    monkeypatch.setattr("shutil.copyfile", over_quota)
    with pytest.raises(UserError, match="quota exceeded"), staging.whole_or_nothing("--output", str(output)) as folder:
        for name in "ab":
            (folder / name).write_text(name)
    assert list(tmp_path.rglob("*")) == [output]


@pytest.mark.parametrize(("scheme", "variable"), [("", "HF_HUB_CACHE"), ("modelscope://", "MODELSCOPE_CACHE")])
def test_a_download_that_does_not_fit(hub, llama, tmp_path, scheme, variable):
    def little_room():
        hub.use(tmp_path / "cache")
        modelscope_hub._download.DOWNLOAD_RETRY_TIMES = 0
        room_for(100_000)()

    hub.publish("owner/model", llama)
    command = ("generate", "--hf-model", f"{scheme}owner/model", "--prompt", "w1", "--max-new-tokens", 1)
    assert_refused(*command, before=little_room, says=(*FULL, variable))
    assert [path for path in (tmp_path / "cache").rglob("*") if path.suffix in (".incomplete", ".safetensors")] == []
    succeed(*command, before=lambda: hub.use(tmp_path / "cache"))


@pytest.mark.long
def test_an_export_after_training_that_does_not_fit(job, tmp_path):
    def fill_the_disk():
        writing.write_tensors = over_quota

    flags = ("--save", tmp_path / "run", "--enable-mg2hf-convert", "--hf-save-dir", tmp_path / "hf")
    run = attempt("pretrain", *job, *flags, before=fill_the_disk)
    assert run.status == 2
    assert (run.stdout + run.stderr).count("quota exceeded") == 1
    assert f"error: iteration 3 is saved in {tmp_path / 'run'}, but was not exported" in run.stderr
    assert list((tmp_path / "hf").iterdir()) == []
    succeed("export", "--load", tmp_path / "run", "--output", tmp_path / "later")


@pytest.mark.parametrize(("from_the_start", "ranks"), [(False, 1), long(True, 1), long(True, 2)])
def test_logs_that_cannot_be_written_leave_the_run_alone(job, tmp_path, from_the_start, ranks):
    def fill(*_):
        gfile.LocalFileSystem._write = over_quota

    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "progress.txt").symlink_to(tmp_path / "no" / "folder")
    logs = ("--tensorboard-dir", tmp_path / "board", "--tensorboard-queue-size", 1, "--metrics-file", "/dev/full")
    saving = ("--log-progress", "--save", tmp_path / "run", "--save-interval", 2)
    before = fill if from_the_start else at_step(2, fill)
    run = attempt("pretrain", *job, *logs, *saving, before=before, ranks=ranks)
    assert_went_on(run, "--tensorboard-dir", "--metrics-file", "--log-progress")
    assert (tmp_path / "run" / "iter_0000003").is_dir()


@pytest.mark.parametrize(("number", "flags"), [(1, ()), long(1, ("--json",)), long(2, ("--json",))])
def test_a_full_standard_stream_leaves_the_run_alone(job, saved, number, flags):
    run = attempt("pretrain", *job, *flags, before=full_stream(number))
    assert_went_on(run, *["standard output"] * (number == 1))
    expected = [json.loads(line) for line in (saved / "metrics.jsonl").read_text().splitlines()]
    assert run.series("loss") == [row["loss"] for row in expected if "loss" in row]


def test_a_result_that_cannot_be_printed_is_an_error(llama, corpus):
    flags = ("--hf-model", llama, "--data-path", corpus)
    assert_refused("evaluate", *flags, before=full_stream(1), says="No space left on device")


def test_half_a_line_of_metrics_is_taken_back(tmp_path):
    def write():
        for iteration, room in ((1, 2000), (2, 1500), (3, 1500), (4, 10_000)):
            room_for(room)()
            append_metrics(str(tmp_path / "metrics"), {"iteration": iteration, "text": "w" * 1000})

    assert_went_on(fork_ranks(write, 1), "--metrics-file")
    assert [json.loads(line)["iteration"] for line in (tmp_path / "metrics").read_text().splitlines()] == [1, 4]


@pytest.mark.long
def test_traces_and_dumps_leave_the_run_alone(llama, corpus, tmp_path):
    def fill():
        torch.profiler.profile.export_chrome_trace = over_quota
        at_step(1, lambda _: (tmp_path / "routes" / "router_trace_rank0.jsonl").unlink())()
        at_step(1, lambda _: (tmp_path / "routes" / "router_trace_rank0.jsonl").symlink_to("/dev/full"))()

    (tmp_path / "run").mkdir()
    for name in ("wgrads", "configs"):
        (tmp_path / "run" / name).touch()  # In the way of a folder.
    logs = {
        "--profile": ("--profile", "--profile-step-start", 1, "--profile-step-end", 2),
        "--config-logger-dir": ("--config-logger-dir", tmp_path / "run" / "configs" / "inside"),
        "a dump of tensors": ("--save-wgrads-interval", 1),
        "--moe-routing-trace-path": ("--moe-routing-trace-path", tmp_path / "routes"),
    }
    model = (*SCRATCH_MODEL, *EXPERTS, "--disable-bias-linear", "--tokenizer-model", llama, "--data-path", corpus)
    flags = (
        *model,
        *SHORT_RUN,
        "--train-iters",
        3,
        "--save",
        tmp_path / "run",
        "--tensorboard-dir",
        tmp_path / "board",
    )
    assert_went_on(attempt("pretrain", *flags, *(word for each in logs.values() for word in each), before=fill), *logs)
