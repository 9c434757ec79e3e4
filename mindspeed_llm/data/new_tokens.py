"""`--add-tokens`: which of them a tokenizer lacks."""

from argparse import Namespace
from collections.abc import Sequence
from typing import NamedTuple

from transformers import AddedToken, PreTrainedTokenizerBase

from mindspeed_llm.data import tekken
from mindspeed_llm.data.fields import BadRecord
from mindspeed_llm.data.messages import Message
from mindspeed_llm.data.template import STAND_IN, Template
from mindspeed_llm.errors import UserError


class Additions(NamedTuple):
    """
    Attributes:
        ids: Of each token, new or not.
        entries: What the tokenizer's files must gain, by id.
        pieces: For each new id, the ids that its text had before.
    """

    ids: list[int]
    entries: dict[int, AddedToken]
    pieces: dict[int, list[int]]


def refuse_other_tokenizers(args: Namespace, *, has_type: bool = True) -> None:
    is_other = has_type and args.tokenizer_type not in ("HuggingFaceTokenizer", tekken.TYPE)
    clashes = {
        f"--tokenizer-type {args.tokenizer_type}": is_other,
        "--special-tokens": args.special_tokens,
        "--use-gigatoken": args.use_gigatoken,
    }
    if clash := next(filter(clashes.get, clashes), None):
        raise UserError(f"--add-tokens does not work with {clash}. Use a Hugging Face tokenizer, without that flag.")


def additions_to(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[str]) -> Additions:
    vocabulary, added, found = tokenizer.get_vocab(), tokenizer.added_tokens_decoder, Additions([], {}, {})
    first_new = max(vocabulary.values()) + 1
    # These mark the turns, so a message that quotes one must stay text.
    marks = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token}
    around = _around_turns(tokenizer)
    # Before an answer, a template may write tags that answers have too, such as <think>.
    written, after_answer = "".join([str(tokenizer.chat_template), *around]), "".join(around[-2:-1])
    for token in dict.fromkeys(tokens):
        if not token.strip():
            raise UserError(f"--add-tokens: {token!r} is empty, or only white space. Leave it out.")
        if token != token.encode(errors="replace").decode():
            raise UserError(f"--add-tokens: {token!a} is not UTF-8. Give it in a UTF-8 terminal, or in --config.")
        pieces = tokenizer.encode(token, add_special_tokens=False)
        is_one_token = len(pieces) == 1 and _text_of(tokenizer, pieces[0]) == token
        id = pieces[0] if is_one_token else vocabulary.get(token)
        if id is None:
            id = first_new + len(found.pieces)
            found.pieces[id] = pieces
        elif not is_one_token and _text_of(tokenizer, id) != token:
            raise UserError(
                f"--add-tokens: {token!r} is the vocabulary's spelling of {_text_of(tokenizer, id)!r}, and cannot "
                "stand for other text too. Choose another."
            )
        is_reserved = id in added and added[id].special and token not in marks
        if not is_one_token or (is_reserved and token not in written):
            found.entries[id] = AddedToken(token, normalized=False, special=_is_mark(token, after_answer))
        found.ids.append(id)
    return found


def _around_turns(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """What the chat template writes around a question, its answer and the next question."""
    turns: list[Message] = [{"role": role, "content": STAND_IN} for role in ("user", "assistant", "user")]
    try:
        return Template(tokenizer, None).render(turns).split(STAND_IN) if tokenizer.chat_template else []
    except (BadRecord, UserError):  # Reading chats will say so.
        return []


def _is_mark(token: str, after_answer: str) -> bool:
    """A plain word there, such as `user`, is no mark."""
    return token in after_answer and not token.strip()[0].isalnum() and len(token.strip()) > 1


def pieces_in(base: PreTrainedTokenizerBase, grown: PreTrainedTokenizerBase) -> dict[int, list[int]]:
    """For each token that only `grown` has, the ids that `base` gives its text."""
    known = set(base.get_vocab().values())
    added = {id: token.content for id, token in grown.added_tokens_decoder.items() if id not in known}
    return {id: base.encode(text, add_special_tokens=False) for id, text in added.items()}


def _text_of(tokenizer: PreTrainedTokenizerBase, id: int) -> str:
    return str(tokenizer.decode([id], clean_up_tokenization_spaces=False))
