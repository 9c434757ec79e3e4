"""`compare`, against transformers and PEFT."""

import json
import math
import shutil
import weakref

import pytest
import torch
import yaml
from transformers import AutoTokenizer

from mindspeed_llm.job.loading import ResolvedModel
from tests import test_new_tokens
from tests.support import families, peft_features, tiny, tuning
from tests.support.commands import EP2, PP2, SP, TP2, VIRTUAL, assert_refused, evaluate, export, finetune, succeed
from tests.support.forking import fork_ranks
from tests.test_adapter_features import DORA, KINDS, TABLES, TIED

RECORDS, NEW = tuning.chats(11, seed=5), 5
ANSWERED = (0, 3, 7)
ASKING = ("--answers", len(ANSWERED), "--max-new-tokens", NEW, "--micro-batch-size", 2)
RUN = (*tuning.PLAIN_ADAM, "--train-iters", 2)


def swept(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def compare(*flags, run=succeed, **options):
    return [json.loads(line) for line in run("compare", *flags, "--json", **options).stdout.splitlines()]


def losses(rows):
    return {row["model"]: row["loss"] for row in rows if "model" in row}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return tuning.save_records(tmp_path_factory.mktemp("held-out") / "records.jsonl", RECORDS)


@torch.no_grad()
def assert_equals(rows, models, folder):
    """`models` are transformers', by their names in the rows."""
    tokenizer, each = AutoTokenizer.from_pretrained(folder), {}
    for row, (name, model) in zip(rows, models.items(), strict=False):
        loss, tokens = tuning.answer_loss(model, RECORDS)
        each[name] = torch.tensor([tuning.answer_loss(model, [record])[0] for record in RECORDS])
        better = {} if name == "tuned" else {"tuned_is_better_on": int((each["tuned"] < each[name]).sum())}
        assert row == better | {
            "model": name,
            "loss": pytest.approx(loss.item(), abs=1e-5),
            "perplexity": pytest.approx(math.exp(loss), rel=1e-5),
            "records": len(RECORDS),
            "tokens": tokens,
        }
    for row, index in zip(rows[len(models) :], ANSWERED, strict=True):
        *asked, answer = RECORDS[index]["messages"]
        ids = torch.tensor([tokenizer.apply_chat_template(asked, add_generation_prompt=True).input_ids])
        expected = {"record": index + 1, "prompt": tokenizer.decode(ids[0]), "answer": answer["content"]}
        for name, model in models.items():
            new = model.generate(input_ids=ids, max_new_tokens=NEW)[0, ids.size(1) :].tolist()
            expected[name] = tokenizer.decode([token for token in new if token != tiny.EOS])
        assert row == expected
    assert any(row["tuned"] != row["base"] for row in rows[len(models) :])


def models_of(folder, adapter, *, quantized):
    tuned, base = tuning.load(folder, adapter, quantized=quantized), tuning.load(folder)
    return {"tuned": tuned, **({"base_4bit": tuning.load(folder, quantized=True)} if quantized else {}), "base": base}


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, ("--qlora",)),
        (2, TP2),
        swept(2, (*TP2, *SP)),
        swept(2, (*PP2, *VIRTUAL, "--qlora")),
        swept(3, ()),
    ],
)
def test_an_adapter_and_its_bases_equal_peft(chat_llama, adapter, records, ranks, flags):
    rows = compare("--lora-load", adapter, "--data-path", records, *ASKING, *flags, ranks=ranks)
    assert_equals(rows, models_of(chat_llama, adapter, quantized="--qlora" in flags), chat_llama)


@pytest.mark.parametrize("kind", [TIED, swept(DORA), swept(TABLES)])
def test_the_base_has_none_of_what_was_trained(chat_llama, records, tmp_path, kind):
    adapter = peft_features.save_adapter(tuning.load(chat_llama), tmp_path, **KINDS[kind][1])
    rows = compare("--lora-load", adapter, "--data-path", records, *ASKING, *PP2, ranks=2)
    assert_equals(rows, models_of(chat_llama, adapter, quantized=False), chat_llama)


@pytest.mark.parametrize("method", [(), swept(("--qlora",))], ids=["full", "qlora"])
def test_a_base_gets_added_tokens_as_the_run_began_them(chat_llama, tmp_path, method):
    data = tuning.save_records(tmp_path / "new.jsonl", test_new_tokens.CHATS)
    files = ("--data-path", data, "--valid-data-path", data, *test_new_tokens.ADDING)
    run = finetune("--hf-model", chat_llama, *files, *RUN, *method, "--eval-at-start", "--save", tmp_path / "out")
    found = losses(compare("--load", tmp_path / "out", *ASKING))
    assert [found.get("base_4bit", found["base"]), found["tuned"]] == pytest.approx(
        run.series("validation_loss"), abs=1e-5
    )


def test_one_model_is_in_memory_at_a_time(adapter, records):
    def before():
        real, alive = ResolvedModel.build, []

        def build(self):
            assert not any(each() is not None for each in alive)
            model = real(self)
            alive.extend(map(weakref.ref, model.pipeline.stages[0].modules()))
            return model

        ResolvedModel.build = build

    assert len(losses(compare("--lora-load", adapter, "--qlora", "--data-path", records, *ASKING, before=before))) == 3


def test_on_the_accelerator(accelerator, chat_llama, adapter, records):
    rows = compare("--lora-load", adapter, "--qlora", "--data-path", records, *ASKING, run=accelerator.succeed)
    assert_equals(rows, models_of(chat_llama, adapter, quantized=True), chat_llama)


def test_a_full_fine_tune_finds_its_base_and_its_validation_files(chat_llama, chats, records, tmp_path):
    base, out = shutil.copytree(chat_llama, tmp_path / "base"), tmp_path / "out"
    finetune("--hf-model", base, "--data-path", chats, "--valid-data-path", records, *RUN, "--save", out)
    moved = base.rename(tmp_path / "moved")
    assert_refused("compare", "--load", out, says="Say where the base is now with --base")
    other = tiny.save_llama(tmp_path / "other", seed=3)
    assert_refused("compare", "--load", out, "--base", other, says="holds other weights")
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"load": str(out), "base": str(moved)}))
    rows = compare("--config", tmp_path / "job.yaml", *ASKING, *PP2, ranks=2)
    assert_equals(rows, {"tuned": tuning.load(export(out, tmp_path / "model")), "base": tuning.load(moved)}, moved)


def test_it_scores_what_the_run_held_out_or_says_why_it_cannot(chat_llama, tmp_path):
    renamed = [{"dialogue": record["messages"]} for record in tuning.chats(40, seed=6)]
    files = [tuning.save_records(tmp_path / f"{part}.jsonl", renamed[part::2]) for part in (0, 1)]
    data = ("--data-path", *files, "--map-keys", "messages=dialogue", "--split", "70,30,0", "--split-method", "random")
    # At this length some records are cut and some skipped.
    short = (*RUN, "--seq-length", 16, "--eval-at-start", "--qlora", "--save", tmp_path / "out")
    before, after = finetune("--hf-model", chat_llama, *data, *short).series("validation_loss")
    found = losses(compare("--load", tmp_path / "out", "--no-original-base", "--answers", 0))
    assert found == pytest.approx({"tuned": after, "base_4bit": before}, abs=1e-5)

    text = succeed("compare", "--load", tmp_path / "out", "--eval-samples", 3, "--max-new-tokens", 2).stdout
    assert text.startswith("3 records that the run held out")
    assert [text.count(f"\n{label} ") for label in ("fine-tuned", "4-bit base", "original base", "record")] == [
        4,
        4,
        4,
        3,
    ]

    tuning.save_records(files[1], renamed[1::2][::-1])
    assert_refused("compare", "--load", tmp_path / "out", says=("have changed", "--data-path"))
    files[1].unlink()
    assert_refused("compare", "--load", tmp_path / "out", says=("cannot be read again", "--data-path"))


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ((), "only one of our checkpoints knows what its run held out"),
        (("--split", "90,10,0"), "compare takes no --split"),
        (("--data-path", "DATA", "--no-original-base"), "without a 4-bit base"),
        swept(("--data-path", 1, "DATA"), "takes no weights"),
        swept(("--map-keys", "question=q"), "without --data-path"),
        swept(("--data-path", "DATA", "--context-parallel-size", 2), "context"),
    ],
)
@pytest.mark.parametrize("command", [("compare",), ("plan", "compare")], ids=" ".join)
def test_refusals(adapter, records, command, flags, says):
    words = [records if each == "DATA" else each for each in flags]
    assert_refused(*command, "--lora-load", adapter, *words, says=says)


def test_plan_sizes_the_larger_base(chat_llama, adapter, records):
    def weights(command, *flags):
        return json.loads(succeed("plan", command, "--lora-load", adapter, *flags, "--json").stdout)["stages"][0][
            "weights_mib"
        ]

    comparing = ("compare", "--data-path", records, "--qlora")
    assert weights(*comparing) == weights("chat") > weights(*comparing, "--no-original-base")
    assert_refused("plan", "compare", "--hf-model", chat_llama, "--qlora", says="there is no fine-tune to compare")


def test_from_python_in_two_layouts_beside_a_loaded_model(chat_llama, adapter):
    def program():
        from mindspeed_llm import api

        loaded = api.load(hf_model=chat_llama, tensor_model_parallel_size=2)
        before = loaded.generate(["w5 w6"], max_new_tokens=NEW)
        for stages in (1, 2):
            result = api.compare(*ASKING, lora_load=adapter, data=RECORDS, pipeline_model_parallel_size=stages)
            assert_equals(result.metrics, models_of(chat_llama, adapter, quantized=False), chat_llama)
        assert loaded.generate(["w5 w6"], max_new_tokens=NEW) == before

    outcome = fork_ranks(program, 2)
    assert outcome.status == 0, outcome.stderr


@pytest.mark.sweep
def test_a_dpo_run_is_compared_on_its_chosen_replies_with_its_reference(chat_llama, chats, pairs, tmp_path):
    finetune("--hf-model", chat_llama, "--data-path", chats, *RUN, "--split", "100,0,0", "--save", tmp_path / "sft")
    assert_refused("compare", "--load", tmp_path / "sft", says="held nothing out")
    data = ("--stage", "dpo", "--data-path", pairs, "--split", "50,50,0")
    finetune("--load", tmp_path / "sft", *data, *RUN, "--save", tmp_path / "dpo")
    held_out = compare("--load", tmp_path / "dpo", "--answers", 0)
    assert held_out[0]["records"] == 7  # The later half of 13.
    expected = {
        name: evaluate("--load", tmp_path / run, "--data-path", pairs)["loss"]
        for name, run in (("tuned", "dpo"), ("base", "sft"))
    }
    assert losses(compare("--load", tmp_path / "dpo", "--data-path", pairs)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.sweep
def test_experts_and_running_text(family_model, chats, tmp_path):
    model = families.flags(family_model("qwen3_moe"))
    finetune(*model, "--lora-r", 2, "--data-path", chats, *RUN, "--save", tmp_path)
    data = ("--data-path", tiny.save_jsonl(tmp_path / "text.jsonl", tiny.texts(5)))
    rows = compare("--load", tmp_path, *data, *ASKING, *EP2, ranks=2)
    sources = {"tuned": ("--load", tmp_path), "base": model}
    expected = {name: evaluate(*flags, *data, "--stage", "sft")["loss"] for name, flags in sources.items()}
    assert losses(rows) == pytest.approx(expected, abs=1e-5)
    assert f"{rows[2]['prompt']} {rows[2]['answer']}" == f"<s> {tiny.texts(5)[0]}"
