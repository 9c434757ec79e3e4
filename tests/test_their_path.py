"""A tiny model goes through MindSpeed-LLM's whole workflow, with only its flags."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from tests.support import families, theirs, tiny, tuning
from tests.support.commands import PP2, TP2, assert_refused, evaluate, succeed

ROOT = Path(__file__).parents[1]
SCRIPT = (
    "--micro-batch-size 1 --global-batch-size 4 --seq-length 64 --lr 1e-3 --lr-decay-style cosine --min-lr 1e-5 "
    "--lr-warmup-fraction 0.01 --weight-decay 1e-1 --clip-grad 1.0 --adam-beta1 0.9 --adam-beta2 0.95 --seed 42 "
    "--initial-loss-scale 4096 --init-method-std 0.01 --use-distributed-optimizer --reuse-fp32-param --train-iters 3 "
    "--no-gradient-accumulation-fusion --split 100,0,0 --log-interval 1 --save-interval 3 --eval-interval 3 "
    "--eval-iters 0 --no-load-optim --no-load-rng --no-save-optim --no-save-rng --no-shared-storage "
    "--ckpt-format torch "
    "--context-parallel-size 1 --context-parallel-algo ulysses_cp_algo"
)
LORA = "--lora-r 4 --lora-alpha 8 --lora-fusion --lora-target-modules linear_qkv linear_proj linear_fc1 linear_fc2"
TO_HF = ("--load-model-type", "mg", "--save-model-type", "hf", "--model-type-hf", "llama2")


@pytest.fixture(scope="module")
def pretrained(their_model, corpus, tmp_path_factory):
    """The model's flags, and a folder with its data and its checkpoint after pretraining."""
    model, folder = their_model("llama"), tmp_path_factory.mktemp("path")
    layout = ("--target-tensor-parallel-size", 2, "--target-pipeline-parallel-size", 3, "--model-type-hf", "llama2")
    succeed(
        "convert",
        "--load-model-type",
        "hf",
        "--save-model-type",
        "mg",
        "--load-dir",
        model,
        "--save-dir",
        folder / "mg",
        *layout,
    )
    tokenising = ("--tokenizer-type", "PretrainedFromHF", "--tokenizer-name-or-path", model / "words", "--workers", 1)
    records = [{"instruction": text[:11].strip(), "input": "", "output": text} for text in tiny.texts(12)]
    samples = ("--input", tuning.save_records(folder / "alpaca.jsonl", records), "--prompt-type", "llama2")
    for flags in (("--input", corpus), (*samples, "--handler-name", "AlpacaStyleInstructionHandler")):
        succeed("preprocess", *flags, *tokenising, "--output-prefix", folder / "data")
    flags = theirs.flags("llama", model)
    training = ("--data-path", folder / "data_text_document", "--load", folder / "mg", "--save", folder / "pretrained")
    run = succeed("pretrain", *flags, *SCRIPT.split(), *training, "--enable-mg2hf-convert", *TP2, ranks=2)
    assert run.series("iteration") == [1, 2, 3]
    return flags, folder


def greedy(model, tokenizer, text):
    ids = tokenizer(text, return_tensors="pt", add_special_tokens=False).input_ids
    return families.load(model).generate(ids, max_new_tokens=6, do_sample=False)[0, ids.size(1) :].tolist()


def test_the_pretrained_model_converts_back(pretrained, their_model, corpus, tmp_path):
    flags, folder = pretrained
    succeed(
        "convert",
        *TO_HF,
        "--load-dir",
        folder / "pretrained",
        "--save-dir",
        tmp_path,
        "--hf-cfg-dir",
        their_model("llama"),
    )
    converted, at_save = families.tensors(tmp_path), families.tensors(folder / "pretrained" / "mg2hf_iteration3")
    assert all(torch.equal(converted[name], at_save[name]) for name in at_save)
    assert not torch.equal(converted["lm_head.weight"], families.tensors(their_model("llama"))["lm_head.weight"])
    loss = evaluate(*flags, "--load", folder / "pretrained", "--data-path", corpus)["loss"]
    assert loss == pytest.approx(tiny.transformers_loss(tmp_path, tiny.texts(60), 128)[0], abs=1e-5)


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_adapters_train_merge_and_generate(pretrained, their_model, tmp_path, method):
    flags, folder = pretrained
    base, model = folder / "pretrained", their_model("llama")
    if method == "qlora":
        between = ("--load-model-type", "mg", "--save-model-type", "mg", "--load-dir", base, "--qlora-nf4")
        succeed("convert", *between, "--save-dir", base := tmp_path / "nf4", "--target-tensor-parallel-size", 2)
    adapting = (*LORA.split(), *["--qlora"] * (method == "qlora"), "--load", base)
    tuning_flags = ("--finetune", "--stage", "sft", "--is-instruction-dataset", "--prompt-type", "llama2")
    data = ("--data-path", folder / "data", "--no-pad-to-seq-lengths", "--tokenizer-not-use-fast", "--lr", 3e-2)
    saving = ("--save", tmp_path / "lora", "--lora-ckpt-filter")
    run = succeed("finetune", *flags, *SCRIPT.split(), *adapting, *tuning_flags, *data, *saving, *PP2, ranks=2)
    assert run.series("loss")[-1] < run.series("loss")[0]

    merging = ("--load-dir", base, "--lora-load", tmp_path / "lora", *LORA.replace("--lora-fusion", "").split())
    succeed("convert", *TO_HF, *merging, "--save-dir", tmp_path / "hf", "--hf-cfg-dir", model)
    losses = [
        evaluate(*each, "--data-path", folder / "data")["loss"]
        for each in (("--hf-model", tmp_path / "hf"), (*flags, *adapting, "--lora-load", tmp_path / "lora"))
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)

    generating = ("--lora-load", tmp_path / "lora", "--task", "greedy", "do_sample", "--top-p", 0.9, "--use-kv-cache")
    asking = ("--max-new-tokens", 6, "--prompt-type", "llama2", "--prompt", "w5 w12", "--micro-batch-size", 1, "--json")
    output = succeed("generate", *flags, *adapting, *generating, *asking, "--exit-on-missing-checkpoint", *TP2, ranks=2)
    first, _ = map(json.loads, output.stdout.splitlines())
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hf")
    text = tokenizer.apply_chat_template([tuning.turn("user", "w5 w12")], tokenize=False, add_generation_prompt=True)
    assert text == "<s>[INST] w5 w12 [/INST]"
    assert first["token_ids"] == greedy(tmp_path / "hf", tokenizer, text)


def test_inference_needs_no_prompt_and_no_config(their_model, tmp_path):
    model = their_model("gemma2")
    command = (*theirs.flags("gemma2", model), "--load", theirs.write_checkpoint(model, tmp_path, tp=2), "--json")
    reply = json.loads(succeed("generate", *command, "--max-new-tokens", 6, "--train-iters", 5).stdout)
    assert reply["token_ids"] == greedy(model, AutoTokenizer.from_pretrained(model / "words"), f"<s> {reply['prompt']}")
    assert_refused("generate", *command, "--task", "beam_search_with_sampling", says="Use one of greedy")
    assert_refused("generate", *command, "--task", "greedy", "--top-p", 0.5, says="--top-p would be ignored")


def test_their_benchmark_files_are_scored(tmp_path):
    model = tiny.save_llama(tmp_path / "model")
    vocabulary = (model / "tokenizer.json").read_text()
    for word, letter in zip(("w10", "w11", "w12", "w13"), "ABCD", strict=True):
        vocabulary = vocabulary.replace(f'"{word}"', f'"{letter}"')
    (model / "tokenizer.json").write_text(vocabulary.replace('"w14"', '"7"'))
    rows = [[text, "w1", "w2", "w3", "w4", "ABCD"[number % 4]] for number, text in enumerate(tiny.texts(40))]
    rows = [row for row in rows if len(row[0]) < 120]
    for name, part in (("dev/art_dev", rows[:1]), ("test/art_test", rows[1:9]), ("test/law_test", rows[9:14])):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.csv").write_text("".join(",".join(row) + "\n" for row in part))
    (tmp_path / "sums").mkdir()
    tuning.save_records(tmp_path / "sums" / "test.jsonl", [{"question": "w5", "answer": "w6 #### 123"}])
    command = ("--load", model, "--enable-hf2mg-convert", "--task", "mmlu", "gsm8k", "--max-new-tokens", 2)
    command += ("--task-data-path", tmp_path / "test", tmp_path / "sums", "--no-chat-template")
    run = succeed("evaluate", *command, "--evaluation-batch-size", 2)

    def question(row):
        return f"{row[0]}\nA. w1\nB. w2\nC. w3\nD. w4\nAnswer:"

    oracle, tokenizer, right = families.load(model), AutoTokenizer.from_pretrained(model), 0
    for number, row in enumerate(rows[1:14]):
        example = f"{question(rows[0])} {rows[0][5]}\n\n" * (number < 8)
        logits = oracle(tokenizer(example + question(row), return_tensors="pt").input_ids).logits[0, -1]
        right += "ABCD"[logits[13:17].argmax()] == row[5]
    assert f"mmlu acc = {right}/13=" in run.stdout
    assert re.search(r"law +5 .*\ntotal +13 ", run.stdout)
    assert "gsm8k acc = 0/1=" in run.stdout


@pytest.mark.long
@pytest.mark.parametrize("flag", ["--load-dir", "--load"])
def test_the_converters_launcher(pretrained, tmp_path, flag):
    words = [
        flag,
        pretrained[1] / "pretrained",
        *(("--output",) if flag == "--load" else (*TO_HF, "--save-dir")),
        tmp_path,
    ]
    subprocess.run([sys.executable, ROOT / "convert_ckpt_v2.py", *words], check=True)
    families.load(tmp_path)
