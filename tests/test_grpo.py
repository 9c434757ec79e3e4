"""`--stage grpo`, against TRL on the completions that we sampled."""

import itertools
import json
import os
import random
import signal
from unittest import mock

import pytest
import torch
from transformers import AutoTokenizer

from mindspeed_llm import api
from mindspeed_llm.inference.model import LanguageModel
from tests.support import families, tiny, tuning
from tests.support.commands import (
    CP2,
    EP2,
    PP2,
    SHARDED,
    SP,
    TP2,
    VIRTUAL,
    assert_refused,
    assert_same_run,
    at_step,
    attempt,
    evaluate,
    export,
    finetune,
    joined,
)
from tests.support.forking import fork_ranks
from tests.support.tuning import turn

REWARDS = """
import json, math, os, time

def spread(completion_ids, Offset, **others):
    if path := os.environ.get("SAMPLED"):
        with open(path, "a") as file:
            print(json.dumps(completion_ids), file=file)
    return [None if sum(ids) % 11 == 0 else (sum(ids) + offset) % 5 / 2 for ids, offset in zip(completion_ids, Offset)]

async def short(prompts, completions, completion_ids, log_metric, log_extra, **others):
    log_metric("asked", len(prompts[0]))
    log_extra("role", [each[0]["role"] for each in completions])
    return [None if ids[0] % 3 == 0 or sum(ids) % 11 == 0 else -len(ids) / 7 for ids in completion_ids]

def late(kind):
    def reward(completions, trainer_state, **others):
        if trainer_state.global_step == 1 and os.environ["RANK"] == "0":
            return kind(len(completions))
        return list(range(len(completions)))
    return reward

raises, hangs = late(lambda count: 1 / 0), late(lambda count: time.sleep(1000))
miscounts, nan = late(lambda count: [0] * (count + 1)), late(lambda count: [math.nan] * count)

def needs(completions, solution):
    return []
"""
GROUP, PROMPTS, LONGEST = 3, 2, 7
RECORDS = [{"prompt": [turn("user", tuning.words(random.Random(n), 9))], "Offset": n} for n in range(12)]
SGD_RATE = 0.25
FIGURES = ("reward", "reward_spread", "completion_tokens", "truncated_share", "validation_reward")


@pytest.fixture(scope="module")
def rewards(tmp_path_factory):
    path = tmp_path_factory.mktemp("rewards") / "rewards.py"
    path.write_text(REWARDS)
    return path


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    """It stops about once in six tokens, so that completions differ in length."""
    folder = tiny.save_llama(tmp_path_factory.mktemp("policy"), intermediate_size=128, num_hidden_layers=4)
    (folder / "chat_template.jinja").write_text(tuning.TEMPLATE)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [tiny.EOS, *range(200, 240)]}))
    return folder


@pytest.fixture(scope="module")
def start(policy, tmp_path_factory):
    return tuning.save_adapter(policy, tmp_path_factory.mktemp("start"))


@pytest.fixture(scope="module")
def job(rewards, tmp_path_factory):
    data = tuning.save_records(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", RECORDS)
    return (
        *("--stage", "grpo", "--data-path", data, "--reward", f"{rewards}:spread", "--reward", f"{rewards}:short"),
        *("--reward-weights", 1, 0.5, "--grpo-group-size", GROUP, "--grpo-prompts-per-step", PROMPTS),
        *("--max-new-tokens", LONGEST, *tuning.STEADY_ADAM, "--split", "100,0,0"),
    )


def trained_by_trl(model, folder, rewards, sampled, steps, *, sampler_gap=None, **options):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer
    from trl.trainer import grpo_trainer

    functions, per_rollout = {}, options.pop("steps_per_generation", 1)
    exec(rewards.read_text(), functions)
    config = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        per_device_train_batch_size=GROUP * PROMPTS,
        num_generations=GROUP,
        max_completion_length=LONGEST,
        learning_rate=SGD_RATE,
        lr_scheduler_type="constant",
        weight_decay=0,
        max_steps=steps,
        logging_steps=1,
        save_strategy="no",
        shuffle_dataset=False,
        optim="sgd",
        steps_per_generation=per_rollout,
        reward_weights=[1, 0.5],
        disable_tqdm=True,
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_max=2.0,
        **options,
    )

    class Trainer(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, images, num_generations):
            ids = [next(sampled) for _ in prompt_ids]
            if sampler_gap is None:
                return ids, None, None
            with torch.no_grad():
                logits = [
                    model(torch.tensor([a + b])).logits[0, len(a) - 1 : -1]
                    for a, b in zip(prompt_ids, ids, strict=True)
                ]
            chances = [each.log_softmax(1)[range(len(own)), own] for each, own in zip(logits, ids, strict=True)]
            return (
                ids,
                [(each - sampler_gap(torch.tensor(own))).tolist() for each, own in zip(chances, ids, strict=True)],
                None,
            )

    trainer = Trainer(
        model,
        [functions["spread"], functions["short"]],
        config,
        Dataset.from_list(RECORDS),
        processing_class=AutoTokenizer.from_pretrained(model.config.name_or_path, pad_token="</s>"),
    )
    trainer.eos_token_ids = [tiny.EOS, *range(200, 240)]
    if sampler_gap is not None:
        vars(trainer).update(use_vllm=True, vllm_generation=mock.Mock())
    with mock.patch.object(grpo_trainer, "shuffle_sequence_dict", lambda batch: batch):
        trainer.train()
    return [row for row in trainer.state.log_history if "loss" in row]


def gap_of(tokens):
    return (tokens % 7 - 3) / 3


def with_an_inexact_sampler():
    real = LanguageModel.roll_out

    def roll_out(*args, **options):
        return [
            each._replace(log_probs=each.log_probs - gap_of(each.token_ids).astype("f"))
            for each in real(*args, **options)
        ]

    LanguageModel.roll_out = roll_out


TWICE = ("--grpo-iterations", 2)
CASES = {
    "dapo": (
        "full",
        (
            *TWICE,
            "--grpo-steps-per-rollout",
            2,
            "--grpo-clamp-eps-upper",
            0.28,
            "--grpo-mask-truncated",
            "--temperature",
            0.7,
        ),
        {"steps_per_generation": 2, "epsilon_high": 0.28, "mask_truncated_completions": True, "temperature": 0.7},
    ),
    "grpo, kl": (
        "full",
        (*TWICE, "--grpo-loss-type", "grpo", "--grpo-kl-beta", 0.3),
        {"loss_type": "grpo", "beta": 0.3},
    ),
    "dr_grpo, corrected": (
        "lora",
        (*TWICE, "--grpo-loss-type", "dr_grpo", "--grpo-scale-rewards", "none", "--grpo-importance-correction", "on"),
        {"loss_type": "dr_grpo", "scale_rewards": "none", "sampler_gap": gap_of},
    ),
    "cispo": (
        "qlora",
        (*TWICE, "--grpo-loss-type", "cispo", "--grpo-clamp-eps-upper", 1.1, "--grpo-scale-rewards", "batch"),
        {"loss_type": "cispo", "epsilon_high": 1.1, "scale_rewards": "batch"},
    ),
    "gspo, kl": (
        "lora",
        (*TWICE, "--grpo-importance-level", "sequence", "--grpo-loss-type", "grpo", "--grpo-kl-beta", 0.2),
        {"importance_sampling_level": "sequence", "loss_type": "grpo", "beta": 0.2},
    ),
    "one step": ("lora", (), {"num_iterations": 1}),
}


def weights_of(kind, policy, start):
    return ("--hf-model", policy) if kind == "full" else ("--lora-load", start, *["--qlora"] * (kind == "qlora"))


@pytest.mark.parametrize("case", CASES)
def test_losses_and_gradients_are_trls(policy, start, rewards, job, tmp_path, monkeypatch, case):
    kind, flags, options = CASES[case]
    with monkeypatch.context() as patch:
        patch.setenv("SAMPLED", str(tmp_path / "sampled"))
        run = finetune(
            *(
                *weights_of(kind, policy, start),
                *job,
                *flags,
                "--no-shuffle",
                *("--optimizer", "sgd", "--sgd-momentum", 0, "--lr", SGD_RATE),
                "--train-iters",
                4,
                "--save",
                tmp_path / "out",
            ),
            before=with_an_inexact_sampler if "sampler_gap" in options else None,
        )
    sampled = itertools.chain.from_iterable(map(json.loads, (tmp_path / "sampled").open()))
    model = tuning.load(policy, None if kind == "full" else start, quantized=kind == "qlora")
    before = {name: each.detach().clone() for name, each in model.named_parameters() if each.requires_grad}
    expected = trained_by_trl(model, tmp_path / "trl", rewards, sampled, 4, **{"num_iterations": 2} | options)
    assert run.series("loss") == pytest.approx([row["loss"] for row in expected], rel=0, abs=1e-5)
    assert run.series("grad_norm") == pytest.approx([row["grad_norm"] for row in expected], rel=1e-5)
    assert run.series("reward")[0] == pytest.approx(expected[0]["reward"], abs=1e-6)
    assert run.series("reward_std")[0] == pytest.approx(expected[0]["reward_std"], abs=1e-6)
    if "beta" in options:
        assert run.series("kl") == pytest.approx([row["kl"] for row in expected], rel=1e-4, abs=1e-5)
    assert 0 < run.series("truncated_share")[0] < 1
    assert any(run.series("clipped_share")) == (case != "one step")
    assert (max(run.series("sampler_gap")) > 1e-5) == ("sampler_gap" in options)
    # What a parameter has moved by is the sum of its gradients, apart from its own rounding at each step.
    ours = export(tmp_path / "out", tmp_path / "ours", *["--adapter"] * (kind != "full"))
    ours = dict((tuning.load(ours) if kind == "full" else tuning.load(policy, ours)).named_parameters())
    for name, each in model.named_parameters():
        if name in before and ".ref." not in name:
            assert (ours[name] - each).norm() <= 1e-5 * (each - before[name]).norm() + 2**-23 * each.norm(), name


def assert_same_rewards(actual, expected):
    assert_same_run(actual, expected)
    for key in FIGURES:
        assert actual.series(key) == pytest.approx(expected.series(key), rel=0, abs=1e-6), key


LONGER = (*TWICE, "--grpo-steps-per-rollout", 2, "--grpo-kl-beta", 0.1, "--grpo-importance-level", "sequence")
LONGER += ("--split", "75,25,0", "--eval-interval", 3, "--train-iters", 6, "--lr", 1e-3)


@pytest.fixture(scope="module")
def alone(start, job, tmp_path_factory):
    log = tmp_path_factory.mktemp("alone") / "completions.jsonl"
    return finetune("--lora-load", start, "--qlora", *job, *LONGER, "--log-completions", log), log.read_text()


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (4, (*TP2, *SP, *PP2, "--rollout-batch-size", 5)),
        (3, (*SHARDED, "--overlap-param-gather")),
        (2, CP2),
        pytest.param(2, (*PP2, *VIRTUAL, "--micro-batch-size", 1), marks=pytest.mark.sweep),
    ],
)
def test_every_layout_samples_the_same(start, job, alone, tmp_path, ranks, flags):
    log = tmp_path / "completions.jsonl"
    run = finetune("--lora-load", start, "--qlora", *job, *LONGER, "--log-completions", log, *flags, ranks=ranks)
    assert log.read_text() == alone[1]
    assert_same_rewards(run, alone[0])


def test_the_log_and_the_metrics_say_the_same(alone):
    run, lines = alone[0], [json.loads(line) for line in alone[1].splitlines()]
    assert [
        (key, len(list(own))) for key, own in itertools.groupby(lines, lambda each: (each["iteration"], each["split"]))
    ] == [*(((1, "train"), 12), ((3, "validation"), 3), ((5, "train"), 12), ((6, "validation"), 3))]
    for own, figure in ((lines[:12], run.series("reward")[0]), (lines[-3:], run.series("validation_reward")[-1])):
        totals = [each["reward"] for each in own if each["reward"] is not None]
        assert figure == pytest.approx(sum(totals) / len(totals), abs=1e-6)
    assert all(each["role"] == "assistant" and each["prompt"] in [r["prompt"] for r in RECORDS] for each in lines)
    assert run.series("logged_asked") == [1] * 6
    assert len({each["completion"] for each in lines[:12]}) > 9


def test_a_kill_in_mid_rollout_and_a_resume_in_another_layout(start, job, rewards, alone, tmp_path):
    run = ("--lora-load", start, "--qlora", *job, *LONGER, "--save", tmp_path, "--save-interval", 1)
    killed = attempt("finetune", *run, before=at_step(4, lambda _: os.kill(os.getpid(), signal.SIGKILL)))
    assert_refused("finetune", *run, "--grpo-iterations", 3, says="--grpo-iterations was 2")
    assert_same_rewards(joined(killed, finetune(*run, *PP2, ranks=4)), alone[0])
    held_out = tuning.save_records(tmp_path / "held.jsonl", RECORDS[9:])
    result = evaluate("--load", tmp_path, *job[:2], *job[4:11], "--data-path", held_out)
    assert (result["reward"], result["prompts"]) == (pytest.approx(alone[0].series("validation_reward")[-1]), 3)


def test_a_rollout_saved_by_replicas_holds_the_log_probabilities_of_all(start, job, alone, tmp_path):
    run = ("--lora-load", start, "--qlora", *job, *LONGER, "--save", tmp_path)
    first = finetune(*run, "--exit-interval", 2, ranks=2)
    assert_same_rewards(joined(first, finetune(*run)), alone[0])


def test_ctrl_c_in_mid_rollout_and_resumes_by_the_job_file_from_elsewhere(policy, job, tmp_path, monkeypatch):
    """The weights do not move, so a ratio leaves 1 only if the old log-probabilities are of other settings."""
    (tmp_path / "mine.py").write_text("def never(completions): return [None] * len(completions)")
    monkeypatch.chdir(tmp_path)
    run = ("--hf-model", policy, *job[:4], *job[11:], "--reward", "length:5", "mine.py:never", "--lr", 1e-12)
    run += ("--grpo-iterations", 4, "--train-iters", 4, "--split", "75,25,0", "--keep-best", "--eval-interval", 1)
    run += ("--save", "out", "--log-completions", "log.jsonl")

    def with_ctrl_c():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
        at_step(2, lambda _: os.kill(os.getpid(), signal.SIGINT))()

    first = attempt("finetune", *run, before=with_ctrl_c)
    assert (first.status, len(first.series("loss"))) == (130, 2)
    assert first.series("validation_reward_length")
    assert not first.series("validation_reward_never")
    monkeypatch.chdir(tmp_path / "out")
    second = finetune("--config", "job.yaml", "--exit-interval", 1)
    assert "afresh" not in second.stdout + second.stderr
    third = finetune("--config", "job.yaml", "--temperature", 0.3)
    assert third.series("clipped_share") == [0]
    assert '"iteration": 4' in (tmp_path / "log.jsonl").read_text()
    assert_refused("compare", "--load", ".", says="held out prompts")
    assert "- Rewards: `length:5`, `mine.py:never`" in (export(".", tmp_path / "hf") / "README.md").read_text()


def test_a_mean_of_no_rewards_is_not_zero(policy, job):
    result = evaluate("--hf-model", policy, *job[:4], "--max-new-tokens", 1, "--reward", "number:Offset.absent")
    assert (result["reward"], result["loss"], result["prompts"]) == (None, None, len(RECORDS))


def test_prompts_are_not_written_to_a_prefix_that_training_would_refuse(policy, job, tmp_path):
    run = ("--hf-model", policy, *job[:2], "--input", job[3], "--output-prefix", tmp_path / "prompts")
    assert_refused("preprocess", *run, says="cannot hold the columns")


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [("qwen3_moe", 2, EP2), pytest.param("gemma2", 2, TP2, marks=pytest.mark.sweep)],
)
def test_experts_and_a_soft_cap(family_model, job, name, ranks, flags):
    run = (*families.flags(family_model(name)), *job, *TWICE, "--temperature", 0.6, "--train-iters", 3, "--lr", 1e-4)
    run += ("--moe-aux-loss-coeff", 0.01) * (name == "qwen3_moe")
    expected = finetune(*run)
    assert max(expected.series("sampler_gap")) < 1e-5
    assert_same_rewards(finetune(*run, *flags, ranks=ranks), expected)


def test_on_the_accelerator(accelerator, start, job, alone):
    run = accelerator.succeed("finetune", "--lora-load", start, "--qlora", *job, *LONGER, "--train-iters", 3)
    for key in ("loss", "grad_norm", "reward"):
        assert run.series(key) == pytest.approx(alone[0].series(key)[:3], abs=1e-5)


def test_a_tiny_model_learns_to_repeat_its_prompt(tmp_path):
    """Each prompt has another right answer, so rewards that reach the wrong completions teach nothing."""
    base = tiny.save_llama(tmp_path / "base", vocab_size=12, num_hidden_layers=2, initializer_range=0.02)
    records = [{"prompt": f"w{number}", "answer": f"w{number}"} for number in range(8)]

    def repeats(prompts, completions):
        return [float(text == prompt) for prompt, text in zip(prompts, completions, strict=True)]

    def train():
        result = api.finetune(
            stage="grpo",
            hf_model=base,
            data=records,
            valid_data=records * 4,
            max_new_tokens=1,
            reward=[repeats, "exact_match"],
            grpo_prompts_per_step=8,
            grpo_group_size=16,
            lr=1e-3,
            train_iters=40,
            eval_at_start=True,
            lr_decay_style="constant",
            rollout_batch_size=128,
        )
        first, last = (row for row in result.metrics if "validation_reward" in row)
        assert first["validation_reward_repeats"] < 0.25
        assert last["validation_reward_repeats"] == last["validation_reward_exact_match"] > 0.7

    outcome = fork_ranks(train, 1)
    assert outcome.status == 0, outcome.stdout + outcome.stderr


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("raises", "raised ZeroDivisionError at line"),
        ("hangs", "did not return within 2 seconds"),
        pytest.param("miscounts", "returned 4 value(s) for 3", marks=pytest.mark.sweep),
        pytest.param("nan", "returned nan", marks=pytest.mark.sweep),
    ],
)
def test_a_failing_reward_ends_every_rank_and_leaves_the_checkpoint(policy, job, rewards, tmp_path, name, says):
    run = (
        "--hf-model",
        policy,
        *job[:4],
        *job[11:],
        "--train-iters",
        2,
        "--save",
        tmp_path,
        "--save-interval",
        1,
        *PP2,
    )
    failing = ("--reward", f"{rewards}:{name}", "--reward-timeout", 2)
    assert_refused("finetune", *run, *failing, says=(f"--reward {rewards}:{name}", says), ranks=2)
    assert finetune(*run[:-2], "--reward", "length:5").series("iteration") == [2]


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (("--grpo-group-size", 1), "2 or more"),
        (("--reward", "length:1"), "--reward-weights needs 3"),
        (("--grpo-entropy-term-weight", 0.1), "Megatron's own RL"),
        (("--lora-r", 2, "--lora-dropout", 0.1), "--lora-dropout does not work"),
        (("--pack",), "--pack does not work"),
        (("--global-batch-size", 8), "contradicts --stage grpo"),
        (("--max-new-tokens", 128), "leaves no room"),
        (("--world-size", 4), "do not divide"),
        (("--world-size", 2, "--use-torch-fsdp2"), "--stage grpo"),
    ],
)
def test_refusals(policy, job, flags, says):
    assert_refused("plan", "finetune", "--hf-model", policy, *job, *flags, says=says)


def test_a_reward_that_needs_an_absent_column_is_refused_before_training(policy, job, rewards):
    run = ("--hf-model", policy, *job[:4], *job[11:], "--reward", f"{rewards}:needs")
    assert_refused("finetune", *run, says=("needs 'solution'", "Offset"))


def test_its_flags_bring_none_of_mindspeeds_defaults(policy, job):
    run = finetune("--hf-model", policy, "--lora-r", 2, *job, "--train-iters", 1)
    assert "rank 2, alpha 4," in run.stdout
    assert "MindSpeed" not in run.stdout
    assert_refused("plan", "finetune", "--hf-model", policy, *job[2:4], "--max-new-tokens", 3, says="--stage grpo")
