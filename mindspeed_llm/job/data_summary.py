"""What a run says of its data: how it was read, what was left out, and what each file gives."""

import collections
from argparse import Namespace
from collections.abc import Iterator, Mapping

import numpy as np
from megatron.core.datasets.utils import Split

from mindspeed_llm import console
from mindspeed_llm.data.corpus import Corpus
from mindspeed_llm.data.datasets import share_of, tokens_in_share
from mindspeed_llm.data.fields import MARKED_OFF, unused, unused_name
from mindspeed_llm.data.folders import listed
from mindspeed_llm.data.mixing import Mix
from mindspeed_llm.data.samples import Samples
from mindspeed_llm.data.splits import shares_of
from mindspeed_llm.job.job_data import Data
from mindspeed_llm.job.length import samples_in_all
from mindspeed_llm.job.resume import Start
from mindspeed_llm.job.sample_rows import SPLIT_OF

_USES = {Split.train: "for training", Split.valid: "for validation", Split.test: "for testing"}
_MOST_FILES = 20

# For each use, what each file gives it.
type Counts = Mapping[str, list[int]]


def describe_data(
    corpus: Corpus, samples: Samples | None, counts: Counts | None = None, *, in_full: bool = False
) -> str:
    """Lines after the first are indented."""
    lines = [*_remarks(corpus), *_files(corpus, samples, counts, in_full=in_full)]
    return console.without_controls("\n  ".join([_headline(corpus, samples), *lines]))


def describe_mix(args: Namespace, start: Start, data: Data) -> str | None:
    """What each source gives to the whole run. Lines after the first are indented."""
    rows = data.rows.get(Split.train)
    if rows is None or (parts := rows.parts) is None or parts.weights is None:
        return None
    unit, total = "packed rows" if args.pack else unit_of(rows.samples), max(1, samples_in_all(args, start))
    drawn = np.array(Mix(parts.sizes, parts.weights, args.seed).counts(total))
    passes = drawn / parts.sizes
    tokens = passes * rows.samples.trained_tokens_by_file()
    lines = [
        f"{name}: {count / total:.1%} of the {unit}, about {share:.0%} of the trained tokens, "
        f"{times:,.2f} passes over its {size:,}"
        for name, size, count, share, times in zip(
            parts.names, parts.sizes, drawn, tokens / tokens.sum(), passes, strict=True
        )
    ]
    if not args.verbose and len(lines) > _MOST_FILES + 1:
        lines[_MOST_FILES:] = [f"{len(lines) - _MOST_FILES:,} more sources, which --verbose lists"]
    headline = f"the run draws {total:,} {unit} by weight; an epoch is {len(rows):,}, as many as the sources hold"
    return console.without_controls("\n  ".join([headline, *lines]))


def unit_of(samples: Samples | None) -> str:
    if samples is not None and samples.files and samples.files[0].kind == "prompts":
        return "prompts"
    return "tokens" if samples is None else "pairs" if samples.spans.shape[1] == 2 else "samples"


def counts_in_splits(args: Namespace, flag: str, data: Data) -> Counts:
    corpus = data.corpora[flag]
    if flag in SPLIT_OF and not data.rows:
        return {_USES[SPLIT_OF[flag]]: _tokens_by_file(corpus, (0, 1))}
    if data.rows:
        own = [split for split in data.rows if SPLIT_OF.get(flag, split) == split]
        return {_USES[split]: _samples_by_file(corpus, data.rows[split].samples) for split in own}
    shares = shares_of(args.split)
    return {_USES[split]: _tokens_by_file(corpus, share) for split, share in zip(Split, shares, strict=True) if share}


def untrained_warning(corpus: Corpus, counts: Counts | None) -> str | None:
    if not counts or (trained := counts.get(_USES[Split.train])) is None:
        return None
    if not (idle := [name for name, count in zip(_names(corpus), trained, strict=True) if not count]):
        return None
    cure = (
        "--split holds out the end of the joined files, unless --split-method takes some of each; "
        "--valid-data-path names files to hold out"
    )
    is_held_out = any(not each[0] and any(each) for each in zip(*counts.values(), strict=True))
    return (
        f"warning: training gets nothing from {listed(idle)}. {cure if is_held_out else 'Check the skipped records'}."
    )


def _headline(corpus: Corpus, samples: Samples | None) -> str:
    names = corpus.names if len(corpus.names) <= 3 else [*corpus.names[:2], f"{len(corpus.names) - 2} more"]
    parts = [f"{corpus.tokens:,} tokens"]
    if samples is not None:
        formats = sorted({keys for manifest in corpus.manifests for keys in manifest.formats})
        parts = [f"{len(samples):,} {unit_of(samples)} read as {' and '.join(formats)}"]
        if unit_of(samples) != "prompts":
            parts.append(f"{samples.trained_tokens():,} trained tokens")
        if samples.labels is not None:
            parts.append(f"{samples.labels.sum():,} desirable and {(~samples.labels).sum():,} undesirable")
        elif any(keys.startswith("chosen") for keys in formats) and unit_of(samples) != "pairs":
            parts.append("only the chosen replies without --stage dpo")
        if any(manifest.has_default_template for manifest in corpus.manifests):
            parts.append("in the default chat template (### User: ... ### Assistant:), as the tokenizer has none")
        if shortened := sum(manifest.shortened_records for manifest in corpus.manifests):
            parts.append(f"{shortened:,} with text in an answer that the chat template leaves out")
        if samples.truncated:
            parts.append(f"{samples.truncated:,} truncated at --seq-length")
        if samples.skipped:
            parts.append(f"{samples.skipped:,} skipped because the answer begins past --seq-length")
        if samples.equal:
            parts.append(f"{samples.equal:,} skipped because the replies are the same within --seq-length")
    if empty := sum(manifest.empty_records for manifest in corpus.manifests):
        what = "empty record(s)" if samples is None else "record(s) without a question or a good answer"
        parts.append(f"{empty:,} {what} skipped")
    return f"{', '.join(names)}: {', '.join(parts)}"


def _remarks(corpus: Corpus) -> Iterator[str]:
    counts = sum((collections.Counter(each.remarks) for each in corpus.manifests), collections.Counter[str]())
    yield from (f"{count:,} record(s) {remark}" for remark, count in counts.most_common() if not unused_name(remark))
    if MARKED_OFF in counts and unused("label") in counts:
        yield "'label' has other values than yes and no. If it is a class, and no mark, give --map-keys label="
    if fields := [f"{name} ({count:,})" for remark, count in counts.most_common() if (name := unused_name(remark))]:
        yield f"unused fields, with the records that have them: {', '.join(fields)}"


def _files(corpus: Corpus, samples: Samples | None, counts: Counts | None, *, in_full: bool) -> Iterator[str]:
    names = _names(corpus)
    if len(names) == 1 and len(counts or ()) < 2:
        return
    counts = counts or {"": _tokens_by_file(corpus, (0, 1)) if samples is None else _samples_by_file(corpus, samples)}
    shown = len(names) if in_full or len(names) <= _MOST_FILES + 1 else _MOST_FILES
    rows = [(name, slice(number, number + 1)) for number, name in enumerate(names[:shown])]
    if names[shown:]:
        rows.append((f"{len(names) - shown:,} more files, which --verbose lists", slice(shown, None)))
    for name, part in rows:
        figures = (f"{sum(each[part]):,} {unit_of(samples)} {use}".strip() for use, each in counts.items())
        yield f"{name}: {', '.join(figures)}"


def _names(corpus: Corpus) -> list[str]:
    return [name for each in corpus.sources() for name, _ in each]


def _edges(sources: list[tuple[str, int]]) -> np.ndarray:
    return np.cumsum([0, *(size for _, size in sources)])


def _samples_by_file(corpus: Corpus, samples: Samples) -> list[int]:
    by_file = zip(samples.spans_by_file(), corpus.sources(), strict=True)
    each = (np.searchsorted(spans[:, 0, 1], _edges(sources)) for spans, sources in by_file)
    return [count for before in each for count in np.diff(before).tolist()]


def _tokens_by_file(corpus: Corpus, share: tuple[float, float]) -> list[int]:
    counts: list[int] = []
    for file, sources in zip(corpus.files, corpus.sources(), strict=True):
        span = share_of(file.total, share)
        is_joined = len(sources) > 1
        counts += (
            np.diff(_edges(sources).clip(span.start, span.stop)).tolist()
            if is_joined
            else [tokens_in_share(file, share)]
        )
    return counts
