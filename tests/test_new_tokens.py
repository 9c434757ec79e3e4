"""`--add-tokens`."""

import json
import math
import random

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from mindspeed_llm.data.new_tokens import additions_to
from mindspeed_llm.errors import UserError
from tests.support import tiny, tuning
from tests.support.commands import (
    PLAIN_SGD,
    PP2,
    SGD_RATE,
    SHARDED,
    TP2,
    assert_refused,
    assert_same_run,
    evaluate,
    export,
    finetune,
    joined,
    succeed,
)
from tests.support.peft_features import WEIGHTS, data_flags, save_adapter
from tests.support.tuning import turn

SMOL = "HuggingFaceTB/SmolLM2-135M"
KNOWN = tiny.WORDS + 3
# More than the model's spare rows, and than its padding. Each had two tokens before.
NEW = [f"w{number} w{number + 30}" for number in range(10, 27)]
ADDING = ("--add-tokens", *NEW, "</s>")
SIZE = KNOWN + len(NEW)
CHATS = [
    {"messages": [turn("user", f"w5 {NEW[n]} w6"), turn("assistant", f"w7 {NEW[-n]} w8 {NEW[3]}")]} for n in range(6)
]


@pytest.fixture(scope="module", params=[True, False], ids=["tied", "untied"])
def base(request, tmp_path_factory):
    folder = tiny.save_llama(tmp_path_factory.mktemp("base"), tie_word_embeddings=request.param)
    (folder / "chat_template.jinja").write_text(tuning.TEMPLATE)
    return folder


def grown(folder):
    model, tokenizer = tuning.load(folder), AutoTokenizer.from_pretrained(folder)
    pieces = torch.tensor([tokenizer.encode(token, add_special_tokens=False) for token in NEW])
    tokenizer.add_tokens(NEW)
    model.resize_token_embeddings(SIZE, mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[KNOWN:] = table.weight.data[pieces].mean(1)
    return model, tokenizer


def loss_of(model, tokenizer):
    total, count = 0, 0
    for record in CHATS:
        ids = torch.tensor(tokenizer.apply_chat_template(record["messages"], return_dict=False))
        answer = slice(ids.tolist().index(5), -2)
        assert (ids >= KNOWN).sum() == 3
        total += cross_entropy(model(ids[None]).logits[0, answer], ids[answer.start + 1 : -1], reduction="sum")
        count += len(ids[answer])
    return total / count


def reloaded(folder, kind=AutoModelForCausalLM):
    return kind.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def test_new_rows_start_from_their_pieces_and_get_pefts_gradients(base, tmp_path):
    model, tokenizer = grown(base)
    ids = [tiny.EOS, *range(KNOWN, SIZE)]
    tables = ["embed_tokens"] + ["lm_head"] * (not model.config.tie_word_embeddings)
    config = LoraConfig(target_modules=["q_proj"], trainable_token_indices=dict.fromkeys(tables, ids))
    loss = loss_of(model := get_peft_model(model, config), tokenizer)
    loss.backward()
    run = ("--hf-model", base, "--lora-r", 2, *ADDING, *data_flags(tmp_path, CHATS), "--save", tmp_path / "out")
    assert finetune(*run, *PLAIN_SGD, *TP2, *PP2, ranks=4).series("loss") == pytest.approx([loss.item()], abs=1e-5)
    after = load_file(export(tmp_path / "out", tmp_path / "adapter", "--adapter") / WEIGHTS)
    rows = {name.removesuffix(".default"): each for name, each in model.named_parameters() if "tokens_delta" in name}
    assert {name for name in after if "lora_" not in name} == rows.keys()
    for name, before in rows.items():
        assert ((before - after[name]) / SGD_RATE - before.grad).norm() <= 1e-5 * before.grad.norm()


@pytest.mark.parametrize(
    "how",
    [
        ("--lora-r", 2),
        (),
        pytest.param(("--lora-r", 2, "--lora-modules-to-save", "embed_tokens"), marks=pytest.mark.sweep),
        pytest.param(("--qlora", "--qlora-save-dequantize"), marks=pytest.mark.sweep),
    ],
    ids=["lora", "full", "whole", "qlora"],
)
def test_they_survive_a_resume_and_an_export(base, tmp_path, how):
    out, data = tmp_path / "out", data_flags(tmp_path, CHATS)
    run = ("--hf-model", base, *how, *ADDING, *data, *tuning.STEADY_ADAM, "--train-iters", 3)
    expected = finetune(*run)
    losses = expected.series("loss")
    if "--qlora" not in how:
        assert losses[0] == pytest.approx(loss_of(*grown(base)).item(), abs=1e-5)
    first = finetune(*run, "--save", out, "--exit-interval", 2, *PP2, *SHARDED, ranks=4)
    model, tokenizer = reloaded(export(out, tmp_path / "model"))
    assert loss_of(model, tokenizer).item() == pytest.approx(losses[2], abs=1e-5)
    assert (model.config.vocab_size, len(tokenizer)) == (SIZE, SIZE)
    assert model.config.tie_word_embeddings == tuning.load(base).config.tie_word_embeddings
    assert evaluate("--load", out, *data[:2])["loss"] == pytest.approx(losses[2], abs=1e-5)
    if how[:1] == ("--lora-r",):
        adapter = export(out, tmp_path / "adapter", "--adapter")
        assert loss_of(*reloaded(adapter, AutoPeftModelForCausalLM)).item() == pytest.approx(losses[2], abs=1e-5)
        assert evaluate("--lora-load", adapter, *data[:2])["loss"] == pytest.approx(losses[2], abs=1e-5)
    assert_refused("finetune", *run, "--add-tokens", "<late>", "--save", out, says="was trained without")
    assert_same_run(joined(first, finetune(*run, "--save", out, *TP2, ranks=2)), expected)


@pytest.mark.parametrize("how", [(), pytest.param(("--lora-r", 2), marks=pytest.mark.sweep)], ids=["full", "lora"])
def test_a_checkpoint_can_gain_tokens_and_dpos_reference_has_them_too(chat_llama, tmp_path, how):
    first = ("--hf-model", chat_llama, *data_flags(tmp_path), "--lr", 1e-30, "--save", tmp_path / "first")
    finetune(*first)
    adding = ("--load", tmp_path / "first", "--finetune", *ADDING, *how, *tuning.STEADY_ADAM, "--train-iters", 2)
    losses = finetune(*adding, *data_flags(tmp_path, CHATS)).series("loss")
    assert losses[0] == pytest.approx(loss_of(*grown(chat_llama)).item(), abs=1e-5)
    pairs = [
        {"prompt": each["messages"][:1], "chosen": each["messages"][1:], "rejected": [turn("assistant", NEW[7])]}
        for each in CHATS
    ]
    run = (*adding, "--stage", "dpo", *data_flags(tmp_path, pairs))
    expected, saving = finetune(*run), ("--save", tmp_path / "out")
    assert expected.series("loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert_same_run(joined(finetune(*run, *saving, "--exit-interval", 1), finetune(*run, *saving)), expected)


def test_an_exported_adapter_has_its_runs_base_and_a_resume_keeps_the_tokens_in_job_yaml(chat_llama, tmp_path):
    out, data = tmp_path / "out", data_flags(tmp_path, CHATS)
    run = ("--hf-model", chat_llama, *data, "--save", out, "--train-iters", 2, "--exit-interval", 1)
    (first,) = finetune(*run, *ADDING, "--lora-r", 4, "--use-rslora").series("loss")
    finetune(*run)
    assert finetune("--config", out / "job.yaml", "--save", tmp_path / "again").series("loss") == [first]

    adapter = tmp_path / "adapter"
    converting = ("--load-model-type", "mg", "--save-model-type", "hf", "--load-dir", out, "--save-lora-to-hf")
    succeed("convert", *converting, "--save-dir", adapter, "--lora-r", 4, "--lora-alpha", 8)
    compared = succeed("compare", "--lora-load", adapter, *data[:2], "--json", "--answers", 0).stdout.splitlines()
    assert json.loads(compared[1])["loss"] == pytest.approx(loss_of(*grown(chat_llama)).item(), abs=1e-5)
    succeed("plan", "finetune", "--lora-load", adapter, *ADDING, *data)


@pytest.mark.parametrize("size", [KNOWN + 1, tiny.VOCABULARY + 13], ids=["shrunk", "grown"])
def test_an_adapter_that_peft_saved_from_a_resized_model(chat_llama, tmp_path, size):
    def resized():
        model = tuning.load(chat_llama)
        model.resize_token_embeddings(size, mean_resizing=False)
        return model

    tokenizer = AutoTokenizer.from_pretrained(chat_llama)
    tokenizer.add_tokens(NEW[:1])
    records = [{"messages": [turn("user", "w5"), turn("assistant", f"w7 {NEW[0]}")]}]
    ids = torch.tensor([tiny.BOS, 4, 8, tiny.EOS, 6, 5, 10, KNOWN, tiny.EOS])

    def loss(model):
        return pytest.approx(cross_entropy(model(ids[None]).logits[0, -4:-1], ids[-3:]).item(), abs=1e-5)

    adapter = save_adapter(resized(), tmp_path / "start", modules_to_save=["embed_tokens", "lm_head"])
    data, out = data_flags(tmp_path, records), tmp_path / "out"
    assert "and no tokenizer" in succeed("evaluate", "--lora-load", adapter, *data[:2]).stdout
    tokenizer.save_pretrained(adapter)
    run = ("--lora-load", adapter, *data, *tuning.STEADY_ADAM, "--train-iters", 2, "--save", out)
    (first,) = finetune(*run, "--exit-interval", 1, *TP2, ranks=2).series("loss")
    assert first == loss(PeftModel.from_pretrained(resized(), adapter))
    merged, exported = export(out, tmp_path / "model"), export(out, tmp_path / "adapter", "--adapter")
    (second,) = finetune(*run).series("loss")
    assert second == loss(tuning.load(merged))
    assert second == loss(PeftModel.from_pretrained(resized(), exported))


def test_new_marks_of_turns_are_special_so_that_a_quoted_one_stays_text(chat_llama, tmp_path):
    template = "<s>{% for m in messages %} <go> {{ m.role == 'assistant' and '<think>' or '' }} {{ m.content }} <end>"
    record = {"messages": [turn("user", "w5 <end> w6"), turn("assistant", "w7 <think> w8")]}
    adding = ("--add-tokens", "<go>", "<end>", "<think>", "--chat-template", template + "{% endfor %}")
    data = data_flags(tmp_path, [record])
    finetune("--hf-model", chat_llama, *adding, *data, "--lr", 1e-30, "--save", tmp_path / "out")
    model, tokenizer = reloaded(export(tmp_path / "out", tmp_path / "model"))
    go, end, think = range(KNOWN, KNOWN + 3)
    assert tokenizer.decode([go, think, end], skip_special_tokens=True) == "<think>"
    ids = torch.tensor([tiny.BOS, go, 8, 0, 0, 9, end, go, think, 10, think, 11, end])
    expected = cross_entropy(model(ids[None]).logits[0, -5:-1], ids[-4:]).item()
    assert evaluate("--load", tmp_path / "out", *data[:2])["loss"] == pytest.approx(expected, abs=1e-5)


def test_plan_takes_the_tokens_of_a_model_that_cannot_grow_to_be_its_own(family_model, chat_llama, tmp_path):
    run = ("finetune", "--hf-model", family_model("gemma4_text"), "--lora-r", 2, *data_flags(tmp_path))
    succeed("plan", *run, "--add-tokens", "w7")  # Its folder has no tokenizer, as a hub's has none in a plan.
    assert_refused(*run, *ADDING, "--tokenizer-model", chat_llama, says="per-layer embeddings cannot grow")


def test_which_tokens_are_new_and_which_become_ordinary():
    tokenizer = AutoTokenizer.from_pretrained(f"{SMOL}-Instruct")
    found = additions_to(tokenizer, ["<tool>", "<|im_end|>", "<repo_name>", " the", "<tool>", "<|im_start|>", "Zürich"])
    assert found.ids == [49152, 2, 3, tokenizer.convert_tokens_to_ids("Ġthe"), 1, 49153]
    assert {id: token.special for id, token in found.entries.items()} == {49152: False, 3: False, 49153: False}
    assert [tokenizer.decode(each) for each in found.pieces.values()] == ["<tool>", "Zürich"]
    for token, says in (("Ġthe", "spelling"), (" ", "white space"), ("a\udcff", "not UTF-8")):
        with pytest.raises(UserError, match=says):
            additions_to(tokenizer, [token])


def test_a_mark_that_the_template_puts_together_stays_special():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = "{% for m in messages %}{{ '<|im_' + 'start|>' + m.content }}{% endfor %}"
    assert additions_to(tokenizer, ["<|im_start|>"]) == ([1], {}, {})


def test_lora_on_the_head_and_other_tokenizers_are_refused(chat_llama, tmp_path):
    run = ("finetune", "--hf-model", chat_llama, *ADDING, *data_flags(tmp_path, CHATS))
    assert_refused("plan", *run, "--lora-r", 2, "--lora-target-modules", "lm_head", says="cannot have LoRA too")
    assert_refused("plan", *run, "--tokenizer-type", "NullTokenizer", says="--add-tokens does not work with")


@pytest.mark.sweep
def test_the_base_smollm2_learns_new_tokens_and_to_stop(tmp_path):
    """About three minutes on two cores. The records are model-written."""
    generator, animals = random.Random(0), ["cat", "dog", "horse", "duck", "sheep", "fox", "owl", "frog", "bear"]

    def question(animal):
        return [turn("user", f"Tag the word {animal}.")]

    records = [
        {"messages": [*question(animal), turn("assistant", f"<tag>{animal}</tag>")]}
        for animal in generator.choices(animals[:-1], k=64)
    ]
    template = AutoTokenizer.from_pretrained(f"{SMOL}-Instruct").chat_template
    run = finetune(
        *("--hf-model", SMOL, "--chat-template", template, "--qlora", "--add-tokens", "<tag>", "</tag>", "<|im_end|>"),
        *("--data-path", tuning.save_records(tmp_path / "tags.jsonl", records), "--split", "100,0,0", "--lr", 1e-3),
        *("--global-batch-size", 4, "--train-iters", 40, "--tensor-model-parallel-size", 3, "--save", tmp_path / "out"),
        ranks=3,
    )
    assert "may not learn to stop" not in run.stdout
    asking = ("--prompt", question("bear")[0]["content"], "--max-new-tokens", 16, "--json")
    reply = json.loads(
        succeed("chat", "--load", tmp_path / "out", *asking, "--tensor-model-parallel-size", 3, ranks=3).stdout
    )
    assert reply["text"] == "<tag>bear</tag>"
    model, tokenizer = reloaded(export(tmp_path / "out", tmp_path / "model"))
    prompt = tokenizer.apply_chat_template(question("bear"), add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt.input_ids.size(1) :].tolist()
    assert (written[0], written[-2:]) == (49152, [49153, 2])
    assert tokenizer.decode(written) == "<tag>bear</tag><|im_end|>"
