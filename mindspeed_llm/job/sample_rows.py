"""Which samples are trained on and which are held out, and their rows."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from megatron.core.datasets.utils import Split

from mindspeed_llm import objectives
from mindspeed_llm.data.corpus import Corpus
from mindspeed_llm.data.parts import Parts, quotas, too_small_warning
from mindspeed_llm.data.samples import Rows, Samples
from mindspeed_llm.data.splits import Splitting
from mindspeed_llm.errors import UserError
from mindspeed_llm.job import data_flags
from mindspeed_llm.job.arguments import Arguments

SPLIT_OF = {"--train-data-path": Split.train, "--valid-data-path": Split.valid, "--test-data-path": Split.test}


def held_out(corpus: Corpus, samples: Samples, settings: Mapping[str, object]) -> Samples:
    """The whole validation share of a run's `--data-path`. `settings` is its record's `training`."""
    return samples.take(np.flatnonzero(_assign(corpus, samples, Splitting.of(settings)) == Split.valid.value))


def _assign(corpus: Corpus, samples: Samples, splitting: Splitting) -> np.ndarray:
    """The value of each sample's `Split`. Each source of a mix is divided by itself, as in a blend of text."""
    positions, is_random = samples.positions(), splitting.method == "random"
    # By record, so that the draw is the same at any --seq-length, and a long text's windows stay together.
    items = samples.record_positions() if is_random else positions
    tokens = [[size for _, size in each] for each in corpus.sources()]
    sizes = iter(_counted(items, list(itertools.chain(*tokens))))
    groups = [list(itertools.islice(sizes, len(each))) for each in tokens] if corpus.weights else [list(sizes)]
    splits = np.concatenate([splitting.assign(each) for each in groups])
    return splits[np.searchsorted(items, positions, "right") - 1] if is_random else splits


def _counted(positions: np.ndarray, tokens: list[int]) -> list[int]:
    """How many lie in each of consecutive stretches of so many tokens."""
    return np.diff(np.searchsorted(positions, np.cumsum([0, *tokens]))).tolist()


def _in_samples(parts: Parts | None, samples: Samples) -> Parts | None:
    return parts and replace(parts, sizes=_counted(samples.positions(), parts.sizes))


def rows_of(
    arguments: Arguments, corpora: Mapping[str, Corpus], samples: Mapping[str, Samples], *, trains: bool
) -> dict[Split, Rows]:
    args = arguments.args
    for flag, each in samples.items():
        if each.packs is not None and (longest := Rows(each, None).longest()) > args.seq_length:
            raise UserError(f"{flag} is packed in rows of {longest} tokens or more, past --seq-length. Raise that.")
        args.pack = args.pack or each.packs is not None
    capacity = args.seq_length if args.pack else None
    if not trains:
        whole = samples["--data-path"]
        return {Split.valid: Rows(whole, capacity, _in_samples(corpora["--data-path"].sets(), whole))}
    divided = _divided(arguments, corpora, samples)
    limit = data_flags.held_out_samples(arguments)
    if limit is None:
        limit = args.eval_iters * (args.eval_global_batch_size or args.global_batch_size)
    rows = {}
    for split, (corpus, own) in divided.items():
        if split == Split.train:
            rows[split] = Rows(own, capacity, _sources(arguments, corpus, own))
        elif limit:
            # The end of the joined files is one set, and has nothing of most of them.
            is_spread = bool(args.split and (corpus.weights or Splitting.of(vars(args)).method != "end"))
            sets = _in_samples(corpus.sets(), own) if is_spread or not args.split else None
            scored, sets = _scored(own, sets, limit, is_spread=is_spread)
            rows[split] = Rows(scored, capacity, sets)
            if split == Split.valid and (sets or len(scored) == len(own)):  # Else the user has asked for so few.
                _warn_if_few(arguments, sets, len(scored), is_cut=len(scored) < len(own))
    return rows


def _divided(
    arguments: Arguments, corpora: Mapping[str, Corpus], samples: Mapping[str, Samples]
) -> dict[Split, tuple[Corpus, Samples]]:
    if "--data-path" not in samples:
        data_flags.settle_split(arguments, lambda split, share: True)
        return {SPLIT_OF[flag]: (corpora[flag], each) for flag, each in samples.items()}
    corpus, whole = corpora["--data-path"], samples["--data-path"]
    assigned = functools.cache(functools.partial(_assign, corpus, whole))

    def members(split: Split) -> np.ndarray:
        return np.flatnonzero(assigned(Splitting.of(vars(arguments.args))) == split.value)

    shares = data_flags.settle_split(arguments, lambda split, share: len(members(split)) > 0)
    return {split: (corpus, whole.take(members(split))) for split, share in zip(Split, shares, strict=True) if share}


def _sources(arguments: Arguments, corpus: Corpus, trained: Samples) -> Parts | None:
    if corpus.weights is None:
        return None
    sizes = _counted(trained.positions(), [file.total for file in corpus.files])
    if 0 in sizes:
        flag = arguments.flag("data_path" if arguments.args.data_path else "train_data_path")
        raise UserError(
            f"{flag}: {corpus.names[sizes.index(0)]} has a weight, but no sample is left of it to train on. "
            "Raise --seq-length, hold out less, or leave it out."
        )
    return Parts(corpus.names, sizes, corpus.weights)


def _scored(samples: Samples, sets: Parts | None, limit: float, *, is_spread: bool) -> tuple[Samples, Parts | None]:
    """At most `limit` in all: of each set the first ones, or evenly spaced ones."""
    sizes = sets.sizes if sets else [len(samples)]
    counts = quotas(sizes, limit)
    chosen = [
        first + np.arange(count) * (size if is_spread else count) // max(1, count)
        for first, size, count in zip(np.cumsum([0, *sizes]), sizes, counts, strict=False)
    ]
    return samples.take(np.concatenate(chosen)), sets and replace(sets, sizes=counts)


def _warn_if_few(arguments: Arguments, sets: Parts | None, count: int, *, is_cut: bool) -> None:
    args = arguments.args
    cure = "Hold out more with --split" if args.split else "Give --valid-data-path more records"
    cure += ", or raise --eval-samples" if is_cut else ""
    unit = "pair(s)" if objectives.of(args).reads_pairs else "sample(s)"
    if warning := too_small_warning(sets.names if sets else (), sets.sizes if sets else [count], unit, cure):
        arguments.tell(warning)
