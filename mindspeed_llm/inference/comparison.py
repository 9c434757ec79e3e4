"""What one model makes of held-out samples: its loss on their answers, and its own answers to some."""

import itertools
from dataclasses import dataclass

import numpy as np

from mindspeed_llm.data.samples import Samples
from mindspeed_llm.inference import scoring
from mindspeed_llm.inference.decoding import Decoding
from mindspeed_llm.inference.model import LanguageModel

# Every rank gets each token's score, so they are summed after this many batches for each copy of the model.
_BATCHES_AT_A_TIME = 32


@dataclass(frozen=True)
class Question:
    """A sample's tokens before its last answer, and that answer's. `number` counts from 1."""

    number: int
    prompt: list[int]
    answer: list[int]


@dataclass(frozen=True)
class Measured:
    """`losses` has the sum over each sample's trained tokens, and `tokens` their count."""

    losses: np.ndarray
    tokens: np.ndarray
    answers: list[str]


def spread(count: int, total: int) -> np.ndarray:
    """That many indices at even steps, so that every file of the data has its share."""
    count = min(count, total)
    return np.arange(count) * total // max(count, 1)


def questions_of(samples: Samples, count: int) -> list[Question]:
    """Running text has no prompt, so its first half serves."""
    questions = []
    for index in spread(count, len(samples)).tolist():
        ids, is_trained = samples[index][0]
        stop = np.flatnonzero(is_trained)[-1] + 1
        given = np.flatnonzero(~is_trained[:stop])
        start = given[-1] + 1 if len(given) else stop // 2
        questions.append(Question(index + 1, ids[:start].tolist(), ids[start:stop].tolist()))
    return questions


def measure(model: LanguageModel, samples: Samples, questions: list[Question], decoding: Decoding) -> Measured:
    """Of a pair, the chosen side counts."""
    losses, tokens = [], []
    size = _BATCHES_AT_A_TIME * model.batch_size * model.pipeline.ranks.copies
    for indices in itertools.batched(range(len(samples)), size):
        sides = [samples[index][0] for index in indices]
        # From the first trained token on. Nothing predicts a sample's very first.
        masks = [is_trained[1 + is_trained[1:].argmax() :] for _, is_trained in sides]
        rows = [ids.tolist() for ids, _ in sides]
        scores = scoring.score(model.pipeline, rows, list(map(len, masks)), model.batch_size)
        losses += [-np.array(each.token_log_probs)[mask].sum() for each, mask in zip(scores, masks, strict=True)]
        tokens += [mask.sum() for mask in masks]
    prompts = [each.prompt for each in questions]
    answers = model.continue_tokens(prompts, decoding, is_chat=True, shows_special_tokens=True)
    return Measured(np.array(losses), np.array(tokens), [each.text for each in answers])
