"""Generating, scoring and hidden states against transformers, through the Python interface, in each layout."""

import functools
import itertools
import os
import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mindspeed_llm.api import load
from mindspeed_llm.errors import UserError
from tests.support import families, tiny
from tests.support.commands import EP2, PP2, SP, TP2, long
from tests.support.families import CONFIGS, WITH_EXPERTS
from tests.support.forking import fork_ranks
from tests.support.ranks import assert_close

_draw = random.Random(0)
PROMPTS = [[_draw.randrange(3, 240) for _ in range(length)] for length in (1, 13, 5, 2, 9)]
NEW = 14  # Past every window.
PP3, PP4 = (("--pipeline-model-parallel-size", size) for size in (3, 4))


def in_layout(function, ranks):
    outcome = fork_ranks(function, ranks)
    assert outcome.status == 0, outcome.stderr


def transformers_tokens(model, prompts, new=NEW, **options):
    rows = []
    for prompt in prompts:
        model(torch.tensor([[3]]), use_cache=False)  # Resets dynamic rope.
        ids = torch.tensor([prompt])
        rows.append(
            model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, **options)[
                0, len(prompt) :
            ].tolist()
        )
    return rows


def tokens_of(results):
    return [result.token_ids for result in results]


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    """Five layers, so that every split is uneven. Many tokens stop it, so that rows end at different steps."""

    @functools.cache
    def save(name):
        changes = {"n_layer": 5} if "n_layer" in CONFIGS[name] else {"num_hidden_layers": 5}
        if "tie_word_embeddings" not in CONFIGS[name]:  # Most random models with a tied head repeat one token.
            changes["tie_word_embeddings"] = False
        changes |= {"layer_types": ["attention"] * 5} if "layer_types" in CONFIGS[name] else {}
        return families.save_model(tmp_path_factory.mktemp(name), name, eos_token_id=list(range(2, 251, 25)), **changes)

    return save


@pytest.fixture(scope="module")
def greedy(deep_model):
    return functools.cache(lambda name: transformers_tokens(families.load(deep_model(name)), PROMPTS))


VARIED = ("gemma2", "gpt2", "bloom", "llama-dynamic", "deepseek_v3", "qwen3")


@pytest.mark.parametrize(
    ("ranks", "flags", "names"),
    [
        (1, (), CONFIGS),
        (2, TP2, ("gemma2", "bloom")),
        (4, PP4, VARIED),
        (4, (*PP2, *EP2), ("mixtral",)),
        long(4, (*TP2, *SP, *PP2), ("deepseek_v2",)),
        *(
            long(ranks, flags, CONFIGS)
            for ranks, flags in [(2, TP2), (2, PP2), (3, PP3), (4, PP4), (4, (*TP2, *SP, *PP2)), (3, ())]
        ),
        long(2, (*PP2, "--num-layer-list", "2,1,1,1"), CONFIGS),
        long(4, (*TP2, *EP2), WITH_EXPERTS),
        long(4, (*TP2, *EP2, "--expert-tensor-parallel-size", 1), WITH_EXPERTS),
    ],
)
def test_greedy_tokens_equal_transformers(deep_model, greedy, ranks, flags, names):
    expected = {name: greedy(name) for name in names}

    def check(some):
        for name in some:
            model = load(*families.flags(deep_model(name)), *flags, micro_batch_size=2 if ranks > 1 else 8)
            assert tokens_of(model.generate(PROMPTS, max_new_tokens=NEW)) == expected[name], name
            # Alone; and with copies of the model, the others have nothing to do.
            assert tokens_of(model.generate(PROMPTS[1:2], max_new_tokens=NEW)) == expected[name][1:2], name

    for some in itertools.batched(names, 8):  # On a slow CPU, all of them come too near the ranks' time-out.
        in_layout(functools.partial(check, some), ranks)


def test_rows_end_at_different_steps(greedy):
    lengths = {len(row) for name in VARIED for row in greedy(name)}
    assert NEW in lengths and len(lengths) > 2


SEARCHES = [
    {"num_beams": 3},
    {"num_beams": 4, "length_penalty": 0.3},
    {"num_beams": 2, "length_penalty": 2.0, "repetition_penalty": 1.5},
    {"repetition_penalty": 1.7},
]


@pytest.mark.parametrize(
    ("ranks", "flags", "names"),
    [(1, (), ("mistral",)), long(1, (), CONFIGS), long(4, (*TP2, *PP2), VARIED), long(4, (*PP2, *EP2), ("mixtral",))],
)
def test_beam_search_and_the_repetition_penalty_equal_transformers(deep_model, ranks, flags, names):
    expected = {
        name: [transformers_tokens(families.load(deep_model(name)), PROMPTS, **each) for each in SEARCHES]
        for name in names
    }

    def check():
        for name in names:
            model = load(*families.flags(deep_model(name)), *flags)
            for search, tokens in zip(SEARCHES, expected[name], strict=True):
                assert tokens_of(model.generate(PROMPTS, max_new_tokens=NEW, **search)) == tokens, (name, search)

    in_layout(check, ranks)


def test_a_long_text_outgrows_its_cache_and_a_window_forgets(tmp_path):
    folder = families.save_model(tmp_path, "gemma2", max_position_embeddings=512, tie_word_embeddings=False)
    expected = transformers_tokens(families.load(folder), PROMPTS[:2], new=150, eos_token_id=None)

    def check():
        model = load(*families.flags(folder))
        model.stop_tokens = frozenset()
        assert tokens_of(model.generate(PROMPTS[:2], max_new_tokens=150)) == expected

    in_layout(check, 1)


@pytest.mark.parametrize(
    ("ranks", "flags", "names"),
    [
        (4, (*TP2, *SP, *PP2), ("granite", "bloom")),
        (2, EP2, ("qwen3_moe",)),
        long(1, (), CONFIGS),
        long(3, PP3, CONFIGS),
    ],
)
@torch.no_grad()
def test_scores_and_hidden_states_equal_transformers(deep_model, greedy, ranks, flags, names):
    def reference(name):
        model, rows = families.load(deep_model(name)), [a + b for a, b in zip(PROMPTS, greedy(name), strict=True)]
        rows[1] = [*rows[1][:-1], 77]
        logits = [families.logits(model, torch.tensor([row]))[0].log_softmax(1) for row in rows]
        states = []
        for row in rows:
            model(torch.tensor([[3]]), use_cache=False)
            states.append(
                [
                    each[0]
                    for each in model(torch.tensor([row]), output_hidden_states=True, use_cache=False).hidden_states
                ]
            )
        return rows, logits, states

    expected = {name: reference(name) for name in names}

    def check():
        for name, (rows, logits, states) in expected.items():
            model = load(*families.flags(deep_model(name)), *flags, micro_batch_size=2)
            after = model.score([row[len(prompt) :] for row, prompt in zip(rows, PROMPTS, strict=True)], PROMPTS)
            for row, prompt, own, whole, part in zip(rows, PROMPTS, logits, model.score(rows), after, strict=True):
                labels, first = torch.tensor(row[1:]), len(prompt) - 1
                assert_close(torch.tensor(whole.token_log_probs), own.gather(1, labels[:, None])[:, 0])
                assert_close(torch.tensor(part.token_log_probs), own.gather(1, labels[:, None])[first:, 0])
                assert part.is_greedy == own.argmax(1)[first:].equal(labels[first:])
            assert {score.is_greedy for score in after} == {True, False}
            layers = [0, 1, 4, -1]
            assert_close(model.hidden_states(rows, layers), [{layer: own[layer] for layer in layers} for own in states])

    in_layout(check, ranks)


def test_a_seed_gives_the_same_text_in_any_layout_and_never_a_padded_row(deep_model, tmp_path):
    folder, prompts = deep_model("qwen2"), [PROMPTS[1]] * 7

    def sample(name, *flags):
        model = load(*families.flags(folder), *flags)
        options = {"temperature": 3.0, "top_p": 0.999, "max_new_tokens": 30}
        rows = [tokens_of(model.generate(prompts, seed=seed, **options)) for seed in (1, 2)]
        torch.save(rows, tmp_path / f"{name}-{os.environ['RANK']}")

    in_layout(functools.partial(sample, "one"), 1)
    in_layout(
        functools.partial(sample, "many", *TP2, "--micro-batch-size", 3, "--make-vocab-size-divisible-by", 512), 4
    )
    first, second = expected = torch.load(tmp_path / "one-0")
    assert all(torch.load(tmp_path / f"many-{rank}") == expected for rank in range(4))
    assert len({tuple(row) for row in first + second}) == 14
    assert max(token for row in first + second for token in row) < tiny.VOCABULARY


def test_each_stage_holds_only_its_own_layers_and_has_a_batch_in_flight(deep_model):
    def check():
        from mindspeed_llm.inference import generation

        model, events = load(*families.flags(deep_model("gemma2")), *PP2, num_layer_list=[4, 1]), []
        for name in ("take_off", "land"):
            real = getattr(generation.InFlightBatch, name)
            setattr(
                generation.InFlightBatch,
                name,
                lambda self, *args, real=real, name=name: events.append((name, self)) or real(self, *args),
            )
        model.generate(PROMPTS, max_new_tokens=3)
        assert [name for name, _ in events[:6]] == ["land", "take_off"] * 3
        assert events[1][1] is events[5][1] is not events[3][1]
        assert list(events[0][1]._stepper.cache.layers) == [[1, 2, 3, 4], [5]][int(os.environ["RANK"])]

    in_layout(check, 2)


def test_bad_calls_are_refused_on_every_rank_and_leave_the_model_usable(deep_model):
    def check():
        model = load(*families.flags(deep_model("gpt2")), *PP2, seq_length=16)
        for call, says in [
            (lambda: model.generate("w1 w2"), "give a list"),
            (lambda: model.generate(["w1", ""]), "prompt 2 is empty"),
            (lambda: model.generate([[5] * 16]), "has 16 tokens"),
            (lambda: model.generate([[251]]), "token id 251"),
            (lambda: model.generate(["w1"], top_p=0), "--top-p is 0"),
            (lambda: model.score([[5]]), "nothing to predict"),
            (lambda: model.hidden_states(["w1"], [6]), "no layer 6"),
            (lambda: load(*families.flags(deep_model("gpt2"))), "share one layout"),
        ]:
            with pytest.raises(UserError, match=says):
                call()
        assert model.generate([]) == []
        (result,) = model.generate([[5] * 15])
        assert (len(result.token_ids), result.ended_by) == (1, "context")

    in_layout(check, 2)


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, ()),
        (3, ("--tensor-model-parallel-size", 3)),
        (2, (*PP2, "--balance-stages")),
        (3, (*PP3, "--balance-stages")),
        (4, PP4),
    ],
)
@pytest.mark.sweep
def test_smollm2_instruct_answers_as_in_transformers(ranks, flags):
    name, questions = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        ["What is the capital of France?", "Write a poem about 🙂 in Zürich.", "Hi"],
    )
    tokenizer, chats = AutoTokenizer.from_pretrained(name), [[{"role": "user", "content": text}] for text in questions]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected, beams = (transformers_tokens(reference, prompts, 20, num_beams=count) for count in (1, 2))

    def check():
        model = load(*flags, hf_model=name)
        results = model.chat(chats, max_new_tokens=20)
        assert tokens_of(results) == expected
        assert [each.text for each in results] == tokenizer.batch_decode(expected, skip_special_tokens=True)
        assert tokens_of(model.chat(chats[:1], max_new_tokens=20)) == expected[:1]
        assert tokens_of(model.chat(chats, max_new_tokens=20, num_beams=2)) == beams

    in_layout(check, ranks)
