"""Tools in a prompt against `apply_chat_template`, and reading back the calls that TRL's templates write."""

import random

import pytest

from mindspeed_llm.data.examples import Conversation
from mindspeed_llm.errors import UserError
from mindspeed_llm.inference.prompts import Prompts, checked_tools
from mindspeed_llm.inference.tool_calls import message_of
from tests.support import templates
from tests.support.tuning import turn


def weather(city: str, code: str, days: int, hourly: bool):
    """Look up a forecast.

    Args:
        city: Where.
        code: Its postal code.
        days: How far ahead.
        hourly: In detail.
    """


TOOLS = checked_tools([weather], "tools")
ARGUMENTS = {"city": 'Köln {"am": Rhein}', "code": "50667", "days": 3, "hourly": True}
CALL = {"type": "function", "id": "call00001", "function": {"name": "weather", "arguments": ARGUMENTS}}
JSON = '{"name": "weather", "arguments": {"days": 1}}'


def prompts_for(name):
    return Prompts(templates.encoder_of(templates.tokenizer_for(templates.source(name))), 2**20, 2**20)


@pytest.mark.parametrize("name", ["qwen2_5", "mistral_nemo", "glm4moe"])
def test_a_prompt_has_the_tools_as_transformers_writes_them(name):
    prompts, messages = prompts_for(name), [turn("user", "Rain?")]
    expected = prompts.encoder.hugging_face.apply_chat_template(messages, tools=[weather], add_generation_prompt=True)
    assert prompts.encode_chat(messages, "it", TOOLS) == expected.input_ids


@pytest.mark.parametrize(
    "name",
    [
        "qwen2_5",
        "qwen3",
        "qwen3_coder",
        "llama3_1",
        "mistral_nemo",
        "mistral_medium_3_5",
        "deepseekv3",
        "glm4moe",
        "gptoss",
        "smollm2",
    ],
)
def test_a_call_that_training_teaches_is_read_back(name):
    prompts = prompts_for(name)
    messages = [turn("user", "Rain?"), turn("assistant", "") | {"tool_calls": [CALL]}]
    *_, trained = prompts.chat_encoder.encode(Conversation(messages, TOOLS)).runs
    message = message_of(prompts.encoder.decode(list(trained[:-1])), TOOLS)
    assert message["tool_calls"] == [CALL]
    assert not message["content"].replace("<think>", "").replace("</think>", "").strip()


@pytest.mark.parametrize(
    "text",
    [
        f"<think>I could write {JSON}</think>No need.",
        f"<think>I could write {JSON}",
        JSON.replace("weather", "another"),
        JSON[:-2],
        'The weather {"days": 1} is fine.',
        '{"name": "weather"}',
        "<tool_call>weather<arg_key>days</arg_key></tool_call>",
    ],
)
def test_what_is_no_call_stays_text(text):
    assert message_of(text, TOOLS) == turn("assistant", text)


def test_the_words_before_the_calls_are_the_content():
    message = message_of(f"One moment.\n<tool_call>\n{JSON}\n</tool_call>\n<tool_call>\n{JSON}\n</tool_call>", TOOLS)
    assert message["content"] == "One moment."
    assert [call["id"] for call in message["tool_calls"]] == ["call00001", "call00002"]


def test_any_text_gives_a_message():
    pieces = [
        *'{}[]":,\n',
        JSON,
        "weather",
        "<tool_call>",
        "</tool_call>",
        "<function=weather>",
        "</function>",
        "[ARGS]",
    ]
    pieces += ["<parameter=days>", "</parameter>", "<think>", "</think>", '"name"', "NaN"]
    generator = random.Random(0)
    for _ in range(3000):
        text = "".join(generator.choices(pieces, k=generator.randrange(14)))
        message = message_of(text, TOOLS)
        assert text.startswith(message["content"])
        assert all(call["function"]["name"] == "weather" for call in message.get("tool_calls", []))


def test_a_function_without_a_description_is_refused():
    with pytest.raises(UserError, match="docstring"):
        checked_tools([lambda city: city], "tools")
