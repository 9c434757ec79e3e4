"""Muon against its definition in plain PyTorch, on transformers' and PEFT's models, and each layout against one."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.support import families, peft_features, tuning
from tests.support.commands import (
    EP2,
    PP2,
    SHARDED,
    TP2,
    assert_refused,
    assert_same_run,
    at_step,
    export,
    finetune,
    joined,
    pretrain,
    saved_tensors,
    succeed,
)

CHATS = tuning.chats(7, seed=1)
LR, DECAY, EPSILON, ITERATIONS = 2e-3, 0.1, 1e-3, 3
# In fp32. Each iteration multiplies the rounding in a small singular value by 3.4, so there are few.
MUON = (
    *("--optimizer", "muon", "--muon-fp32-matmul-prec", "high", "--muon-coefficient-type", "simple"),
    *("--muon-num-ns-steps", ITERATIONS, "--lr", LR, "--lr-decay-style", "constant", "--weight-decay", DECAY),
    *("--adam-eps", EPSILON),
)
# With the defaults. Clipping by a norm whose last bit differs would round the iteration's input in another way.
IN_BF16 = ("--optimizer", "muon", "--bf16", "--lr", 1e-3, "--clip-grad", 1e9)
WHOLE_BATCHES = ("--global-batch-size", 8, "--split", "100,0,0", "--seq-length", 128, "--epochs", 3)
TEXT = ("--seq-length", 16, "--global-batch-size", 4, "--split", "100,0,0", "--train-iters", 2)


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.fixture(scope="module")
def few_chats(tmp_path_factory):
    return tuning.save_records(tmp_path_factory.mktemp("few") / "chats.jsonl", CHATS)


def orthogonalized(matrix):
    """Newton-Schulz applies a polynomial to each singular value."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(ITERATIONS):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


def train_plainly(
    model, *, momentum=0.9, nesterov=False, scale=lambda rows, columns: max(rows, columns) ** 0.5, head=0
):
    """Three steps. `head` is the rows of an attention head, if each is a matrix of its own."""
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    own = {name: each for name, each in trained.items() if each.dim() == 2 and ".layers." in name}
    others = [each for name, each in trained.items() if name not in own]
    groups = [{"params": [each], "weight_decay": DECAY * (each.dim() > 1)} for each in others]
    adam = torch.optim.AdamW(groups or [torch.zeros(1)], lr=LR, eps=EPSILON)
    matrices = {name: [each] for name, each in own.items() if not name.endswith("up_proj.weight")}
    for name in [name for name in own if name.endswith("gate_proj.weight")]:
        matrices[name].append(own[name.replace("gate_proj", "up_proj")])
    moments, losses, norms = dict.fromkeys(matrices, 0), [], []
    for _ in range(3):
        model.zero_grad()
        loss = tuning.answer_loss(model, CHATS)[0]
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained.values(), 1.0).item())
        adam.step()
        for name, parts in matrices.items():
            grad = torch.cat([each.grad for each in parts])
            moments[name] = momentum * moments[name] + (1 - momentum) * grad
            direction = momentum * moments[name] + (1 - momentum) * grad if nesterov else moments[name]
            by_head = head and name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
            pieces = direction.split(head) if by_head else [direction]
            update = torch.cat([orthogonalized(each) * scale(*each.shape) for each in pieces])
            for part, step in zip(parts, update.chunk(len(parts)), strict=True):
                part.data.mul_(1 - LR * DECAY).sub_(LR * step)
    return losses, norms


def assert_follows(run, losses, norms):
    assert run.series("loss") == pytest.approx(losses, rel=0, abs=1e-5)
    assert run.series("grad_norm") == pytest.approx(norms, rel=0, abs=1e-5)


def assert_same_weights(actual, expected):
    assert actual
    for name, tensor in actual.items():
        torch.testing.assert_close(
            tensor, expected[name].detach(), rtol=0, atol=1e-5, msg=lambda m, n=name: f"{n}: {m}"
        )


def test_it_follows_the_definition_through_a_resume_in_another_layout(chat_llama, few_chats, tmp_path):
    job = ("--hf-model", chat_llama, "--data-path", few_chats, *WHOLE_BATCHES, "--save", tmp_path / "out")
    tuned = ("--muon-momentum", 0.8, "--muon-nesterov", "--muon-extra-scale-factor", 0.5)
    first = finetune(*job, *MUON, *tuned, *TP2, *PP2, "--exit-interval", 2, ranks=4)
    assert_refused("finetune", *job, "--muon-momentum", 0.5, says=("--muon-momentum 0.5", "where it was 0.8"))
    second = finetune(*job, ranks=2)  # It inherits every setting.
    model = tuning.load(chat_llama)
    expected = train_plainly(model, momentum=0.8, nesterov=True, scale=lambda *shape: 0.5 * max(shape) ** 0.5)
    assert_follows(joined(first, second), *expected)
    assert_same_weights(families.tensors(export(tmp_path / "out", tmp_path / "model")), model.state_dict())


@pytest.mark.parametrize(
    ("flags", "rule"),
    [
        (
            ("--muon-split-qkv-per-head", "--muon-tp-mode", "distributed", "--muon-scale-mode", "shape_scaling"),
            {"head": 16, "scale": lambda rows, columns: max(1, rows / columns) ** 0.5},
        ),
        sweep(
            ("--muon-tp-mode", "auto", "--muon-scale-mode", "unit_rms_norm"),
            {"scale": lambda rows, columns: (rows / columns) ** 0.5},
        ),
    ],
    ids=["heads", "auto"],
)
def test_other_rules_under_tensor_parallelism(chat_llama, few_chats, flags, rule):
    run = finetune("--hf-model", chat_llama, "--data-path", few_chats, *WHOLE_BATCHES, *MUON, *flags, *TP2, ranks=2)
    assert_follows(run, *train_plainly(tuning.load(chat_llama), **rule))


def test_each_of_qloras_factors_is_a_matrix(chat_llama, adapter, few_chats, tmp_path):
    job = ("--lora-load", adapter, "--qlora", "--data-path", few_chats, *WHOLE_BATCHES, "--save", tmp_path / "out")
    run = finetune(*job, *MUON, *TP2, ranks=2)
    model = tuning.load(chat_llama, adapter, quantized=True)
    assert_follows(run, *train_plainly(model))
    stored = load_file(export(tmp_path / "out", tmp_path / "peft", "--adapter") / "adapter_model.safetensors")
    assert_same_weights(stored, {name.replace(".default", ""): each for name, each in model.named_parameters()})


@pytest.mark.sweep
def test_magnitudes_rows_and_the_heads_adapter_are_adams(chat_llama, few_chats, tmp_path):
    for number, options in enumerate(
        [{"use_dora": True, "trainable_token_indices": [200, 2, 5]}, {"targets": ["v_proj", "embed_tokens", "lm_head"]}]
    ):
        start = peft_features.save_adapter(tuning.load(chat_llama), tmp_path / str(number), **options)
        run = finetune("--lora-load", start, "--data-path", few_chats, *WHOLE_BATCHES, *MUON, *TP2, ranks=2)
        assert_follows(run, *train_plainly(tuning.load(chat_llama, start)))


def weights_in(folder):
    return {key: each for key, each in saved_tensors(folder).items() if not key.startswith("optimizer.")}


def with_adam(folder):
    return {key.removeprefix("optimizer.state.exp_avg.") for key in saved_tensors(folder) if ".exp_avg." in key}


def test_stacked_experts_equal_megatrons_own_through_a_resume_with_expert_parallelism(family_model, corpus, tmp_path):
    job = (*families.flags(family_model("qwen3_moe")), "--data-path", corpus, *TEXT, *MUON, "--moe-router-skip-muon")
    job += ("--moe-aux-loss-coeff", 0, "--train-iters", 3)
    job += ("--muon-scale-mode", "unit_rms_norm", "--muon-extra-scale-factor", 5)  # It depends on both sides' lengths.
    expected = pretrain(*job, "--no-fast-path", "--save", tmp_path / "own")  # A matrix, and a module, for each expert.
    first = pretrain(*job, *TP2, "--save", tmp_path / "stacked", "--exit-interval", 2, ranks=2)
    second = pretrain(*job, *EP2, "--save", tmp_path / "stacked", ranks=2)
    assert_same_run(joined(first, second), expected)
    assert_same_weights(weights_in(tmp_path / "stacked"), weights_in(tmp_path / "own"))
    assert [key for key in with_adam(tmp_path / "stacked") if "router" in key]
    assert not [key for key in with_adam(tmp_path / "stacked") if key.endswith(("fc1.weight", "fc2.weight"))]


@pytest.mark.parametrize(
    ("name", "flags", "not_matrices"),
    [
        ("gemma4_text", (), ("table",)),
        ("gpt_oss", (), ("linear_fc1.bias",)),
        sweep("qwen3_5_moe", (), ("conv",)),
        sweep("deepseek_v3", ("--muon-split-mla-qkv", "--muon-scalar-optimizer", "lion"), ()),
        sweep("mixtral", ("--lora-r", 3), ()),
        sweep("gpt2", (), ("position_embeddings.weight",)),
    ],
)
def test_a_family_is_the_same_under_tensor_parallelism(family_model, corpus, tmp_path, name, flags, not_matrices):
    job = (*families.flags(family_model(name)), "--data-path", corpus, *TEXT, *MUON, *flags)
    whole = pretrain(*job, "--save", tmp_path / "whole")
    assert_same_run(pretrain(*job, *TP2, "--save", tmp_path / "split", ranks=2), whole)
    split, expected = weights_in(tmp_path / "split"), weights_in(tmp_path / "whole")
    assert_same_weights({key: each for key, each in split.items() if each.shape == expected[key].shape}, expected)
    for ending in not_matrices:
        assert [key for key in with_adam(tmp_path / "split") if key.endswith(ending)]
    if "lion" not in flags:
        assert not [key for key in with_adam(tmp_path / "split") if key.endswith(("fc1.weight", "_A", "_B"))]


def state_bytes(context):
    wrappers = [inner for each in context.optimizer.chained_optimizers for inner in chain_of(each)]
    adams = [each.optimizer for each in wrappers if each.optimizer is not None]
    masters = [each for adam in adams for group in adam.param_groups for each in group["params"]]
    moments = [each for adam in adams for state in adam.state.values() for each in state.values() if each.dim()]
    return sum(each.nbytes for each in masters + moments)


def chain_of(optimizer):
    return getattr(optimizer, "chained_optimizers", [optimizer])


def planned(*flags, world):
    return json.loads(succeed("plan", "pretrain", "--world-size", world, "--json", *flags).stdout)


@pytest.mark.parametrize("flags", [(), sweep(("--overlap-grad-reduce", "--overlap-param-gather"))])
def test_sharding_changes_nothing_but_the_memory_that_plan_gives(family_model, corpus, tmp_path, flags):
    job = (*families.flags(family_model("qwen3_moe")), "--data-path", corpus, *TEXT, "--train-iters", 3)
    job += IN_BF16

    def note(context):
        (tmp_path / f"{context.optimizer.config.use_distributed_optimizer}{os.environ['RANK']}").write_text(
            str(state_bytes(context))
        )

    expected = pretrain(*job, ranks=2, before=at_step(2, note))
    saving = (*job, "--save", tmp_path / "out")
    first = pretrain(*saving, *SHARDED, *flags, "--exit-interval", 2, ranks=2, before=at_step(2, note))
    assert_same_run(joined(first, pretrain(*saving, ranks=2)), expected)
    whole, busiest = (max(int((tmp_path / f"{each}{rank}").read_text()) for rank in (0, 1)) for each in (False, True))
    assert busiest < 0.6 * whole
    assert planned(*job, world=2)["stages"][0]["optimizer_mib"] == pytest.approx(whole / 2**20, abs=0.01)
    assert 1 <= planned(*job, *SHARDED, world=2)["stages"][0]["optimizer_mib"] / (busiest / 2**20) < 1.2


@pytest.mark.sweep
@pytest.mark.parametrize("flags", [(), ("--lora-r", 2), ("--layer-wise-param-layout", "padded")])
def test_sharded_state_resumes_in_another_layout(family_model, corpus, tmp_path, flags):
    job = (*families.flags(family_model("mixtral")), "--data-path", corpus, *TEXT, *IN_BF16, *SHARDED, *flags)
    pretrain(*job, *PP2, *EP2, "--save", tmp_path / "first", "--exit-interval", 1, ranks=4)
    # With no step's worth of change, what it saves is what it loaded.
    still = ("--lr", 0, "--override-opt-param-scheduler", "--load", tmp_path / "first", "--save", tmp_path / "second")
    pretrain(*job, *still, ranks=2)
    first, second = (saved_tensors(tmp_path / each) for each in ("first", "second"))
    assert first.keys() == second.keys()
    for key in first:
        if "momentum_buffer" in key:  # 0.9 of it, and a tenth of a gradient like the one that it began as.
            assert (second[key] * first[key]).sum() >= 0.5 * first[key].square().sum() or ".experts." in key, key
        elif "exp_avg" not in key:
            assert second[key].equal(first[key]), key


@pytest.mark.sweep
@pytest.mark.parametrize("flags", [("--muon-tp-mode", "blockwise"), ("--muon-no-split-qkv",)])
def test_a_flag_changes_the_update(llama, corpus, flags):
    job = ("--hf-model", llama, "--data-path", corpus, *TEXT, *MUON, *TP2)
    changed, usual = (pretrain(*job, *each, ranks=2).series("loss") for each in (flags, ()))
    assert changed[0] == usual[0]
    assert abs(changed[1] - usual[1]) > 1e-5


def test_on_the_accelerator(accelerator, family_model, corpus):
    job = (*families.flags(family_model("mixtral")), "--data-path", corpus, *TEXT, *MUON, "--train-iters", 3)
    assert_same_run(accelerator.succeed("pretrain", *job, *TP2, ranks=2), pretrain(*job))


@pytest.mark.sweep
def test_sharded_on_the_accelerator(accelerator, llama, corpus):
    job = ("--hf-model", llama, "--data-path", corpus, *TEXT, *IN_BF16)
    sharded, whole = (accelerator.succeed("pretrain", *job, *flags, ranks=2) for flags in (SHARDED, ()))
    assert_same_run(sharded, whole)


@pytest.mark.parametrize(
    "flags",
    [
        "--fp16",
        "--muon-use-syrk",
        "--muon-tp-mode layer_sharded",
        "--muon-ns-batch-size 4",
        "--muon-no-concurrent-groups",
        "--muon-coefficient-type custom",
        "--muon-fp32-matmul-prec low",
        "--muon-split-qkv-per-head --muon-no-split-qkv",
        "--optimizer soap",
        "--optimizer dist_muon",
    ],
)
def test_what_cannot_work_is_refused(llama, corpus, flags):
    job = ("pretrain", "--hf-model", llama, "--data-path", corpus, *TEXT, "--optimizer", "muon")
    assert_refused("plan", *job, *flags.split(), says=flags.split()[0])


def test_a_missing_library_is_named(llama, corpus):
    def remove():
        sys.modules["emerging_optimizers"] = None

    job = ("--hf-model", llama, "--data-path", corpus, *TEXT, *MUON)
    assert_refused("pretrain", *job, before=remove, says="pip install 'emerging-optimizers")


@pytest.mark.sweep
def test_it_needs_no_triton(llama, corpus):
    code = "import sys; sys.modules['triton'] = None; from mindspeed_llm.cli.main import main; main(sys.argv[1:])"
    flags = ["pretrain", "--hf-model", llama, "--data-path", corpus, *TEXT, *MUON]
    subprocess.run([sys.executable, "-c", code, *map(str, flags)], check=True)
