"""The data flags: tokenising what they name, and checking that each split has something in it."""

import math
import re
from pathlib import Path

from megatron.core.datasets.blended_megatron_dataset_config import (
    convert_split_vector_to_split_matrix,
    parse_and_normalize_split,
)

from mindspeed_llm import console
from mindspeed_llm.cli.arguments import Arguments
from mindspeed_llm.data import cache
from mindspeed_llm.data.corpus import Corpus, CorpusLoader
from mindspeed_llm.data.datasets import tokens_in_share
from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.errors import UserError

_PER_SPLIT = ("train_data_path", "valid_data_path", "test_data_path")
_DEFAULT_SPLIT = "99,1,0"


def check_data_is_named(arguments: Arguments, *, trains: bool) -> None:
    args = arguments.args
    per_split = any(getattr(args, name) for name in _PER_SPLIT)
    if not trains and (per_split or args.mock_data or not args.data_path):
        raise UserError("evaluate scores the files in --data-path, and no other source. Give --data-path FILE.")
    if not (args.data_path or args.train_data_path or args.mock_data):
        raise UserError("there is no data to train on. Give --data-path FILE, or --mock-data to time a run.")
    if bool(args.data_path) + per_split + args.mock_data > 1:
        raise UserError("give only one of --data-path, --train-data-path and --mock-data.")
    if per_split and arguments.given("split"):
        raise UserError("--split divides --data-path, not --train-data-path. Leave it out.")


def load_corpora(arguments: Arguments, encoder: Encoder, *, trains: bool) -> dict[str, Corpus]:
    """Point each data flag at token files, and return them by flag."""
    args = arguments.args
    arguments.default({"data_cache_path": str(cache.default_folder())})
    loader = CorpusLoader(
        encoder=encoder,
        json_keys=args.json_keys,
        append_eod=trains,
        cache_folder=Path(args.data_cache_path),
        vocab_size=args.vocab_size,
    )
    corpora = {}
    for name in ("data_path", *_PER_SPLIT):
        if words := getattr(args, name):
            flag = arguments.flag(name)
            corpora[flag] = corpus = loader.load(flag, words)
            setattr(args, name, corpus.as_flag_value())
            if any(file.total < 2 for file in corpus.files):
                raise UserError(f"{flag}: a corpus needs at least two tokens. Give more text.")
    return corpora


def settle_split(arguments: Arguments, corpus: Corpus | None) -> None:
    """Megatron would loop for ever on a split without tokens."""
    args = arguments.args
    if args.train_data_path:
        args.split = None
        return
    args.split = args.split or _DEFAULT_SPLIT
    if not re.fullmatch(r"(?=[0.]*[1-9])\d*\.?\d+(\s*[,/]\s*\d*\.?\d+){0,2}", args.split.strip()):
        raise UserError(f"--split {args.split}: give the shares for training, validation and test, as in 90,10,0.")
    shares = convert_split_vector_to_split_matrix(parse_and_normalize_split(args.split))
    for name, share in zip(("training", "validation", "test"), shares, strict=True):
        if corpus is None or share is None or all(tokens_in_share(file, share) > 1 for file in corpus.files):
            continue
        if arguments.given("split") or name == "training":
            raise UserError(f"--split {args.split} leaves no data for {name}. Give it a larger share, or 0.")
        console.say("note: the corpus is too small to set 1% aside, so there is no validation. --split changes that.")
        args.split = "100,0,0"


def held_out_samples(arguments: Arguments, corpora: dict[str, Corpus]) -> float | None:
    """How many fixed samples each validation scores; None when --eval-iters decides."""
    args = arguments.args
    if sum(map(arguments.given, ("eval_samples", "eval_iters", "full_validation"))) > 1:
        raise UserError("give only one of --eval-samples, --eval-iters and --full-validation.")
    if not args.full_validation:
        return None if arguments.given("eval_iters") else args.eval_samples
    weighted = any(corpus.weights for flag, corpus in corpora.items() if flag != "--train-data-path")
    if weighted or args.mock_data:
        raise UserError("--full-validation has no end with --mock-data or a weighted blend. Use --eval-samples N.")
    args.full_validation = False  # Megatron's version counts some samples twice, depending on the layout.
    return math.inf
