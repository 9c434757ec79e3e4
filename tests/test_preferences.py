"""SimPO, ORPO and KTO against TRL, and the work that all four objectives on preferences save."""

import functools
import json
import random
from copy import deepcopy
from unittest import mock

import numpy as np
import pytest
import torch

from mindspeed_llm.data.formats import KeyMap, read_examples
from mindspeed_llm.errors import UserError
from mindspeed_llm.job.hints import cure_for
from mindspeed_llm.layers.context.split import ContextSplit
from mindspeed_llm.objectives import preference_prompts, preference_reference
from mindspeed_llm.objectives.preference_prompts import SharedPrompts
from mindspeed_llm.objectives.preference_scores import in_two_parts
from mindspeed_llm.objectives.preference_step import PreferenceStep
from mindspeed_llm.training.batch import HostBatch
from mindspeed_llm.training.reference import as_reference
from tests.support import families, tuning
from tests.support.commands import (
    EP2,
    PLAIN_SGD,
    PP2,
    RECOMPUTE,
    RING,
    SGD_RATE,
    SHARDED,
    SP,
    TP2,
    ULYSSES,
    VIRTUAL,
    assert_refused,
    assert_same_gradients,
    assert_same_run,
    evaluate,
    export,
    finetune,
    joined,
    saved_tensors,
    succeed,
)
from tests.support.tiny import VOCABULARY

STAGES = ("dpo", "simpo", "orpo", "kto")
OVERLAPPED = (*SHARDED, "--overlap-grad-reduce", "--overlap-param-gather")
# Each with TRL's name. KTO's beta is large enough for its KL to matter.
SETTINGS = {
    "dpo": {},
    "simpo": {"beta": ("beta", 2.0), "gamma": ("simpo_gamma", 0.7), "label-smoothing": ("label_smoothing", 0.1)},
    "orpo": {"beta": ("beta", 0.6)},
    "kto": {
        "beta": ("beta", 0.3),
        "desirable-weight": ("desirable_weight", 1.3),
        "undesirable-weight": ("undesirable_weight", 0.6),
    },
}


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def labelled(count, seed=0):
    """Most are desirable, so that other prompts' answers grow likelier too, and the KL leaves 0."""
    return [
        {"prompt": pair["prompt"], "completion": pair["chosen"], "label": number % 4 != 1}
        for number, pair in enumerate(tuning.pairs(count, seed))
    ]


def records_for(stage, count, seed=1):
    return labelled(count, seed) if stage == "kto" else tuning.pairs(count, seed)


def objective(stage):
    own = (word for name, (_, value) in SETTINGS[stage].items() for word in (f"--{stage}-{name}", value))
    return "--stage", stage, *own


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    @functools.cache
    def saved(stage, count, seed=1):
        path = tmp_path_factory.mktemp(stage) / f"set{seed}.jsonl"
        return tuning.save_records(path, records_for(stage, count, seed))

    return saved


def trl_loss(stage, folder, load, records, tmp_path, **options):
    """The policy, its loss on all the records as one batch, and TRL's metrics."""
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl.experimental import cpo, orpo

    options |= dict(SETTINGS[stage].values()) | {"per_device_train_batch_size": len(records)}
    options |= {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}
    given = {"processing_class": AutoTokenizer.from_pretrained(folder, pad_token="</s>")}
    given["train_dataset"] = given["eval_dataset"] = Dataset.from_list(records)
    policy = load()
    if stage == "kto":
        reference = None if hasattr(policy, "peft_config") else load()  # It copies the adapters itself.
        trainer = trl.KTOTrainer(policy, reference, trl.KTOConfig(tmp_path, **options), **given)
    elif stage == "orpo":
        trainer = orpo.ORPOTrainer(policy, orpo.ORPOConfig(tmp_path, **options), **given)
    else:
        trainer = cpo.CPOTrainer(policy, cpo.CPOConfig(tmp_path, loss_type="simpo", cpo_alpha=0, **options), **given)
    for name, parameter in load().named_parameters():  # TRL moves the adapters of a quantised model to bf16.
        for copy in (("default", "ref") if stage == "kto" else ("default",)) if "lora_" in name else ():
            policy.get_parameter(name.replace("default", copy)).data = parameter.data.clone()
    batch = trainer.data_collator(list(trainer.eval_dataset))  # It shuffles KTO's training set.
    return policy, lambda model: trainer.compute_loss(model, batch), trainer


@pytest.mark.parametrize(
    ("stage", "method", "extra"),
    [
        ("simpo", "lora", {}),
        ("orpo", "full", {}),
        ("kto", "qlora", {}),
        ("kto", "full", {"max_length": 17}),
        sweep("kto", "lora", {"loss_type": "apo_zero_unpaired"}),
        *(sweep(stage, "qlora", {}) for stage in ("simpo", "orpo")),
        sweep("simpo", "full", {}),
        sweep("orpo", "lora", {}),
    ],
)
def test_steps_equal_trl(chat_llama, adapter, tmp_path, stage, method, extra):
    records = records_for(stage, 7)
    if stage != "kto":  # To a chat, these two trainers add a second EOS.
        records = [{key: f" {turns[0]['content']}" for key, turns in pair.items()} for pair in records]
        records = [pair | {"prompt": f"<s>{pair['prompt']}"} for pair in records]
    path = tuning.save_records(tmp_path / "records.jsonl", records)
    adapting = {"full": (), "lora": ("--lora-load", adapter), "qlora": ("--lora-load", adapter, "--qlora")}[method]
    flags = ("--hf-model", chat_llama, *objective(stage), *adapting, *tuning.PLAIN_ADAM, "--no-shuffle")
    flags += ("--train-data-path", path, "--valid-data-path", path, "--eval-interval", 1, "--epochs", 4)
    flags += ("--global-batch-size", 8, "--micro-batch-size", 2, "--eval-global-batch-size", 4)
    for name, value in extra.items():
        flags += ({"max_length": "--seq-length", "loss_type": "--kto-loss-type"}[name], value)
    run = finetune(*flags, "--save", tmp_path / "run")
    load = functools.partial(tuning.load, chat_llama, adapter if adapting else None, quantized=method == "qlora")
    policy, loss_of, trainer = trl_loss(stage, chat_llama, load, records, tmp_path, **extra)
    loss_of(policy).backward()
    finetune(*flags, *PLAIN_SGD, "--epochs", 1, "--save", tmp_path / "step")
    stepped = export(tmp_path / "step", tmp_path / "stepped", *["--adapter"] * bool(adapting))
    stepped = dict((tuning.load(chat_llama, stepped) if adapting else tuning.load(stepped)).named_parameters())
    trained = {name: each for name, each in policy.named_parameters() if each.grad is not None}
    families.assert_close_by_norm(
        {name: (each - stepped[name]).detach() / SGD_RATE for name, each in trained.items()},
        {name: each.grad for name, each in trained.items()},
    )
    losses, norms = tuning.train(policy, loss_of, 4)
    close = functools.partial(pytest.approx, rel=0, abs=1e-5)
    assert run.series("loss") == close(losses)
    assert run.series("grad_norm") == close(norms)
    assert run.series("validation_loss")[:3] == close(losses[1:])
    names = {"reward_margin": "rewards/margins", "reward_accuracy": "rewards/accuracies"}
    if stage == "kto":
        names = {"reward_desirable": "rewards/chosen", "reward_undesirable": "rewards/rejected"}
    if stage == "kto" and "loss_type" not in extra:
        names["kl"] = "kl"
        assert max(run.series("kl")) > 0.01
    theirs = (trainer._metrics if stage == "kto" else trainer._stored_metrics)["train"]
    for ours, name in (names | ({"nll": "nll_loss"} if stage == "orpo" else {})).items():
        assert run.series(ours) == close(theirs[name][1:]), ours
    if method == "full":
        name = "model.norm.weight"
        trained = saved_tensors(tmp_path / "run")["decoder.final_layernorm.weight"]
        torch.testing.assert_close(trained, policy.get_parameter(name).detach(), rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def job(chat_llama, adapter, family_model, data):
    """Two epochs and a step, with short last batches, and two held-out sets."""

    def flags(stage, method):
        models = {
            "full": ("--hf-model", chat_llama),
            "lora": ("--lora-load", adapter, "--pack", "--seq-length", 48, "--global-batch-size", 4),
            "qlora": ("--lora-load", adapter, "--qlora"),
        }
        model = models.get(method) or families.flags(family_model(method))
        sets = ("--data-path", data(stage, 13), "--valid-data-path", data(stage, 5, 2), data(stage, 3, 3))
        length = ("--global-batch-size", 8, "--train-iters", 5, "--eval-interval", 2)
        return *objective(stage), *sets, *tuning.STEADY_ADAM, "--seq-length", 40, *length, *model

    return flags


def without_savings():
    preference_prompts.can_share = lambda *_: False
    preference_reference.ReferenceStep._scores = {}


@pytest.fixture(scope="module")
def plainly(job, tmp_path_factory):
    """In one process, with each side whole and the reference in every step."""

    @functools.cache
    def run(stage, method):
        folder = tmp_path_factory.mktemp("plain")
        return finetune(*job(stage, method), "--save", folder, before=without_savings), folder

    return run


def assert_same_figures(actual, expected):
    assert_same_run(actual, expected)
    for ours, theirs in zip(actual.metrics, expected.metrics, strict=True):
        assert ours.keys() == theirs.keys()
        for key in ours.keys() - {"tokens_per_s", "peak_memory_mib"}:
            assert ours[key] == pytest.approx(theirs[key], rel=0, abs=1e-5), key


LAYOUTS = {
    "one": (1, ()),
    "tp-sp": (2, (*TP2, *SP)),
    "pp": (2, (*PP2, *RECOMPUTE)),
    "virtual": (2, (*PP2, *VIRTUAL, "--micro-batch-size", 1)),
    "dp": (2, OVERLAPPED),
    "dp-fixed": (2, ("--micro-batch-size", 2)),
    "ring": (2, RING),
    "ulysses": (2, ULYSSES),
    "padded": (1, ("--attention-backend", "unfused", "--micro-batch-size", 2)),
    "megatron": (1, ("--no-fast-path",)),
    "virtual-dp": (4, (*PP2, *VIRTUAL, *OVERLAPPED)),
    "ring-dp": (4, RING),
}
METHODS = {"dpo": "qlora", "simpo": "full", "orpo": "lora", "kto": "full"}
IN_CI = {("simpo", "tp-sp"), ("orpo", "ring"), ("orpo", "pp"), ("kto", "virtual"), ("kto", "dp"), ("kto", "ulysses")}


@pytest.mark.parametrize(
    ("stage", "layout"),
    [(stage, name) if (stage, name) in IN_CI else sweep(stage, name) for stage in STAGES for name in LAYOUTS],
)
def test_a_layout_equals_one_process(job, plainly, tmp_path, stage, layout):
    (ranks, flags), (expected, folder) = LAYOUTS[layout], plainly(stage, METHODS[stage])
    assert_same_figures(finetune(*job(stage, METHODS[stage]), *flags, "--save", tmp_path, ranks=ranks), expected)
    if stage == "kto":
        assert max(expected.series("kl")) > 0.01 < max(expected.series("validation_kl"))
    if "--use-distributed-optimizer" not in flags:  # It names its state in another way.
        assert_same_gradients(tmp_path, folder, VOCABULARY)


@pytest.mark.parametrize(
    ("stage", "family", "ranks", "flags"),
    [
        ("kto", "qwen3_moe", 2, EP2),
        *(sweep(stage, "qwen3_moe", 2, EP2) for stage in ("dpo", "simpo", "orpo")),
        *(sweep("dpo", name, 1, ()) for name in families.CONFIGS | families.BY_NAME),
        *(
            sweep(stage, "llama", 2, (flag,))
            for stage in ("simpo", "orpo")
            for flag in ("--use-torch-fsdp2", "--use-megatron-fsdp")
        ),
    ],
)
def test_other_models_and_sharding(job, plainly, stage, family, ranks, flags):
    assert_same_figures(finetune(*job(stage, family), *flags, ranks=ranks), plainly(stage, family)[0])


@pytest.mark.sweep
def test_packed_kto_equals_one_process(job, plainly):
    assert_same_figures(finetune(*job("kto", "lora"), ranks=2), plainly("kto", "lora")[0])


@pytest.mark.sweep
def test_a_mix_may_have_a_sample_twice_in_a_step_and_only_one_label(chat_llama, data, tmp_path):
    few = tuning.save_records(tmp_path / "few.jsonl", [each | {"label": True} for each in labelled(2, 5)])
    flags = ("--hf-model", chat_llama, *objective("kto"), "--train-data-path", 3, few, 1, data("kto", 2))
    flags += ("--valid-data-path", few, *tuning.STEADY_ADAM, "--global-batch-size", 4, "--train-iters", 4)
    run = finetune(*flags, "--save", tmp_path / "run", ranks=2)
    assert_same_figures(run, finetune(*flags, before=without_savings))
    assert 0 < len(run.series("reward_undesirable")) < 4 and not run.series("validation_reward_undesirable")


def saying_passes():
    real = PreferenceStep._forward

    def _forward(self, model, work):
        if work.sequences and not torch.is_grad_enabled() and self._use.name == "train":
            print("reference pass", flush=True)
        if work.batch.lengths.shared is not None:
            print("shared prompt", flush=True)
        return real(self, model, work)

    PreferenceStep._forward = _forward


def test_later_epochs_run_no_reference_after_a_resume_in_another_layout(job, plainly, tmp_path):
    flags = (*job("dpo", "qlora"), "--save", tmp_path / "run")
    first = finetune(*flags, "--exit-interval", 2, ranks=2, before=saying_passes)
    assert "reference pass" in first.stdout and "shared prompt" in first.stdout
    second = finetune(*flags, *PP2, ranks=2, before=saying_passes)
    assert "reference pass" not in second.stdout and "shared prompt" in second.stdout
    assert_same_figures(joined(first, second), plainly("dpo", "qlora")[0])


def test_scores_of_another_reference_are_not_kept(job, tmp_path):
    flags = (*job("dpo", "qlora"), "--save", tmp_path)
    finetune(*flags, "--dpo-reference", "start", "--exit-interval", 2)
    run = finetune(*flags, "--dpo-reference", "base", "--exit-interval", 3, before=saying_passes)
    assert "reference pass" in run.stdout


@pytest.mark.parametrize("change", [("--moe-router-dtype", "fp64"), sweep(("--fp32-residual-connection",))])
def test_scores_of_another_precision_are_not_kept(job, tmp_path, change):
    """The weights stand still, so the policy is the reference."""
    flags = (*job("dpo", "qwen3_moe"), "--bf16", "--lr", 1e-30, "--save", tmp_path)
    finetune(*flags, "--exit-interval", 2)
    assert finetune(*flags, *change, "--exit-interval", 3).series("reward_margin") == [0]


@pytest.mark.parametrize("stage", ["kto", sweep("simpo"), sweep("orpo")])
def test_a_run_resumes_is_evaluated_and_exports(job, plainly, data, tmp_path, stage):
    flags, expected = (*job(stage, "qlora"), "--save", tmp_path / "run"), plainly(stage, "qlora")[0]
    first = finetune(*flags, "--exit-interval", 3)
    inherited = flags[len(objective(stage)) :]
    assert_same_figures(joined(first, finetune(*inherited, *TP2, ranks=2)), expected)
    result = evaluate("--load", tmp_path / "run", "--stage", stage, "--data-path", data(stage, 5, 2))
    assert result["loss"] == pytest.approx(expected.series("validation_loss/set2")[-1], abs=1e-5)
    if stage == "kto":
        compared = succeed("compare", "--load", tmp_path / "run", "--answers", 0, "--json").stdout
        assert json.loads(compared.splitlines()[0])["records"] == 6  # Two of the eight are undesirable.
    card = (export(tmp_path / "run", tmp_path / "model") / "README.md").read_text()
    assert f"Objective: `{stage}`" in card and f"beta: {SETTINGS[stage]['beta'][1]}" in card and "DPO" not in card


@pytest.mark.parametrize("stage", STAGES)
def test_the_accelerator_equals_the_cpu(accelerator, chat_llama, data, tmp_path, stage):
    """The second step has the reference's scores."""
    flags = ("--hf-model", chat_llama, "--data-path", data(stage, 4), "--split", "100,0,0", *objective(stage))
    flags += (*tuning.STEADY_ADAM, "--clip-grad", 1e9, "--epochs", 2, "--save")
    run = accelerator.succeed("finetune", *flags, tmp_path / "there")
    expected = finetune(*flags, tmp_path / "here", before=without_savings)
    assert run.series("loss") == pytest.approx(expected.series("loss"), rel=0, abs=1e-5)
    assert_same_gradients(tmp_path / "there", tmp_path / "here", VOCABULARY)


def test_shared_tokens_give_back_the_whole_sides():
    generator, split = random.Random(0), ContextSplit(0, 1, 1)
    shared_any = False
    for _ in range(200):
        sides = []
        for _ in range(generator.randint(1, 3)):
            prompt = [generator.randrange(9) for _ in range(generator.randint(1, 6))]
            for _ in "ab":
                ids = [*prompt, *(generator.randrange(2) for _ in range(generator.randint(1, 4)))]
                ids[generator.randrange(len(ids))] += generator.random() < 0.2
                sides.append((np.array(ids), np.arange(len(ids)) >= generator.randint(len(prompt), len(ids) - 1)))
        if (shared := SharedPrompts.of(sides)) is None:
            continue
        shared_any, whole = True, HostBatch.of(sides, 1, split, None, end_to_end=True)
        host = shared.restored(
            HostBatch.of(shared.stored(sides), generator.randint(1, 4), split, None, end_to_end=True)
        )
        table, expected, tokens = host.table(host.values)[:, 0], whole.table(whole.values)[:, 0], shared.tokens(host)
        assert torch.equal(tokens.repeated(table.t()).t()[[0, 2, 3], : expected.size(1)], expected[[0, 2, 3]])
        assert torch.equal(table[:, table[2] == 1], expected[:, expected[2] == 1])
        assert torch.equal(tokens.once(tokens.repeated(table.t())), table.t())
        assert host.values[-host.shape.edges :].diff().tolist() == host.sizes
    assert shared_any


def test_kept_scores_lose_no_precision_on_long_replies():
    generator = torch.Generator().manual_seed(0)
    reference = 6 * torch.rand(8192, generator=generator)
    policy = reference + 1e-3 * torch.randn(8192, generator=generator)
    owners = torch.zeros(8192, dtype=torch.long)
    first, second = (torch.zeros(1, 2).index_add(0, owners, in_two_parts(each)) for each in (reference, policy))
    assert float((first - second).sum()) == pytest.approx(float((reference.double() - policy).sum()), abs=1e-5)


def test_the_reference_is_swapped_in_whole_and_without_walking_the_modules():
    layers = torch.nn.Linear(3, 3), torch.nn.Dropout(), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
    stage, x = torch.nn.Sequential(*layers), torch.randn(5, 3)
    stage[3].weight = stage[0].weight
    start = deepcopy(stage).eval()
    stage.reference_weights = dict(start.named_parameters()) | dict(start.named_buffers())
    own = stage.state_dict(keep_vars=True)
    for each in own.values():
        each.data += 1
    with as_reference(stage):
        assert torch.equal(stage(x), start(x))
    walks = mock.patch.object(torch.nn.Module, "named_modules", side_effect=AssertionError)
    with walks, pytest.raises(ZeroDivisionError), as_reference(stage):
        assert torch.equal(stage(x), start(x))
        raise ZeroDivisionError
    assert all(each is own[name] for name, each in stage.state_dict(keep_vars=True).items())
    assert all(each.training for each in stage.modules())


def read(tmp_path, record, *mapping):
    path = tuning.save_records(tmp_path / "a.jsonl", [record])
    return list(read_examples(path, KeyMap.parse(mapping), labelled=True))


@pytest.mark.parametrize(
    ("marks", "mapping", "labels"),
    [
        ({"label": False}, (), [False]),
        ({"kto_tag": "True"}, (), [True]),
        ({"label": -1, "kto_tag": None}, (), [False]),
        ({"label": "maths", "ok": "no"}, ("label=ok",), [False]),
        ({"chosen": "b", "rejected": "c"}, (), [True, False]),
    ],
)
def test_labels_are_read(tmp_path, marks, mapping, labels):
    record = {"prompt": "a"} | ({} if "chosen" in marks else {"completion": "b"}) | marks
    assert [each.is_desirable for each in read(tmp_path, record, *mapping) if each.examples] == labels


@pytest.mark.parametrize(
    ("record", "says"),
    [
        ({"prompt": "a", "completion": "b"}, "needs a 'label'"),
        ({"prompt": "a", "completion": "b", "label": 0.5}, "neither true nor false"),
        ({"prompt": "a", "completion": "b", "label": True, "kto_tag": False}, "contradict"),
        ({"text": "a", "label": True}, "only a 'text'"),
    ],
)
def test_a_record_without_a_clear_label_is_refused(tmp_path, record, says):
    with pytest.raises(UserError, match=f"line 1: .*{says}"):
        read(tmp_path, record)


def test_preprocess_keeps_the_labels_and_sft_still_skips(chat_llama, tmp_path):
    turns = [tuning.turn(role, f"w{5 + at}") for at, role in enumerate(("user", "assistant") * 2)]
    path = tuning.save_records(tmp_path / "a.jsonl", [{"messages": turns, "label": each} for each in (False, True)])
    flags, prefix = ("--hf-model", chat_llama, "--data-path"), tmp_path / "tokens"
    succeed("preprocess", *flags, path, "--stage", "kto", "--output-prefix", prefix)
    said = succeed("preprocess", *flags, prefix, "--stage", "kto", "--show", 2).stdout
    assert "1 desirable and 1 undesirable" in said and "sample 1, undesirable" in said and "sample 2, desirable" in said
    assert said.count("[[w8") == 2 and "[[w6" not in said
    assert "1 record(s) skipped, being marked" in succeed("preprocess", *flags, path).stdout
    assert_refused("finetune", *flags, prefix, says="finetune --stage kto")
    assert_refused("plan", "finetune", *flags, path, "--stage", "kto", "--micro-batch-size", 1, says="two samples")


def test_other_trainers_flags_are_refused_with_ours():
    known = ("--kto-undesirable-weight", "--dpo-loss-type")
    assert cure_for("--kto_rejected_weight", known) == "Use --kto-undesirable-weight."
    assert "--stage simpo, orpo or kto" in cure_for("--pref_loss", known)


def test_plan_counts_a_reference_only_where_there_is_one(chat_llama):
    def weights(stage):
        plan = succeed("plan", "finetune", "--hf-model", chat_llama, "--data-path", "none", "--stage", stage, "--json")
        return json.loads(plan.stdout)["stages"][0]["weights_mib"]

    assert weights("kto") == pytest.approx(2 * weights("simpo"), rel=0.01)
