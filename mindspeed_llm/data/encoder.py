"""Megatron's tokenizers, in batches and with an identity for the cache."""

import functools
import hashlib
import json
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer
from megatron.training.argument_utils import tokenizer_config_from_args

from mindspeed_llm.data import tekken
from mindspeed_llm.data.new_tokens import Additions, additions_to, refuse_other_tokenizers
from mindspeed_llm.data.readers import Piece
from mindspeed_llm.data.template_settings import built_in
from mindspeed_llm.digests import default_cache_folder, full_digest
from mindspeed_llm.errors import UserError, one_line
from mindspeed_llm.hub import tokenizer_files
from mindspeed_llm.hub.models import tokenizer_folder

_FROM_TRANSFORMERS = ("HuggingFaceTokenizer", "SFTTokenizer", "MultimodalTokenizer")


def _point_at_a_folder(args: Namespace) -> None:
    """In place of a name on a hub. Megatron builds the tokenizer again, and each rank would ask for it."""
    if args.tokenizer_type == tekken.TYPE:
        folder = tekken.converted(args.tokenizer_model, Path(args.data_cache_path or default_cache_folder()))
        args.tokenizer_type, args.tokenizer_model = "HuggingFaceTokenizer", str(folder)
    if args.tokenizer_type in _FROM_TRANSFORMERS and (name := args.tokenizer_model):
        flag = "--hf-model" if name == args.hf_model else "--tokenizer-model"
        args.tokenizer_model = str(tokenizer_folder(flag, name, with_code=args.trust_remote_code) or name)


class Encoder:
    def __init__(self, args: Namespace) -> None:
        _point_at_a_folder(args)
        self._load(args)
        self.additions = self._add_tokens(args) if getattr(args, "add_tokens", None) else Additions([], {}, {})
        self._files = [args.tokenizer_model, args.vocab_file, args.merge_file]
        if words := args.chat_template_kwargs:
            # Megatron builds the tokenizer that checkpoints keep from the flag.
            template = getattr(self.hugging_face, "chat_template", None)
            args.chat_template = self._tokenizer._tokenizer.tokenizer.chat_template = built_in(template, words)
        self._adds_special_tokens = not args.tokenizer_hf_no_include_special_tokens
        self.vocab_size: int = self._tokenizer.vocab_size
        self.eod: int | None = self._tokenizer.eod

    def _load(self, args: Namespace) -> None:
        try:
            self._tokenizer = build_tokenizer(tokenizer_config_from_args(args))
        except Exception as error:
            raise UserError(
                f"--tokenizer-type {args.tokenizer_type} with --tokenizer-model {args.tokenizer_model} cannot be "
                f"loaded: {one_line(error, 300)}"
            ) from error
        # Megatron's wrapper encodes one text at a time; the tokenizer inside it uses every core.
        is_hugging_face = args.tokenizer_type == "HuggingFaceTokenizer" and not args.use_gigatoken
        self.hugging_face: Any = self._tokenizer._tokenizer.tokenizer if is_hugging_face else None

    def _add_tokens(self, args: Namespace) -> Additions:
        """Through a copy of the files, since Megatron builds the tokenizer that checkpoints keep from them."""
        refuse_other_tokenizers(args)
        if not (additions := additions_to(self.hugging_face, args.add_tokens)).entries:
            return additions
        source, cache = Path(args.tokenizer_model).expanduser(), Path(args.data_cache_path or default_cache_folder())
        args.tokenizer_model = str(tokenizer_files.copy_with_tokens(source, additions.entries, cache))
        self._load(args)
        for id, entry in additions.entries.items():
            shown = self.decode([id], skip_special_tokens=not entry.special)
            if id not in self._plain([entry.content])[0] or shown.strip() != entry.content.strip():
                raise UserError(
                    f"--add-tokens: the tokenizer in {source} does not take {entry.content!r}. Choose another."
                )
        return additions

    @functools.cached_property
    def vocabulary_digest(self) -> str | None:
        if self.hugging_face is None:
            return None
        return hashlib.sha256(json.dumps(sorted(self.hugging_face.get_vocab().items())).encode()).hexdigest()[:32]

    def identity(self) -> Any:
        """Changes whenever the tokens could."""
        backend = getattr(self.hugging_face, "backend_tokenizer", None)
        if backend is not None:
            return [hashlib.sha256(backend.to_str().encode()).hexdigest(), self.marks]
        paths = [Path(name) for name in self._files if name]
        files = [file for path in paths for file in (sorted(path.glob("*token*")) if path.is_dir() else [path])]
        return [self._tokenizer.unique_identifiers, [full_digest(file) for file in files if file.is_file()]]

    def encode(self, pieces: Sequence[Piece]) -> list[list[int]]:
        if self.hugging_face is None:
            return [self._encode_one(piece.text) for piece in pieces]
        before, after = self.marks
        return [
            # Text that is formatted already has them.
            (before if piece.starts_record and ids[: len(before)] != before else [])
            + ids
            + (after if piece.ends_record and after and self.last_word(ids) != after[-1] else [])
            for piece, ids in zip(pieces, self._plain([piece.text for piece in pieces]), strict=True)
        ]

    def is_ended(self, ids: Sequence[int]) -> bool:
        """Whether a text has its end-of-text token already."""
        return self.hugging_face is not None and self.last_word(ids) == self.eod

    def is_space(self, token: int) -> bool:
        if token not in self._spaces:
            self._spaces[token] = not self.decode([token]).strip()
        return self._spaces[token]

    def last_word(self, ids: Sequence[int]) -> int | None:
        """The last token that is not white space."""
        return next((token for token in reversed(ids) if not self.is_space(token)), None)

    @functools.cached_property
    def _spaces(self) -> dict[int, bool]:
        return {}

    def decode(self, ids: list[int], *, skip_special_tokens: bool = False) -> str:
        if self.hugging_face is None:
            return self._tokenizer.detokenize([each for each in ids if each < self.vocab_size])
        return self.hugging_face.decode(
            ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )

    def _encode_one(self, text: str) -> list[int]:
        try:
            return self._tokenizer.tokenize(text)
        except ValueError as error:
            raise UserError(
                "this tokenizer cannot encode the text; NullTokenizer reads only numbers. Give --tokenizer-model, "
                "or a --data-path that is tokenised already."
            ) from error

    def _plain(self, texts: list[str]) -> list[list[int]]:
        return self.hugging_face(texts, add_special_tokens=False, return_attention_mask=False, verbose=False).input_ids

    @functools.cached_property
    def marks(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after a text."""
        (plain,) = self._plain(["a"])
        marked = self.hugging_face("a", add_special_tokens=self._adds_special_tokens).input_ids
        start = max(index for index in range(len(marked) + 1) if marked[index : index + len(plain)] == plain)
        return marked[:start], marked[start + len(plain) :]
