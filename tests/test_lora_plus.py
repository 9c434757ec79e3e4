"""LoRA+ against PEFT's optimizer, in the weights after a warm-up and a decay."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support import peft_features, tuning
from tests.support.commands import PP2, TP2, assert_refused, export, finetune, joined

CHATS = tuning.chats(7, seed=1)
STEPS, RATIO, LR = 5, 16, 1e-3
# Two steps up from 0, and three down to a fifth.
SHARES = (0, 0.5, 1, 1 - 0.8 / 3, 1 - 1.6 / 3)
JOB = (
    *("--global-batch-size", 8, "--split", "100,0,0", "--seq-length", 128, "--epochs", STEPS, "--adam-eps", 1e-4),
    *("--lr", LR, "--min-lr", LR / 5, "--lr-decay-style", "linear", "--lr-warmup-iters", 2),
)


@pytest.fixture(scope="module")
def few_chats(tmp_path_factory):
    return tuning.save_records(tmp_path_factory.mktemp("few") / "chats.jsonl", CHATS)


def train_with_peft(model, ratios=(RATIO,) * STEPS, **options):
    from peft.optimizers import create_loraplus_optimizer

    optimizer = create_loraplus_optimizer(model, torch.optim.AdamW, lr=LR, loraplus_lr_ratio=RATIO, eps=1e-4, **options)
    peaks, losses = [group["lr"] for group in optimizer.param_groups], []
    for share, ratio in zip(SHARES, ratios, strict=True):
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = share * (ratio * LR if peak == RATIO * LR else peak)
        optimizer.zero_grad()
        loss = tuning.answer_loss(model, CHATS)[0]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_same_adapter(run, folder, model, losses):
    from peft import get_peft_model_state_dict

    assert run.series("loss") == pytest.approx(losses, rel=0, abs=1e-5)
    assert run.series("lr") == pytest.approx([LR * share for share in SHARES])
    stored = load_file(export(folder, folder.with_name("peft"), "--adapter") / "adapter_model.safetensors")
    expected = get_peft_model_state_dict(model, save_embedding_layers=False)
    torch.testing.assert_close({name: stored[name] for name in expected}, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("flags", [("--qlora",), ("--no-fast-path",)], ids=["one-pass", "megatrons-step"])
def test_one_process(chat_llama, adapter, few_chats, tmp_path, flags):
    job = ("--lora-load", adapter, "--data-path", few_chats, *JOB, "--save", tmp_path / "out", *flags)
    run = finetune(*job, "--lora-plus-ratio", RATIO, "--weight-decay", 0.1)
    model = tuning.load(chat_llama, adapter, quantized="--qlora" in flags)
    assert_same_adapter(run, tmp_path / "out", model, train_with_peft(model, loraplus_weight_decay=0.1))


def test_a_resume_keeps_the_ratio_in_any_layout_until_it_is_overridden(chat_llama, adapter, few_chats, tmp_path):
    job = ("--lora-load", adapter, "--data-path", few_chats, *JOB, "--weight-decay", 0, "--save", tmp_path / "out")
    first = finetune(*job, "--lora-plus-ratio", RATIO, "--exit-interval", 3, *PP2, ranks=4)  # Sharded, by default.
    second = finetune(*job, "--exit-interval", 4, *TP2, ranks=2)
    assert_refused("finetune", *job, "--lora-plus-ratio", 4, says=("where it was 16", "--override-opt-param-scheduler"))
    third = finetune(*job, "--lora-plus-ratio", 4, "--override-opt-param-scheduler")
    model = tuning.load(chat_llama, adapter)
    losses = train_with_peft(model, (RATIO,) * 4 + (4,))
    assert_same_adapter(joined(joined(first, second), third), tmp_path / "out", model, losses)


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({"use_dora": True, "trainable_token_indices": [2, 5, 200], "modules_to_save": ["norm"]}, PP2),
        ({"targets": ["q_proj", "embed_tokens", "lm_head"]}, TP2),
        pytest.param({"modules_to_save": ["embed_tokens", "lm_head"]}, TP2, marks=pytest.mark.sweep),
    ],
    ids=["dora-rows-norm", "tables", "whole"],
)
def test_other_trained_parameters_get_pefts_groups(chat_llama, few_chats, tmp_path, options, flags):
    start = peft_features.save_adapter(tuning.load(chat_llama), tmp_path / "start", **options)
    job = ("--lora-load", start, "--data-path", few_chats, *JOB, "--weight-decay", 0, "--save", tmp_path / "out")
    run = finetune(*job, "--lora-plus-ratio", RATIO, "--lora-plus-embedding-lr", 3e-4, *flags, ranks=2)
    model = tuning.load(chat_llama, start)
    assert_same_adapter(run, tmp_path / "out", model, train_with_peft(model, loraplus_lr_embedding=3e-4))


def test_on_the_accelerator(accelerator, chat_llama, adapter, few_chats):
    job = ("--lora-load", adapter, "--data-path", few_chats, *JOB, "--weight-decay", 0, "--lora-plus-ratio", RATIO)
    losses = train_with_peft(tuning.load(chat_llama, adapter))
    assert accelerator.succeed("finetune", *job).series("loss") == pytest.approx(losses, rel=0, abs=1e-5)


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--lora-plus-ratio 16", "needs adapters"),
        ("--lora-r 2 --lora-plus-ratio 0", "above 0"),
        ("--lora-r 2 --lora-plus-ratio 16 --decoupled-lr 0.1", "--decoupled-lr"),
        ("--lora-r 2 --loraplus-lr-ratio 16", "Use --lora-plus-ratio"),
    ],
)
def test_refusals(chat_llama, few_chats, flags, says):
    assert_refused("plan", "finetune", "--hf-model", chat_llama, "--data-path", few_chats, *flags.split(), says=says)
