"""The flags of fine-tuning data: the template, the length limit, and showing samples."""

import itertools
import os
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from mindspeed_llm import console
from mindspeed_llm.data.corpus import Corpus
from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.data.files import open_text
from mindspeed_llm.data.samples import Samples
from mindspeed_llm.errors import UserError
from mindspeed_llm.objectives import Objective

_SHOWN_TEXT_TOKENS = 200


def read_chat_template(args: Namespace) -> None:
    """Megatron's flag takes the template itself. Ours takes a file too."""
    if args.chat_template and os.path.isfile(args.chat_template):
        with open_text(Path(args.chat_template)) as file:
            args.chat_template = file.read()
    elif args.chat_template and "{" not in args.chat_template:
        raise UserError(f"--chat-template: there is no file {args.chat_template}. Give a Jinja file, or its text.")


def samples_of(flag: str, corpus: Corpus, length: int, objective: Objective) -> Samples:
    samples = Samples.of(corpus.files, length, pairs=objective.reads_pairs)
    if samples.equal and not len(samples):
        raise UserError(f"{flag}: within --seq-length {length}, no pair's replies differ. Raise it, or check the data.")
    if not len(samples):
        raise UserError(f"{flag}: every answer begins past --seq-length {length}, so nothing is left. Raise it.")
    return samples


def show(count: int, corpus: Corpus, samples: Samples | None, encoder: Encoder) -> None:
    if samples is None:
        offsets = corpus.files[0].record_offsets()[: count + 1]
        texts = [corpus.files[0].tokens[start:stop][:_SHOWN_TEXT_TOKENS] for start, stop in itertools.pairwise(offsets)]
        shown = [[(ids, np.ones(len(ids), dtype=bool))] for ids in texts]
    else:
        shown = [samples[index] for index in range(min(count, len(samples)))]
    for number, sides in enumerate(shown, start=1):
        names = [", chosen", ", rejected"] if len(sides) == 2 else [""]
        if samples is not None and samples.labels is not None:
            names = [", desirable" if samples.labels[number - 1] else ", undesirable"]
        for label, (ids, trained) in zip(names, sides, strict=True):
            console.say(f"--- sample {number}{label}: {len(ids)} tokens, the trained ones in [[ ]]")
            console.say(_marked(zip(ids.tolist(), trained.tolist(), strict=True), encoder))


def _marked(tokens: Iterable[tuple[int, bool]], encoder: Encoder) -> str:
    runs = [
        (trained, encoder.decode([id for id, _ in run]))
        for trained, run in itertools.groupby(tokens, lambda each: each[1])
    ]
    return console.without_controls("".join(f"[[{run}]]" if trained else run for trained, run in runs))
