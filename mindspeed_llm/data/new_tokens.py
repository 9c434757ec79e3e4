"""`--add-tokens`: which of them a tokenizer lacks."""

from argparse import Namespace
from collections.abc import Sequence
from typing import NamedTuple

from transformers import AddedToken, PreTrainedTokenizerBase

from mindspeed_llm.data import tekken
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


def refuse_other_tokenizers(args: Namespace) -> None:
    clashes = {
        f"--tokenizer-type {args.tokenizer_type}": args.tokenizer_type not in ("HuggingFaceTokenizer", tekken.TYPE),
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
    for token in dict.fromkeys(tokens):
        if not token.strip():
            raise UserError(f"--add-tokens: {token!r} is empty, or only white space. Leave it out.")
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
        if not is_one_token or (is_reserved and token not in str(tokenizer.chat_template)):
            found.entries[id] = AddedToken(token, normalized=False, special=False)
        found.ids.append(id)
    return found


def _text_of(tokenizer: PreTrainedTokenizerBase, id: int) -> str:
    return str(tokenizer.decode([id], clean_up_tokenization_spaces=False))
