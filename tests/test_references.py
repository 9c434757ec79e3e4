"""DPO's reference as a frozen copy of the starting adapters, against TRL."""

import functools
import json
import math
import subprocess
import sys

import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load_file
from torch.nn.functional import logsigmoid

from tests.support import families, peft_features, tuning
from tests.support.commands import (
    EP2,
    PP2,
    RECOMPUTE,
    SP,
    TP2,
    VIRTUAL,
    assert_refused,
    assert_same_run,
    evaluate,
    export,
    finetune,
    joined,
    saved_tensors,
    succeed,
)
from tests.test_adapter_features import DORA, KINDS, LOOSENED, TABLES, TIED
from tests.test_finetune import PAIRS, assert_follows, trl_loss

STEPS, RATE = 3, 0.5
START = ("--dpo-reference", "start")
# With plain SGD, what a weight has moved by is the sum of its gradients.
SGD = ("--optimizer", "sgd", "--sgd-momentum", 0, "--lr", RATE, "--lr-decay-style", "constant", "--weight-decay", 0)
RUN = (*SGD, "--clip-grad", 1e9, "--seq-length", 128, "--global-batch-size", 8, "--micro-batch-size", 2)
OVERLAPPED = ("--use-distributed-optimizer", "--overlap-param-gather", "--overlap-grad-reduce")


def swept(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tuning.save_records(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", PAIRS)
    return "--stage", "dpo", "--data-path", path


@pytest.fixture(scope="module")
def job(data):
    return *data, *RUN, "--split", "100,0,0", "--epochs", STEPS


def descend(policy, loss_of):
    """The losses, one more than the steps, and the gradients' norms."""
    parameters = [each for each in policy.parameters() if each.requires_grad]
    optimizer, losses, norms = torch.optim.SGD(parameters, lr=RATE), [], []
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss := loss_of(policy)).backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(parameters, 1e9).item())
        optimizer.step()
    return [*losses, loss_of(policy).item()], norms


def preferences(model):
    """For each pair, how much likelier the chosen reply is. A reply runs to the end of the text."""

    def log_prob(pair, side):
        ids, labels = tuning.ids_and_labels(pair["prompt"] + pair[side])
        labels[0, -1] = ids[0, -1]
        return -torch.nn.functional.cross_entropy(model(ids).logits[0, :-1].double(), labels[0, 1:], reduction="sum")

    return torch.stack([log_prob(pair, "chosen") - log_prob(pair, "rejected") for pair in PAIRS])


@pytest.fixture(scope="module")
def trl(chat_llama, tmp_path_factory):
    """Given adapters and no reference, TRL copies them. Returns its losses, norms and adapters."""

    @functools.cache
    def train(adapter, quantized=False):
        policy = tuning.load(chat_llama, adapter, quantized=quantized)
        exact = {name: each.data for name, each in policy.named_parameters() if each.requires_grad}
        loss_of = trl_loss(chat_llama, policy, None, PAIRS, tmp_path_factory.mktemp("trl"))
        for name, values in exact.items() if quantized else ():  # TRL has moved them to bf16.
            policy.get_parameter(name).data = values.clone()
            policy.get_parameter(name.replace(".default", ".ref")).data = values.clone()
        losses, norms = descend(policy, loss_of)
        return losses, norms, get_peft_model_state_dict(policy, save_embedding_layers=False)

    return train


def assert_equals_trl(run, folder, losses, norms, weights):
    assert_follows(run, losses[:STEPS], norms)
    assert losses[0] == pytest.approx(math.log(2), abs=1e-6)
    assert losses[-1] < 0.6
    exported = load_file(export(folder, folder / "adapter", "--adapter") / "adapter_model.safetensors")
    torch.testing.assert_close(exported, weights, rtol=0, atol=1e-5 * RATE)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, ("--qlora",)),
        swept(1, ("--qlora", "--qlora-save-dequantize")),
        swept(1, ()),
        swept(1, ("--no-fast-path",)),
        swept(2, (*PP2, *VIRTUAL, *RECOMPUTE, "--qlora")),
        swept(2, ("--context-parallel-size", 2)),
    ],
)
def test_start_equals_trl(adapter, job, trl, tmp_path, ranks, flags):
    run = finetune("--lora-load", adapter, *job, *START, *flags, "--save", tmp_path, ranks=ranks)
    assert "the reference is the base with the starting adapters" in run.stdout
    assert_equals_trl(run, tmp_path, *trl(adapter, "--qlora" in flags))


def test_the_copy_survives_a_resume_in_another_layout_and_is_evaluated_with(adapter, data, job, trl, tmp_path):
    saving = ("--save", tmp_path, "--keep-last", 1)
    first = finetune("--lora-load", adapter, *job, *START, *saving, "--exit-interval", 2, *TP2, *SP, ranks=2)
    second = finetune(*job, *saving, *PP2, ranks=2)
    losses, norms, weights = trl(adapter)
    assert_equals_trl(joined(first, second), tmp_path, losses, norms, weights)
    assert evaluate("--load", tmp_path, *data)["loss"] == pytest.approx(losses[-1], abs=1e-5)
    anew = finetune("--load", tmp_path, "--finetune", *job, *START, "--exit-interval", 1)
    assert anew.series("loss") == pytest.approx([math.log(2)], abs=1e-6)


@pytest.mark.parametrize("kind", [DORA, TIED, swept(TABLES), swept(LOOSENED)])
def test_the_copy_has_all_that_is_trained(chat_llama, job, tmp_path, kind):
    """Against PEFT in plain PyTorch, since TRL takes neither trained rows nor LoRA on the head."""
    adapter = peft_features.save_adapter(tuning.load(chat_llama), tmp_path / "start", **KINDS[kind][1])
    command = ("--lora-load", adapter, *job, *START, "--save", tmp_path / "out")
    run = joined(finetune(*command, "--exit-interval", 2, *PP2, ranks=2), finetune(*command, *TP2, ranks=2))
    policy = tuning.load(chat_llama, adapter)
    at_first = preferences(policy).detach()
    losses, norms = descend(policy, lambda model: -logsigmoid(0.1 * (preferences(model) - at_first)).mean())
    assert run.series("loss") == pytest.approx(losses[:STEPS], rel=0, abs=1e-5)
    assert run.series("grad_norm") == pytest.approx(norms, rel=1e-5)


def test_the_default_is_the_base_and_keeps_no_copy(adapter, data, job, tmp_path):
    run = finetune("--lora-load", adapter, *job, "--save", tmp_path, "--exit-interval", 1)
    assert "the reference is the base with no adapters; --dpo-reference start" in run.stdout
    assert abs(run.series("loss")[0] - math.log(2)) > 0.01
    assert not [key for key in saved_tensors(tmp_path) if "reference" in key]
    says = ("--dpo-reference start", "did not keep the adapters that it began with")
    assert_refused("finetune", *job, *START, "--save", tmp_path, says=says)
    assert_refused("plan", "evaluate", "--load", tmp_path, *data, *START, says=says)


def test_plan_counts_the_copy(chat_llama, job):
    def plan(*flags):
        words = ("finetune", "--hf-model", chat_llama, *job, "--lora-r", 512, "--json", *flags)
        return json.loads(succeed("plan", *words).stdout)

    base, start = plan(), plan(*START)
    copy = pytest.approx(4 * base["trained_parameters"] / 2**20, abs=0.02)
    assert start["stages"][0]["weights_mib"] - base["stages"][0]["weights_mib"] == copy
    assert start["save"]["checkpoint_mib"] - base["save"]["checkpoint_mib"] == copy


@pytest.mark.sweep
def test_a_trace_runs_the_copy(chat_llama, job):
    def launches(*flags):
        words = ("finetune", "--hf-model", chat_llama, *job, "--lora-r", 4, "--bf16", "--trace", "--device", "cuda")
        # The traced step must be in the first epoch. Later ones know the reference's scores.
        words += ("--global-batch-size", 1, "--micro-batch-size", 1)
        command = [sys.executable, "-m", "mindspeed_llm", "plan", *map(str, words), "--json", *flags]
        return json.loads(subprocess.check_output(command))["trace"]["launches"]

    assert launches(*START) > launches()


@pytest.mark.sweep
def test_experts_adapters_from_one_of_our_checkpoints(family_model, chats, data, tmp_path):
    model = families.flags(family_model("deepseek_v3"))
    finetune(*model, "--lora-r", 2, "--data-path", chats, *RUN, "--train-iters", 2, "--save", tmp_path / "sft")
    command = ("--load", tmp_path / "sft", *data, *START, *tuning.STEADY_ADAM, "--train-iters", 4, "--split", "100,0,0")
    unbroken = finetune(*command)
    assert unbroken.series("loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    first = finetune(*command, "--save", tmp_path / "dpo", "--exit-interval", 2, *EP2, *OVERLAPPED, ranks=2)
    assert_same_run(joined(first, finetune(*command, "--save", tmp_path / "dpo", *TP2, *SP, ranks=2)), unbroken)


def test_on_the_accelerator(accelerator, adapter, job, trl, tmp_path):
    command = ("finetune", "--lora-load", adapter, *job, *START, "--save", tmp_path)
    run = joined(accelerator.succeed(*command, "--exit-interval", 2), accelerator.succeed(*command))
    losses, norms, _ = trl(adapter)
    assert_follows(run, losses[:STEPS], norms)
