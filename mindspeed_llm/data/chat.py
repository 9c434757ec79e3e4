"""An example's tokens, in runs that are in turn given to the model and trained."""

import itertools
import re
from typing import Any, NamedTuple

import numpy as np

from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.data.formats import Completion, Conversation, Example
from mindspeed_llm.data.messages import BadRecord, Message
from mindspeed_llm.data.readers import Piece
from mindspeed_llm.data.template import STAND_IN, Template, default_template, is_shown_whole, is_trained
from mindspeed_llm.errors import UserError

type Runs = list[list[int]]

# Text is tokenised apart on the two sides of this noncharacter.
_CUT = "\ufdd1"


class Encoded(NamedTuple):
    runs: Runs  # The first is given, and the last is trained.
    is_whole: bool = True  # The template kept all of the answers' text.


class ChatEncoder:
    """
    Args:
        to_the_end: Also train what the template puts after the last terminator, as TRL's DPO does.
    """

    def __init__(self, encoder: Encoder, *, to_the_end: bool = False) -> None:
        tokenizer = encoder.hugging_face
        if not getattr(tokenizer, "is_fast", False):
            raise UserError(
                "samples and chats need a Hugging Face tokenizer with a tokenizer.json. Give --tokenizer-model."
            )
        if tokenizer.eos_token_id is None:
            raise UserError("the tokenizer has no end-of-text token to end an answer with. Set its eos_token.")
        self._encoder, self._tokenizer, self._to_the_end = encoder, tokenizer, to_the_end
        self._opening = encoder.marks[0]
        with_bos = self._opening == [tokenizer.bos_token_id]
        self.has_default_template = not tokenizer.chat_template
        self.template = tokenizer.chat_template or default_template(with_bos=with_bos)
        self._template = Template(tokenizer, self.template if self.has_default_template else None)
        added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self._terminators = added.keys() - ({tokenizer.unk_token_id} - {tokenizer.eos_token_id})
        special = sorted((token.content for token in added.values() if token.special), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, special)))

    def identity(self) -> Any:
        return [self._encoder.identity(), self.template, self._tokenizer.bos_token, self._tokenizer.eos_token]

    def terminator(self) -> int:
        """The token that ends an answer."""
        messages = [{"role": role, "content": "a"} for role in ("user", "assistant")]
        return self._runs(*self._template.apply(messages, []), to_the_end=False)[-1][-1]

    def prompt(self, messages: list[Message]) -> list[int]:
        """The tokens after which the model answers."""
        return self._tokenise(self._template.prompt(self._as_text(messages), opens_answer=True))[0]

    def render(self, messages: list[Message], *, opens_answer: bool) -> str:
        return self._template.prompt(messages, opens_answer=opens_answer)

    def encode(self, example: Example) -> Encoded | None:
        """None if there is no answer."""
        if isinstance(example, Piece):
            if example.is_empty_record:
                return None
            (ids,) = self._encoder.encode([example])
            return Encoded([[], ids + [self._tokenizer.eos_token_id] * example.ends_record])
        if isinstance(example, Completion):
            return Encoded(self._completion(example)) if example.completion.strip() else None
        return self._conversation(example) if any(map(is_trained, example.messages)) else None

    def _completion(self, example: Completion) -> Runs:
        text = example.prompt + example.completion
        runs = self._runs(text, [(len(example.prompt), len(text))], to_the_end=False)
        if runs[0][: len(self._opening)] != self._opening:
            runs[0] = self._opening + runs[0]
        return runs

    def _conversation(self, example: Conversation) -> Encoded:
        messages = self._as_text(example.messages)
        text, spans = self._template.apply(messages, self._as_text(example.tools))
        is_whole = all(is_shown_whole(message, text) for message in filter(is_trained, messages))
        return Encoded(self._runs(text, spans, to_the_end=self._to_the_end), is_whole)

    def _as_text(self, value: Any) -> Any:
        """A message that quotes a special token must not become that token."""
        if isinstance(value, list):
            return [self._as_text(item) for item in value]
        if isinstance(value, dict):
            return {key: self._as_text(item) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        value = value.replace(STAND_IN, "").replace(_CUT, "")
        return self._special.sub(lambda token: token[0][:1] + _CUT + token[0][1:], value)

    def _tokenise(self, text: str) -> tuple[list[int], np.ndarray]:
        ids: list[int] = []
        offsets, position = [], 0
        for part in text.split(_CUT):
            try:
                encoding = self._tokenizer(part, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            except (TypeError, UnicodeError) as error:
                raise BadRecord("it holds half of a \\u escape pair") from error
            ids += encoding.input_ids
            offsets.append(np.array(encoding.offset_mapping, dtype=np.int64).reshape(-1, 2) + position)
            position += len(part) + 1
        return ids, np.concatenate(offsets)

    def _runs(self, text: str, spans: list[tuple[int, int]], *, to_the_end: bool) -> Runs:
        """The whole text is tokenised at once, as it will be in use, and the answers are found by their characters."""
        ids, offsets = self._tokenise(text)
        edges, is_ended = [0], False
        for start, stop in spans:
            first = max(edges[-1], int(np.count_nonzero(offsets[:, 1] <= start)))
            last = max(first, int(np.count_nonzero(offsets[:, 0] < stop)))
            # By position, never by value: the terminator may also be the padding token, or open the next turn.
            end = last
            while end < len(ids) and ids[end] not in self._terminators and not text[slice(*offsets[end])].strip():
                end += 1
            if last > first and ids[last - 1] in self._terminators and offsets[last - 1, 1] > stop:
                is_ended = True
            elif is_ended := end < len(ids) and ids[end] in self._terminators:
                last = end + 1
            edges += [first, last]
        if to_the_end and is_ended:
            edges[-1] = len(ids)
        runs = [ids[start:stop] for start, stop in itertools.pairwise(edges)]
        if not is_ended and runs[-1][-1:] != [self._tokenizer.eos_token_id]:
            runs[-1].append(self._tokenizer.eos_token_id)
        return runs
