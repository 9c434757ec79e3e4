"""Fine-tuning in every layout against one process, and resuming it."""

import functools
import shutil

import pytest
import torch

from tests.support import tiny, tuning
from tests.support.commands import (
    PP2,
    RECOMPUTE,
    SCRATCH_MODEL,
    SHARDED,
    SHORT_RUN,
    SP,
    TP2,
    VIRTUAL,
    assert_refused,
    assert_same_gradients,
    assert_same_run,
    evaluate,
    finetune,
    grid,
    joined,
    long,
    pretrain,
    saved_tensors,
)

# An epoch is three steps of chats or two of pairs, and ends with a short batch.
RUN = ("--global-batch-size", 8, "--micro-batch-size", 2, "--split", "80,20,0", *tuning.STEADY_ADAM, "--train-iters", 4)
BLOCK_RECOMPUTE = ("--recompute-granularity", "full", "--recompute-method", "block", "--recompute-num-layers", 1)
OVERLAPPED = (*SHARDED, "--overlap-grad-reduce", "--overlap-param-gather", "--ddp-bucket-size", 1000)
LAYOUTS = {
    "tp2": (2, TP2),
    "tp2-sp": (2, (*TP2, *SP)),
    "pp2": (2, PP2),
    "dp2": (2, ()),
    "recompute": (1, RECOMPUTE),
}


@pytest.fixture(scope="module")
def flags_of(chat_llama, adapter, chats, pairs):
    model, lora = ("--hf-model", chat_llama), ("--lora-load", adapter)
    sft, dpo = ("--data-path", chats, *RUN), ("--data-path", pairs, "--stage", "dpo", *RUN)
    return {
        "full": (*model, *sft),
        "lora": (*lora, *sft),
        "qlora": (*lora, "--qlora", *sft),
        "dpo": (*model, *dpo),
        "dpo-qlora": (*lora, "--qlora", *dpo),
        "packed": (*lora, *sft, "--pack"),
        "fresh": (*model, "--lora-r", 5, *sft),
    }


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    @functools.cache
    def run(*flags, ranks=1):
        folder = tmp_path_factory.mktemp("run")
        return finetune(*flags, "--save", folder, ranks=ranks), folder

    return run


def assert_equals_one_process(train, flags, ranks, layout):
    (expected, expected_folder), (actual, folder) = train(*flags), train(*flags, *layout, ranks=ranks)
    assert expected.series("validation_loss")
    assert_same_run(actual, expected)
    assert_same_gradients(folder, expected_folder, tiny.VOCABULARY)


IN_CI = {
    "tp2": ("qlora",),
    "tp2-sp": ("full", "lora", "dpo-qlora"),
    "pp2": ("full", "qlora"),
    "dp2": ("lora", "dpo-qlora"),
    "recompute": ("qlora",),
}


@pytest.mark.parametrize(("layout", "method"), grid(LAYOUTS, ("full", "lora", "qlora", "dpo", "dpo-qlora"), IN_CI))
def test_layout_equals_one_process(train, flags_of, method, layout):
    assert_equals_one_process(train, flags_of[method], *LAYOUTS[layout])


@pytest.mark.parametrize(
    ("method", "ranks", "layout"),
    [
        long("lora", 1, BLOCK_RECOMPUTE),
        ("lora", 2, (*PP2, *BLOCK_RECOMPUTE)),
        ("lora", 2, (*OVERLAPPED, *RECOMPUTE)),
        pytest.param("lora", 2, (*PP2, *VIRTUAL), marks=pytest.mark.long),
        ("packed", 4, ("--pipeline-model-parallel-size", 4, *RECOMPUTE)),
        pytest.param("packed", 4, (*TP2, *SP, *PP2, "--recompute-activations"), marks=pytest.mark.long),
        long("fresh", 4, (*TP2, *PP2)),
        ("dpo", 2, OVERLAPPED),
        ("dpo-qlora", 2, (*PP2, *VIRTUAL, *RECOMPUTE)),
    ],
    ids=lambda value: " ".join(map(str, value))[:50] if isinstance(value, tuple) else None,
)
def test_further_layout_equals_one_process(train, flags_of, method, ranks, layout):
    assert_equals_one_process(train, flags_of[method], ranks, layout)


def test_a_checkpoint_holds_only_the_adapters_and_each_has_a_gradient(train, flags_of):
    tensors = saved_tensors(train(*flags_of["qlora"])[1])
    assert all(".adapter." in key for key in tensors)
    moments = [tensor for key, tensor in tensors.items() if ".exp_avg." in key]
    assert len(moments) == 4 * 7 * 2
    assert all(moment.any() for moment in moments)


DROPOUT = ("--lora-dropout", 0.2)


@pytest.mark.parametrize(
    ("method", "ranks", "flags"),
    [
        long("full", 1, ()),
        long("lora", 2, (*TP2, *SP, *DROPOUT)),
        ("qlora", 2, (*TP2, *DROPOUT, "--qlora-double-quant", "--qlora-save-dequantize")),
        ("packed", 2, (*SHARDED, "--bf16")),
        long("dpo", 2, PP2),
        long("dpo-qlora", 1, ()),
    ],
)
def test_resuming_repeats_the_unbroken_run_across_an_epochs_end(train, flags_of, tmp_path, method, ranks, flags):
    command = (*flags_of[method], *flags)
    first = finetune(*command, "--save", tmp_path, "--exit-interval", 1, ranks=ranks)
    second = finetune(*command, "--save", tmp_path, ranks=ranks)
    assert first.series("iteration") == [1]
    assert_same_run(joined(first, second), train(*command, ranks=ranks)[0], tolerance=0)


@pytest.mark.parametrize("double", [(), long(("--qlora-double-quant",))], ids=["off-block-edges", "double"])
@pytest.mark.parametrize(
    ("before", "after"), [((2, TP2), (2, PP2)), long((1, ()), (2, TP2))], ids=["from-tp2", "to-tp2"]
)
def test_resuming_in_another_layout_rebuilds_the_same_4_bit_base(train, llama, chats, tmp_path, double, before, after):
    data = ("--data-path", chats, "--micro-batch-size", 2)
    command = ("--hf-model", llama, "--qlora", *double, *data, *RUN, *before[1])
    first = finetune(*command, "--save", tmp_path, "--exit-interval", 2, ranks=before[0])
    second = finetune(*data, "--save", tmp_path, *after[1], ranks=after[0])
    assert_same_run(joined(first, second), train(*command, ranks=before[0])[0])


def test_more_epochs_go_on_where_the_run_ended(chat_llama, chats, tmp_path):
    command = ("--hf-model", chat_llama, "--data-path", chats, "--lora-r", 2, *RUN[:-2])
    first = finetune(*command, "--epochs", 1, "--save", tmp_path)
    assert "Raise --epochs" in finetune(*command, "--epochs", 1, "--save", tmp_path).stdout
    second = finetune(*command, "--epochs", 2, "--save", tmp_path)
    assert joined(first, second).series("loss") == finetune(*command, "--epochs", 2).series("loss")


def test_another_run_cannot_take_over_a_folder(train, flags_of, pairs):
    lora, full = (train(*flags_of[method])[1] for method in ("lora", "full"))
    for extra, says in [
        (("--qlora",), "trained without --qlora"),
        (("--lora-alpha", 9), "--lora-alpha contradicts"),
        (("--pack",), "its --pack was False"),
        (("--global-batch-size", 4), "its --global-batch-size was 8"),
        (("--stage", "dpo", "--data-path", pairs), "its stage was sft"),
    ]:
        assert_refused("finetune", *flags_of["lora"], *extra, "--save", lora, says=says)
    assert_refused("finetune", *flags_of["lora"], "--save", full, says="it has no adapters")


def test_the_base_is_checked_and_may_move(chats, tmp_path):
    base, data = tiny.save_llama(tmp_path / "base"), ("--data-path", chats)
    finetune("--hf-model", base, *data, *RUN, "--qlora", "--save", tmp_path / "out")
    expected = evaluate("--load", tmp_path / "out", *data)
    shutil.move(base, tmp_path / "moved")
    assert_refused("evaluate", "--load", tmp_path / "out", *data, says="--base")
    assert evaluate("--lora-load", tmp_path / "out", *data, "--base", tmp_path / "moved") == expected
    tiny.save_llama(base, seed=1)
    assert_refused("evaluate", "--load", tmp_path / "out", *data, says="holds other weights")
    assert_refused("export", "--load", tmp_path / "out", "--output", tmp_path / "model", says="holds other weights")
    assert not (tmp_path / "model").exists()


@pytest.mark.long
@pytest.mark.parametrize("method", [(), ("--lora-r", 2)], ids=["full", "lora"])
def test_dpo_starts_from_a_fine_tuned_checkpoint_as_its_reference(train, flags_of, pairs, tmp_path, method):
    command = (
        "--load",
        train(*flags_of["full"], *TP2, ranks=2)[1],
        "--stage",
        "dpo",
        "--data-path",
        pairs,
        *RUN,
        *method,
    )
    unbroken, _ = train(*command)
    assert unbroken.series("loss")[0] == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-6)
    first = finetune(*command, "--save", tmp_path, "--exit-interval", 2)
    assert_same_run(joined(first, finetune(*command, "--save", tmp_path, *TP2, ranks=2)), unbroken)


def test_qlora_reaches_the_replicated_linears_of_latent_attention(train, llama, corpus, chats, tmp_path):
    latent = (
        "--multi-latent-attention",
        "--q-lora-rank",
        16,
        "--kv-lora-rank",
        8,
        "--qk-head-dim",
        8,
        "--v-head-dim",
        6,
    )
    model = (*SCRATCH_MODEL, "--position-embedding-type", "rope", *latent, "--qk-pos-emb-head-dim", 4)
    pretrain(
        *model, "--tokenizer-model", llama, "--data-path", corpus, *SHORT_RUN, "--train-iters", 1, "--save", tmp_path
    )
    flags = ("--load", tmp_path, "--qlora", "--data-path", chats, *RUN, "--seq-length", 32)
    assert_equals_one_process(train, flags, 2, (*PP2, *RECOMPUTE, "--micro-batch-size", 1))
    assert saved_tensors(train(*flags)[1])[
        "decoder.layers.1.self_attention.linear_kv_down_proj.adapter.kv_a_proj_with_mqa_B"
    ].any()
