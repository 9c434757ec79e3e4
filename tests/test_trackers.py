"""Each tracker's real client, offline or on a local store. What it kept is read back, and compared with `--json`."""

import contextlib
import json
import os
import random
import signal
import socket
import struct
import sys
import time

import psutil
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from mindspeed_llm import api
from mindspeed_llm.training.trackers import protocol
from mindspeed_llm.training.trackers.channel import Channel
from mindspeed_llm.training.trackers.redaction import shown, without_secrets
from tests.support.commands import PP2, assert_refused, at_step, attempt, finetune, joined, succeed
from tests.support.forking import fork_ranks

KEY, PASSWORD = "model-written-key-1234", "model-written-password"
PROMPT = "w7 <b>w8</b>"
FIGURES = ("loss", "grad_norm", "lr", "tokens", "tokens_per_s", "peak_memory_mib", "validation_loss")


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """It never answers. Each client's addresses lead to it, and their telemetry and probes of the host are off."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "SWANLAB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        addresses = "WANDB_BASE_URL WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL SWANLAB_API_HOST SWANLAB_WEB_HOST"
        on = "DO_NOT_TRACK MLFLOW_DISABLE_TELEMETRY WANDB_X_DISABLE_STATS WANDB_X_DISABLE_META"
        off = "WANDB_ERROR_REPORTING SWANLAB_PROBE_HARDWARE SWANLAB_PROBE_MONITOR SWANLAB_PROBE_REQUIREMENTS"
        values = {addresses: address, on: "true", off: "false", "WANDB_MODE SWANLAB_MODE": "offline"}
        values |= {"HOME XDG_CONFIG_HOME XDG_DATA_HOME": str(tmp_path / "home"), "no_proxy": "127.0.0.1"}
        for names, value in values.items():
            for name in names.split():
                monkeypatch.setenv(name, value)
        (tmp_path / "home").mkdir()
        monkeypatch.chdir(tmp_path / "home")
        listener.setblocking(False)
        yield listener


@pytest.fixture
def job(chat_llama, chats):
    return "--hf-model", chat_llama, "--data-path", chats, "--seq-length", 128, "--global-batch-size", 2


def wandb_records(path):
    """A LevelDB log: blocks of 32 KiB, in which each piece of a record has a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, record = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, place)
        record += content[place + 7 : place + 7 + length]
        place += 7 + length
        place += -place % 32768 if -place % 32768 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def read_wandb(folder):
    """Each of these gives the runs' ids, the figures by name and iteration, the texts, and the settings."""
    ids, figures, settings = set(), {}, {}
    for record in (each for path in sorted(folder.glob("wandb/offline-*/*.wandb")) for each in wandb_records(path)):
        if record.HasField("run"):
            ids.add((record.run.project, record.run.run_id))
            settings |= {item.key: json.loads(item.value_json) for item in record.run.config.update}
        row = {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        figures |= {(key, row["iteration"]): value for key, value in row.items()}
    texts = [path.read_text().replace("&lt;", "<").replace("&gt;", ">") for path in folder.glob("wandb/*/**/*.html")]
    return ids, figures, texts, settings


def read_swanlab(folder):
    import yaml
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    ids, figures, settings = set(), {}, {}
    for path in sorted(folder.glob("swanlog/*/*.swanlab")):
        reader = DataStoreReader()
        reader.open(path)
        for record in map(Record.FromString, reader):
            ids |= {(record.start.project, record.start.id)} if record.HasField("start") else set()
            figures[record.scalar.key, record.scalar.step] = record.scalar.value.number
        stored = yaml.safe_load(next(path.parent.rglob("config.yaml")).read_text())
        settings |= {name: each["value"] for name, each in stored.items()}
    return ids, figures, [path.read_text() for path in folder.glob("swanlog/*/media/text/*")], settings


def read_mlflow(folder):
    from mlflow import MlflowClient

    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    client = MlflowClient((folder / "mlruns").as_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("tuning").experiment_id])
    assert (run.info.status, run.info.run_name) == ("FINISHED", "out")
    history = (each for key in run.data.metrics for each in client.get_metric_history(run.info.run_id, key))
    texts = [path.read_text() for path in folder.glob("mlruns/*/*/artifacts/sample/1/*")]
    return {run.info.run_id}, {(each.key, each.step): each.value for each in history}, texts, run.data.params


def read_tensorboard(folder):
    (run,) = folder.glob("tensorboard/*")
    events = EventAccumulator(str(run), tensor_size_guidance={"scalars": 0, "text": 0}).Reload()
    values = {
        (tag, each.step): make_ndarray(each.tensor_proto).item()
        for tag in events.Tags()["tensors"]
        for each in events.Tensors(tag)
    }
    texts = [value.decode().replace("\n    ", "\n") for (tag, _), value in values.items() if tag == "sample/1"]
    return {run.name}, values, texts, json.loads(values["settings", 0])


READERS = {"wandb": read_wandb, "swanlab": read_swanlab, "mlflow": read_mlflow, "tensorboard": read_tensorboard}


def in_a_child(check):
    """The clients' imports start threads, and this process must stay fit to fork."""
    outcome = fork_ranks(check, 1)
    assert outcome.status == 0, outcome.stdout + outcome.stderr


def assert_has_figures(figures, rows):
    expected = {(key, row["iteration"]): row[key] for row in rows for key in FIGURES if key in row}
    assert {key: figures.get(key) for key in expected} == pytest.approx(expected, rel=1e-6)


def test_each_gets_what_json_prints_in_one_run_across_a_resume(job, server, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    folder = tmp_path / "out"
    job += ("--save", folder, "--train-iters", 4, "--lr", 1e-3, "--split", "80,20,0", "--eval-interval", 2)
    job += ("--sample-prompt", PROMPT, "--sample-tokens", 3, "--report-to", *READERS, "--tracker-project", "tuning")
    job += ("--app-tag-run-name", f"https://me:{PASSWORD}@host/{KEY}")
    first = finetune(*job, "--exit-interval", 2, *PP2, "--json", ranks=2)
    run = joined(first, second := finetune(*job))
    assert [json.loads(line) for line in first.stdout.splitlines()] == first.metrics
    assert "incomplete" not in first.stderr + second.stderr
    assert [first.stderr.count(f"{name}: logging to") for name in READERS] == [1] * 4
    assert run.series("loss")[3]

    def check():
        for name, read in READERS.items():
            ids, figures, texts, settings = read(folder)
            assert len(ids) == 1, name
            assert_has_figures(figures, run.metrics)
            assert len(run.series("text")) == 2
            for answer in run.series("text"):
                assert any(f"{PROMPT}\n{answer}" in text for text in texts), (name, texts)
            assert (float(settings["lr"]), int(settings["seq_length"])) == (1e-3, 128), name
            assert settings["app_tag_run_name"] == "https://[hidden]@host/[hidden]", name

    in_a_child(check)
    kept = (path for name in ("wandb", "swanlog", "mlruns", "tensorboard") for path in (folder / name).rglob("*"))
    assert not [path for path in kept if path.is_file() and PASSWORD.encode() in path.read_bytes()]
    with pytest.raises(BlockingIOError):  # Nothing tried to go online.
        server.accept()


@pytest.mark.parametrize("has_tensorboard", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_megatrons_wandb_flags_need_no_other(job, tmp_path, has_tensorboard):
    flags = ("--wandb-project", "theirs", "--wandb-exp-name", "a/b", "--train-iters", 2)
    run = finetune(*job, *flags, *(("--tensorboard-dir", tmp_path / "board") if has_tensorboard else ()))

    def check():
        ids, figures, _, _ = read_wandb(tmp_path / "home")
        assert ids == {("theirs", "a-b")}
        assert_has_figures(figures, run.metrics)
        assert figures.get(("lm loss", 2)) == (run.series("loss")[1] if has_tensorboard else None)

    in_a_child(check)


def test_a_silent_server_a_dead_client_and_a_bad_folder_leave_the_run_alone(job, server, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{PASSWORD}@127.0.0.1:{server.getsockname()[1]}")
    monkeypatch.setattr(protocol, "GRACE_SECONDS", 1)
    (tmp_path / "tensorboard").touch()  # In the way of a folder.

    channels, connections, start = [], [], Channel.__init__
    monkeypatch.setattr(Channel, "__init__", lambda self, run: (start(self, run), channels.append(self))[0])

    def upset(context):
        swanlab, mlflow, tensorboard = (channel._process for channel in channels)
        (tmp_path / "pid").write_text(str(mlflow.pid))
        swanlab.kill()
        server.settimeout(120)
        connections.append(server.accept())  # MLflow now waits for an answer.
        tensorboard.wait()

    flags = ("--train-iters", 3, "--report-to", "swanlab", "mlflow", "tensorboard", "--tracker-dir", tmp_path)
    run = finetune(*job, *flags, before=at_step(1, upset))
    assert len(run.series("loss")) == 3
    for words in ("swanlab has stopped", "mlflow did not finish", "tensorboard could not start"):
        assert run.stderr.count(f"warning: {words}") == 1, run.stderr
    assert "Traceback" not in run.stderr
    assert PASSWORD not in run.stderr
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_sending_never_waits_and_keeps_little(tmp_path, capfd):
    settings = {"tracker": "tensorboard", "id": "a", "project": "p", "name": "n", "first_iteration": 0, "settings": {}}
    channel = Channel(protocol.Run(folder=str(tmp_path), **settings))
    channel._process.send_signal(signal.SIGSTOP)
    for _ in range(40):
        channel.send({"iteration": 1, "seconds": 0, "texts": {"sample/1": "w" * 2**20}})
    assert len(channel._unsent) < 18 * 2**20
    channel.end(time.monotonic())
    assert capfd.readouterr().err.count("warning: tensorboard has fallen too far behind") == 1


@pytest.mark.sweep
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_job_that_fails_is_marked_so(job, tmp_path, is_killed):
    def fail(context):
        (tmp_path / "pid").write_text(str(psutil.Process().children()[0].pid))
        if is_killed:
            os.kill(os.getpid(), signal.SIGKILL)
        raise RuntimeError("the device is gone")

    flags = ("--train-iters", 3, "--report-to", "mlflow", "--tracker-dir", tmp_path)
    assert attempt("finetune", *job, *flags, before=at_step(2, fail)).status
    with contextlib.suppress(psutil.NoSuchProcess):
        worker = psutil.Process(int((tmp_path / "pid").read_text()))
        while worker.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.1)
    (run,) = tmp_path.glob("mlruns/*/*/metrics")
    assert "status: 4" in run.with_name("meta.yaml").read_text()  # FAILED
    assert len((run / "loss").read_text().splitlines()) == 1


def test_from_python_each_job_has_its_own_run(chat_llama, chats, tmp_path):
    def program():
        settings = {"hf_model": chat_llama, "data_path": chats, "seq_length": 128, "train_iters": 1}
        for folder in (tmp_path / "first", tmp_path / "second"):
            result = api.finetune(**settings, report_to=["tensorboard"], tracker_dir=folder)
            assert_has_figures(read_tensorboard(folder)[1], result.metrics)

    in_a_child(program)


def test_evaluate_reports_too(chat_llama, chats, tmp_path):
    flags = ("--hf-model", chat_llama, "--data-path", chats, "--report-to", "tensorboard", "--tracker-dir", tmp_path)
    printed = json.loads(succeed("evaluate", *flags, "--json").stdout)
    assert read_tensorboard(tmp_path)[1]["loss", 0] == pytest.approx(printed["loss"])


def test_on_the_accelerator(accelerator, job, tmp_path):
    run = accelerator.succeed("finetune", *job, "--train-iters", 1, "--report-to", "tensorboard", "--save", tmp_path)
    assert_has_figures(read_tensorboard(tmp_path)[1], run.metrics)


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--report-to mlflow", ("--report-to mlflow", "pip install mlflow-skinny")),
        ("--wandb-project p", ("--wandb-project", "pip install wandb")),
        ("--report-to none swanlab", "contradicts"),
        ("--report-to comet", "swanlab"),
    ],
)
def test_refusals(job, flags, says):
    def remove():
        sys.modules.update(mlflow=None, wandb=None)

    assert_refused("plan", "finetune", *job, *flags.split(), says=says, before=remove)


@pytest.mark.parametrize("form", ["s3://me:{}@bucket/a", "https://host/a?sig={}", "api_key={}", "{{'password': '{}'}}"])
def test_secrets_are_hidden(form):
    generator = random.Random(0)
    for _ in range(50):
        secret = "".join(generator.choices("abcXYZ019-_.~%!@+=", k=generator.randint(8, 40)))
        assert secret[-8:] not in without_secrets(f"failed at {form.format(secret)} today")
        assert shown("hf_hub_token", secret) == "[hidden]"


def test_other_settings_stay():
    for name, value in {"add_tokens": ["<a>"], "json_keys": ["text"], "tokenizer_model": "a/b@c", "lr": 0.1}.items():
        assert shown(name, value) == value


def test_the_trackers_files_are_not_read_as_data(chat_llama, chats, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    for folder in (tmp_path, logs):
        (folder / chats.name).write_bytes(chats.read_bytes())
    flags = ("--data-path", tmp_path, "--train-iters", 1, "--report-to", "tensorboard", "--tracker-dir", logs)
    assert ": 23 samples read" in finetune("--hf-model", chat_llama, *flags).stdout
