"""Fine-tuning against transformers, PEFT and TRL."""

import math

import pytest
import torch

from mindspeed_llm.layers import FlashAttention
from tests.support import tiny, tuning
from tests.support.commands import (
    PP2,
    SP,
    TP2,
    assert_refused,
    assert_same_run,
    evaluate,
    export,
    finetune,
    grid,
    pretrain,
)

# One short of a batch, so every step holds all of them, and a blank.
CHATS, PAIRS = tuning.chats(7, seed=1), tuning.pairs(7, seed=1)
WHOLE_BATCHES = ("--global-batch-size", 8, "--micro-batch-size", 2, "--split", "100,0,0", *tuning.PLAIN_ADAM)


@pytest.fixture(scope="module")
def few_chats(tmp_path_factory):
    return tuning.save_records(tmp_path_factory.mktemp("few") / "chats.jsonl", CHATS)


def assert_follows(run, losses, norms):
    assert run.series("loss") == pytest.approx(losses, rel=0, abs=1e-5)
    assert run.series("grad_norm") == pytest.approx(norms, rel=0, abs=1e-5)


METHODS = ("full", "lora", "qlora")
PATHS = {"plain": (), "packed": ("--pack",), "megatron": ("--pack", "--no-fast-path")}


@pytest.mark.parametrize(
    ("path", "method"), grid(PATHS, METHODS, {"plain": METHODS, "packed": ("lora",), "megatron": ("qlora",)})
)
def test_steps_equal_transformers_with_peft(chat_llama, adapter, few_chats, method, path):
    flags = PATHS[path]
    adapting = {"full": (), "lora": ("--lora-load", adapter), "qlora": ("--lora-load", adapter, "--qlora")}[method]
    # The validations come between the steps: bitsandbytes' own layer stops learning after one.
    validating = ("--train-data-path", few_chats, "--valid-data-path", few_chats, "--eval-interval", 1)
    batches = (*WHOLE_BATCHES[:4], *tuning.PLAIN_ADAM)
    run = finetune("--hf-model", chat_llama, *validating, *batches, "--epochs", 4, *adapting, *flags)
    model = tuning.load(chat_llama, adapter if adapting else None, quantized=method == "qlora")
    losses, norms = tuning.train(model, lambda model: tuning.answer_loss(model, CHATS)[0], 4)
    assert_follows(run, losses, norms)
    assert run.series("validation_loss")[:3] == pytest.approx(losses[1:], rel=0, abs=1e-5)
    assert run.series("tokens") == [tuning.answer_loss(model, CHATS)[1]] * 4


@pytest.mark.parametrize(
    "options",
    [{"targets": ["v_proj"]}, {"targets": ["k_proj", "q_proj", "up_proj"], "use_rslora": True}],
    ids=["values-only", "mixed-rslora"],
)
def test_an_adapter_on_some_projections_equals_peft(chat_llama, few_chats, tmp_path, options):
    adapter = tuning.save_adapter(chat_llama, tmp_path, **options)
    run = finetune("--lora-load", adapter, "--data-path", few_chats, *WHOLE_BATCHES, "--epochs", 3, *TP2, ranks=2)
    assert_follows(run, *tuning.train(tuning.load(chat_llama, adapter), lambda m: tuning.answer_loss(m, CHATS)[0], 3))


def trl_loss(folder, policy, reference, records, tmp_path, **options):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="</s>")
    config = DPOConfig(tmp_path, use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False, **options)
    trainer = DPOTrainer(
        policy, reference, config, train_dataset=Dataset.from_list(records), processing_class=tokenizer
    )
    batch = trainer.data_collator(list(trainer.train_dataset))
    return lambda model: trainer.compute_loss(model, batch)


@pytest.mark.parametrize(
    ("form", "method"), grid(("chat", "text"), METHODS, {"chat": ("full", "qlora"), "text": ("lora",)})
)
def test_dpo_equals_trl(chat_llama, adapter, tmp_path, method, form):
    records = PAIRS
    if form == "text":
        records = [{key: f" {turns[0]['content']}" for key, turns in pair.items()} for pair in PAIRS]
    data = tuning.save_records(tmp_path / "pairs.jsonl", records)
    adapting = {"full": (), "lora": ("--lora-load", adapter), "qlora": ("--lora-load", adapter, "--qlora")}[method]
    flags = ("--hf-model", chat_llama, "--data-path", data, "--stage", "dpo", "--dpo-beta", 0.05, *adapting)
    run = finetune(*flags, *WHOLE_BATCHES, "--epochs", 3)
    policy = tuning.load(chat_llama, adapter if adapting else None, quantized=method == "qlora")
    reference = tuning.load(chat_llama, quantized=method == "qlora")
    loss_of = trl_loss(chat_llama, policy, reference, records, tmp_path, beta=0.05)
    # TRL moves the adapters of a quantised model to bf16.
    for name, parameter in tuning.load(chat_llama, adapter).named_parameters() if method == "qlora" else ():
        if "lora_" in name:
            policy.get_parameter(name).data = parameter.data
    assert_follows(run, *tuning.train(policy, loss_of, 3))
    assert run.series("reward_accuracy")[-1] > 0.5


def test_label_smoothing_mixes_in_the_swapped_pairs(chat_llama, adapter, tmp_path):
    def loss(records, *flags):
        data = tuning.save_records(tmp_path / "pairs.jsonl", records)
        return evaluate("--lora-load", adapter, "--data-path", data, "--stage", "dpo", *flags)["loss"]

    swapped = [pair | {"chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in PAIRS]
    assert loss(PAIRS, "--dpo-label-smoothing", 0.2) == pytest.approx(0.8 * loss(PAIRS) + 0.2 * loss(swapped), abs=1e-5)


@pytest.mark.parametrize(
    ("ranks", "flags"), [(1, ()), (4, (*TP2, *SP, *PP2, "--pack")), (3, ("--micro-batch-size", 2))]
)
def test_evaluate_scores_the_answers(chat_llama, adapter, few_chats, ranks, flags):
    result = evaluate("--lora-load", adapter, "--data-path", few_chats, *flags, ranks=ranks)
    loss, tokens = tuning.answer_loss(tuning.load(chat_llama, adapter), CHATS)
    assert result == pytest.approx(
        {"loss": loss.item(), "perplexity": math.exp(loss.item()), "tokens": tokens}, rel=2e-6
    )


def test_samples_of_very_different_lengths_weigh_by_tokens(chat_llama, tmp_path):
    answers = [" ".join(f"w{size + 3 * index}" for index in range(size)) for size in (1, 2, 19, 39)]
    records = [{"messages": [tuning.turn("user", "w9"), tuning.turn("assistant", answer)]} for answer in answers]
    flags = ("--hf-model", chat_llama, "--data-path", tuning.save_records(tmp_path / "a.jsonl", records))
    flags += ("--split", "100,0,0", "--global-batch-size", 4, *tuning.PLAIN_ADAM, "--epochs", 2)
    expected = tuning.train(tuning.load(chat_llama), lambda model: tuning.answer_loss(model, records)[0], 2)
    for ranks, micro_batch in ((1, 1), (1, 4), (2, 1)):
        assert_follows(finetune(*flags, "--micro-batch-size", micro_batch, ranks=ranks), *expected)


@pytest.mark.parametrize("ranks", [1, 2])
def test_micro_batches_can_weigh_alike(chat_llama, tmp_path, ranks):
    flags = ("--hf-model", chat_llama, "--data-path", tuning.save_records(tmp_path / "a.jsonl", CHATS[:4]))
    flags += ("--split", "100,0,0", "--global-batch-size", 4, *tuning.PLAIN_ADAM)

    def mean_of_means(model):
        return sum(tuning.answer_loss(model, [chat])[0] for chat in CHATS[:4]) / 4

    run = finetune(*flags, "--loss-per-micro-batch", ranks=ranks)
    assert_follows(run, *tuning.train(tuning.load(chat_llama), mean_of_means, 1))


def test_plain_attention_runs_when_asked_for(adapter, few_chats):
    flags = ("--lora-load", adapter, "--data-path", few_chats, *WHOLE_BATCHES)
    run = finetune(*flags, "--attention-backend", "unfused", before=lambda: delattr(FlashAttention, "forward"))
    assert "Megatron's own attention because of --attention-backend" in run.stdout
    assert_same_run(run, finetune(*flags))


def test_a_4_bit_base_survives_megatrons_checks_of_the_replicas(chat_llama, few_chats):
    checks = ("--data-parallel-random-init", "--check-weight-hash-across-dp-replicas-interval", 1)
    assert finetune("--hf-model", chat_llama, "--qlora", "--data-path", few_chats, *checks, ranks=2).series("loss")


@pytest.mark.long
def test_a_dpo_checkpoint_remembers_its_objective(chat_llama, pairs, tmp_path):
    data = ("--data-path", pairs)
    finetune("--hf-model", chat_llama, *data, "--stage", "dpo", "--dpo-beta", 0.5, "--lr", 1e-4, "--save", tmp_path)
    scoring = ("--load", tmp_path, *data, "--stage", "dpo")
    assert evaluate(*scoring) == evaluate(*scoring, "--dpo-beta", 0.5) != evaluate(*scoring, "--dpo-beta", 0.1)
    assert finetune("--load", tmp_path, *data, "--epochs", 2).series("reward_margin")


def test_an_epoch_takes_each_sample_once_in_a_new_order(chat_llama, few_chats):
    run = finetune(
        *("--hf-model", chat_llama, "--data-path", few_chats, "--split", "100,0,0"),
        *("--global-batch-size", 1, "--epochs", 2, "--lora-r", 1),
    )
    sizes = [int((tuning.ids_and_labels(chat["messages"])[1] >= 0).sum()) for chat in CHATS]
    first, second = run.series("tokens")[:7], run.series("tokens")[7:]
    assert sorted(first) == sorted(second) == sorted(sizes)
    assert first != second


def test_long_records_are_counted_aloud_and_never_train_on_nothing(chat_llama, tmp_path):
    sizes = [(2, 2), (2, 30), (30, 2), (3, 0)]
    records = [{"question": "w5 " * asked, "answer": "w6 " * answered} for asked, answered in sizes]
    flags = ("--hf-model", chat_llama, "--data-path", tuning.save_records(tmp_path / "a.jsonl", records))
    run = finetune(*flags, "--seq-length", 16)
    assert "1 truncated at --seq-length, 1 skipped because the answer begins past" in run.stdout
    assert "1 record(s) without a question or a good answer skipped" in run.stdout
    assert run.series("tokens") == [3 + 9]
    assert_refused("finetune", *flags, "--seq-length", 7, ranks=2, says="every answer begins past --seq-length 7")


def test_a_step_with_no_token_to_train_on_warns_and_stays_finite(llama, tmp_path):
    (tmp_path / "ends.txt").write_text("</s> " * 100)
    flags = ("--data-path", tmp_path / "ends.txt", "--split", "100,0,0", "--seq-length", 4, "--eod-mask-loss")
    run = pretrain("--hf-model", llama, *flags, "--train-iters", 3, "--lora-r", 2, ranks=2)
    assert "had no token to train on" in run.stdout
    assert all(map(math.isfinite, run.series("grad_norm")))


def test_running_text_is_trained_whole(chat_llama, tmp_path):
    (tmp_path / "a.txt").write_text(" ".join(tiny.texts(3)))
    flags = ("--hf-model", chat_llama, "--data-path", tmp_path / "a.txt", "--seq-length", 16, "--split", "100,0,0")
    expected = len(" ".join(tiny.texts(3)).split()) + 1
    assert sum(finetune(*flags).series("tokens")) == expected
    assert len(pretrain(*flags, "--epochs", 2, "--qlora").series("loss")) == 2 * math.ceil(expected / 16)


def test_an_overfitted_model_stops_by_itself(llama, tmp_path):
    """The tokenizer has no template, so this also checks that the default one reaches the exported model."""
    from transformers import AutoTokenizer

    data = tuning.save_records(tmp_path / "a.jsonl", [{"question": "w5 w6", "answer": "w7 w8 w9"}])
    run = finetune("--hf-model", llama, "--data-path", data, "--epochs", 15, "--lr", 3e-3, "--save", tmp_path / "out")
    assert "default chat template" in run.stdout
    folder = export(tmp_path / "out", tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        [tuning.turn("user", "w5 w6")], add_generation_prompt=True, return_tensors="pt"
    )
    answer = tuning.load(folder).generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].size(1) :]
    assert tokenizer.decode(answer) == "w7 w8 w9 </s>"


@pytest.mark.long
@pytest.mark.parametrize("precision", [("--bf16",), ("--fp16", "--initial-loss-scale", 16)], ids=["bf16", "fp16"])
@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_16_bit_adapters_follow_fp32(adapter, few_chats, pairs, precision, stage):
    flags = ("--lora-load", adapter, "--stage", stage, "--data-path", pairs if stage == "dpo" else few_chats)
    flags += (*WHOLE_BATCHES, "--train-iters", 2)
    assert_same_run(finetune(*flags, *precision, *PP2, ranks=2), finetune(*flags), tolerance=0.02)


@pytest.mark.parametrize(
    ("extra", "says"),
    [
        (("--lora-r", 2, "--lora-target-modules", "linear_qvk"), "this model has no 'linear_qvk'"),
        (("--lora-alpha", 8), "would be ignored without adapters"),
        (("--lora-r", 2, "--qlora-double-quant"), "without --qlora"),
        (("--lora-r", 2, "--lora-dropout", 1), "--lora-dropout"),
        (("--lora-r", 2, "--ckpt-format", "torch"), "adapters do not work with --ckpt-format torch"),
        (("--lora-load", "nowhere"), "adapter_config.json"),
        (("--dpo-beta", 0.3), "without --stage dpo"),
        (("--stage", "dpo"), "line 1: --stage dpo needs"),
        (("--epochs", 1, "--train-iters", 1), "only one of"),
        (("--lr-warmup-iters", 10), "the schedule's 1 steps"),
        (("--iterations-to-skip", 1), "does not apply to samples"),
        (("--qlora-save-dequantize",), "without --qlora"),
        (("--attention-backend", "flash", "--no-fast-path"), "--attention-backend flash"),
        (("--lora-r", 2, "--base", "elsewhere"), "--base would be ignored"),
        (("--epochs", 0), "--epochs"),
        (("--eod-mask-loss",), "does not apply to samples"),
        (("--map-keys", "Q=question"), "'Q' is not one of"),
        (("--chat-template", "nowhere.jinja"), "there is no file"),
        (("--chat-template", "{% if %}"), "the chat template fails"),
    ],
    ids=lambda value: " ".join(map(str, value))[:40] if isinstance(value, tuple) else "",
)
def test_bad_flags_get_one_message(chat_llama, few_chats, extra, says):
    assert_refused("finetune", "--hf-model", chat_llama, "--data-path", few_chats, *extra, says=says)


def test_adapters_that_do_not_fit_are_refused(chat_llama, llama, adapter, few_chats, tmp_path):
    data = ("--data-path", few_chats)
    assert_refused("finetune", "--lora-load", adapter, "--lora-r", 4, *data, says="--lora-r contradicts")
    assert_refused("finetune", "--lora-load", adapter, "--hf-model", llama, *data, says="has shape")
    assert_refused("finetune", "--hf-model", adapter, *data, says="Give it to --lora-load")
    biased = tuning.save_adapter(chat_llama, tmp_path / "biased", bias="all")
    assert_refused("finetune", "--lora-load", biased, *data, says="its bias is 'all'")
    partial = tuning.save_adapter(chat_llama, tmp_path / "partial", ["q_proj"], layers_to_transform=[1])
    assert_refused("finetune", "--lora-load", partial, *data, says="it lacks")


def test_a_nan_in_a_base_weight_is_an_error(few_chats, tmp_path):
    model = tuning.load(tiny.save_llama(tmp_path))
    with torch.no_grad():
        model.model.layers[3].mlp.down_proj.weight[5, -1] = math.nan
    model.save_pretrained(tmp_path)
    flags = ("--hf-model", tmp_path, "--data-path", few_chats, "--qlora", *TP2)
    assert_refused("finetune", *flags, ranks=2, says="model.layers.3.mlp.down_proj.weight holds NaN")
