"""An export's tokenizer, config and model card. `scripts/check_exports.py` reads exports with the other tools."""

import json
import shutil

import pytest
from huggingface_hub import ModelCard
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from mindspeed_llm.checkpoint import model_card
from mindspeed_llm.checkpoint.record import RunRecord
from mindspeed_llm.hf import older_spellings
from mindspeed_llm.hub import tokenizer_files
from mindspeed_llm.models.families import all_families
from tests.support import families, tiny, tuning
from tests.support.commands import PP2, SHORT_RUN, export, finetune, long, pretrain, succeed

RUN = ("--global-batch-size", 4, "--split", "100,0,0", "--train-iters", 1)
OTHER_TEMPLATE = "{%- set enable_thinking = false -%}" + tuning.TEMPLATE
FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "tokenizer.model")


@pytest.fixture
def base(tmp_path):
    """As transformers 4 left it, in a layout of JSON that no library would write again."""
    folder = tiny.save_llama(tmp_path / "base")
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    config = special | {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": tuning.TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=3))
    (folder / "special_tokens_map.json").write_text(json.dumps(special, indent=3))
    (folder / "tokenizer.model").write_bytes(b"\x00pieces\xff")
    return folder


def contents(folder):
    return {name: (folder / name).read_bytes() for name in FILES}


def config_in(folder):
    return json.loads((folder / "tokenizer_config.json").read_text())


def exporting(checkpoint, output, *flags):
    return succeed("export", "--load", checkpoint, "--output", output, *flags).stdout


@pytest.mark.parametrize("flags", [(), ("--ckpt-format", "torch"), long(("--async-save", *PP2))], ids=str)
def test_the_bases_files_outlast_the_base_and_a_resumed_run(base, chats, tmp_path, flags):
    expected, ranks = contents(base), 2 if PP2[0] in flags else 1
    command = ("--data-path", chats, *RUN, *flags, "--save", tmp_path / "out", "--keep-last", 1)
    finetune("--hf-model", base, *command, ranks=ranks)
    if "torch" not in flags:  # That format has no tokenizer to resume with.
        shutil.rmtree(base)
    finetune(*command, "--train-iters", 2, ranks=ranks)
    shutil.rmtree(base, ignore_errors=True)
    assert "tokenizer" not in exporting(tmp_path / "out", tmp_path / "model").replace(str(tmp_path), "")
    assert contents(tmp_path / "model") == expected
    assert "Earlier runs" not in (tmp_path / "model" / "README.md").read_text()


def test_only_the_template_changes_and_it_does_so_in_every_place(base, chats, tmp_path):
    flags = ("--chat-template", OTHER_TEMPLATE, "--lora-r", 2)
    finetune("--hf-model", base, "--data-path", chats, *RUN, *flags, "--save", tmp_path / "out")
    for name, flags in (("model", ()), ("adapter", ("--adapter",))):
        folder = export(tmp_path / "out", tmp_path / name, *flags)
        assert AutoTokenizer.from_pretrained(folder).chat_template == OTHER_TEMPLATE
        assert config_in(folder) == config_in(base) | {"chat_template": OTHER_TEMPLATE}  # llama.cpp reads this one.
        assert [name for name in FILES if contents(folder)[name] != contents(base)[name]] == ["tokenizer_config.json"]


NAMED = {"default": "old", "tool_use": "tools", "rag": "documents"}


@pytest.mark.parametrize("in_files", [False, True])
@pytest.mark.parametrize(
    ("trained", "expected"),
    [
        (NAMED, NAMED),
        ("new", {"default": "new", "rag": "documents"}),
        ({name: "prefix " + text for name, text in NAMED.items()},) * 2,
    ],
)
def test_named_templates_are_those_of_training(base, tmp_path, in_files, trained, expected):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = NAMED
    tokenizer.save_pretrained(tmp_path / "named", save_jinja_files=in_files)
    files = tokenizer_files.read(tmp_path / "named")
    edited = tokenizer_files.with_template(files, trained)
    tokenizer_files.write(tmp_path / "edited", edited)
    assert AutoTokenizer.from_pretrained(tmp_path / "edited").chat_template == expected
    assert (edited == files) == (trained == NAMED)


def test_added_tokens_and_the_terminator_reach_both_exports(base, chats, tmp_path):
    flags = (
        "--tokenizer-special-tokens",
        "<end>",
        "--chat-template",
        tuning.TEMPLATE.replace("</s>", "<end>"),
        "--lora-r",
        2,
    )
    finetune("--hf-model", base, "--data-path", chats, *RUN, *flags, "--save", tmp_path / "out")
    expected = AutoTokenizer.from_pretrained(base)
    expected.add_special_tokens({"additional_special_tokens": ["<end>"]})
    for name, flags in (("model", ()), ("adapter", ("--adapter",))):
        folder = export(tmp_path / "out", tmp_path / name, *flags)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer("w1<end>w2").input_ids == expected("w1<end>w2").input_ids
        assert "<end>" in tokenizer.all_special_tokens
        assert (folder / "tokenizer.model").is_file()
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [tiny.EOS, len(expected) - 1]


def test_a_checkpoint_that_kept_no_files_takes_only_those_that_fit(base, chats, tmp_path):
    finetune("--hf-model", base, "--data-path", chats, *RUN, "--save", tmp_path / "out")
    shutil.rmtree(tmp_path / "out" / "iter_0000001" / "base_tokenizer")
    (tmp_path / "out" / "iter_0000001" / "checksums.json").unlink()
    moved = shutil.copytree(base, tmp_path / "moved")
    assert contents(export(tmp_path / "out", tmp_path / "found")) == contents(moved)

    original = (base / "tokenizer.json").read_text()
    for name, text in (("changed", original.replace('"w5"', '"other"')), ("damaged", "{")):
        (base / "tokenizer.json").write_text(text)
        assert "Name the base with --base" in exporting(tmp_path / "out", tmp_path / name)
        assert AutoTokenizer.from_pretrained(tmp_path / name)("w5").input_ids == [tiny.BOS, 8]
        assert config_in(tmp_path / name)["tokenizer_class"] == "PreTrainedTokenizerFast"  # Version 4 has that one.
        assert not isinstance(config_in(tmp_path / name).get("extra_special_tokens"), list)
    assert contents(export(tmp_path / "out", tmp_path / "named", "--base", moved)) == contents(moved)


def test_a_base_on_a_hub_gives_its_files_and_its_name(hub, base, chats, tmp_path):
    hub.publish("owner/model", base)
    out, model = tmp_path / "out", tmp_path / "model"
    online = {"before": lambda: hub.use(tmp_path / "cache")}
    finetune("--hf-model", "owner/model", "--data-path", chats, *RUN, "--save", out, **online)
    assert contents(export(out, model)) == contents(base)
    assert ModelCard.load(model / "README.md").data.base_model == "owner/model"

    for folder in (out / "iter_0000001" / "base_tokenizer", tmp_path / "cache", model):
        shutil.rmtree(folder)
    (out / "iter_0000001" / "checksums.json").unlink()
    succeed("export", "--load", out, "--output", model, "--base", "owner/model", **online)
    assert contents(model) == contents(base)


def test_export_warns_where_the_family_overrides_the_tokenizers_class(family_model, chats, tmp_path):
    folder = family_model("qwen2")
    finetune(*families.flags(folder), "--data-path", chats, *RUN, "--save", tmp_path / "out")
    said = exporting(tmp_path / "out", tmp_path / "model")
    automatic, plain = (
        each.from_pretrained(tmp_path / "model")("w5").input_ids for each in (AutoTokenizer, PreTrainedTokenizerFast)
    )
    assert plain == [tiny.BOS, 8]
    assert ("Load the tokenizer with PreTrainedTokenizerFast" in said) == (automatic != plain)


@pytest.mark.parametrize("name", families.CONFIGS)
def test_the_older_names_alone_describe_the_same_model(family_model, tmp_path, name):
    config = json.loads((family_model(name) / "config.json").read_text())
    written = older_spellings.with_older_spellings(all_families()[config["model_type"]], config)
    older = {key: value for key, value in written.items() if key != "rope_parameters"}
    read = []
    for each in (config, written, older):
        (tmp_path / "config.json").write_text(json.dumps(each))
        read.append(AutoConfig.from_pretrained(tmp_path).to_dict())
    expected, *found = read
    assert found == [expected, expected]


def test_the_card_names_the_base_data_and_settings_but_no_folder(llama, corpus, chats, tmp_path):
    pretrain("--hf-model", llama, "--data-path", corpus, *SHORT_RUN, "--train-iters", 1, "--save", tmp_path / "first")
    flags = ("--lora-r", 2, "--lora-alpha", 6, "--lr", 0.003, "--data-path", chats, *RUN)
    finetune("--load", tmp_path / "first", *flags, "--save", tmp_path / "out")
    card = ModelCard.load(export(tmp_path / "out", tmp_path / "model", "--dtype", "bf16") / "README.md")
    assert (card.data.library_name, card.data.base_model) == ("transformers", None)
    for line in (
        f"Base: `{llama.name}`",
        "Earlier runs: `pretrain` on `corpus.jsonl`",
        "Data: `chats.jsonl`",
        "Steps: 1",
        "Learning rate: 0.003",
        "LoRA, merged: rank 2, alpha 6",
        "Saved as: bfloat16",
    ):
        assert f"- {line}" in card.text
    assert str(tmp_path.parent) not in card.content
    adapter = export(tmp_path / "out", tmp_path / "adapter", "--adapter")
    assert ModelCard.load(adapter / "README.md").data.library_name == "peft"


@pytest.mark.parametrize(
    ("location", "shown", "base_model"),
    [
        ("owner/name", "`owner/name`", "owner/name"),
        ("/cache/models--owner--name/snapshots/12fd", "`owner/name`", "owner/name"),
        ("modelscope://owner/name", "`modelscope://owner/name`", None),
        ("/models/a`b\n# c", "`` a`b\ufffd# c ``", None),
    ],
)
def test_the_card_links_only_to_a_base_on_hugging_faces_hub(location, shown, base_model):
    card = ModelCard(model_card.text_of(RunRecord(started_from=location), 1, "float32", is_adapter=False))
    assert card.data.base_model == base_model
    assert f"- Base: {shown}\n" in card.text
