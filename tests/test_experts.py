"""Grouped experts against Megatron's own, which share their checkpoints."""

import pytest

from tests.support import families, tiny
from tests.support.commands import (
    EP2,
    EXPERTS,
    MLA,
    ROPE,
    SCRATCH_MODEL,
    SHARDED,
    SHORT_RUN,
    assert_refused,
    assert_same_run,
    evaluate,
    export,
    joined,
    long,
    pretrain,
)

OWN = ("--no-fast-path",)


@pytest.fixture(scope="module")
def scratch(llama, corpus):
    model = (*SCRATCH_MODEL, *ROPE, *EXPERTS, "--tokenizer-model", llama, "--init-method-std", 0.1)
    return *model, "--data-path", corpus, *SHORT_RUN, "--train-iters", 3, "--eval-samples", 4


@pytest.mark.parametrize(("ranks", "layout"), [(2, (*EP2, *SHARDED)), long(1, ())], ids=["ep2", "one"])
def test_either_kind_starts_alike_and_resumes_from_the_other(scratch, tmp_path, ranks, layout):
    command = (*scratch, *layout, "--save", tmp_path)
    first, second = (pretrain(*command, *kind, "--exit-interval", 1, ranks=ranks) for kind in ((), OWN))
    third = pretrain(*command, ranks=ranks)
    assert_same_run(joined(joined(first, second), third), pretrain(*scratch, *layout, *OWN, ranks=ranks))


@pytest.mark.long
def test_the_balance_loss_and_dropped_tokens_equal_megatrons(scratch):
    for flags in (("--moe-aux-loss-coeff", 0.1), ("--moe-expert-capacity-factor", 0.7)):
        assert_same_run(pretrain(*scratch, *flags), pretrain(*scratch, *flags, *OWN))


DEEPSEEK = (*MLA, "--qk-pos-emb-head-dim", 4, "--qk-layernorm", "--attention-latent-norm-epsilon", 1e-6)
DEEPSEEK += ("--moe-router-score-function", "sigmoid", "--moe-router-enable-expert-bias", "--moe-layer-freq", "[0,1]")
DEEPSEEK += ("--moe-router-topk-scaling-factor", 2, "--moe-shared-expert-intermediate-size", 96)


@pytest.mark.parametrize(
    ("flags", "model_type"),
    [((), "mixtral"), long(("--qk-layernorm", "--moe-layer-freq", 2), "qwen3_moe"), long(DEEPSEEK, "deepseek_v3")],
)
def test_experts_built_from_flags_export_as_the_family_that_fits(scratch, corpus, tmp_path, flags, model_type):
    pretrain(*scratch, *flags, "--save", tmp_path / "out")
    model = export(tmp_path / "out", tmp_path / "model")
    assert families.load(model).config.model_type == model_type
    loss, _ = tiny.transformers_loss(model, tiny.texts(60), 32)
    assert evaluate("--load", tmp_path / "out", "--data-path", corpus)["loss"] == pytest.approx(loss, abs=1e-5)


def test_a_routers_bias_stays_exact_in_bf16(family_model, corpus, tmp_path):
    base = family_model("deepseek_v3")
    pretrain(
        *families.flags(base),
        "--data-path",
        corpus,
        *SHORT_RUN,
        "--train-iters",
        1,
        "--bf16",
        "--save",
        tmp_path / "out",
    )
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    assert families.tensors(export(tmp_path / "out", tmp_path / "model"))[name].equal(families.tensors(base)[name])


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (("--expert-model-parallel-size", 3), "does not divide the 16 experts"),
        (EP2, "Use --nproc 2"),
        (("--lora-r", 2, "--moe-router-bias-update-rate", 0.1), "adapters do not work with --moe-router-bias"),
        (("--use-rope-scaling",), "does not combine with this model's own rope"),
        (("--num-experts", 4), "contradicts the config.json"),
    ],
)
def test_what_cannot_work_is_refused(family_model, corpus, flags, says):
    model = families.flags(family_model("deepseek_v3"))
    assert_refused("pretrain", *model, "--data-path", corpus, "--train-iters", 1, *flags, says=says)


@pytest.mark.long
def test_a_checkpoint_remembers_sinkhorn_routing_and_is_not_exported(scratch, corpus, tmp_path):
    sinkhorn, scoring = ("--moe-router-load-balancing-type", "sinkhorn"), ("--load", tmp_path, "--data-path", corpus)
    pretrain(*scratch, *sinkhorn, "--save", tmp_path)
    assert evaluate(*scoring) == evaluate(*scoring, *sinkhorn) != evaluate(*scoring, sinkhorn[0], "none")
    assert_refused("export", "--load", tmp_path, "--output", tmp_path / "model", says="chooses experts")
