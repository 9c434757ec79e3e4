"""`generate`, `chat` and `--sample-prompt`, as a user runs them."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from transformers import AutoTokenizer

from tests.support import families, templates, tiny, tuning
from tests.support.commands import (
    PP2,
    SHARDED,
    SP,
    TP2,
    VIRTUAL,
    assert_refused,
    assert_same_run,
    export,
    finetune,
    long,
    succeed,
)
from tests.support.forking import TIMEOUT_SECONDS, fork_ranks


def replies(command, *flags, **options):
    return [json.loads(line) for line in succeed(command, *flags, "--json", **options).stdout.splitlines()]


def continued(model, ids, new):
    return model.generate(input_ids=torch.tensor([ids]), max_new_tokens=new)[0, len(ids) :].tolist()


def ids_of(text):
    return [int(word[1:]) + 3 for word in text.split()]


def as_text(ids):
    return " ".join(f"w{token - 3}" for token in ids if 3 <= token < 3 + tiny.WORDS)


def typing(text):
    def before():
        reading, writing = os.pipe()
        os.write(writing, text.encode())
        os.close(writing)
        sys.stdin = os.fdopen(reading)

    return before


def test_prompts_from_flags_and_a_file_come_back_once_each_and_in_order(llama, tmp_path):
    prompts = tiny.texts(5, seed=2)
    (tmp_path / "prompts.txt").write_bytes("\r\n\r\n".join(prompts[1:]).encode("utf-8-sig"))
    flags = (
        "--hf-model",
        llama,
        "--prompt",
        prompts[0],
        "--prompt-file",
        tmp_path / "prompts.txt",
        "--max-new-tokens",
        6,
    )
    results, model = replies("generate", *flags, ranks=3), tuning.load(llama)
    expected = [continued(model, [tiny.BOS, *ids_of(prompt)], 6) for prompt in prompts]
    assert [(each["prompt"], each["token_ids"], each["text"]) for each in results] == [
        (prompt, ids, as_text(ids)) for prompt, ids in zip(prompts, expected, strict=True)
    ]


def test_a_stream_stops_before_a_stop_string(llama):
    words = as_text(continued(tuning.load(llama), [tiny.BOS, 8], 9)).split()
    stop = f"{words[4][1:]} {words[5][:2]}"
    run = succeed("generate", "--hf-model", llama, "--prompt", "w5", "--stop", stop, "--stop", "never", *PP2, ranks=2)
    assert run.stdout == " ".join(words).partition(stop)[0] + "\n"


def test_a_stop_string_may_be_a_special_token(tmp_path):
    folder = tiny.save_llama(tmp_path / "model")
    ids = continued(tuning.load(folder), [tiny.BOS, 8], 9)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"extra_special_tokens": [stop := as_text(ids[4:5])]})
    tokenizer.save_pretrained(folder)
    (result,) = replies("generate", "--hf-model", folder, "--prompt", "w5", "--stop", stop)
    assert result["token_ids"] == ids[: ids.index(ids[4]) + 1]


def test_a_records_system_message_is_read(chat_llama, tmp_path):
    turns = [tuning.turn("system", "w9 w10"), tuning.turn("user", "w5")]
    file = tuning.save_records(tmp_path / "p.jsonl", [{"system": "w9 w10", "prompt": "w5"}, {"messages": turns}])
    first, second = replies("chat", "--hf-model", chat_llama, "--prompt-file", file, "--max-new-tokens", 3)
    assert first == second


@pytest.mark.parametrize("flags", [("--qlora",), long(()), long(("--qlora", "--qlora-double-quant"))], ids=str)
def test_adapters_from_a_checkpoint_answer_as_their_export_does(adapter, chats, tmp_path, flags):
    finetune("--lora-load", adapter, "--data-path", chats, "--train-iters", 1, *flags, "--save", tmp_path / "out")
    model, records = tuning.load(export(tmp_path / "out", tmp_path / "model")), tuning.chats(2, seed=7)
    file = tuning.save_records(tmp_path / "chats.jsonl", records)
    results = replies(
        "chat", "--load", tmp_path / "out", "--prompt-file", file, "--max-new-tokens", 7, *TP2, *PP2, ranks=4
    )
    prompts = [[*tuning.ids_and_labels(record["messages"][:-1])[0][0].tolist(), 5] for record in records]
    assert [each["token_ids"] for each in results] == [continued(model, prompt, 7) for prompt in prompts]


@pytest.mark.parametrize("kind", ["peft", "4-bit"])
def test_a_peft_adapter_and_a_bare_4_bit_base(chat_llama, adapter, kind):
    flags = ("--lora-load", adapter) if kind == "peft" else ("--hf-model", chat_llama, "--qlora")
    model = tuning.load(chat_llama, adapter) if kind == "peft" else tuning.load(chat_llama, quantized=True)
    (result,) = replies("generate", *flags, "--prompt", "w5 w9 w77", "--max-new-tokens", 8, "--repetition-penalty", 3)
    ids = torch.tensor([[tiny.BOS, 8, 12, 80]])
    assert (
        result["token_ids"] == model.generate(input_ids=ids, max_new_tokens=8, repetition_penalty=3.0)[0, 4:].tolist()
    )


def test_a_chat_remembers_until_it_is_cleared_or_full(family_model):
    folder = family_model("llama")
    turns = "w7 w8\n\nw9\n/clear\nw7 w8\n" + "w4 " * 20 + "\n/exit\nw5\n"
    run = succeed(
        "chat",
        *families.flags(folder),
        "--max-new-tokens",
        4,
        "--seq-length",
        36,
        "--json",
        *PP2,
        ranks=2,
        before=typing(turns),
    )
    first, second, again, _ = map(json.loads, run.stdout.splitlines())
    history = [tuning.turn("user", "w7 w8"), tuning.turn("assistant", first["text"]), tuning.turn("user", "w9")]
    assert second["token_ids"] == continued(
        families.load(folder), [*tuning.ids_and_labels(history)[0][0].tolist(), 5], 4
    )
    assert again == first
    assert "the message is empty" in run.stderr and "oldest 1 exchange(s) are forgotten" in run.stderr


def test_a_piped_message_past_the_context_ends_all_ranks(chat_llama):
    flags = ("--hf-model", chat_llama, "--seq-length", 8, *PP2)
    assert_refused("chat", *flags, ranks=2, before=typing("w1 " * 9), says="the message has 14 tokens")


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ((), "there is nothing to continue"),
        (("--prompt", ""), "--prompt is empty"),
        (("--prompt", "w1", "--prompt", " ", "--chat"), "--prompt number 2 is empty"),
        (("--prompt", "w1 " * 127), "--prompt has 128 tokens, and the context of 128 has room for 127"),
        (("--prompt-file", "absent.txt"), "absent.txt is not a file"),
        (("--prompt", "w1", "--temperature", "nan"), "--temperature is nan"),
        (("--prompt", "w1", "--num-beams", 2, "--top-k", 3), "--num-beams does not work with"),
        (("--prompt", "w1", "--system", "w2"), "--system would be ignored"),
        (("--prompt", "w1", "--chat-template", "t.jinja"), "--chat-template would be ignored"),
        (("--prompt", "w1", "--no-fast-path"), "does not work with --no-fast-path"),
        (("--prompt", "w1", "--save", "out"), "--save has no use"),
    ],
)
def test_bad_input_gets_one_message(chat_llama, flags, says):
    assert_refused("generate", "--hf-model", chat_llama, *flags, *PP2, ranks=2, says=says)


@pytest.mark.parametrize("ranks", [long(1), long(2)])
def test_ctrl_c_in_a_chat_leaves_no_rank_behind(chat_llama, ranks):
    command = [sys.executable, "-m", "mindspeed_llm", "chat", "--hf-model", str(chat_llama), "--max-new-tokens", "3"]
    command += ["--nproc", str(ranks), "--pipeline-model-parallel-size", str(ranks)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        command, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **pipes
    ) as chat:
        print("w5", file=chat.stdin, flush=True)
        assert chat.stdout.readline().startswith("w")
        children = psutil.Process(chat.pid).children(recursive=True)
        chat.send_signal(signal.SIGINT)
        assert chat.wait(TIMEOUT_SECONDS / 3) == 130
        assert chat.stderr.read().strip() == "interrupted"
    assert not psutil.wait_procs(children, timeout=TIMEOUT_SECONDS / 3)[1]


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, PP2),
        long(2, (*TP2, *SP)),
        long(4, (*PP2, *VIRTUAL, *SHARDED, "--overlap-grad-reduce", "--overlap-param-gather")),
    ],
)
def test_sample_answers_are_the_checkpoints_and_change_no_loss(family_model, chats, tmp_path, ranks, layout):
    folder = families.save_model(tmp_path / "base", "llama", num_hidden_layers=4)
    run = (*families.flags(folder), "--data-path", chats, "--split", "80,20,0", "--train-iters", 2, "--lr", 1e-2)
    run += ("--hidden-dropout", 0.1, "--eval-at-start", "--eval-interval", 1, *layout)
    sampled = finetune(*run, "--sample-prompt", "w7 w8", "--sample-tokens", 5, "--save", tmp_path / "out", ranks=ranks)
    texts = {line["iteration"]: line["text"] for line in sampled.metrics if "text" in line}
    assert list(texts) == [0, 1, 2] and texts[0] != texts[2]
    (last,) = replies("chat", "--load", tmp_path / "out", "--prompt", "w7 w8", "--max-new-tokens", 5)
    assert texts[2] == last["text"] and last["text"] in sampled.stdout
    sampled.metrics = [line for line in sampled.metrics if "text" not in line]
    assert_same_run(sampled, finetune(*run, ranks=ranks), tolerance=0)


TOOL = {
    "name": "add",
    "description": "Sum.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
}
CALLS = [{"type": "function", "id": f"call0000{a}", "function": {"name": "add", "arguments": {"a": a}}} for a in (1, 2)]
WITH_TOOLS = [
    tuning.turn("user", "Go"),
    tuning.turn("assistant", "") | {"tool_calls": CALLS},
    *(tuning.turn("tool", text) | {"tool_call_id": call["id"]} for text, call in zip("xy", CALLS, strict=True)),
    tuning.turn("assistant", "Done"),
]


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """A checkpoint that has learnt one conversation by heart. Its template marks calls with a special token."""
    folder = tmp_path_factory.mktemp("caller")
    tokenizer = templates.tokenizer_for(templates.source("mistral_nemo"))
    tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    tiny.save_llama(folder, vocab_size=len(tokenizer), num_hidden_layers=2, max_position_embeddings=512, **tokens)
    tokenizer.save_pretrained(folder)
    data = tuning.save_records(folder / "data.jsonl", [{"messages": WITH_TOOLS, "tools": [TOOL]}])
    run = ("--lr", 1e-2, "--epochs", 80, "--split", "100,0,0", "--global-batch-size", 1, "--save", folder / "out")
    assert finetune("--hf-model", folder, "--data-path", data, *run).series("loss")[-1] < 0.02
    return folder / "out"


def test_chat_shows_tool_calls_and_takes_their_results(caller, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps([{"type": "function", "function": TOOL}], indent=2))
    flags = ("--load", caller, "--tools", tmp_path / "tools.json")
    lines = succeed("chat", *flags, *PP2, ranks=2, before=typing("Go\n/tool x\n/tool y\n")).stdout.splitlines()
    assert lines[0].startswith("[TOOL_CALLS]")
    assert lines[1:] == ['tool call: add {"a": 1}', 'tool call: add {"a": 2}', "Done"]
    assert_refused("chat", *flags, before=typing("/tool x\n"), says="none is waiting")


def test_tools_come_from_records_and_from_python(caller, tmp_path):
    asked = [{"messages": WITH_TOOLS[:end], "tools": [TOOL]} for end in (1, 4)]
    prompts = tuning.save_records(tmp_path / "prompts.jsonl", asked)
    first, second = replies("chat", "--load", caller, "--prompt-file", prompts)
    assert (first["tool_calls"], second["tool_calls"], second["text"]) == (CALLS, [], "Done")

    def program():
        from mindspeed_llm import api

        model = api.load(load=caller)
        (answer,) = model.chat([WITH_TOOLS[:1]], tools=[TOOL], max_new_tokens=200)
        assert answer.message == WITH_TOOLS[1]
        assert model.chat([[WITH_TOOLS[0], answer.message, *WITH_TOOLS[2:4]]], tools=[TOOL])[0].text == "Done"

    outcome = fork_ranks(program, 1)
    assert outcome.status == 0, outcome.stderr


@pytest.mark.parametrize(
    ("command", "tools", "says"),
    [
        ("generate", json.dumps([TOOL]), "--tools would be ignored in plain text"),
        ("chat", '[{"description": "d"}]', "--tools: a tool has no name"),
        ("chat", "[]", "holds no tool"),
        ("chat", "nowhere.json", "--tools nowhere.json is not a file"),
    ],
)
def test_bad_tools_are_refused(chat_llama, command, tools, says):
    assert_refused(command, "--hf-model", chat_llama, "--prompt", "w5", "--tools", tools, says=says)


def test_generate_points_to_chat(caller, chat_llama, tmp_path):
    asking = ("--prompt", "w5", "--max-new-tokens", 2)
    assert "use `mindspeed-llm chat`" in succeed("generate", "--load", caller, *asking).stderr
    (answer,) = replies("generate", "--hf-model", chat_llama, *asking)
    assert "chat" not in succeed("generate", "--hf-model", chat_llama, *asking).stderr
    silenced = succeed("generate", "--hf-model", chat_llama, *asking, "--stop", answer["text"].split()[0])
    assert "wrote nothing for 1 prompt(s)" in silenced.stderr
