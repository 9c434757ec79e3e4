"""The data flags: tokenising what they name, and checking that each split has something in it."""

import math
import re
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from megatron.core.datasets.utils import Split

from mindspeed_llm import objectives
from mindspeed_llm.checkpoint.record import RunRecord
from mindspeed_llm.cluster.host import cores
from mindspeed_llm.data import cache
from mindspeed_llm.data.corpus import Corpus, Sources, split_weights
from mindspeed_llm.data.datasets import tokens_in_share
from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.data.formats import KeyMap, kind_of_records
from mindspeed_llm.data.packed import PackedFiles
from mindspeed_llm.data.prompt_records import PromptRecipe
from mindspeed_llm.data.prompt_types import PromptType
from mindspeed_llm.data.recipes import SampleRecipe, TextRecipe
from mindspeed_llm.data.splits import Share, shares_of
from mindspeed_llm.data.tokens import TokenFile
from mindspeed_llm.digests import default_cache_folder
from mindspeed_llm.errors import UserError
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.objectives import DataKind

_PER_SPLIT = ("train_data_path", "valid_data_path", "test_data_path")
_DEFAULT_SPLIT = "99,1,0"
# Which files to take from a folder that holds several splits.
_HELD_OUT_FIRST = ("test", "valid")
_SPLITS_WANTED = {
    "data_path": ("train", "valid"),
    "train_data_path": ("train", "valid"),
    "valid_data_path": ("valid", "test"),
    "test_data_path": _HELD_OUT_FIRST,
}
_OUTPUTS = ("save", "load", "metrics_file", "tensorboard_dir", "tracker_dir", "data_cache_path", "log_completions")
_MOST_WORKERS = 16

# By the flag that the data counts as, which its own `flag` may differ from.
type SourcesByFlag = Mapping[str, Sources]


def named_paths(arguments: Arguments) -> dict[str, tuple[list[str], list[float] | None]]:
    """The paths and weights of each argument that names data."""
    given = {name: getattr(arguments.args, name) for name in _SPLITS_WANTED}
    return {name: split_weights(arguments.flag(name), words) for name, words in given.items() if words}


def is_weighted(arguments: Arguments) -> bool:
    """Whether the data to train on is."""
    return any(weights for name, (_, weights) in named_paths(arguments).items() if name not in _PER_SPLIT[1:])


def check_data_is_named(arguments: Arguments, *, trains: bool) -> None:
    args = arguments.args
    per_split = any(getattr(args, name) for name in _PER_SPLIT)
    if not trains and (per_split or args.mock_data or not args.data_path):
        raise UserError("evaluate scores the files in --data-path, and no other source. Give --data-path FILE.")
    if not (args.data_path or args.train_data_path or args.mock_data):
        raise UserError("there is no data to train on. Give --data-path FILE, or --mock-data to time a run.")
    if sum(map(bool, (args.data_path, args.train_data_path, args.mock_data))) > 1:
        raise UserError("give only one of --data-path, --train-data-path and --mock-data.")
    if per_split and (args.mock_data or arguments.given("split")):
        flag = arguments.flag(next(name for name in _PER_SPLIT if getattr(args, name)))
        other = "--mock-data makes up" if args.mock_data else "--split divides --data-path into"
        raise UserError(f"{other} the training, validation and test sets, and {flag} names one. Leave one out.")
    if per_split and (name := next(filter(arguments.given, ("split_method", "split_seed")), None)):
        flag = arguments.flag(next(name for name in _PER_SPLIT if getattr(args, name)))
        raise UserError(f"{arguments.flag(name)} would be ignored, as nothing is split beside {flag}. Leave one out.")
    if per_split and args.data_path:
        arguments.imply("--data-path", train_data_path=arguments.forget("data_path"))


def find_sources(arguments: Arguments, *, trains: bool) -> SourcesByFlag:
    outputs = [path for name in _OUTPUTS if (path := getattr(arguments.args, name))]
    return {
        f"--{name.replace('_', '-')}": Sources.find(
            arguments.flag(name), words, splits if trains else _HELD_OUT_FIRST, outputs
        )
        for name, splits in _SPLITS_WANTED.items()
        if (words := getattr(arguments.args, name))
    }


def kind_of_data(args: Namespace, sources: SourcesByFlag | None, *, has_json_keys: bool) -> DataKind:
    """Going by each file's first record, or without the files by the flags."""
    if has_json_keys:
        return "text"
    if sources is None:
        return "samples" if args.pack or args.map_keys or args.chat_template or args.chat_template_kwargs else "text"
    key_map, kinds = KeyMap.parse(args.map_keys or []), set()
    for place in (place for each in sources.values() for place in each.places):
        if isinstance(place, str):
            kinds.add(TokenFile(place).kind or "text")
        elif isinstance(place, PackedFiles):
            kinds.add(place.kinds[0])
        else:
            kinds |= {kind_of_records(path, key_map) for path in place}
    if kinds == {"text"}:
        return "samples" if args.map_keys else "text"
    return "pairs" if kinds == {"pairs"} else "samples"


def load_corpora(
    arguments: Arguments, sources: SourcesByFlag, encoder: Encoder, *, trains: bool, continued: RunRecord | None = None
) -> dict[str, Corpus]:
    """Point each data flag at token files, and return them by flag."""
    args = arguments.args
    args.data_cache_path = args.data_cache_path or str(default_cache_folder())
    recipe, corpora = _recipe(arguments, sources, encoder, trains=trains), {}
    for flag, each in sources.items():
        corpora[flag] = corpus = each.load(
            recipe,
            Path(args.data_cache_path),
            args.vocab_size,
            splits_packs=args.reset_attention_mask,
            prefers_first_format=continued is not None and continued.token_format == 1,
        )
        if recipe.kind == "pairs" and not (continued and continued.keeps_equal_pairs):
            for file in corpus.files:
                (file.shared,) = _shared_starts(file, Path(args.data_cache_path))
        setattr(args, flag.removeprefix("--").replace("-", "_"), corpus.as_flag_value())
        if any(file.total < 2 for file in corpus.files):
            raise UserError(f"{each.flag}: a corpus needs at least two tokens. Give more text.")
    _adopt_template(arguments, corpora)
    return corpora


def _shared_starts(file: TokenFile, folder: Path) -> list[np.ndarray]:
    return cache.arrays(folder, f"shared-{file.digest()}", 1, lambda: [file.shared_starts()])


def check_append_eod(args: Namespace) -> None:
    if args.append_eod and (args.prompt_type is None or objectives.of(args).data in ("pairs", "prompts")):
        raise UserError("--append-eod would be ignored for pairs, and without --prompt-type. Leave it out.")


def _recipe(arguments: Arguments, sources: SourcesByFlag, encoder: Encoder, *, trains: bool) -> cache.Recipe:
    args = arguments.args
    if objectives.of(args).reads_text:
        has_raw_files = any(isinstance(place, list) for each in sources.values() for place in each.places)
        if args.append_eod is False and has_raw_files:
            arguments.tell("note: no token marks the end of a record. --append-eod adds one.")
        return TextRecipe(encoder, args.json_keys, append_eod=trains if args.append_eod is None else args.append_eod)
    check_append_eod(args)
    key_map = KeyMap.parse(args.map_keys or [])
    if objectives.of(args).reads_prompts:
        return PromptRecipe(encoder, key_map)
    return SampleRecipe(
        encoder,
        replace(key_map, ignored=(*key_map.ignored, *(args.ignored_keys or ()))),
        pairs=objectives.of(args).reads_pairs,
        labelled=objectives.of(args).data == "labelled",
        workers=args.workers or min(_MOST_WORKERS, cores()),
        prompt_type=args.prompt_type and PromptType(**args.prompt_type),
        append_eod=bool(args.append_eod),
    )


def _adopt_template(arguments: Arguments, corpora: dict[str, Corpus]) -> None:
    """Through Megatron's tokenizer, the data's template reaches the checkpoint, and from there the exported model."""
    args = arguments.args
    used = [each.chat_template for corpus in corpora.values() for each in corpus.manifests if each.chat_template]
    if any(template != (args.chat_template or used[0]) for template in used):
        raise UserError(
            "some of the data was preprocessed with another chat template than this run's. "
            "Give the same --chat-template, or the raw files."
        )
    if used and isinstance(used[0], str):
        args.chat_template = used[0]


def settle_split(arguments: Arguments, has_data: Callable[[Split, Share], bool]) -> list[Share | None]:
    """Megatron would loop for ever on a split without tokens."""
    args = arguments.args
    if arguments.given("split_seed") and args.split_method != "random":
        raise UserError("--split-seed would be ignored without --split-method random. Add that, or leave it out.")
    if args.train_data_path:
        args.split = None
        return []
    args.split = args.split or _DEFAULT_SPLIT
    if not re.fullmatch(r"(?=[0.]*[1-9])\d*\.?\d+(\s*[,/]\s*\d*\.?\d+){0,2}", args.split.strip()):
        raise UserError(f"--split {args.split}: give the shares for training, validation and test, as in 90,10,0.")
    shares = shares_of(args.split)
    for split, name, share in zip(Split, ("training", "validation", "test"), shares, strict=True):
        if share is None or has_data(split, share):
            continue
        if arguments.given("split") or name == "training":
            raise UserError(f"--split {args.split} leaves no data for {name}. Give it a larger share, or 0.")
        arguments.tell(
            "note: the corpus is too small to set 1% aside, so there is no validation. --split changes that."
        )
        args.split = "100,0,0"
        return [(0, 1), None, None]
    return shares


def split_text(arguments: Arguments, corpora: dict[str, Corpus]) -> int | None:
    """Settle the split, and return how many sequences an epoch has. None if the data has no epochs."""
    files = corpora["--data-path"].files if "--data-path" in corpora else []
    shares = settle_split(arguments, lambda _, share: all(tokens_in_share(file, share) > 1 for file in files))
    corpus, share = corpora.get("--data-path") or corpora.get("--train-data-path"), shares[0] if shares else (0, 1)
    if corpus is None or share is None or corpus.weights or len(corpus.files) > 1:
        return None
    return math.ceil((tokens_in_share(corpus.files[0], share) - 1) / arguments.args.seq_length)


def held_out_samples(arguments: Arguments) -> float | None:
    """How many fixed samples each validation scores; None when --eval-iters decides."""
    args = arguments.args
    if sum(map(arguments.given, ("eval_samples", "eval_iters", "full_validation"))) > 1:
        raise UserError("give only one of --eval-samples, --eval-iters and --full-validation.")
    if not args.full_validation:
        return None if arguments.given("eval_iters") else args.eval_samples
    args.full_validation = False  # Megatron's version counts some samples twice, depending on the layout.
    return math.inf
