import functools
import math

import pytest
import torch
from transformers import LlamaForCausalLM

from mindspeed_llm import device
from mindspeed_llm.training.metrics import TrainingMetrics
from tests.support import tiny
from tests.support.commands import PP2, SHORT_RUN, SP, TP2, VIRTUAL, evaluate, long, pretrain, record_batches
from tests.support.ranks import relative_error

RECORDS = tiny.texts(11, seed=5)
# The first layer's, whose gradients have come through all the others.
SAME_LAYOUT = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "decoder.layers.0.input_layernorm.weight": "model.layers.0.input_layernorm.weight",
    "decoder.layers.0.self_attention.linear_proj.weight": "model.layers.0.self_attn.o_proj.weight",
    "decoder.layers.0.pre_mlp_layernorm.weight": "model.layers.0.post_attention_layernorm.weight",
    "decoder.layers.0.mlp.linear_fc2.weight": "model.layers.0.mlp.down_proj.weight",
}


@pytest.fixture(scope="module")
def records_file(tmp_path_factory):
    return tiny.save_jsonl(tmp_path_factory.mktemp("records") / "records.jsonl", RECORDS)


def train_with_transformers(folder, steps, forward=lambda model, tokens: model(tokens).logits):
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3)
    losses, norms = [], []
    for tokens, labels, counted, _ in steps:
        logits = forward(model, tokens)
        loss = torch.nn.functional.cross_entropy(logits[counted.bool()], labels[counted.bool()])
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
    return losses, norms


def assert_trains_like_transformers(folder, corpus, tmp_path, flags, steps, **oracle):
    run = pretrain(
        *("--hf-model", folder, "--data-path", corpus, *SHORT_RUN, "--train-iters", steps),
        *("--lr-decay-style", "constant", "--weight-decay", 0.1, *flags),
        before=functools.partial(record_batches, tmp_path / "batches.pt"),
    )
    batches = torch.cat(torch.load(tmp_path / "batches.pt"), dim=1).split(8, dim=1)
    losses, norms = train_with_transformers(folder, batches, **oracle)
    assert len(losses) == steps
    assert run.series("loss") == pytest.approx(losses, rel=0, abs=1e-5)
    assert run.series("grad_norm") == pytest.approx(norms, rel=0, abs=1e-5)
    assert run.series("tokens") == [int(batch[2].sum()) for batch in batches]


@pytest.mark.parametrize("model", [long("llama"), "tied_llama"])
@pytest.mark.parametrize("flags", [(), ("--no-fast-path",), ("--eod-mask-loss",)], ids=["fast", "megatron", "masked"])
def test_ten_steps_equal_transformers_with_adamw(request, model, flags, corpus, tmp_path):
    assert_trains_like_transformers(request.getfixturevalue(model), corpus, tmp_path, flags, steps=10)


@pytest.mark.parametrize("products_in", [torch.float32, torch.bfloat16])
def test_bf16_gradients_are_within_twice_transformers_error(tied_llama, corpus, tmp_path, products_in):
    def before():
        device.current().product_dtype = lambda dtype: products_in if dtype == torch.bfloat16 else dtype
        record_batches(tmp_path / "batches.pt")
        TrainingMetrics.on_train_end = lambda self, context: save_gradients(context.model[0].module.module)

    def save_gradients(stage):
        grads = {name: parameter.main_grad for name, parameter in stage.named_parameters()}
        torch.save({theirs: grads[ours] for ours, theirs in SAME_LAYOUT.items()}, tmp_path / "grads.pt")

    def transformers_gradients(dtype):
        model = LlamaForCausalLM.from_pretrained(tied_llama, dtype=torch.bfloat16)
        frequencies = model.model.rotary_emb.inv_freq
        model.to(dtype).model.rotary_emb.inv_freq = frequencies
        torch.nn.functional.cross_entropy(model(tokens).logits.flatten(0, 1).float(), labels.flatten()).backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    step = (*SHORT_RUN, "--train-iters", 1, "--clip-grad", 0, "--bf16")
    pretrain("--hf-model", tied_llama, "--data-path", corpus, *step, before=before)
    tokens, labels, *_ = torch.cat(torch.load(tmp_path / "batches.pt"), dim=1)
    exact, plain = map(transformers_gradients, (torch.float32, torch.bfloat16))
    for name, ours in torch.load(tmp_path / "grads.pt").items():
        assert relative_error(ours[: len(exact[name])], exact[name]) <= 2 * relative_error(plain[name], exact[name]), (
            name
        )


@pytest.mark.parametrize("path", [(), ("--no-fast-path",)], ids=["fast", "megatron"])
def test_multipliers_and_soft_cap_equal_plain_pytorch(tied_llama, corpus, tmp_path, path):
    def forward(model, tokens):
        logits = model(inputs_embeds=model.model.embed_tokens(tokens) * 1.7).logits
        return torch.tanh(logits * 0.8 / 1.5) * 1.5

    flags = ("--embedding-multiplier-scale", 1.7, "--output-multiplier-scale", 0.8, "--output-logit-softcapping", 1.5)
    assert_trains_like_transformers(tied_llama, corpus, tmp_path, (*flags, *path), steps=3, forward=forward)


def test_reset_attention_mask_scores_each_document_alone(llama, corpus, tmp_path):
    def forward(model, tokens):
        rows = [row.tensor_split(((row[:-1] == tiny.EOS).nonzero().flatten() + 1).tolist()) for row in tokens]
        return torch.stack([torch.cat([model(document[None]).logits[0] for document in row]) for row in rows])

    assert_trains_like_transformers(llama, corpus, tmp_path, ("--reset-attention-mask",), steps=3, forward=forward)


def assert_evaluates_like_transformers(folder, records_file, *flags, ranks=1):
    result = evaluate("--hf-model", folder, "--data-path", records_file, "--seq-length", 32, *flags, ranks=ranks)
    loss, tokens = tiny.transformers_loss(folder, RECORDS, window=32)
    assert result == {
        "loss": pytest.approx(loss, rel=0, abs=1e-5),
        "perplexity": pytest.approx(math.exp(loss), rel=1e-5),
        "tokens": tokens,
    }


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, ()),
        (1, ("--no-fast-path", "--micro-batch-size", 3)),
        (3, ("--micro-batch-size", 2)),
        (2, (*TP2, *SP, "--micro-batch-size", 2)),
        (2, (*PP2, *VIRTUAL)),
        (4, ("--pipeline-model-parallel-size", 4)),
    ],
    ids=["one", "megatron", "dp3", "tp2-sp", "virtual", "pp4"],
)
def test_evaluate_with_tied_weights(tied_llama, records_file, ranks, flags):
    assert_evaluates_like_transformers(tied_llama, records_file, *flags, ranks=ranks)


LLAMA3_ROPE = {
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@pytest.mark.parametrize(
    ("changes", "ranks"),
    [
        ({}, 2),
        ({"attention_bias": True}, 1),
        ({"attention_bias": True}, 2),
        ({"attention_bias": True, "mlp_bias": True, "shard_size": "100KB"}, 2),
        ({"num_key_value_heads": 8, "rms_norm_eps": 1e-2}, 2),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.5, "rope_theta": 500.0}}, 1),
        (
            {
                "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3_ROPE},
                "max_position_embeddings": 2**17,
            },
            1,
        ),
    ],
    ids=["plain", "qkv-bias", "qkv-bias-tp2", "all-biases-sharded-files", "no-groups", "linear-rope", "llama3-rope"],
)
def test_evaluate_llama_variants(tmp_path, records_file, changes, ranks):
    folder = tiny.save_llama(tmp_path, **changes)
    assert_evaluates_like_transformers(folder, records_file, "--tensor-model-parallel-size", ranks, ranks=ranks)


def test_evaluate_smollm2(tmp_path):
    """The one test that downloads: 270 MB."""
    from pydoc_data.topics import topics

    name, records = "HuggingFaceTB/SmolLM2-135M", [topics["assert"], topics["pass"], "Zürich, 東京 and 🙂"]
    result = evaluate(
        "--hf-model", name, "--data-path", tiny.save_jsonl(tmp_path / "a.jsonl", records), "--seq-length", 256
    )
    loss, tokens = tiny.transformers_loss(name, records, window=256)
    assert result["tokens"] == tokens
    assert result["loss"] == pytest.approx(loss, rel=0, abs=1e-4)
