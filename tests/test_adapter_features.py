"""DoRA, rsLoRA, per-module ranks, whole modules, trained rows, and LoRA on the embedding and the head, against PEFT."""

import json
import math

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from mindspeed_llm.peft.adapter import Adapter
from tests.support import families, tiny, tuning
from tests.support.commands import (
    CP2,
    EP2,
    PP2,
    RECOMPUTE,
    SHARDED,
    SP,
    TP2,
    VIRTUAL,
    assert_refused,
    assert_same_run,
    at_step,
    export,
    finetune,
    joined,
    succeed,
)
from tests.support.peft_features import CHATS, LINEARS, WEIGHTS, assert_step_equals_pefts, data_flags, save_adapter

PATTERNS = {
    "rank_pattern": {"v_proj": 5, r"layers\.2\..*up_proj": 1},
    "alpha_pattern": {"layers.1.self_attn.q_proj": 11},
}
NORMS = ["norm", "post_attention_layernorm"]
# Whether the model is tied, and PEFT's options.
KINDS = {
    "dora, patterns, tied rows": (True, {"use_dora": True, "trainable_token_indices": [200, 2, 5, 131], **PATTERNS}),
    "rslora, tables": (
        True,
        {"use_rslora": True, "targets": [*LINEARS, "embed_tokens", "lm_head"], "rank_pattern": {"lm_head": 2}},
    ),
    "tied whole": (True, {"modules_to_save": ["embed_tokens", "lm_head", *NORMS], "ensure_weight_tying": True}),
    "loosened whole": (True, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "some dora, own rows": (
        False,
        {
            "use_dora": True,
            "targets": ["q_proj", "v_proj", "down_proj"],
            "trainable_token_indices": {"embed_tokens": [5, 6], "lm_head": [250, 2, 77]},
        },
    ),
    "whole head, adapted embedding": (False, {"targets": ["o_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}),
}
DORA, TABLES, TIED, LOOSENED, SOME, MIXED = KINDS
OVERLAPS = (*SHARDED, "--overlap-param-gather")
LAYOUTS = {
    "one": (1, ()),
    "tp, pp": (4, (*TP2, *SP, *PP2)),
    "tp": (2, (*TP2, "--output-layer-slice-num", 3, "--output-layer-memory-mib", 0.01)),
    "coc": (2, (*TP2, "--use-ascend-coc")),
    "coc, sp": (2, (*TP2, *SP, "--use-ascend-coc", *RECOMPUTE)),
    "virtual, dp": (4, (*PP2, *VIRTUAL)),
    "cp": (2, CP2),
    "plain": (2, (*TP2, "--no-fast-path")),
}
IN_CI = {DORA: ["one", "tp, pp", "coc"], TABLES: ["tp, pp", "plain"], TIED: ["tp, pp"], LOOSENED: ["one"], SOME: ["tp"]}


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    folder = tiny.save_llama(
        tmp_path_factory.mktemp("untied"), intermediate_size=128, mlp_bias=True, attention_bias=True
    )
    (folder / "chat_template.jinja").write_text(tuning.TEMPLATE)
    return folder


@pytest.fixture
def start(request, tmp_path):
    def made(kind):
        is_tied, options = KINDS[kind]
        base = request.getfixturevalue("chat_llama" if is_tied else "untied")
        return base, save_adapter(tuning.load(base), tmp_path / "start", **options)

    return made


def cases(in_ci, rows=KINDS, columns=LAYOUTS):
    return [
        pytest.param(row, each, marks=() if each in in_ci.get(row, ()) else pytest.mark.sweep)
        for row in rows
        for each in columns
    ]


@pytest.mark.parametrize(("kind", "layout"), cases(IN_CI))
def test_the_loss_and_the_gradients_are_pefts(start, tmp_path, kind, layout):
    (base, adapter), (ranks, flags) = start(kind), LAYOUTS[layout]
    assert_step_equals_pefts(tuning.load(base), adapter, tmp_path, *flags, ranks=ranks)


def test_dora_on_a_4_bit_base_is_pefts(start, tmp_path):
    base, adapter = start(DORA)
    assert_step_equals_pefts(tuning.load(base, quantized=True), adapter, tmp_path, "--qlora", *TP2, ranks=2)


@pytest.mark.parametrize("flags", [(), pytest.param(("--use-ascend-coc",), marks=pytest.mark.sweep)])
def test_dora_with_dropout_is_pefts_under_the_same_masks(untied, tmp_path, monkeypatch, flags):
    """Each projection drops the same columns of every token, which both sides can be told."""
    adapter = save_adapter(tuning.load(untied), tmp_path / "start", use_dora=True, lora_dropout=0.25)

    def kept(projection, width):
        return (torch.arange(width) + LINEARS.index(projection)) % 4 > 0

    def ours(self, x, dropout):
        return torch.stack([kept(name, x.size(-1)) for name in self._with_a]).expand(*x.shape[:-1], -1, -1).contiguous()

    class Dropout(torch.nn.Module):
        def forward(self, x):
            return x * kept(self.projection, x.size(-1)) / 0.75

    real = PeftModel.from_pretrained

    def from_pretrained(*args, **options):
        model = real(*args, **options).train()
        for name, module in list(model.named_modules()):
            if name.endswith("lora_dropout"):
                module["default"] = Dropout()
                module["default"].projection = name.split(".")[-2]
        return model

    monkeypatch.setattr(Adapter, "_draw_mask", ours)
    monkeypatch.setattr(PeftModel, "from_pretrained", from_pretrained)
    assert_step_equals_pefts(tuning.load(untied), adapter, tmp_path, *TP2, *flags, ranks=2)


@pytest.mark.parametrize(
    ("name", "options", "flags"),
    [
        ("deepseek_v3", {"use_dora": True, "targets": ["q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]}, SP),
        ("gpt2", {"use_dora": True, "targets": ["c_attn", "c_fc"], "modules_to_save": ["wpe", "ln_1"]}, ()),
        *(
            pytest.param(*each, marks=pytest.mark.sweep)
            for each in [
                ("bloom", {"use_dora": True, "targets": ["query_key_value"], "trainable_token_indices": [2, 9]}, SP),
                ("gemma2", {"targets": ["v_proj", "embed_tokens", "lm_head"], "modules_to_save": NORMS}, SP),
                ("gemma3", {"targets": r".*language_model.*q_proj", "trainable_token_indices": [2, 9]}, ()),
                ("qwen3_moe", {"targets": ["q_proj"], "modules_to_save": ["gate", "q_norm"]}, (*SP, *EP2)),
                ("qwen3_5", {"use_dora": True, "targets": r".*language_model.*(proj|proj_qkv|proj_z)"}, SP),
                ("gemma4_text", {"use_dora": True, "targets": LINEARS}, SP),
                (
                    "gpt_oss",
                    {
                        "targets": ["q_proj"],
                        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
                        "rank_pattern": {"experts.gate_up_proj": 1},
                    },
                    (),
                ),
            ]
        ),
    ],
)
def test_other_families(family_model, tmp_path, name, options, flags):
    base = family_model(name)
    adapter = save_adapter(families.load(base), tmp_path / "start", **options)
    ranks = 4 if EP2[0] in flags else 2
    assert_step_equals_pefts(families.load(base), adapter, tmp_path, *families.flags(base), *TP2, *flags, ranks=ranks)


@pytest.mark.parametrize(("kind", "_"), cases({DORA: [0], TABLES: [0], TIED: [0]}, columns=[0]))
def test_resuming_generating_and_both_exports(start, tmp_path, kind, _):
    (base, adapter), out = start(kind), tmp_path / "out"
    run = ("--lora-load", adapter, *data_flags(tmp_path), *tuning.STEADY_ADAM, "--train-iters", 3)
    expected = finetune(*run)
    first = finetune(*run, "--save", out, "--exit-interval", 2, *PP2, *OVERLAPS, ranks=4)
    merged, exported = tuning.load(export(out, tmp_path / "model")), export(out, tmp_path / "adapter", "--adapter")
    for model in (merged, tuning.load(base, exported)):
        assert families.answer_loss(model, CHATS).item() == pytest.approx(expected.series("loss")[2], rel=0, abs=1e-5)
    assert merged.config.tie_word_embeddings == (kind in (DORA, TIED))

    written = succeed("generate", "--load", out, "--prompt", "w5 w6", "--max-new-tokens", 8, "--json", *TP2, ranks=2)
    tokens = json.loads(written.stdout)["token_ids"]
    assert tokens == merged.generate(torch.tensor([[tiny.BOS, 8, 9]]), max_new_tokens=8)[0, 3:].tolist()
    assert_same_run(joined(first, finetune(*run, "--save", out, *TP2, ranks=2)), expected)


FROM_FLAGS = (
    *("--lora-r", 4, "--use-rslora", "--lora-rank-pattern", "v_proj=2", "--lora-alpha-pattern", r"3\.mlp\..*=3"),
    *("--lora-modules-to-save", "final_layernorm", "input_layernorm"),
)
NEW = {
    "dora": ("--use-dora", "--add-tokens", "</s>", "w7"),
    "tables": ("--lora-target-modules", "all-linear", "embed_tokens", "lm_head"),
}


@pytest.mark.parametrize("kind", NEW)
def test_new_adapters_start_as_the_base_and_plan_counts_them(chat_llama, tmp_path, kind):
    def count(context):
        trained = [each for stage in context.model for each in stage.parameters() if each.requires_grad]
        by_token = sum(each[tiny.VOCABULARY :].numel() for each in trained if len(each) == 256)
        (tmp_path / "count").write_text(str(sum(each.numel() for each in trained) - by_token))

    run = ("--hf-model", chat_llama, *FROM_FLAGS, *NEW[kind], *data_flags(tmp_path), "--train-iters", 2)
    first, second = finetune(*run, "--save", tmp_path / "out", "--save-interval", 1, before=at_step(1, count)).series(
        "loss"
    )
    assert first == pytest.approx(families.answer_loss(tuning.load(chat_llama), CHATS).item(), rel=0, abs=1e-5)
    exported = export(tmp_path / "out", tmp_path / "adapter", "--adapter", "--ckpt-step", 1)
    assert families.answer_loss(tuning.load(chat_llama, exported), CHATS).item() == pytest.approx(second, abs=1e-5)
    config = json.loads((exported / "adapter_config.json").read_text())
    assert config["use_rslora"]
    assert list(config["rank_pattern"].values()) == [2] * 4
    assert list(config["alpha_pattern"].values()) == [3] * 3
    planned = json.loads(succeed("plan", "finetune", *run, "--json").stdout)
    assert planned["trained_parameters"] == int((tmp_path / "count").read_text())


@pytest.mark.parametrize(("kind", "_"), cases({DORA: [0], TIED: [0]}, columns=[0]))
def test_dpos_reference_is_the_base_or_the_start(start, tmp_path, kind, _):
    (base, adapter), records = start(kind), tuning.pairs(4)
    run = ("--stage", "dpo", "--lora-load", adapter, *data_flags(tmp_path, records), "--train-iters", 1, *PP2)

    def margin(model, record):
        def log_probability(reply):
            ids, labels = tuning.ids_and_labels(record["prompt"] + record[reply])
            labels[0, -1] = ids[0, -1]
            return -torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], labels[0, 1:], reduction="sum")

        return log_probability("chosen") - log_probability("rejected")

    policy, reference = tuning.load(base, adapter), tuning.load(base)
    margins = torch.stack([margin(policy, each) - margin(reference, each) for each in records])
    expected = -torch.nn.functional.logsigmoid(0.1 * margins).mean().item()
    assert finetune(*run, ranks=2).series("loss") == pytest.approx([expected], rel=0, abs=1e-5)
    from_start = finetune(*run, "--dpo-reference", "start", "--save", tmp_path / "out", ranks=2)
    assert from_start.series("loss") == pytest.approx([math.log(2)], abs=1e-6)


@pytest.mark.parametrize("flags", [(*SHARDED, "--reuse-fp32-param"), pytest.param((), marks=pytest.mark.sweep)])
def test_bf16_follows_fp32_and_keeps_doras_magnitudes_in_fp32(start, tmp_path, flags):
    run = ("--lora-load", start(DORA)[1], *data_flags(tmp_path), *tuning.PLAIN_ADAM, "--train-iters", 3)
    halved = (*run, "--bf16", *flags, "--save", tmp_path / "out")
    actual = joined(finetune(*halved, "--exit-interval", 2, ranks=2), finetune(*halved, ranks=2))
    assert actual.series("loss") == pytest.approx(finetune(*run).series("loss"), abs=0.02)
    tensors = load_file(export(tmp_path / "out", tmp_path / "adapter", "--adapter") / WEIGHTS)
    lengths = [each for name, each in tensors.items() if "magnitude" in name]
    assert lengths
    assert not any(each.equal(each.bfloat16().float()) for each in lengths)


@pytest.mark.parametrize("kind", [DORA, TABLES])
def test_on_the_accelerator(accelerator, start, tmp_path, kind):
    run = ("--lora-load", start(kind)[1], *data_flags(tmp_path), *tuning.STEADY_ADAM, "--train-iters", 2, "--qlora")
    assert_same_run(accelerator.succeed("finetune", *run), finetune(*run))


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (("--use-dora",), "would be ignored without adapters"),
        (("--lora-r", 2, "--use-dora", "--lora-target-modules", "lm_head"), "DoRA does not work on lm_head"),
        (("--lora-r", 2, "--lora-modules-to-save", "q_proj"), "Choose from embed_tokens"),
        (("--lora-r", 2, "--lora-modules-to-save", "lm_head", "--lora-target-modules", "embed_tokens"), "cannot have"),
        (("--lora-r", 2, "--lora-rank-pattern", "proj=4"), "matches no adapted module"),
        (("--lora-r", 2, "--lora-rank-pattern", "v_proj=0"), "--lora-rank-pattern: '0' is not"),
        (("--lora-r", 2, "--lora-alpha-pattern", "(=1"), "--lora-alpha-pattern: missing )"),
    ],
)
def test_refusals(chat_llama, tmp_path, flags, says):
    assert_refused("plan", "finetune", "--hf-model", chat_llama, *data_flags(tmp_path), *flags, says=says)


def test_an_adapter_with_another_frozen_embedding_is_refused(start, tmp_path):
    _, adapter = start(TABLES)
    tensors = load_file(adapter / WEIGHTS)
    tensors["base_model.model.model.embed_tokens.base_layer.weight"][249] += 0.01
    save_file(tensors, adapter / WEIGHTS)
    assert_refused("finetune", "--lora-load", adapter, *data_flags(tmp_path), says="neither trained by it")
