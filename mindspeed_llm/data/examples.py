"""What a record of a known format has to teach: a conversation, formatted text, or a pair of either."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from mindspeed_llm.data.fields import BadRecord, Fields, plain_key, truth_of, unused
from mindspeed_llm.data.messages import REASONING, Message, Tool, holds_messages, messages_of, tools_of
from mindspeed_llm.data.readers import Piece
from mindspeed_llm.data.values import list_of, shared_start, structure_of, text_of

DIALOGUES = ("messages", "conversations", "conversation")
REQUESTS = ("instruction", "question", "prompt", "query", "input")
PAIR = ("chosen", "rejected")
# Each follows the request on a new line.
ADDITIONS = ("query", "input", "context")
_SYSTEM = ("system", "system_prompt")
BACKGROUND = (*_SYSTEM, "history", "tools")
SETTINGS = ("chat_template_kwargs", "enable_thinking")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "auto")
# Thai, Lao, Tibetan, Myanmar, Khmer, and Chinese and Japanese with their punctuation.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3000-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff"


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Tool]
    settings: Mapping[str, object] = {}  # For the chat template.


class Completion(NamedTuple):
    """Text that is formatted already, and takes no chat template."""

    prompt: str
    completion: str


type Example = Conversation | Completion | Piece

_NOTHING = Completion("", "")


class Reader:
    """`mapped` has the keys that --map-keys names."""

    def __init__(self, fields: Fields, tags: Mapping[str, str], mapped: Collection[str]) -> None:
        self._fields, self._tags, self._mapped = fields, tags, mapped

    def examples(self, keys: tuple[str, ...], request: str | None) -> list[Example]:
        if keys == PAIR:
            return self._pair(request)
        if len(keys) == 1:
            return [self._conversation(self._reasoned(messages_of(self._fields, keys[0], self._tags)))]
        return [self._answered(keys[0], keys[1])]

    def _pair(self, request: str | None) -> list[Example]:
        chosen, rejected = replies = [self._messages_or_text(key) for key in PAIR]
        if isinstance(chosen, list) and chosen and chosen[0]["role"] != "assistant":
            if isinstance(rejected, str):  # ms-swift's takes the place of the last answer.
                rejected = [*chosen[:-1], {"role": "assistant", "content": rejected}]
            elif rejected and rejected[0]["role"] == "assistant":  # As a list, of all after the last question.
                asked = max((at for at, each in enumerate(chosen) if each["role"] == "user"), default=-1)
                rejected = [*chosen[: asked + 1], *rejected]
            if rejected and rejected[0]["role"] != "assistant":
                # Each is a whole conversation, and what they share is the prompt.
                shared = min(shared_start(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
                if request and self._fields.values[request] in [each["content"] for each in chosen[:shared]]:
                    self._fields.take(request)
                return [self._conversation(each[shared:], prompt=each[:shared]) for each in (chosen, rejected)]
        if request is not None:
            return [self._answered(request, key) for key in PAIR]
        texts = [each for each in replies if isinstance(each, str)]
        if len(texts) < len(PAIR) or not (prompt := _shared_prompt(*texts)).strip():
            raise BadRecord("'chosen' and 'rejected' have no prompt that we know; --map-keys question=KEY names one")
        return [Completion(prompt, text[len(prompt) :]) for text in texts]

    def _messages_or_text(self, key: str) -> list[Message] | str:
        value = self._fields.take(key)
        is_encoded = key in ("prompt", "completion", *PAIR) and holds_messages(value)
        if key in DIALOGUES or is_encoded or isinstance(value, list | dict):
            return messages_of(self._fields, key, self._tags)
        return text_of(value, repr(key))

    def _answered(self, request_key: str, answer_key: str) -> Example:
        request, answer = (self._messages_or_text(key) for key in (request_key, answer_key))
        # By the keys and not their values, so that all rows of a table are read alike.
        is_formatted = request_key == "prompt" and answer_key in ("completion", *PAIR)
        is_formatted = is_formatted and self._fields.values.keys().isdisjoint({*BACKGROUND, *ADDITIONS})
        if is_formatted and isinstance(request, str) and isinstance(answer, str):
            return Completion(request, answer) if request.strip() else _NOTHING
        if isinstance(request, str):
            if not (content := self._whole_request(request_key, request)):
                return _NOTHING
            request = [{"role": "user", "content": content}]
        if isinstance(answer, str):
            answer = [{"role": "assistant", "content": answer}]
        if answer_key in PAIR:
            return self._conversation(answer, prompt=request)
        return self._conversation(_untrained(request) + self._reasoned(answer))

    def _whole_request(self, key: str, request: str) -> str:
        def text(name: str) -> str:
            return "" if name == key else text_of(self._fields.take(name), repr(name))

        def other(name: str) -> str:
            """Not beside a request that the user has chosen, nor if the request has it already."""
            is_wanted = key not in self._mapped or name in self._mapped
            found = text_of(self._fields.first_text([name]), repr(name)) if is_wanted else ""
            return "" if found in request else found

        parts = (other("instruction"), request, other("question"), *map(text, ADDITIONS))
        return "\n".join(part for part in parts if part.strip())

    def _reasoned(self, messages: list[Message]) -> list[Message]:
        """A column of reasoning belongs to the last answer."""
        last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
        if last is None or "reasoning_content" in last or "</think>" in last["content"]:
            return messages
        texts = {key: value for key in REASONING if isinstance(value := self._fields.values.get(key), str)}
        # A column named `reasoning` may only say whether there is any, or how much.
        keys = [key for key, text in texts.items() if truth_of(text) is None and plain_key(text) not in _EFFORTS]
        if reasoning := self._fields.first(keys):
            last["reasoning_content"] = text_of(reasoning, "the reasoning")
        return messages

    def _history(self) -> list[Message]:
        turns = list_of(self._fields.take("history"), "'history'")
        if turns and all(isinstance(turn, dict) for turn in turns):
            return messages_of(self._fields, "history", self._tags)
        messages: list[Message] = []
        for turn in turns:
            if not (isinstance(turn, list | tuple) and len(turn) == 2):
                raise BadRecord("'history' must be a list of [question, answer] pairs")
            for role, text in zip(("user", "assistant"), turn, strict=True):
                messages.append({"role": role, "content": text_of(text, "'history'")})
        return messages

    def _conversation(self, messages: list[Message], prompt: Sequence[Message] | None = None) -> Conversation:
        """In a pair, which has a `prompt`, the history is not trained."""
        history = self._history() if prompt is None else _untrained(self._history())
        messages = _untrained(prompt or ()) + messages
        opening = messages[:1] if messages and messages[0]["role"] == "system" else []
        messages = opening + history + messages[len(opening) :]
        system = text_of(self._fields.first(_SYSTEM), "'system'")
        if system and messages and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif system and messages and system != messages[0]["content"]:
            self._fields.remarks.add(unused(next(filter(self._fields.has, _SYSTEM))))
        return Conversation(messages, tools_of(self._fields), self._settings())

    def _settings(self) -> dict[str, object]:
        settings = structure_of(self._fields.first(SETTINGS[:1]), repr(SETTINGS[0])) or {}
        if not isinstance(settings, dict):
            raise BadRecord(f"{SETTINGS[0]!r} is not an object")
        thinks = self._fields.mark(SETTINGS[1:])
        return ({} if thinks is None else {SETTINGS[1]: thinks}) | {
            str(k): v for k, v in settings.items() if v is not None
        }


def last_reply_only(example: Example) -> Example:
    """All up to the user's last turn is then the prompt."""
    if not isinstance(example, Conversation):
        return example
    messages = example.messages
    asked = max((at for at, each in enumerate(messages) if each["role"] == "user"), default=0)
    return example._replace(messages=_untrained(messages[:asked]) + messages[asked:])


def _untrained(messages: Sequence[Message]) -> list[Message]:
    return [message | {"weight": 0} for message in messages]


def _shared_prompt(chosen: str, rejected: str) -> str:
    """It does not end in the middle of a word, in a script that has words."""
    shared = chosen[: shared_start(chosen, rejected)]
    space = shared.rfind(" ")
    if space > 0 and not re.search(f"[{_UNSPACED}]", shared[space:]):
        return shared[:space]
    word = re.match(f"[^\\W{_UNSPACED}]*", shared[::-1])
    return shared[: len(shared) - (word.end() if word else 0)]
