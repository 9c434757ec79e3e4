"""Prompts as tokens, and the tokens that end an answer."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from transformers.utils import get_json_schema

from mindspeed_llm.data.chat import ChatEncoder
from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.data.fields import BadRecord, Fields
from mindspeed_llm.data.messages import Message, Tool, tools_of
from mindspeed_llm.data.readers import Piece
from mindspeed_llm.errors import UserError, one_line

type Text = str | Sequence[int]
type Conversation = Sequence[Mapping[str, Any]]


def stop_tokens(hf_files: Mapping[str, Any], encoder: Encoder) -> set[int]:
    """Those of the first place that names any, in transformers' order."""
    named = [hf_files.get(name, {}).get("eos_token_id") for name in ("generation_config.json", "config.json")]
    found: Any = next((each for each in (*named, encoder.eod) if each not in (None, [])), [])
    return set(found if isinstance(found, list) else [found])


def checked_tools(tools: object, label: str) -> list[Tool]:
    """In the form that training gives a record's. `tools` is a list, or its JSON."""
    if isinstance(tools, list | tuple):
        tools = [_schema_of(each, label) if callable(each) else each for each in tools]
    try:
        return tools_of(Fields({"tools": tools}))
    except BadRecord as error:
        raise UserError(f"{label}: {error}. Give a list of tools, each with a name and its parameters.") from error


def _schema_of(function: Callable[..., object], label: str) -> dict[str, object]:
    try:
        return get_json_schema(function)
    except Exception as error:
        raise UserError(f"{label}: {one_line(error, 200)} Give it type hints and a docstring with Args.") from error


class Prompts:
    """Turns texts into tokens that fit a model, or says why they do not. Needs no weights."""

    def __init__(self, encoder: Encoder, context_length: int, vocab_size: int) -> None:
        self.encoder, self.context_length, self._vocab_size = encoder, context_length, vocab_size

    @functools.cached_property
    def chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self.encoder)

    def special_tokens_with(self, texts: Sequence[str]) -> set[int]:
        """Those whose names hold one of the texts. Decoding leaves them out, so a stop string would not see them."""
        tokenizer = self.encoder.hugging_face
        if tokenizer is None or not texts:
            return set()
        added = [number for number, token in tokenizer.added_tokens_decoder.items() if token.special]
        names = {number: tokenizer.decode([number]) for number in (*added, *tokenizer.all_special_ids)}
        return {number for number, name in names.items() if any(text in name for text in texts)}

    @staticmethod
    def check_is_text(text: str, label: str) -> None:
        if text.encode(errors="ignore").decode() != text:
            raise UserError(f"{label} is not valid UTF-8. Check its encoding.")

    def encode(self, text: Text, label: str, *, spare: int = 0, whole: bool = True) -> list[int]:
        """With `spare` positions left in the context. Unless it is `whole`, a text gets no special tokens."""
        if not isinstance(text, str):
            try:
                ids = list(map(operator.index, text))
            except TypeError as error:
                raise UserError(f"{label} is neither a text nor a list of token ids. Give one of those.") from error
        else:
            self.check_is_text(text, label)
            ids = self.encoder.encode([Piece(text, whole, whole)])[0] if text else []
        if not ids:
            raise UserError(f"{label} is empty. Give some text.")
        if outside := [token for token in ids if not 0 <= token < self._vocab_size]:
            raise UserError(
                f"{label} has the token id {outside[0]}, but the model's vocabulary has {self._vocab_size} entries. "
                "Use the model's own tokenizer."
            )
        if len(ids) + spare > self.context_length:
            raise UserError(
                f"{label} has {len(ids):,} tokens, and the context of {self.context_length:,} has room for "
                f"{self.context_length - spare:,}. Shorten it, or raise --seq-length."
            )
        return ids

    def encode_chat(self, messages: Conversation, label: str, tools: Sequence[Tool] = ()) -> list[int]:
        if not (isinstance(messages, Sequence) and all(isinstance(message, Mapping) for message in messages)):
            raise UserError(f"{label} is not a list of messages. Give each a `role` and a `content`.")
        if not messages or not str(messages[-1].get("content") or "").strip():
            raise UserError(f"{label} is empty. Give some text.")
        try:
            return self.chat_encoder.prompt([cast(Message, dict(message)) for message in messages], tools)
        except BadRecord as error:
            raise UserError(f"{label}: {error}.") from error
