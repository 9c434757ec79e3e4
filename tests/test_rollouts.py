"""The engine that rollouts and `generate` share: against transformers and the last release."""

import functools
import json
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from mindspeed_llm.api import load
from mindspeed_llm.device import noise
from mindspeed_llm.errors import UserError
from mindspeed_llm.inference import batches, ranks, rollouts
from mindspeed_llm.inference.decoding import Decoding
from mindspeed_llm.inference.sampling import Sampler, keys_of
from tests.support import families, tuning
from tests.support.accelerator import REAL, ROOT
from tests.support.commands import CP2, EP2, PP2, SP, TP2, ULYSSES, long, succeed
from tests.support.forking import TIMEOUT_SECONDS
from tests.test_generation import NEW, PROMPTS, in_layout, transformers_tokens

SAMPLED = Decoding(max_new_tokens=NEW, temperature=0.8, seed=5)
GROUP, FIRST, STOPS = 3, 7, list(range(2, 600, 12))
GRAPHS = ("--device-graphs", "on")


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """Its vocabulary has three of the sampler's blocks, and its rows end at different steps."""

    @functools.cache
    def save(name):
        changes = {} if "tie_word_embeddings" in families.CONFIGS.get(name, ()) else {"tie_word_embeddings": False}
        changes |= {"original_max_position_embeddings": 9} if name == "phi3" else {}  # Where LongRoPE switches.
        changes |= {"vocab_size_per_layer_input": 600} if name == "gemma4_text" else {}
        return families.save_model(tmp_path_factory.mktemp(name), name, eos_token_id=STOPS, vocab_size=600, **changes)

    return save


def roll_out(model, prompts=PROMPTS):
    return model.roll_out(prompts, SAMPLED, group_size=GROUP, first=FIRST, is_chat=False)


@pytest.fixture(scope="module")
def expected(talker):
    """One completion and one token at a time, from transformers' logits without a cache."""

    @functools.cache
    @torch.no_grad()
    def completions(name):
        model, found = families.load(talker(name)), []
        for index in range(GROUP * len(PROMPTS)):
            tokens, log_probs = [], []
            while len(tokens) < NEW and not (tokens and tokens[-1] in STOPS):
                logits = model(torch.tensor([PROMPTS[index // GROUP] + tokens]), use_cache=False).logits[:, -1]
                keys = torch.from_numpy(keys_of(SAMPLED.seed, [(FIRST + index, len(tokens))]))
                tokens.append(int(Sampler(SAMPLED, is_for_training=True).choose(logits, keys)[0]))
                log_probs.append(float((logits[0] / SAMPLED.temperature).log_softmax(0)[tokens[-1]]))
            found.append((tokens, log_probs, "stop" if tokens[-1] in STOPS else "max_new_tokens"))
        assert {end for _, _, end in found} == {"stop", "max_new_tokens"}
        return found

    return completions


def assert_same(found, expected):
    assert [(list(tokens), end) for tokens, _, end in found] == [(tokens, end) for tokens, _, end in expected]
    for (_, ours, _), (_, theirs, _) in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("count", "flags", "names"),
    [
        (1, (), ("gemma2", "phi3", "qwen3_5_text")),
        (4, (*TP2, *SP, *PP2), ("gemma2",)),
        (2, EP2, ("qwen3_moe",)),
        long(3, (), ("gemma2",)),
        long(4, (*PP2, *EP2), ("qwen3_moe",)),
    ],
)
def test_rollouts_are_transformers_at_any_batch_size(talker, expected, count, flags, names):
    oracle = {name: expected(name) for name in names}

    def check():
        batches.PREFILL_TOKENS, ranks._GATHERED_AT_ONCE = 12, 100
        for name in names:
            model = load(*families.flags(talker(name)), *flags)
            for model.batch_size in (1, 5, 64) if count == 1 else (5,):
                assert_same(found := roll_out(model), oracle[name])
            assert (found[0].token_ids.dtype, found[0].log_probs.dtype) == (np.int32, np.float32)
            assert_same(roll_out(model, PROMPTS[:1]), oracle[name][:GROUP])  # Fewer groups than copies.
            assert roll_out(model, []) == []

    in_layout(check, count)


def test_a_prompt_is_prefilled_once_and_slots_stay_filled(talker, expected):
    lengths = [len(tokens) for tokens, _, _ in expected("gemma2")]

    def check():
        model = load(*families.flags(talker("gemma2")), micro_batch_size=2)
        prefilled, widths, pipeline = [], [], model.pipeline
        prefill, step = pipeline.prefill, pipeline.step
        pipeline.prefill = lambda rows: prefilled.extend(rows) or prefill(rows)
        pipeline.step = lambda *args: widths.append(len(args[2])) or step(*args)
        state = torch.get_rng_state()
        roll_out(model)
        assert sorted(prefilled) == sorted(PROMPTS) and torch.get_rng_state().equal(state)
        # No step computes an empty slot, and only the last row is ever alone.
        assert sum(widths) == sum(lengths) - len(lengths) and widths == sorted(widths, reverse=True) and widths[0] == 2
        pipeline.stages[0].output_layer.weight[5] = torch.inf
        with pytest.raises(UserError, match="NaN or infinite"):
            roll_out(model)

    in_layout(check, 1)


@pytest.mark.parametrize("seed", range(40))
def test_copies_share_out_every_completion_once_and_evenly(seed):
    draw = random.Random(seed)
    lengths, size, copies = draw.choices(range(1, 9), k=draw.randint(0, 12)), draw.randint(1, 9), draw.randint(1, 20)
    shares = [rollouts.share_of(lengths, size, copy, copies) for copy in range(copies)]
    assert sorted(index for share in shares for group in share for index in group) == [*range(size * len(lengths))]
    assert all(len({index // size for index in group}) == 1 for share in shares for group in share)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    if len(lengths) >= copies:
        assert all(len(group) == size for share in shares for group in share)
    elif size * len(lengths) >= copies:
        assert all(shares)


def test_drawing_by_blocks_gives_each_token_its_chance():
    logits, draws = torch.full((1, 700), -7.0), 20_000
    likely = [0, 1, 255, 256, 257, 511, 512, 513, 699]  # Some at the same place in different blocks.
    logits[0, likely] = torch.randn(9, generator=torch.Generator().manual_seed(0))
    keys = torch.from_numpy(keys_of(1, [divmod(draw, 100) for draw in range(draws)]))
    tokens, scores = Sampler(Decoding(temperature=1.3), is_for_training=True).choose(logits.repeat(draws, 1), keys)
    chances, counts = (logits[0] / 1.3).softmax(0), tokens.long().bincount(minlength=700)
    torch.testing.assert_close(scores, chances.log()[tokens.long()])
    for part in (*likely, slice(2, 255), slice(258, 511), slice(514, 699)):
        chance = chances[part].sum()
        assert abs(counts[part].sum() - draws * chance) <= 4 * (draws * chance * (1 - chance)).sqrt()


@pytest.mark.parametrize("width", [7, 49_152, 151_936])
def test_the_hosts_noise_is_the_portable_one(width):
    keys = torch.from_numpy(keys_of(3, [(row, 9) for row in range(3)]))
    torch.testing.assert_close(noise.gumbel_on_the_host(keys, width), noise.gumbel(keys, width), rtol=0, atol=1e-6)


DECODINGS = [
    {"temperature": 1.0},
    {"temperature": 2.5, "top_k": 300, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 9},
    {"top_p": 0.95, "stop": ["w1", "7 w"]},
]
GENERATE = f"""
import json, sys
from mindspeed_llm.api import load

def generated(*flags):
    model, found = load(*flags, micro_batch_size=3), []
    for decoding in {DECODINGS}:
        shown = [""] * {2 * len(PROMPTS)}
        def show(number, text):
            shown[number] += text
        results = model.generate({PROMPTS * 2}, max_new_tokens=20, on_text=show, **decoding)
        assert shown == [each.text for each in results]
        found += [[each.token_ids, each.text, each.ended_by] for each in results]
    return found
"""


def test_a_seed_keeps_the_released_tokens_with_and_without_graphs(accelerator, talker, tmp_path):
    flags = [*map(str, families.flags(talker("gemma2")))]
    archive = subprocess.run(["git", "archive", "a4b77a2", "mindspeed_llm"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=tmp_path, check=True)
    program = f"{GENERATE}print(sys.modules['mindspeed_llm'].__file__, json.dumps(generated(*{flags})), sep='\\n')"
    *_, source, line = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, text=True, timeout=TIMEOUT_SECONDS
    ).splitlines()
    released = json.loads(line)
    assert source.startswith(str(tmp_path))
    assert any(end == "stop" and ids[-1] not in STOPS for ids, _, end in released)  # By a stop string.
    in_layout(lambda: exec(f"{GENERATE}assert generated(*{flags}) == {released}", {}), 1)
    run = accelerator.succeed("", before=f"{GENERATE}assert generated(*{flags}, *{GRAPHS}) == {released}")
    assert REAL or (run.calls["replay"] > 40 and "without --device-graphs" not in run.stdout + run.stderr)


ROLL_OUT = f"""
import json, torch
from mindspeed_llm.api import load
from mindspeed_llm.inference.decoding import Decoding

def roll_out(model, prompts={PROMPTS}):
    found = model.roll_out(prompts, {SAMPLED!r}, group_size={GROUP}, first={FIRST}, is_chat=False)
    return [(each.token_ids.tolist(), each.log_probs.tolist(), each.ended_by) for each in found]
"""


@pytest.mark.parametrize(
    ("count", "flags", "names"),
    [
        (1, (), ("phi3", "qwen3_5_text")),
        (2, (*TP2, *SP), ("gemma2",)),
        long(2, PP2, ("gemma2", "phi3")),
        long(2, (), ("gemma2", "bloom", "gpt2", "gemma4_text")),
        long(2, EP2, ("qwen3_moe",)),
    ],
)
def test_rollouts_on_the_accelerator(accelerator, talker, expected, count, flags, names):
    for name in names:
        words = [*map(str, (*families.flags(talker(name)), *flags, *GRAPHS, "--micro-batch-size", 10))]
        program = f"{ROLL_OUT}print('found', json.dumps(roll_out(load(*{words}))))"
        run = accelerator.succeed("", before=program, ranks=count)
        assert_same(json.loads(run.stdout.rpartition("found ")[2].splitlines()[0]), expected(name))
        assert "without --device-graphs" not in run.stdout + run.stderr
        assert REAL or bool(run.calls.get("replay")) == (name != "qwen3_moe")


@pytest.mark.long
@pytest.mark.parametrize("name", ["llama-dynamic", "gemma2"])
def test_rows_outgrow_a_graphs_length(accelerator, tmp_path, name):
    changes = {"max_position_embeddings": 125 if name == "llama-dynamic" else 512, "tie_word_embeddings": False}
    flags = [*map(str, families.flags(families.save_model(tmp_path, name, **changes)))]
    prompts = [PROMPTS[1] * 9 + PROMPTS[2], *PROMPTS]
    expected = transformers_tokens(families.load(tmp_path), prompts)
    assert len(prompts[0]) + len(expected[0]) > 131
    found = f"[each.token_ids for each in load(*{flags}, *{GRAPHS}).generate({prompts}, max_new_tokens={NEW})]"
    run = accelerator.succeed("", before=f"{ROLL_OUT}assert {found} == {expected}")
    assert REAL or run.calls["capture"] == 2


CHANGING = """
import functools
from mindspeed_llm.inference import graphs
from mindspeed_llm.inference.model import LanguageModel

model, captures = load(*flags, seq_length=10), []
roll_out = functools.partial(roll_out, prompts=[[5, 9, 17, 4], [8, 30, 6]])
capture = graphs._Graph.__init__
graphs._Graph.__init__ = lambda *args: captures.append(1) or capture(*args)
(stage,) = model.pipeline.stages
adapters = [module for module in stage.modules() if hasattr(module, "enabled")]
weights = [each for module in adapters for each in module.parameters()]

def in_place():
    for each in weights:
        each.mul_(1.5)

def elsewhere():
    for each in weights:
        each.data = each.data * 0.5

def off():
    for each in adapters:
        each.enabled = False

earlier = roll_out(model)
for change in (in_place, elsewhere, off):
    change()
    captures.clear()
    found = roll_out(model)
    assert bool(captures) == (change is not in_place), change
    eager = roll_out(LanguageModel([stage], model.prompts, model.stop_tokens, model.batch_size))
    assert [each[0] for each in found] == [each[0] for each in eager] != [each[0] for each in earlier], change
    torch.testing.assert_close(*([each[1] for each in own] for own in (found, eager)), rtol=1e-5, atol=1e-5)
    earlier = found
"""


def test_graphs_outlive_a_call_and_follow_the_adapters(accelerator, chat_llama, tmp_path):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", use_dora=True, init_lora_weights=False)
    peft.get_peft_model(families.load(chat_llama), config).save_pretrained(tmp_path)
    flags = [*map(str, ("--hf-model", chat_llama, "--lora-load", tmp_path, "--qlora", *GRAPHS))]
    run = accelerator.succeed("", before=f"{ROLL_OUT}flags = {flags}{CHANGING}")
    assert "without --device-graphs" not in run.stdout + run.stderr


@pytest.fixture(scope="module")
def grpo(talker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    data = tuning.save_records(
        folder / "prompts.jsonl", [{"prompt": tuning.words(random.Random(n), 9)} for n in range(6)]
    )

    def command(name, log):
        return (
            *("finetune", "--stage", "grpo", *families.flags(talker(name)), "--data-path", data, "--split", "100,0,0"),
            *("--reward", "length:12", "--grpo-group-size", 3, "--grpo-prompts-per-step", 2, "--max-new-tokens", 7),
            *("--train-iters", 3, *tuning.STEADY_ADAM, "--seq-length", 64, "--log-completions", log),
        )

    @functools.cache
    def alone(name):
        return succeed(*command(name, folder / name)).series("grad_norm"), (folder / name).read_text()

    return command, alone


@pytest.mark.parametrize(
    ("name", "count", "flags"),
    [
        ("bloom", 2, (*CP2, *ULYSSES)),
        ("gemma2", 2, CP2),
        long("qwen3_5_text", 2, CP2),
        long("deepseek_v3", 2, (*CP2, *EP2)),
        long("llama-dynamic", 4, (*CP2, *TP2, *SP)),
        long("gpt2", 4, (*CP2, *PP2)),
    ],
)
def test_context_parallel_ranks_sample_as_replicas(grpo, tmp_path, name, count, flags):
    command, alone = grpo
    run = succeed(*command(name, tmp_path / "log"), *flags, ranks=count)
    norms, log = alone(name)
    assert (tmp_path / "log").read_text() == log
    assert run.series("grad_norm") == pytest.approx(norms, rel=1e-4) and min(norms) > 0


def test_training_keeps_its_rollouts_graphs_from_step_to_step(accelerator, grpo, tmp_path):
    command, alone = grpo
    run = accelerator.succeed(*command("gemma2", tmp_path / "log"), *GRAPHS)
    assert (tmp_path / "log").read_text() == alone("gemma2")[1]
    assert "without --device-graphs" not in run.stdout + run.stderr
    assert REAL or (run.calls["capture"] == 1 and run.calls["replay"] > 12)


def test_plan_counts_the_rollouts_cache(grpo, talker, tmp_path):
    config = json.loads((talker("gemma2") / "config.json").read_text())
    row = 2 * 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"] * 64 / 2**20

    def planned(*flags):
        run = succeed("plan", *grpo[0]("gemma2", tmp_path / "log"), "--grpo-prompts-per-step", 400, *flags, "--json")
        return json.loads(run.stdout)

    few, many = planned(), planned("--rollout-batch-size", 5000, "--world-size", 2)
    assert f"a KV cache of {64 * row:,.1f} MiB, for 64 rows" in " ".join(few["notes"])
    assert f"a KV cache of {600 * row:,.1f} MiB, for 600 rows" in " ".join(many["notes"])
    assert many["stages"][0]["activations_mib"] > 600 * row > few["stages"][0]["activations_mib"]
