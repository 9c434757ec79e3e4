"""An example's tokens, in runs that are in turn given to the model and trained."""

import contextlib
import functools
import itertools
import re
from array import array
from collections.abc import Collection, Iterator, Mapping, MutableSequence, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from mindspeed_llm.data.answers import Formatted, Span
from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.data.examples import Completion, Conversation, Example
from mindspeed_llm.data.fields import BadRecord, unused
from mindspeed_llm.data.messages import Message, Tool, is_trained
from mindspeed_llm.data.readers import Piece, pieces_of
from mindspeed_llm.data.template import CUT, ESCAPED_CUT, STAND_IN, Template, default_template, passing_through
from mindspeed_llm.data.template_settings import has_setting
from mindspeed_llm.data.values import Spelt
from mindspeed_llm.errors import UserError

type Runs = Sequence[MutableSequence[int]]

_LONGEST_NUMBER = 100
_PIECE_CHARACTERS = 1_000_000  # Offsets take several times the memory of ids.


class Encoded(NamedTuple):
    runs: Runs  # The first is given, and the last is trained.
    remarks: Collection[str] = ()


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
        self._special = re.compile("|".join(map(re.escape, [*special, ESCAPED_CUT])))

    def identity(self) -> Any:
        return [self._encoder.identity(), self.template, self._tokenizer.bos_token, self._tokenizer.eos_token]

    def terminator(self) -> int:
        """The token that ends an answer."""
        messages: list[Message] = [{"role": role, "content": "a"} for role in ("user", "assistant")]
        formatted = Formatted(self._template, Conversation(messages, []), set())
        return self._runs(formatted.text, formatted.spans, to_the_end=False)[-1][-1]

    def prompt(
        self, messages: list[Message], tools: Sequence[Tool] = (), settings: Mapping[str, object] | None = None
    ) -> list[int]:
        """The tokens after which the model answers. `settings` are the template's."""
        fitted, shown = self._template.fitted(self._as_text(messages), self._as_text(tools), set())
        return self.tokens(self._template.render(fitted, shown, self._as_text(settings), opens_answer=True))

    def render(self, messages: list[Message], tools: Sequence[Tool] = (), *, opens_answer: bool) -> str:
        """The text after which the model writes. Unless it `opens_answer`, the last message is left open."""
        fitted, shown = self._template.fitted(messages, tools, set())
        if opens_answer:
            return self._template.render(fitted, shown, opens_answer=True)
        *earlier, last = fitted
        left_open = last | {"content": last["content"] + STAND_IN}
        return self._template.render([*earlier, left_open], shown).partition(STAND_IN)[0]

    def encode(self, example: Example) -> Encoded | None:
        """None if there is no answer."""
        if isinstance(example, Piece):
            if example.is_empty_record:
                return None
            (ids,) = self._encoder.encode([example])
            return Encoded([[], self._ended(ids) if example.ends_record else ids])
        if isinstance(example, Completion):
            return Encoded(self._completion(example)) if example.completion.strip() else None
        return self._conversation(example) if any(map(is_trained, example.messages)) else None

    def tokens(self, text: str) -> list[int]:
        return [token for ids, _ in self._tokenised(text) for token in ids]

    def _ended[Ids: MutableSequence[int]](self, ids: Ids) -> Ids:
        """Formatted text may have its end already."""
        if self._encoder.last_word(ids) not in (self._tokenizer.eos_token_id, self._own_terminator):
            ids.append(self._tokenizer.eos_token_id)
        return ids

    @functools.cached_property
    def _own_terminator(self) -> int:
        return self.terminator()

    @functools.cached_property
    def _closing(self) -> "array[int]":
        """Some templates close an answer with two tokens: one for its text, and one for the turn."""
        turns: list[Message] = [{"role": role, "content": STAND_IN} for role in ("user", "assistant", "user")]
        closing = array("i", [self._tokenizer.eos_token_id])
        with contextlib.suppress(BadRecord, ValueError):
            _, opening, within, _ = map(self.tokens, self._template.render(turns).split(STAND_IN))
            final = self.tokens(self._template.ending)
            is_pair = len(final) > 1 and final[:2] == within[:2] and self._terminators >= set(final[:2])
            if is_pair and final[0] != closing[0] and final[1] not in opening[1:]:
                return array("i", final[:2])
        return closing

    def _completion(self, example: Completion) -> Runs:
        ids, (given, *_) = self._counted(example.prompt + example.completion, [Span(len(example.prompt), 0)])
        opening = [] if list(ids[: len(self._opening)]) == self._opening else self._opening
        return [array("i", opening) + ids[: given[0]], self._ended(ids[given[0] :])]

    def _conversation(self, example: Conversation) -> Encoded:
        remarks = {
            unused(f"chat_template_kwargs.{name}")
            for name in example.settings
            if not has_setting(str(self.template), name)
        }
        formatted = Formatted(self._template, Conversation._make(map(self._as_text, example)), remarks)
        if not formatted.spans:
            raise BadRecord("the chat template leaves out its answer")
        return Encoded(self._runs(formatted.text, formatted.spans, to_the_end=self._to_the_end), remarks)

    def _as_text[Value](self, value: Value) -> Value:
        """A message that quotes a special token must not become that token."""
        result: object = value
        if isinstance(value, list | tuple):
            result = [self._as_text(item) for item in value]
        elif isinstance(value, dict):
            result = {self._as_text(key): self._as_text(item) for key, item in value.items()}
        elif isinstance(value, Spelt) and len(value.spelling) < _LONGEST_NUMBER:
            result = float(value) if value.spelling == repr(float(value)) else passing_through(value.spelling)
        elif isinstance(value, str):
            plain = value.replace(STAND_IN, "").replace(CUT, "")
            result = self._special.sub(lambda token: token[0][:1] + CUT + token[0][1:], plain)
        return cast(Value, result)

    def _tokenised(self, text: str) -> Iterator[tuple[list[int], np.ndarray]]:
        """A part at a time, with each token's first character and the one after its last."""
        position = 0
        for part in text.split(CUT):
            for piece in pieces_of(part, _PIECE_CHARACTERS):
                try:
                    found = self._tokenizer(
                        piece.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
                    )
                except (TypeError, UnicodeError) as error:
                    raise BadRecord("it holds half of a \\u escape pair") from error
                yield found.input_ids, np.array(found.offset_mapping, dtype=np.int64).reshape(-1, 2) + position
                position += len(piece.text)
            position += len(CUT)

    def _counted(self, text: str, spans: Sequence[Span]) -> tuple["array[int]", list[list[int]]]:
        """The tokens. For each span, how many end before it, begin before its end, and end by its end."""
        ids, counts = array("i"), np.zeros((3, len(spans)), np.int64)
        starts, stops = (np.array([span[side] for span in spans]) for side in (0, 1))
        for part, offsets in self._tokenised(text):
            ids.extend(part)
            firsts, ends = np.sort(offsets, axis=0).T
            counts += [
                ends.searchsorted(starts, "right"),
                firsts.searchsorted(stops),
                ends.searchsorted(stops, "right"),
            ]
        return ids, counts.T.tolist()

    def _runs(self, text: str, spans: Sequence[Span], *, to_the_end: bool) -> Runs:
        """The whole text is tokenised at once, as it will be in use, and the answers are found by their characters."""
        ids, counts = self._counted(text, spans)
        edges, is_ended = [0], False
        for span, (before, begun, ended) in zip(spans, counts, strict=True):
            first = max(edges[-1], before)
            end = last = max(first, begun)
            # By position, never by value: the terminator may also be the padding token, or open the next turn.
            while end < len(ids) and ids[end] not in self._terminators and self._encoder.is_space(ids[end]):
                end += 1
            if last > first and ids[last - 1] in self._terminators and (span.is_closed or ended < last):
                is_ended = True
            elif is_ended := end < len(ids) and ids[end] in self._terminators:
                last = end + (len(self._closing) if ids[end : end + len(self._closing)] == self._closing else 1)
            edges += [first, last]
        if not is_ended and ended < begun:  # An ending that is no token of this tokenizer has merged with the answer.
            return self._runs(text[: spans[-1].stop], spans, to_the_end=to_the_end)
        if to_the_end and is_ended:
            edges[-1] = len(ids)
        runs = [ids[start:stop] for start, stop in itertools.pairwise(edges)]
        if not is_ended and list(runs[-1][-1:]) != [self._tokenizer.eos_token_id]:
            runs[-1].append(self._tokenizer.eos_token_id)
        return runs
