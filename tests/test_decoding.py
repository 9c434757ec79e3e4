"""Sampling against transformers' filters, and text that is streamed."""

import itertools
import random

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from mindspeed_llm.errors import UserError
from mindspeed_llm.inference.decoding import Decoding
from mindspeed_llm.inference.sampling import Sampler, keys_of
from mindspeed_llm.inference.text import TextStream, cut_at_stop


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.0, None, None), (0.5, None, None), (2.0, 5, None), (1.3, 9, 0.8), (1.0, None, 1e-9)],
)
def test_tokens_are_drawn_with_the_chances_that_transformers_gives_them(temperature, top_k, top_p):
    logits, draws = torch.randn(1, 12, generator=torch.Generator().manual_seed(0)), 20_000
    chances = TemperatureLogitsWarper(temperature)(None, logits)
    chances = TopPLogitsWarper(top_p or 1.0)(None, TopKLogitsWarper(top_k or 12)(None, chances)).softmax(1)[0]
    decoding = Decoding(temperature=temperature, top_k=top_k, top_p=top_p)
    keys = torch.from_numpy(keys_of(decoding.seed, [divmod(draw, 100) for draw in range(draws)]))
    counts = Sampler(decoding).choose(logits.repeat(draws, 1), keys)[0].long().bincount(minlength=12)
    assert ((counts - draws * chances).abs() <= 4 * (draws * chances * (1 - chances)).sqrt()).all()


@pytest.mark.parametrize("seed", range(60))
def test_a_stream_gives_whole_characters_and_nothing_of_a_stop_string(seed):
    draw = random.Random(seed)
    data = "".join(draw.choices("ab \nü東🙂", k=40)).encode()
    cuts = sorted({0, len(data), *draw.sample(range(len(data)), len(data) // 2)})
    vocabulary = [data[start:stop] for start, stop in itertools.pairwise(cuts)]
    stops = ["".join(draw.choices("ab\n🙂", k=draw.randint(2, 3))) for _ in range(draw.randint(0, 2))]

    def decode(ids):
        return b"".join(vocabulary[index] for index in ids).decode(errors="replace").removeprefix(" ")

    stream, shown = TextStream(decode, stops), ""
    for token in range(len(vocabulary)):
        shown += stream.add(token)
        whole = decode(range(token + 1))
        assert stream.has_stopped == any(stop in whole for stop in stops)
        assert "\ufffd" not in shown and len(shown) == stream.given
        assert cut_at_stop(whole, stops).startswith(shown)
        if stream.has_stopped:
            return
    assert len(whole) - len(shown) < max(map(len, stops), default=1)


@pytest.mark.parametrize(
    "options", [{"max_new_tokens": 2.5}, {"top_k": 2.0}, {"do_sample": True}, {"stop": [3]}], ids=str
)
def test_an_option_of_the_wrong_kind_is_named(options):
    with pytest.raises(UserError, match=next(iter(options))):
        Decoding.of(options)
