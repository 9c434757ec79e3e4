"""`plan` and a real start give one answer, and no flag goes unmentioned."""

import json
import re

import pytest
import yaml

from mindspeed_llm.compat.dialect import config_of, parser_of
from mindspeed_llm.errors import UserError
from mindspeed_llm.job import allow_list
from mindspeed_llm.job.entries import gather
from mindspeed_llm.job.environment import StandIn
from mindspeed_llm.job.features import FEATURES
from mindspeed_llm.job.loading import resolve_model
from mindspeed_llm.job.resolver import resolve
from tests.support import families, tiny, tuning
from tests.support.accelerator import ROOT
from tests.support.commands import (
    EXPERTS,
    PP2,
    ROPE,
    SCRATCH_MODEL,
    SHORT_RUN,
    assert_refused,
    assert_same_run,
    attempt,
    evaluate,
    export,
    finetune,
    pretrain,
    succeed,
)
from tests.support.examples import config_only

TUNING = set().union(*(each.settings for each in FEATURES))
NEVER = sorted(set().union(*allow_list.REFUSED.values()) - TUNING)


def configs_that_change(name):
    parser = parser_of("pretrain")
    for action in (each for each in parser._actions if each.dest == name):
        choices = [[str(getattr(each, "name", each))] for each in action.choices or ()]
        for words in [[]] if action.nargs == 0 else choices or [["3"], ["0.25"], ["3", "3", "3"], ["fp32"]]:
            try:
                config = config_of("pretrain", gather([action.option_strings[0], *words]))
            except UserError as error:
                if "Leave it out" in str(error):  # By name, as one of MindSpeed-LLM's.
                    yield action.option_strings[0], None
            else:
                if config.given[name].value != getattr(config_of("pretrain", []).namespace(), name):
                    yield action.option_strings[0], config


def test_each_refused_flag_is_refused_by_name():
    for name in set(NEVER) - {"use_fused_mhc"}:  # That one is MindSpeed-LLM's too, and has no effect.
        flag, config = next(configs_that_change(name))
        if config is not None:
            with pytest.raises(UserError, match=f"^{flag} .*Leave it out"):
                resolve(config, StandIn(print, needs_inputs=True))


@pytest.fixture
def text_job(llama, corpus):
    return "--hf-model", llama, "--data-path", corpus, *SHORT_RUN, "--train-iters", 2


GLU = (*SCRATCH_MODEL, *ROPE, *EXPERTS, "--vocab-size", 64, "--mock-data", "--seq-length", 32, "--train-iters", 1)
REFUSED = {
    "pretrain JOB --sample-tokens 5": "--sample-prompt",
    "pretrain --hf-model MODEL --epochs 1 --mock-data": "--epochs has no meaning",
    "pretrain --hf-model MODEL --epochs 1 --data-path 1 TEXT 2 TEXT": "--epochs has no meaning",
    "pretrain --hf-model MODEL --train-iters 1 --mock-data --full-validation": "--full-validation",
    "pretrain JOB --base MODEL": "--base would be ignored",
    "pretrain JOB --sample-prompt w1 --no-fast-path": "--no-fast-path",
    "pretrain JOB --attention-output-gate": "would change the model",
    "pretrain JOB --attn-logit-softcapping 5": "would change the model",
    "pretrain JOB --multi-latent-attention": "would change the model",
    "pretrain JOB --valid-data-path TEXT": "--valid-data-path names one",
    "pretrain GLU --moe-mlp-glu-interleave-size 32 --bf16": "--moe-mlp-glu-interleave-size would be ignored",
    "pretrain JOB --lr-decay-style WSD": "--lr-wsd-decay-iters",
    "pretrain JOB --lr-warmup-fraction 1": "--lr-warmup-fraction",
    "pretrain JOB --lr-decay-iters 0": "--lr-decay-iters",
    "pretrain JOB --lr-warmup-init 1": "--lr-warmup-init",
    "pretrain JOB --optimizer lion": "emerging-optimizers",
    "pretrain JOB --embedding-min-norm 5": "--use-distributed-optimizer",
    "pretrain JOB --save TEXT": "is a file",
    "pretrain GLU --moe-router-topk 0": "above 0",
    "pretrain --hf-model MODEL --mock-data --train-samples 6 --step-batch-size-schedule 0:1": "--train-iters",
    "finetune --hf-model MODEL --data-path CHATS --valid-data-path 1 CHATS 2 CHATS": "no weights",
    "finetune --hf-model MODEL --data-path CHATS --valid-data-path CHATS --split-method random": "nothing is split",
    "finetune --hf-model MODEL --data-path CHATS --split-seed 1": "without --split-method random",
    "pretrain JOB --split-method random": "--split-method",
    "finetune --hf-model MODEL --data-path CHATS --append-eod": "--append-eod",
    "evaluate --hf-model MODEL --data-path CHATS --eod-mask-loss --json-keys a --pack": "--pack does not apply",
    "evaluate --hf-model MODEL --data-path TEXT --limit 3": "without --task",
    "generate --hf-model MODEL --prompt w1 --system w2": "--system would be ignored",
    "generate --hf-model MODEL --prompt w1 --base MODEL": "--base would be ignored",
}


@pytest.mark.parametrize("line", REFUSED)
def test_plan_refuses_what_the_job_does_in_its_words(line, text_job, llama, corpus, chats):
    meanings = {"JOB": text_job, "GLU": GLU, "MODEL": [llama], "TEXT": [corpus], "CHATS": [chats]}
    words = [each for word in line.split() for each in meanings.get(word, [word])]
    job, plan = attempt(*words), attempt("plan", *words)
    assert job.status == plan.status == 2
    assert REFUSED[line] in job.stderr
    assert job.stderr.splitlines()[-1] == plan.stderr.splitlines()[-1]


def test_plan_knows_that_a_folder_holds_another_run(text_job, tmp_path):
    pretrain(*text_job, "--save", tmp_path)
    assert_refused("plan", "pretrain", *text_job, "--save", tmp_path, "--seed", 7, says="holds another run")


def test_what_tunes_a_feature_that_is_off_is_named_and_changes_nothing(text_job, llama, tmp_path):
    idle = ("--q-lora-rank", 0, "--moe-router-topk", 4, "--moe-mlp-glu-interleave-size", 32, "--sgd-momentum", 0.5)
    run = pretrain(*text_job, *idle, "--save", tmp_path / "run")
    notes = json.loads(succeed("plan", "pretrain", *text_job, *idle, "--json").stdout)["notes"]
    assert_same_run(run, pretrain(*text_job), tolerance=0)
    for flag in idle[::2]:
        (note,) = [each for each in notes if re.search(f"{flag} .*no effect without", each)]
        assert note in run.stdout
    assert families.tensors(export(tmp_path / "run", tmp_path / "model")).keys() == families.tensors(llama).keys()


@pytest.mark.parametrize(
    "line",
    [
        "pretrain GLU --moe-router-load-balancing-type none --moe-aux-loss-coeff 1",
        "pretrain GLU --moe-router-load-balancing-type seq_aux_loss",
        "pretrain JOB --split 100,0,0 --eval-interval 1",
        "pretrain JOB --ckpt-step 3",
        "pretrain JOB --init-method-std 5",
        "generate --hf-model MODEL --prompt w1 --dpo-beta 1",
        "generate --hf-model MODEL --prompt w1 --global-batch-size 4",
    ],
)
def test_the_last_flag_is_named_as_having_no_effect(line, text_job, llama):
    meanings, notes = {"JOB": text_job, "GLU": GLU, "MODEL": [llama]}, []
    command, *words = [str(each) for word in line.split() for each in meanings.get(word, [word])]
    start = resolve_model if command == "generate" else resolve
    start(config_of(command, gather(words)), StandIn(notes.append, needs_inputs=True))
    assert [each for each in notes if re.search(f"{words[-2]} .*no effect without", each)]


def test_values_that_the_release_took_still_run(text_job):
    run = pretrain(*text_job, "--clip-grad", "inf", "--num-experts", 0, "--moe-router-topk", 0)
    assert run.series("loss") == pytest.approx(pretrain(*text_job, "--clip-grad", 1e30).series("loss"), abs=1e-6)


def test_the_job_that_a_short_resume_writes_is_the_whole_job(chat_llama, chats, tmp_path):
    adapters = ("--qlora", "--lora-target-modules", "q_proj", "--pack", "--seq-length", 128, "--lr-warmup-iters", 2)
    short = ("--data-path", chats, "--save", tmp_path / "run")
    first = finetune(*short, "--hf-model", chat_llama, *adapters, "--train-iters", 4, "--exit-interval", 2)
    second = finetune(*short)
    again = finetune("--config", tmp_path / "run" / "job.yaml", "--save", tmp_path / "again")
    assert again.series("loss") == first.series("loss") + second.series("loss")


def test_evaluate_names_training_flags(llama, corpus):
    run = succeed("evaluate", "--hf-model", llama, "--data-path", corpus, "--lr", 1)
    assert "--lr has no effect without training" in run.stdout


@pytest.mark.parametrize("command", ["pretrain", "finetune"])
def test_data_path_beside_valid_data_path(command, chat_llama, corpus, chats, tmp_path):
    records, save = (
        (tiny.texts(5, 1), tiny.save_jsonl) if command == "pretrain" else (tuning.chats(5, 1), tuning.save_records)
    )
    job = ("--hf-model", chat_llama, "--valid-data-path", save(tmp_path / "held.jsonl", records), "--train-iters", 2)
    data = corpus if command == "pretrain" else chats
    run = succeed(command, *job, "--seq-length", 64, "--data-path", data)
    assert run.series("validation_loss")
    assert_same_run(run, succeed(command, *job, "--seq-length", 64, "--train-data-path", data), tolerance=0)
    assert_refused(command, *job, "--data-path", tmp_path / "none", says="error: --data-path: there is no file")
    assert "--valid-data-path" in succeed(command, "--help").stdout


def test_a_resume_names_each_change_of_the_objective(chat_llama, pairs, text_job, tmp_path):
    job = ("--hf-model", chat_llama, "--data-path", pairs, "--stage", "dpo", "--lora-r", 2, "--save", tmp_path / "dpo")
    finetune(*job, "--train-iters", 1)
    said = finetune(*job, "--train-iters", 2, "--dpo-loss-type", "ipo", "--dpo-beta", 0.3).stdout
    assert "--dpo-loss-type is now ipo, and was sigmoid" in said and "--dpo-beta is now 0.3, and was 0.1" in said
    assert "is now" not in finetune(*job, "--train-iters", 3).stdout
    pretrain(*text_job, "--save", tmp_path / "text")
    said = pretrain(*text_job, "--save", tmp_path / "text", "--train-iters", 3, "--eod-mask-loss").stdout
    assert "--eod-mask-loss is now on, and was off" in said


@pytest.mark.parametrize("kind", ["text", "qlora", "dpo", "mindspeed"])
def test_the_job_that_a_run_writes_runs_again(kind, chat_llama, corpus, chats, pairs, tmp_path, monkeypatch):
    command, *flags = {
        "text": ("pretrain", "--data-path", corpus, "--seq-length", 32, "--train-iters", 2, *PP2),
        "qlora": (
            "finetune",
            "--data-path",
            chats,
            "--qlora",
            "--sample-prompt",
            "null",
            "--sample-prompt",
            "a: [b\n#",
        ),
        "dpo": ("finetune", "--data-path", pairs, "--stage", "dpo", "--lora-r", 2),
        "mindspeed": (
            "pretrain",
            "--data-path",
            chats,
            "--is-instruction-dataset",
            "--lora-r",
            2,
            "--use-fused-swiglu",
        ),
    }[kind]
    ranks = 2 if kind == "text" else 1
    monkeypatch.chdir(chat_llama.parent)
    first = succeed(command, "--hf-model", chat_llama.name, *flags, "--save", tmp_path / "first", ranks=ranks)
    monkeypatch.chdir(tmp_path)
    written = yaml.safe_load((tmp_path / "first" / "job.yaml").read_text())
    assert written["lr"] and written["global_batch_size"] and written["hf_model"] == str(chat_llama)
    assert "num_layers: " in (tmp_path / "first" / "job.yaml").read_text()
    assert_same_run(succeed(command, "--config", "first/job.yaml", "--save", "again", ranks=ranks), first, tolerance=0)


def test_no_job_file_is_lost(text_job, tmp_path):
    (tmp_path / "job.yaml").write_text("seed: 5\n")
    for steps in (1, 2):
        pretrain("--config", tmp_path / "job.yaml", *text_job, "--save", tmp_path, "--train-iters", steps)
    names = ("job.yaml", "job.resolved.1.yaml", "job.resolved.yaml")
    assert [yaml.safe_load((tmp_path / name).read_text()).get("train_iters") for name in names] == [None, 1, 2]


def test_each_command_that_takes_a_model_takes_a_file(llama, corpus, text_job, tmp_path):
    def config(**settings):
        (tmp_path / "settings.yaml").write_text(json.dumps(settings, default=str))
        return "--config", tmp_path / "settings.yaml"

    assert evaluate(*config(hf_model=llama, data_path=corpus)) == evaluate("--hf-model", llama, "--data-path", corpus)
    answer = succeed("generate", *config(hf_model=llama, prompt="w1", max_new_tokens=2, json=True)).stdout
    assert len(json.loads(answer)["token_ids"]) == 2
    assert (
        json.loads(
            succeed(
                "plan", "pretrain", *config(hf_model=llama, mock_data=True, train_iters=1, nproc=2), "--json"
            ).stdout
        )["world_size"]
        == 2
    )
    succeed("preprocess", *config(hf_model=llama, data_path=[corpus], output_prefix=tmp_path / "tokens"))
    succeed("convert", *config(load_dir=llama, save_dir=tmp_path / "converted"))
    pretrain(*text_job, "--save", tmp_path / "run")
    succeed("export", *config(load=tmp_path / "run", output=tmp_path / "model"))
    assert all((tmp_path / name).exists() for name in ("tokens.bin", "converted", "model/config.json"))


@pytest.mark.parametrize("recipe", sorted((ROOT / "examples" / "recipes").iterdir()), ids=lambda path: path.stem)
def test_each_recipe_would_start(recipe, tmp_path):
    command = "finetune" if "mindspeed-llm finetune" in recipe.read_text() else "pretrain"
    model = config_only(tmp_path, "DeepSeek-V2-Lite" if "moe" in recipe.stem else "Llama-8B")
    job = ("--config", recipe, "--hf-model", model, "--data-path", "/nowhere", "--save", tmp_path / "run")
    notes = json.loads(succeed("plan", command, "--world-size", 16, "--json", *job).stdout)["notes"]
    assert not [each for each in notes if "no effect" in each]
