"""Every layout against one process, with all of the embedding's and the head's features on."""

import functools

import pytest
from megatron.core.activation_policy.recompute import checkpointing

from tests.support import tiny
from tests.support.commands import (
    EXPERTS,
    MLA,
    PP2,
    RECOMPUTE,
    ROPE,
    SCRATCH_MODEL,
    SHARDED,
    SHORT_RUN,
    SP,
    TP2,
    VIRTUAL,
    assert_same_gradients,
    assert_same_run,
    grid,
    long,
    pretrain,
)

FEATURES = (
    *("--embed-layernorm", "--embedding-multiplier-scale", 1.5, "--output-layer-slice-num", 3),
    *(
        "--output-layer-memory-mib",
        0.02,
        "--eod-mask-loss",
        "--train-iters",
        4,
        "--eval-interval",
        2,
        "--eval-at-start",
    ),
)
OVERLAPS = ("--overlap-grad-reduce", "--overlap-param-gather", "--ddp-bucket-size", 20000)

LAYOUTS = {
    "dp2-sharded": (2, SHARDED),
    "tp2": (2, TP2),
    "tp2-sp": (2, (*TP2, *SP)),
    "pp2": (2, PP2),
    "virtual": (2, (*PP2, *VIRTUAL)),
    "tp2-pp2": (4, (*TP2, *PP2)),
    "recompute": (1, RECOMPUTE),
    "dp2-overlapped": (2, (*SHARDED, *OVERLAPS)),
    "megatron-tp2-sp": (2, (*TP2, *SP, "--no-fast-path")),
}
MORE_TIED_LAYOUTS = {
    "pp4": (4, ("--pipeline-model-parallel-size", 4)),
    "uneven-stages": (2, (*PP2, "--decoder-first-pipeline-num-layers", 3)),
    "tp2-sp-pp2-recompute": (4, (*TP2, *SP, *PP2, *RECOMPUTE)),
    "distributed-activations": (2, (*TP2, *RECOMPUTE, "--distribute-saved-activations")),
    "selective-recompute": (1, ("--recompute-activations",)),
    "one-micro-batch": (1, ("--micro-batch-size", 8)),
    "rank-of-padding-only": (2, (*TP2, "--make-vocab-size-divisible-by", 256)),
}


@pytest.fixture(scope="module")
def train(corpus, tmp_path_factory):
    @functools.cache
    def run(*flags, ranks=1):
        folder = tmp_path_factory.mktemp("run")
        return pretrain("--data-path", corpus, *SHORT_RUN, *FEATURES, "--save", folder, *flags, ranks=ranks), folder

    return run


def assert_equals_one_process(train, model_flags, ranks, flags, vocabulary=tiny.VOCABULARY):
    expected, expected_folder = train(*model_flags)
    actual, folder = train(*model_flags, *flags, ranks=ranks)
    assert len(expected.series("validation_loss")) == 3
    assert_same_run(actual, expected)
    assert_same_gradients(folder, expected_folder, vocabulary)


IN_CI = dict.fromkeys(LAYOUTS, ("tied_llama",)) | {"tp2": (), "pp2": ("llama",), "dp2-sharded": ("llama",)}


@pytest.mark.parametrize(("layout", "model"), grid(LAYOUTS, ("llama", "tied_llama"), IN_CI))
def test_layout_equals_one_process(request, train, model, layout):
    assert_equals_one_process(train, ("--hf-model", request.getfixturevalue(model)), *LAYOUTS[layout])


@pytest.mark.long
@pytest.mark.parametrize("layout", MORE_TIED_LAYOUTS)
def test_further_layout_equals_one_process(train, tied_llama, layout):
    assert_equals_one_process(train, ("--hf-model", tied_llama), *MORE_TIED_LAYOUTS[layout])


def test_document_mask_reaches_the_middle_stages(train, llama):
    assert_equals_one_process(train, ("--hf-model", llama, "--reset-attention-mask"), *LAYOUTS["virtual"])


@pytest.mark.parametrize(
    ("architecture", "layout"),
    [
        # With learned positions the embedding is not reduce-scattered, so its norm's gradient must not be summed.
        (("--qk-layernorm",), (2, (*TP2, *SP))),
        long((*ROPE, "--window-size", "7,0"), (2, TP2)),
        long((*ROPE, *MLA, "--qk-pos-emb-head-dim", 4), (2, (*PP2, *RECOMPUTE))),
        ((*ROPE, *EXPERTS), (2, ("--expert-model-parallel-size", 2))),
    ],
    ids=["gpt-layernorm", "window", "mla", "experts"],
)
def test_model_from_flags_equals_one_process(train, llama, architecture, layout):
    _, start = train(*SCRATCH_MODEL, *architecture, "--tokenizer-model", llama)
    assert_equals_one_process(train, ("--load", start, "--finetune"), *layout, vocabulary=tiny.WORDS + 3)


def test_recomputing_modules_changes_nothing_and_builds_no_extension(train, llama, monkeypatch):
    monkeypatch.setattr(checkpointing, "load_inline", None)
    model = (*SCRATCH_MODEL, *ROPE, *MLA, "--qk-pos-emb-head-dim", 4, "--tokenizer-model", llama)
    modules = ("--recompute-granularity", "selective", "--recompute-modules", "layernorm", "mla_up_proj")
    assert_equals_one_process(train, model, 1, modules, vocabulary=tiny.WORDS + 3)


def test_fp8_trains_the_down_projections_and_says_so(train, llama):
    model = (*SCRATCH_MODEL, *ROPE, *MLA, "--qk-pos-emb-head-dim", 4, "--tokenizer-model", llama)
    model += ("--init-method-std", 0.2)
    (dense, _), (fp8, _) = train(*model), train(*model, "--fp8-format", "hybrid", *RECOMPUTE)
    assert "fp8 in LinearNoTP layers only" in fp8.stdout
    assert fp8.series("grad_norm") != pytest.approx(dense.series("grad_norm"), rel=1e-4)
    assert_same_run(fp8, dense, tolerance=0.05)


@pytest.mark.parametrize("precision", [("--bf16",), ("--fp16", "--initial-loss-scale", 16)], ids=["bf16", "fp16"])
def test_16_bit_training_follows_fp32(train, tied_llama, precision):
    expected, _ = train("--hf-model", tied_llama)
    actual, _ = train("--hf-model", tied_llama, *precision, *TP2, *SP, ranks=2)
    assert_same_run(actual, expected, tolerance=0.02)
