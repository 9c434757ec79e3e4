"""`--stage distill`, against TRL's loss on transformers' logits."""

import functools
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load_file
from trl.experimental.gkd import GKDTrainer

from tests.support import families, peft_features, tiny, tuning
from tests.support.commands import (
    CP2,
    EP2,
    PP2,
    RECOMPUTE,
    RING,
    SHARDED,
    SP,
    TP2,
    ULYSSES,
    VIRTUAL,
    assert_refused,
    assert_same_run,
    evaluate,
    export,
    finetune,
    joined,
    succeed,
)
from tests.test_adapter_features import DORA, KINDS, TABLES

CHATS = tuning.chats(7, seed=4)
ENTRIES = tiny.WORDS + 3
STEPS, RATE, NEW_TOKENS = 2, 0.5, 5
ON_POLICY = ("--distill-on-policy", "--max-new-tokens", NEW_TOKENS)
# With plain SGD, what a weight has moved by is the sum of its gradients.
SGD = ("--optimizer", "sgd", "--sgd-momentum", 0, "--lr", RATE, "--lr-decay-style", "constant", "--weight-decay", 0)
RUN = ("--seq-length", 128, "--global-batch-size", 8, "--split", "100,0,0", "--epochs", STEPS)


def swept(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Wider and shallower than the student, with rows past its padded vocabulary."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 3, "vocab_size": 300}
    return tiny.save_llama(tmp_path_factory.mktemp("teacher"), seed=5, **sizes)


@pytest.fixture(scope="module")
def family_teacher(tmp_path_factory):
    @functools.cache
    def save(name):
        folder = families.save_model(tmp_path_factory.mktemp(name), name)
        return shutil.copytree(folder / "words", folder, dirs_exist_ok=True)

    return save


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return "--stage", "distill", "--data-path", tuning.save_records(tmp_path_factory.mktemp("d") / "d.jsonl", CHATS)


@pytest.fixture(scope="module")
def job(data):
    return *data, *RUN, *SGD, "--clip-grad", 1e9


def trl_loss(student, teacher, beta=0.5, temperature=1.0, samples=None):
    # A sample ends with its last trained token.
    samples = samples or [[each[:, :-1] for each in tuning.ids_and_labels(chat["messages"])] for chat in CHATS]

    def logits(model):
        return torch.cat([families.logits(model, ids)[0, :, :ENTRIES] for ids, _ in samples])

    with torch.no_grad():
        theirs = logits(teacher.eval())
    labels = torch.cat([labels[0, 1:] for _, labels in samples])
    return GKDTrainer.generalized_jsd_loss(logits(student), theirs, labels, beta, temperature)


def assert_descends_as_trl(run, student, teacher, *loss, samples_of=lambda student: None):
    """Trains `student`."""
    parameters = [each for each in student.parameters() if each.requires_grad]
    optimizer, losses, norms = torch.optim.SGD(parameters, lr=RATE), [], []
    for _ in range(STEPS):
        optimizer.zero_grad()
        (value := trl_loss(student, teacher, *loss, samples=samples_of(student))).backward()
        losses.append(value.item())
        norms.append(torch.nn.utils.clip_grad_norm_(parameters, 1e9).item())
        optimizer.step()
    assert run.series("loss") == pytest.approx(losses, rel=1e-5)
    assert run.series("grad_norm") == pytest.approx(norms, rel=1e-5)


def test_full_training_resumed_in_another_layout_evaluated_and_exported(chat_llama, teacher, data, job, tmp_path):
    out, loss = tmp_path / "out", ("--distill-beta", 0.3, "--distill-temperature", 1.5)
    start = ("--hf-model", chat_llama, "--teacher", os.path.relpath(teacher), *loss, "--exit-interval", 1)
    first = finetune(*start, *job, "--save", out, *TP2, *SP, ranks=2)
    assert "JSD with beta 0.3 at temperature 1.5" in first.stdout
    second = finetune(*job, "--save", out, *PP2, *VIRTUAL, "--micro-batch-size", 2, ranks=2)
    student = tuning.load(chat_llama)
    assert_descends_as_trl(joined(first, second), student, tuning.load(teacher), 0.3, 1.5)
    exported = families.tensors(export(out, tmp_path / "hf"))
    torch.testing.assert_close(exported, {key: student.state_dict()[key] for key in exported}, rtol=0, atol=1e-6)

    result = evaluate("--load", out, *data)
    assert result["loss"] == pytest.approx(trl_loss(student, tuning.load(teacher), 0.3, 1.5).item(), rel=1e-5)
    assert result.keys() == {"loss", "entropy", "tokens"}

    assert f"teacher: {teacher}\n" in (out / "job.yaml").read_text()

    more = (*job, "--epochs", STEPS + 1, "--save", out)
    assert_refused("finetune", *more, "--teacher", chat_llama, says="is not the model that the run in")
    assert_refused("plan", "finetune", *more, "--teacher-nf4", says="its --teacher-nf4 was False")
    moved = shutil.copytree(teacher, tmp_path / "moved")
    assert "at iteration 2 already" in finetune(*job, "--save", out, "--teacher", moved).stdout


@pytest.mark.parametrize(
    ("kind", "beta", "ranks", "flags"),
    [
        (TABLES, 1, 2, (*TP2, "--qlora", "--teacher-nf4")),
        (DORA, 0, 2, (*RING, *RECOMPUTE)),
        swept(DORA, 1, 4, (*TP2, *SP, *PP2)),
        swept(TABLES, 0, 2, (*ULYSSES, "--pack", "--global-batch-size", 4)),
    ],
)
def test_adapters_on_the_head_equal_trl(chat_llama, teacher, job, tmp_path, kind, beta, ranks, flags):
    adapter = peft_features.save_adapter(tuning.load(chat_llama), tmp_path / "start", **KINDS[kind][1])
    command = ("--lora-load", adapter, "--teacher", teacher, *job, "--distill-beta", beta, *flags)
    run = finetune(*command, "--save", tmp_path / "out", ranks=ranks)
    student = tuning.load(chat_llama, adapter, quantized="--qlora" in flags)
    assert_descends_as_trl(run, student, tuning.load(teacher, quantized="--teacher-nf4" in flags), beta)
    if kind == TABLES:
        exported = load_file(export(tmp_path / "out", tmp_path / "peft", "--adapter") / peft_features.WEIGHTS)
        torch.testing.assert_close(
            exported, get_peft_model_state_dict(student, save_embedding_layers=False), rtol=0, atol=1e-6
        )


@pytest.mark.parametrize(
    ("student", "name", "ranks", "flags"),
    [
        ("gemma2", "deepseek_v3", 2, ("--teacher-expert-parallel-size", 2, "--micro-batch-tokens", 128)),
        swept("llama", "qwen3_moe", 4, ("--teacher-expert-parallel-size", 2, *TP2, *SP)),
        swept("qwen3_moe", "deepseek_v3", 4, ("--teacher-expert-parallel-size", 1, *EP2, *PP2)),
        swept("qwen3_moe", "deepseek_v3", 2, EP2),
        ("granite", "gemma4_text", 2, PP2),
        swept("gemma2", "qwen3_moe", 2, TP2),
        swept("qwen3_moe", "llama-dynamic", 2, (*EP2, "--pack", "--global-batch-size", 4)),
        swept("llama", "gpt_oss", 2, (*TP2, *SP)),
        swept("llama", "qwen3_next", 2, ULYSSES),
        swept("llama", "bloom", 2, (*PP2, "--micro-batch-size", 2)),
        swept("llama", "gpt2", 1, ()),
        swept("llama", "qwen2", 1, ()),
        swept("llama", "glm_moe_dsa", 2, PP2),
    ],
)
def test_other_families_equal_trl(family_model, family_teacher, job, student, name, ranks, flags):
    folder, teacher = family_model(student), family_teacher(name)
    dropout = ("--hidden-dropout", 0, "--attention-dropout", 0)
    run = finetune(*families.flags(folder), "--teacher", teacher, *job, *dropout, *flags, ranks=ranks)
    assert_descends_as_trl(run, families.load(folder), families.load(teacher))


def greedy_answers(student):
    """To each chat without its last turn."""
    samples = []
    for chat in CHATS:
        prompt = torch.cat([tuning.ids_and_labels(chat["messages"][:-1])[0], torch.tensor([[5]])], 1)
        ids = student.generate(input_ids=prompt, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=tiny.EOS)
        samples.append((ids, ids.masked_fill(torch.arange(ids.size(1)) < prompt.size(1), -100)))
    return samples


def test_on_policy_equals_trl_on_the_students_answers(chat_llama, adapter, teacher, job, tmp_path):
    """So cold that it samples transformers' greedy answers. The resumed run inherits all of its settings."""
    start = ("--lora-load", adapter, "--teacher", teacher, *ON_POLICY, "--temperature", 1e-6, "--exit-interval", 1)
    first = finetune(*start, *job, "--save", tmp_path, *PP2, ranks=2)
    assert "reverse KL at temperature 1, on the student's own samples" in first.stdout
    run = joined(first, finetune(*job, "--save", tmp_path))
    assert_descends_as_trl(run, tuning.load(chat_llama, adapter), tuning.load(teacher), 1, samples_of=greedy_answers)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", [(), (*TP2, *SP), (*PP2, *VIRTUAL), CP2])
def test_on_policy_samples_alike_in_each_layout(chat_llama, teacher, chats, layout):
    command = ("--hf-model", chat_llama, "--stage", "distill", "--teacher", teacher, "--data-path", chats, *ON_POLICY)
    command += (*tuning.STEADY_ADAM, "--train-iters", 3, "--split", "80,20,0", "--global-batch-size", 8)
    assert_same_run(finetune(*command, *layout, ranks=2), finetune(*command))


def test_on_the_accelerator(accelerator, chat_llama, adapter, teacher, job):
    command = ("finetune", "--lora-load", adapter, "--teacher", teacher, "--teacher-nf4", *job, *PP2)
    run = accelerator.succeed(*command, *ON_POLICY, "--temperature", 1e-6, ranks=2)
    models = tuning.load(chat_llama, adapter), tuning.load(teacher, quantized=True)
    assert_descends_as_trl(run, *models, 1, samples_of=greedy_answers)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("flags", "tolerance"), [((), 1e-5), (("--loss-per-micro-batch",), 1e-5), (("--bf16",), 0.02), (("--fp16",), 0.02)]
)
def test_validation_and_overlapped_replicas_equal_one_process(chat_llama, teacher, chats, flags, tolerance):
    command = ("--hf-model", chat_llama, "--stage", "distill", "--teacher", teacher, "--data-path", chats)
    command += (*tuning.STEADY_ADAM, "--train-iters", 3, "--split", "80,20,0", "--micro-batch-size", 2)
    command += ("--global-batch-size", 8, *(flags if tolerance < 1e-4 else ()))
    overlaps = (*SHARDED, "--overlap-param-gather", "--overlap-grad-reduce")
    assert_same_run(finetune(*command, *flags, *overlaps, ranks=2), finetune(*command), tolerance)


@pytest.mark.sweep
def test_a_4_bit_teacher_keeps_its_codes_in_another_layout(chat_llama, llama, job, tmp_path):
    """Its shards under TP2 end within blocks."""
    command = ("--hf-model", chat_llama, "--teacher", llama, "--teacher-nf4", *job)
    unbroken, alone = finetune(*command, *TP2, ranks=2), finetune(*command)
    assert abs(unbroken.series("loss")[0] - alone.series("loss")[0]) > 1e-5
    first = finetune(*command, "--save", tmp_path, "--exit-interval", 1, *TP2, ranks=2)
    assert_same_run(joined(first, finetune(*job, "--save", tmp_path)), unbroken)


@pytest.mark.sweep
def test_evaluating_on_policy(chat_llama, teacher, data):
    result = evaluate("--hf-model", chat_llama, "--teacher", teacher, *data, *ON_POLICY, "--temperature", 1e-6)
    student = tuning.load(chat_llama)
    expected = trl_loss(student, tuning.load(teacher), 1, samples=greedy_answers(student))
    assert result["loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_refusals(chat_llama, teacher, job, tmp_path):
    def changed(name, file, change):
        folder = shutil.copytree(teacher, tmp_path / name)
        content = json.loads((folder / file).read_text())
        change(content)
        (folder / file).write_text(json.dumps(content))
        return "--teacher", folder

    swapped = changed("swapped", "tokenizer.json", lambda each: each["model"]["vocab"].update(w7=11, w8=10))
    small = changed("small", "config.json", lambda each: each.update(vocab_size=200))
    heads = changed("heads", "config.json", lambda each: each.update(num_key_value_heads=1, num_attention_heads=1))
    student, usual = ("--hf-model", chat_llama, *job), ("--teacher", teacher)
    assert_refused("finetune", *student, *swapped, says=("--teacher", "the token 'w7' is 11 there and 10 here"))
    assert_refused("finetune", *student, *usual, "--add-tokens", "<new>", says="leave out --add-tokens")
    for flags, says in [
        (swapped, "its tokenizer is not the student's"),
        (small, "lacks some of the 240 tokens"),
        ((*heads, *TP2, "--world-size", 2), "heads: --tensor-model-parallel-size 2 does not divide"),
        ((*usual, "--teacher-expert-parallel-size", 2), "it has no experts"),
        ((*usual, *EP2, "--world-size", 2), "give --teacher-expert-parallel-size"),
        ((*usual, "--temperature", 2), "would be ignored without --distill-on-policy"),
        ((), "Give --teacher"),
        ((*usual, "--distill-beta", 1.1), "from 0 to 1"),
        ((*usual, "--no-fast-path"), "does not work with --no-fast-path"),
        ((*usual, "--stage", "sft"), "would be ignored without --stage distill"),
    ]:
        assert_refused("plan", "finetune", *student, *flags, says=says)


def test_plan_counts_the_teacher(chat_llama, teacher, job):
    def plan(*flags):
        words = ("finetune", "--hf-model", chat_llama, *job, *PP2, "--world-size", 2, "--json", *flags)
        stages = (result := json.loads(succeed("plan", *words).stdout))["stages"]
        return sum(each["weights_mib"] for each in stages), stages[-1]["activations_mib"], result

    alone, beside = plan("--stage", "sft"), plan("--teacher", teacher, "--device-memory", 1)
    # It has the student's 256 padded rows in place of its own 300.
    parameters = sum(each.numel() for each in families.tensors(teacher).values()) - 2 * 44 * 128
    assert beside[0] - alone[0] == pytest.approx(4 * parameters / 2**20, abs=0.02)
    assert beside[1] > alone[1]
    assert beside[2]["layouts"]
    in_layers = parameters - 2 * 256 * 128
    saved = beside[0] - plan("--teacher", teacher, "--teacher-nf4")[0]
    assert saved == pytest.approx((4 - 4.5 / 8) * in_layers / 2**20, abs=0.03)


@pytest.mark.sweep
@pytest.mark.parametrize("device", ["cuda", "npu"])
def test_a_trace_runs_the_teacher_with_no_more_waits(chat_llama, teacher, job, device):
    def trace(*flags):
        words = ("finetune", "--hf-model", chat_llama, *job, "--bf16", "--trace", "--device", device, *flags)
        command = [sys.executable, "-m", "mindspeed_llm", "plan", *map(str, words), "--json"]
        return json.loads(subprocess.check_output(command))["trace"]

    alone, beside = trace("--stage", "sft"), trace("--teacher", teacher, "--teacher-nf4")
    assert beside["launches"] > alone["launches"]
    assert beside["host_waits"] == alone["host_waits"]
