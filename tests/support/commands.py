"""Running the real commands on forked ranks, and reading what they leave behind."""

import json
import math
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from mindspeed_llm.cli.main import main
from mindspeed_llm.training.metrics import TrainingMetrics
from mindspeed_llm.training.step import ForwardStep
from tests.support.forking import fork_ranks

TP2 = ("--tensor-model-parallel-size", 2)
PP2 = ("--pipeline-model-parallel-size", 2)
EP2 = ("--expert-model-parallel-size", 2)
CP2 = ("--context-parallel-size", 2)
RING = (*CP2, "--context-parallel-algo", "megatron_cp_algo")
ULYSSES = (*CP2, "--context-parallel-algo", "ulysses_cp_algo")
HYBRID = ("--context-parallel-size", 4, "--context-parallel-algo", "hybrid_cp_algo", "--ulysses-degree-in-cp", 2)
GENERAL = ("--attention-mask-type", "general")
SP = ("--sequence-parallel",)
VIRTUAL = ("--num-layers-per-virtual-pipeline-stage", 1)
SHARDED = ("--use-distributed-optimizer",)
RECOMPUTE = ("--recompute-granularity", "full", "--recompute-method", "uniform", "--recompute-num-layers", 1)
SHORT_RUN = ("--seq-length", 32, "--micro-batch-size", 2, "--global-batch-size", 8, "--lr", 1e-3, "--split", "80,20,0")
# A step is the gradient times a rate so large that the weights' own rounding does not matter.
SGD_RATE = 1024
PLAIN_SGD = (
    "--optimizer",
    "sgd",
    "--lr",
    SGD_RATE,
    "--lr-decay-style",
    "constant",
    "--weight-decay",
    0,
    "--clip-grad",
    1e9,
)
ROPE = ("--position-embedding-type", "rope", "--normalization", "RMSNorm", "--swiglu", "--disable-bias-linear")
MLA = ("--multi-latent-attention", "--q-lora-rank", 16, "--kv-lora-rank", 8, "--qk-head-dim", 8, "--v-head-dim", 6)
EXPERTS = ("--num-experts", 4, "--moe-token-dispatcher-type", "alltoall", "--moe-aux-loss-coeff", 0)
SCRATCH_MODEL = (
    *("--num-layers", 2, "--hidden-size", 32, "--num-attention-heads", 4, "--ffn-hidden-size", 48),
    *("--hidden-dropout", 0, "--attention-dropout", 0),
)


_WITHOUT_METRICS = ("export", "preprocess", "generate", "chat", "report", "convert", "plan", "compare")


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def grid(rows, columns, in_ci):
    """Each row with each column. The pairs that `in_ci` does not list are long."""
    assert set(in_ci) == set(rows)
    assert set().union(*in_ci.values()) <= set(columns)
    return [(row, each) if each in in_ci[row] else long(row, each) for row in rows for each in columns]


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str
    metrics: list

    def series(self, key):
        return [line[key] for line in self.metrics if key in line]


def attempt(command, *flags, ranks=1, before=None, **waiting):
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder) / "metrics.jsonl"

        def run():
            if before is not None:
                before()
            recording = [] if command in _WITHOUT_METRICS or "--task" in flags else ["--metrics-file", str(metrics)]
            main([command, *recording, *map(str, flags)])

        outcome = fork_ranks(run, ranks, **waiting)
        lines = metrics.read_text().splitlines() if metrics.exists() else []
        return Run(outcome.status, outcome.stdout, outcome.stderr, [json.loads(line) for line in lines])


def succeed(command, *flags, **options):
    run = attempt(command, *flags, **options)
    assert run.status == 0, f"{run.stdout}{run.stderr}status {run.status}"
    return run


def pretrain(*flags, **options):
    return succeed("pretrain", *flags, **options)


def finetune(*flags, **options):
    return succeed("finetune", *flags, **options)


def export(checkpoint, output, *flags):
    succeed("export", "--load", checkpoint, "--output", output, *flags)
    return output


def joined(first, second):
    return Run(0, "", "", first.metrics + second.metrics)


def evaluate(*flags, **options):
    return json.loads(succeed("evaluate", "--json", *flags, **options).stdout)


def assert_refused(command, *flags, says, **options):
    run = attempt(command, *flags, **options)
    assert run.status == 2, run.stdout + run.stderr
    assert run.stderr.count("error: ") == 1, run.stderr
    assert "Traceback" not in run.stderr
    for words in [says] if isinstance(says, str) else says:
        assert words in run.stderr, run.stderr


def assert_same_run(actual, expected, tolerance=1e-5):
    assert actual.series("loss")
    assert actual.series("iteration") == expected.series("iteration")
    assert actual.series("tokens") == expected.series("tokens")
    for key in ("loss", "grad_norm", "validation_loss"):
        assert actual.series(key) == pytest.approx(expected.series(key), rel=0, abs=tolerance), key


def at_step(step, action, rank=None):
    """For `before`: have that rank, or each, call `action` with the callbacks' context as the step begins."""

    def install():
        real = TrainingMetrics.on_train_step_start

        def on_train_step_start(self, context):
            real(self, context)
            if context.train_state.iteration + 1 == step and rank in (None, int(os.environ["RANK"])):
                action(context)

        TrainingMetrics.on_train_step_start = on_train_step_start

    return install


def parameters_in(stages):
    """A 4-bit weight counts as the numbers that it stands for."""
    modules = [module for stage in stages for module in stage.modules()]
    quantized = sum(module.quantized.dense().numel() for module in modules if getattr(module, "quantized", None))
    dense = (parameter for stage in stages for parameter in stage.parameters())
    return quantized + sum(math.prod(getattr(each, "quant_state", each).shape) for each in dense)


def record_batches(path):
    """Have this rank save the batches that it trains on."""
    real, batches = ForwardStep._next_batch, []

    def spy(self, samples, stage):
        batch = real(self, samples, stage)
        if stage.training:
            batches.append(batch)
            torch.save(batches, path)
        return batch

    ForwardStep._next_batch = spy


def saved_tensors(folder, name="iter_*"):
    """The whole tensors of the newest distributed checkpoint, whatever layout wrote it."""
    reader = dcp.FileSystemReader(max(Path(folder).glob(name)))
    tensors = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in reader.read_metadata().state_dict_metadata.items()
        if hasattr(entry, "size")
    }
    dcp.load(tensors, storage_reader=reader, no_dist=True)
    return tensors


def assert_same_gradients(folder, expected_folder, vocabulary):
    """Adam's first moment is a weighted sum of every step's gradient, parameter by parameter."""
    actual, expected = (
        {key: tensor for key, tensor in saved_tensors(each).items() if ".exp_avg." in key}
        for each in (folder, expected_folder)
    )
    assert actual.keys() == expected.keys()
    assert actual
    for key, tensor in actual.items():
        reference = expected[key]
        if key.endswith(("word_embeddings.weight", "output_layer.weight")):
            assert not tensor[vocabulary:].any(), f"{key}: padded rows got a gradient"
            tensor, reference = tensor[:vocabulary], reference[:vocabulary]
        assert (tensor - reference).norm() <= 1e-5 * reference.norm() + 1e-8, key
