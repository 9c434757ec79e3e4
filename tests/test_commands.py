"""What a user sees: output, refusals, and the real launchers."""

import json
import os
import pty
import re
import subprocess
import sys
import termios
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mindspeed_llm import console, device
from tests.support.commands import PP2, SCRATCH_MODEL, SHORT_RUN, SP, TP2, VIRTUAL, assert_refused, pretrain
from tests.support.forking import TIMEOUT_SECONDS

ROOT = Path(__file__).parent.parent


@pytest.fixture
def flags(llama, corpus):
    return ("--hf-model", llama, "--data-path", corpus, "--train-iters", 3)


def test_three_flags_are_enough_and_the_log_is_calm(flags, tmp_path):
    run = pretrain(*flags, "--tensorboard-dir", tmp_path)
    assert run.stderr == ""
    (warning,) = re.findall("warning: .*\n", run.stdout)
    assert "validation scores only 1 sequence" in warning
    assert len(run.stdout.replace(warning, "").splitlines()) < 15
    logged = re.findall(r"iteration +\d/ +3 \|.*elapsed time per iteration.*lm loss: (\S+) .*grad norm", run.stdout)
    assert list(map(float, logged)) == pytest.approx(run.series("loss"))
    *steps, validation = run.metrics
    assert list(steps[0]) == ["iteration", "loss", "grad_norm", "lr", "tokens", "tokens_per_s", "peak_memory_mib"]
    assert run.series("lr") == pytest.approx([5e-5, 5e-5 * 2 / 3, 5e-5 / 3])
    assert run.series("tokens") == [128] * 3
    assert list(validation) == ["iteration", "validation_loss"]
    board = EventAccumulator(str(tmp_path)).Reload()
    assert [event.value for event in board.Scalars("lm loss")] == pytest.approx(run.series("loss"))
    assert board.Scalars("lm loss validation")[-1].value == pytest.approx(validation["validation_loss"])


def test_verbose_shows_megatrons_arguments_and_json_shows_only_json(flags):
    run = pretrain(*flags, "--verbose", "--json", "--log-interval", 3, ranks=2)
    assert "end of arguments" in run.stderr
    assert [json.loads(line) for line in run.stdout.splitlines()] == run.metrics
    assert run.series("iteration") == [1, 3, 3]


@pytest.mark.parametrize("fast", [True, False])
def test_the_fast_path_is_what_runs(flags, tmp_path, fast):
    def spy():
        real_step = torch.optim.AdamW.step

        def note(name):
            with (tmp_path / "seen").open("a") as file:
                print(name, file=file)

        def step(self):
            note(f"fused={bool(self.param_groups[0]['fused'])}")
            return real_step(self)

        torch.optim.AdamW.step = step
        device.current().adamw = lambda *args: note("one-pass")
        torch.nn.modules.module.register_module_forward_hook(lambda module, *_: note(type(module).__name__))

    pretrain(*flags, *(() if fast else ("--no-fast-path",)), before=spy)
    seen = set((tmp_path / "seen").read_text().split())
    ours = {
        "one-pass",
        "FusedResidualLayer",
        "FusedSelfAttention",
        "FlashAttention",
        "SwiGLUMLP",
        "FastColumnParallelLinear",
        "FastRowParallelLinear",
    }
    theirs = {"fused=False", "DotProductAttention", "MLP", "ColumnParallelLinear", "RowParallelLinear"}
    assert seen & (ours | theirs) == (ours if fast else theirs)


@pytest.mark.parametrize(
    ("extra", "ranks", "says"),
    [
        (("--data-path", "nowhere.txt"), 2, "there is no file nowhere.txt"),
        (("--data-path", ROOT / "examples" / "recipes"), 1, "holds no JSON"),
        (("--hf-model", "./nowhere"), 1, "no such folder"),
        (("--load", "nowhere"), 1, "there is no checkpoint"),
        (TP2, 1, "Use --nproc 2"),
        (("--tensor-model-parallel-size", 4), 4, "does not divide the 2 query groups. Use one of [1, 2]"),
        ((*PP2, "--num-virtual-stages-per-pipeline-rank", 3), 2, "4 layers cannot fill 6 stages"),
        ((*TP2, *SP, "--seq-length", 31), 2, "--seq-length"),
        (("--global-batch-size", 3), 2, "--global-batch-size 3"),
        ((*PP2, *VIRTUAL, "--global-batch-size", 3), 2, "virtual stages"),
        (("--micro-batch-size", 0), 1, "--micro-batch-size 0"),
        (("--hidden-size", 32), 1, "--hidden-size 32 contradicts"),
        (("--qk-layernorm",), 1, "--qk-layernorm would change the model"),
        (("--seq-lenght", 8), 1, "Did you mean --seq-length?"),
        (("--lr", "fast"), 1, "--lr"),
        (("--split", "a,b"), 1, "--split a,b"),
        (("--embedding-multiplier-scale", "nan"), 1, "--embedding-multiplier-scale"),
        (("--fp8-format", "hybrid"), 1, "covers LinearNoTP layers only"),
        (("--defer-embedding-wgrad-compute",), 1, "--defer-embedding-wgrad-compute"),
        (("--transformer-impl", "inference_optimized"), 1, "needs TransformerEngine"),
        (("--mtp-num-layers", 1), 2, "has no weights for --mtp-num-layers 1"),
        (("--rope-scaling-factor", 4), 1, "without --use-rope-scaling"),
        (("--openai-gelu",), 1, "would be ignored"),
        (("--bf16", "--fp32-residual-connection", "--no-fast-path"), 1, "LayerNorm or --no-fast-path"),
        (("--reset-position-ids",), 1, "would be ignored"),
        (("--recompute-granularity", "full"), 1, "Megatron refuses these flags"),
        (("--apply-layernorm-1p",), 1, "zero_centered_gamma"),
        (("--save", ROOT / "README.md"), 1, "--save"),
        (("--lr", 1e30, "--clip-grad", 0), 1, "NaN or infinite"),
        (("--nproc", 2), 2, "torchrun has done so already"),
        (("--device", "cuda"), 1, "--device cuda"),
    ],
    ids=lambda value: " ".join(map(str, value))[:40] if isinstance(value, tuple) else "",
)
def test_bad_flags_get_one_message(flags, extra, ranks, says):
    assert_refused("pretrain", *flags, *extra, ranks=ranks, says=says)


def test_what_is_missing_is_named(llama, corpus, tmp_path):
    (tmp_path / "empty.txt").write_text("\n \n")
    model, data, length = ("--hf-model", llama), ("--data-path", corpus), ("--train-iters", 1)
    assert_refused("pretrain", *model, *length, says="there is no data to train on")
    assert_refused(
        "pretrain", *model, *length, "--data-path", tmp_path / "empty.txt", ranks=2, says="there is no text in"
    )
    assert_refused("pretrain", *model, *data, says="--train-iters")
    assert_refused("pretrain", *data, *length, says="there is no model")
    assert_refused("pretrain", *SCRATCH_MODEL, *data, *length, says="there is no tokenizer")
    assert_refused("pretrain", "--load", llama, *data, *length, says="Give it to --hf-model")
    assert_refused("evaluate", *SCRATCH_MODEL, "--tokenizer-model", llama, *data, says="no weights to evaluate")


def test_mock_data_runs_when_asked_for():
    run = pretrain(
        *SCRATCH_MODEL, "--vocab-size", 101, "--mock-data", *SHORT_RUN, "--train-iters", 2, "--eval-samples", 8
    )
    assert "mock tokens" in run.stdout
    assert (len(run.series("loss")), len(run.series("validation_loss"))) == (2, 1)
    assert not run.series("test_loss")  # --split gives it no share.


def test_json_has_no_nan():
    assert console.json_line({"a": float("nan"), "b": 1.5}) == '{"a": null, "b": 1.5}\n'


def launch(*words, **options):
    return subprocess.run([sys.executable, *map(str, words)], text=True, timeout=TIMEOUT_SECONDS, cwd=ROOT, **options)


@pytest.mark.long
def test_nproc_on_a_terminal_shows_a_bar_and_equals_torchrun(flags, tmp_path):
    awkward = tmp_path / "a $HOME ${local_rank} $$ b.jsonl"
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    ours = ("-m", "mindspeed_llm", "pretrain", "--nproc", 2, *flags, *PP2, "--metrics-file", awkward)
    assert launch(*ours, stdout=terminal, stderr=terminal).returncode == 0
    shown = os.read(screen, 2**16).decode()
    assert re.search(r"training 3/3 .* left, loss \d\.\d{4}, [\d,]+ tokens/s", shown)
    assert "consumed samples" not in shown
    assert shown.count("\n") < 12

    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc_per_node", 2)
    result = launch(*torchrun, "pretrain_gpt.py", *flags, *PP2, "--json", capture_output=True)
    assert result.returncode == 0, result.stderr
    losses = [
        [json.loads(line).get("loss") for line in text.splitlines()] for text in (awkward.read_text(), result.stdout)
    ]
    assert losses[0] == losses[1]
    assert len(losses[0]) == 4


def test_nproc_fails_with_one_line(llama):
    result = launch("evaluation.py", "--nproc=2", "--hf-model", llama, "--data-path", "nowhere", capture_output=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(r"error: --data-path: there is no file nowhere[^\n]*\n", result.stderr)
