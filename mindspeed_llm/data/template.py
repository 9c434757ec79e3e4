"""Applying a chat template so that nothing in a conversation is lost, and finding the answers in the result."""

import datetime
import json
import re
from typing import Any

from mindspeed_llm.data.messages import BadRecord, Message, shared_start
from mindspeed_llm.errors import UserError, one_line

_DEFAULT = (
    "{% for message in messages %}{{ '### ' + message.role | capitalize + ':\\n' + message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
# A noncharacter, which Unicode keeps for such uses.
STAND_IN = "\ufdd0"
# Some templates print today's date. The tokens of a resumed run must not change overnight.
_FIXED_DATE = "{% macro strftime_now(pattern) %}{{ pattern FILTERS }}{% endmacro %}".replace(
    "FILTERS", "".join(f"| replace('%{code}', '{datetime.date(2024, 7, 26):%{code}}')" for code in "dmybBaAYHMS")
)


def default_template(*, with_bos: bool) -> str:
    return ("{{ bos_token }}" if with_bos else "") + _DEFAULT


def is_trained(message: Message) -> bool:
    has_answer = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and message.get("weight") != 0 and bool(has_answer)


def is_shown_whole(message: Message, text: str) -> bool:
    """Some templates drop an answer's reasoning, or its words beside a tool call."""
    parts = [*re.split("</?think>", message["content"]), str(message.get("reasoning_content", ""))]
    return all(part.strip() in text for part in parts)


class Template:
    """Many templates silently leave out tools, calls or system messages. Those are then written as plain text."""

    def __init__(self, tokenizer: Any, text: str | None) -> None:
        self._tokenizer, self._text = tokenizer, text
        user, answer = ({"role": role, "content": "a"} for role in ("user", "assistant"))
        try:
            shown = self._render([user, answer | {"content": STAND_IN}], [])
        except BadRecord as error:
            raise UserError(f"{error}. Give another with --chat-template FILE.") from error
        if STAND_IN not in shown:
            raise UserError("the chat template leaves out the assistant's answer. Give --chat-template FILE.")

        def calling(name: str) -> Message:
            call = {"type": "function", "id": "123456789", "function": {"name": name, "arguments": {}}}
            return answer | {"content": "", "tool_calls": [call]}

        result = {"role": "tool", "tool_call_id": "123456789", "content": STAND_IN}
        tool = {"name": STAND_IN, "description": "a", "parameters": {"type": "object", "properties": {}}}
        self._has_system = self._shows([{"role": "system", "content": STAND_IN}, user, answer], [])
        self._has_tools = self._shows([user, answer], [{"type": "function", "function": tool}])
        self._has_calls = self._shows([user, calling(STAND_IN)], [])
        self._has_results = self._shows([user, calling("a") if self._has_calls else answer, result, answer], [])

    def apply(self, messages: list[Message], tools: list[Any]) -> tuple[str, list[tuple[int, int]]]:
        """The conversation's text, and where each trained answer lies in it.

        An answer is what changes when a stand-in takes its place. That needs no markers in the template, and holds
        where a template writes earlier turns differently from the last.
        """
        messages, tools = self._fitted(messages, tools)
        text, spans = self._render(messages, tools), []
        for index, message in enumerate(messages):
            if not is_trained(message):
                continue
            stand_in = {"role": "assistant", "content": STAND_IN}
            before, _, after = self._render([*messages[:index], stand_in, *messages[index + 1 :]], tools).partition(
                STAND_IN
            )
            start = shared_start(text, before)
            if start < len(before):  # The template rearranged the answer, as Qwen3's does with its reasoning.
                prompt = self._render(messages[:index], tools, add_generation_prompt=True)
                start = len(prompt) if text.startswith(prompt) else start
            stop = len(text) - shared_start(text[::-1], after[::-1])
            if stop <= start:
                raise BadRecord(f"the chat template leaves out message {index + 1}")
            spans.append((start, stop))
        return text, spans

    def prompt(self, messages: list[Message], *, opens_answer: bool) -> str:
        """The text after which the model writes. Unless it `opens_answer`, the last message is left open."""
        fitted, tools = self._fitted(messages, [])
        if opens_answer:
            return self._render(fitted, tools, add_generation_prompt=True)
        *earlier, last = fitted
        return self._render([*earlier, last | {"content": last["content"] + STAND_IN}], tools).partition(STAND_IN)[0]

    def _fitted(self, messages: list[Message], tools: list[Any]) -> tuple[list[Message], list[Any]]:
        messages = [self._fitted_message(message) for message in messages]
        if tools and not self._has_tools:
            listing = "\n".join(["You can call these tools:", *(_json(tool["function"]) for tool in tools)])
            earlier = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
            messages, tools = [{"role": "system", "content": "\n\n".join([*earlier, listing])}, *messages], []
        if messages[0]["role"] == "system" and not self._has_system:
            system, first, *rest = messages if len(messages) > 1 else messages * 2
            if first["role"] != "user":
                raise BadRecord("the chat template has no system role, and no user's message follows this one")
            messages = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
        return messages, tools

    def _fitted_message(self, message: Message) -> Message:
        message = dict(message)
        if not self._has_calls and (calls := message.pop("tool_calls", None)):
            lines = [message["content"], *(f"<tool_call>{_json(call['function'])}</tool_call>" for call in calls)]
            message["content"] = "\n".join(filter(None, lines))
        if message["role"] == "tool" and not self._has_results:
            message = {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
        return message

    def _shows(self, messages: list[Message], tools: list[Any]) -> bool:
        try:
            return STAND_IN in self._render(messages, tools)
        except BadRecord:
            return False

    def _render(self, messages: list[Message], tools: list[Any], *, add_generation_prompt: bool = False) -> str:
        try:
            text = self._tokenizer.get_chat_template(self._text, tools or None)
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=_FIXED_DATE + text if "strftime_now" in text else text,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # A template can fail in any way.
            raise BadRecord(f"the chat template fails with: {one_line(error, 200)}") from error


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
