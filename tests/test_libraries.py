"""Libraries that happen to be installed change nothing, unless a job asks for them."""

import contextlib
import io
import json
import os
import re
import subprocess
import sys

import pytest
import torch

from mindspeed_llm import device, libraries, quiet
from mindspeed_llm.compat.libraries import choose
from mindspeed_llm.diagnostics import installation
from mindspeed_llm.job.entries import gather
from tests.support import families, fused_adam, stand_ins, tiny
from tests.support.accelerator import ROOT, Accelerator
from tests.support.commands import (
    CP2,
    PLAIN_SGD,
    SGD_RATE,
    SHARDED,
    SHORT_RUN,
    assert_same_run,
    joined,
    long,
    pretrain,
    saved_tensors,
    succeed,
)
from tests.support.forking import TIMEOUT_SECONDS, fork_ranks
from tests.test_families import STEP, batch  # noqa: F401

ENGINE = ("--transformer-impl", "transformer_engine")
AS_A_GPU = "from mindspeed_llm import device; device.current().runs_cuda_extensions = True\n"


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    folder = stand_ins.install(tmp_path_factory.mktemp("container"))
    return {"MINDSPEED_LLM_DEVICE": "cpu", "PYTHONPATH": os.pathsep.join(map(str, (ROOT, folder)))}


@pytest.fixture(scope="module")
def beside(container):
    """Forks ranks from a process in which the libraries are imported, as another package might have done."""
    with contextlib.closing(Accelerator(**container)) as server:
        first = f"{AS_A_GPU}import {', '.join(libraries.ALL)}"
        yield lambda *words, **options: server.succeed(*words, before=first, **options)


@pytest.fixture
def python(container):
    def run(*words):
        options = {"capture_output": True, "text": True, "timeout": TIMEOUT_SECONDS}
        return subprocess.run([sys.executable, *map(str, words)], cwd=ROOT, env=os.environ | container, **options)

    return run


@pytest.fixture(scope="module")
def job(family_model, corpus):
    model = families.flags(family_model("deepseek_v3"))
    return (*model, "--data-path", corpus, *STEP, "--train-iters", 2, "--lr", 1e-3)


@pytest.mark.parametrize("name", [each if each in ("gpt2", "deepseek_v3") else long(each) for each in families.CONFIGS])
def test_each_family_equals_transformers(beside, family_model, batch, corpus, tmp_path, name):  # noqa: F811
    folder = family_model(name)
    run = beside(
        "pretrain", *families.flags(folder), "--data-path", corpus, *STEP, *PLAIN_SGD, "--save", tmp_path / "a"
    )
    beside("export", "--load", tmp_path / "a", "--output", tmp_path / "model")
    loss, expected = families.loss_and_gradients(folder, lambda model: families.text_loss(model, batch))
    assert run.series("loss") == pytest.approx([loss], rel=0, abs=1e-5)
    before, after = families.tensors(folder), families.tensors(tmp_path / "model")
    families.assert_close_by_norm({name: (before[name] - after[name]) / SGD_RATE for name in after}, expected)


def test_generating_prints_the_same(beside, family_model):
    command = ("generate", *families.flags(family_model("deepseek_v3")), "--prompt", tiny.texts(1)[0])
    assert beside(*command, "--max-new-tokens", 5).stdout == succeed(*command, "--max-new-tokens", 5).stdout


@pytest.mark.long
@pytest.mark.parametrize(("name", "flags"), [("deepseek_v3", CP2), ("mistral", ("--use-torch-fsdp2",))])
def test_fine_tuning_on_two_ranks_is_the_same(beside, family_model, chats, name, flags):
    command = ("finetune", *families.flags(family_model(name)), "--data-path", chats, "--train-iters", 2, *flags)
    assert_same_run(beside(*command, ranks=2), succeed(*command, ranks=2), tolerance=0)


def test_a_launch_script_writes_the_same_checkpoint(python, job, tmp_path):
    """From a new process, and with a file whose wish for TransformerEngine the command line overrides."""
    (tmp_path / "job.yaml").write_text("transformer_impl: transformer_engine\n")
    flags = (*job, "--config", tmp_path / "job.yaml", "--transformer-impl", "local", "--save", tmp_path / "out")
    result = python("pretrain_gpt.py", *flags)
    assert result.returncode == 0, result.stderr
    (tmp_path / "out").rename(tmp_path / "beside")
    alone = pretrain(*flags)
    torch.testing.assert_close(saved_tensors(tmp_path / "beside"), saved_tensors(tmp_path / "out"), rtol=0, atol=0)
    assert len(result.stdout.splitlines()) == len(alone.stdout.splitlines())
    first, second = (next(tmp_path.glob(f"{each}/iter_*/run_config.yaml")).read_text() for each in ("beside", "out"))
    assert re.sub(r" run: \w{32}", "", first) == re.sub(r" run: \w{32}", "", second)  # Each run has an id.


TRAIN = "import json, sys; print(json.dumps(api.pretrain(*sys.argv[1:]).metrics))"
CALLBACK = "from megatron.training.callbacks import Callback\n"


@pytest.mark.long
def test_the_api_gives_the_same_and_leaves_the_libraries_to_the_program(python, job):
    program = f"import transformer_engine\nfrom mindspeed_llm import api\n{CALLBACK}import apex.optimizers\n{TRAIN}"
    result = python("-c", program, *job)
    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout.splitlines()[-1])
    assert [row["loss"] for row in rows if "loss" in row] == pretrain(*job).series("loss")


@pytest.mark.long
def test_a_program_of_ones_own_keeps_transformer_engine_and_the_api_then_refuses(python, job):
    program = f"""
import sys
sys.modules["nvidia_resiliency_ext"] = None  # Megatron would call it as it loads.
import mindspeed_llm, megatron.training, transformer_engine.pytorch as te
from megatron.core.extensions.transformer_engine import TELinear
assert issubclass(TELinear, te.Linear)
from mindspeed_llm import api
{TRAIN}"""
    last = python("-c", program, *job).stderr.splitlines()[-1]
    assert "UserError: Megatron is loaded with transformer_engine" in last


@pytest.mark.long
def test_a_job_that_asks_for_transformer_engine_gets_it_or_hears_why_not(python, llama, corpus):
    flags = ("--hf-model", llama, "--data-path", corpus, *STEP, "--lr", 1e-3, *ENGINE)
    command = python("-c", f"{AS_A_GPU}from mindspeed_llm.cli.main import main; main()", "pretrain", *flags)
    assert f"{stand_ins.USED}: transformer_engine." in command.stderr
    assert (
        "comes too late" in python("-c", f"{AS_A_GPU}from mindspeed_llm import api\n{CALLBACK}{TRAIN}", *flags).stderr
    )


@pytest.mark.parametrize(
    ("words", "has_gpu", "visible"),
    [
        ((), True, ()),
        (ENGINE, True, (*libraries.KERNELS, *libraries.IMPORTED)),
        (ENGINE, False, ()),
        ((*ENGINE, "--use-fused-rmsnorm"), True, ()),
        ((*ENGINE, "--tokenizer-type", "PretrainedFromHF"), True, ()),
        (("--spec", "my.layers", "spec"), True, (*libraries.KERNELS, *libraries.IMPORTED)),
        (("--spec", "mindspeed_llm.tasks.models.spec.qwen3_spec", "layer_spec"), True, ()),
        (("--wandb-project=x", "--enable-ft-package"), False, ("nvidia_resiliency_ext",)),
        (("--transformer-impl",), True, ()),
    ],
)
def test_which_libraries_a_job_gets(container, words, has_gpu, visible):
    def check():
        sys.path += container["PYTHONPATH"].split(os.pathsep)
        del sys.modules["megatron.core.utils"]  # As before Megatron's import.
        device.current().runs_cuda_extensions = has_gpu
        choose("pretrain", gather(words))
        for name in libraries.ALL:
            exec(f"import {name}", {"__name__": "a_program"})
            with contextlib.nullcontext() if name in visible else pytest.raises(ModuleNotFoundError):
                exec(f"import {name}", {"__name__": "megatron.core"})

    outcome = fork_ranks(check, 1)
    assert outcome.status == 0, outcome.stderr


@pytest.mark.parametrize("kind", ["activations", "dgrads"])
def test_dumps_need_no_transformer_engine(llama, corpus, tmp_path, kind):
    run = ("--hf-model", llama, "--data-path", corpus, *SHORT_RUN, "--train-iters", 2)
    assert_same_run(pretrain(*run, "--save", tmp_path, f"--save-{kind}-interval", 1), pretrain(*run))
    assert list(tmp_path.glob(f"{kind}/*/*"))


def test_doctor_lists_them(container, monkeypatch):
    monkeypatch.syspath_prepend(container["PYTHONPATH"].split(os.pathsep)[1])
    assert installation.other_libraries().keys() >= {"transformer_engine", "apex", "amp_C", "wandb"}


class Tee:
    def __init__(self, stream):
        self.stream = stream

    def write(self, text):
        return self.stream.write(text)


@pytest.mark.parametrize("wrap", [lambda: exec(stand_ins.WANDB, {}), lambda: setattr(sys, "stdout", Tee(sys.stdout))])
def test_a_library_that_wraps_the_output_lets_nothing_more_through(wrap):
    def callback():
        print("the program's")

    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(io.StringIO()):  # noqa: SIM117
        with quiet.prints_held_back(enabled=True):
            wrap()
            exec("print('noise'); callback(); print('WARNING')", {"__name__": "megatron.x", "callback": callback})
    assert output.getvalue() == "the program's\nWARNING\n"


OTHER_RATE = ("--lr", 2e-3, "--override-opt-param-scheduler")


@pytest.mark.parametrize(
    ("is_saved_fused", "ranks", "flags", "then"),
    [
        (True, 1, (), ()),
        long(False, 1, (), OTHER_RATE),
        long(True, 1, (), OTHER_RATE),
        long(False, 1, (), ()),
        long(True, 2, (), ("--use-torch-fsdp2",)),
        *(long(each, 2, SHARDED, ()) for each in (True, False)),
        *(long(each, 1, ("--ckpt-format", "torch"), ()) for each in (True, False)),
        long(True, 2, ("--ckpt-format", "torch", *SHARDED), ()),
    ],
)
def test_a_checkpoint_moves_between_torchs_adam_and_the_fused_one(
    llama, corpus, tmp_path, is_saved_fused, ranks, flags, then
):
    def run(name, first, second):
        command = ("--hf-model", llama, "--data-path", corpus, *STEP, "--train-iters", 4, "--lr", 1e-3, *flags)
        command += ("--save", tmp_path / name)
        start = pretrain(*command, "--exit-interval", 2, ranks=ranks, before=first)
        return joined(start, pretrain(*command, *then, ranks=ranks, before=second))

    orders = (fused_adam.use, None) if is_saved_fused else (None, fused_adam.use)
    assert_same_run(run("moved", *orders), run("plain", None, None))
