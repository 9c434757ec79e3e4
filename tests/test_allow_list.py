"""Each of Megatron's arguments has a class, and each number a range. These fail when a release adds an argument."""

import argparse
import collections
import math
from dataclasses import asdict

import pytest
from megatron.training import arguments as megatron_arguments

from mindspeed_llm.config import Traits
from mindspeed_llm.job import allow_list
from mindspeed_llm.job.features import FEATURES
from mindspeed_llm.job.ranges import RANGES

NUMERIC_TYPES = {"int", "float", "tuple_type", "compress_ratios_type", "step_or_best"}
NUMERIC_TYPES |= {"moe_freq_type", "no_rope_freq_type", "la_freq_type"}
MOE = "--num-experts 4"
MLA = "--multi-latent-attention"


@pytest.fixture(scope="module")
def parser():
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    megatron_arguments.add_megatron_arguments(parser)
    parser.set_defaults(**asdict(Traits()))
    return parser


@pytest.fixture(scope="module")
def dests(parser):
    return {action.dest for action in parser._actions}


def repeated(groups):
    counts = collections.Counter(name for group in groups for name in group)
    return [name for name, count in counts.items() if count > 1]


def idle_settings(args):
    return {name for feature in FEATURES if not feature.is_on(args) for name in feature.settings}


def test_each_argument_is_in_exactly_one_class(dests):
    classes = [allow_list.ARCHITECTURE, allow_list.ARCHITECTURE_IF_SET, allow_list.TRAINING, allow_list.HARMLESS]
    classes += allow_list.REFUSED.values()
    assert repeated(classes) == []
    assert set().union(*classes) == dests


def test_the_other_lists_name_only_megatrons_arguments(dests):
    lists = [allow_list.NEEDS_TRANSFORMER_ENGINE, allow_list.NEEDS_CUDA, *(each.settings for each in FEATURES)]
    assert set().union(*lists) - dests == set()


def test_a_setting_has_one_feature_at_most():
    assert repeated(feature.settings for feature in FEATURES) == []


def test_a_switch_names_only_flags_that_exist(parser):
    flags = {word.rstrip(",") for each in FEATURES for word in each.switch.split() if word.startswith("--")}
    assert flags - parser._option_string_actions.keys() == set()


def test_each_feature_can_be_asked_about_the_defaults(parser):
    idle = idle_settings(parser.parse_args([]))
    assert {"q_lora_rank", "moe_router_topk", "num_classes"} <= idle
    assert not idle & {"adam_beta1", "attention_output_gate", "kv_channels"}


@pytest.mark.parametrize(
    ("name", "without", "with_effect"),
    [
        ("q_lora_rank", "", MLA),
        ("no_rope_freq", MLA, "--position-embedding-type rope"),
        ("mscale", f"{MLA} --rope-type rope", MLA),
        ("mscale_all_dim", "--position-embedding-type rope", f"{MLA} --rope-type rope"),
        ("yarn_beta_fast", MLA, "--position-embedding-type yarn"),
        ("moe_mlp_glu_interleave_size", "--swiglu", f"{MOE} --swiglu"),
        ("moe_router_pre_softmax", f"{MOE} --moe-router-score-function sigmoid", MOE),
        ("moe_router_qb_num_bins", MOE, f"{MOE} --moe-router-load-balancing-type quantile_balancing"),
        ("adam_beta1", "--optimizer sgd", "--optimizer muon"),
        ("recompute_modules", "", "--recompute-activations"),
        ("initial_loss_scale", "--bf16", "--fp16"),
    ],
)
def test_a_setting_is_idle_only_while_its_feature_is_off(parser, name, without, with_effect):
    assert name in idle_settings(parser.parse_args(without.split()))
    assert name not in idle_settings(parser.parse_args(with_effect.split()))


def test_each_number_has_a_range(parser):
    numeric = {each.dest for each in parser._actions if getattr(each.type, "__name__", None) in NUMERIC_TYPES}
    assert RANGES.keys() == numeric


def test_each_default_and_each_choice_is_in_its_range(parser):
    for action in parser._actions:
        if action.dest in RANGES:
            defaults = action.default if isinstance(action.default, list | tuple) else [action.default]
            values = [each for each in (*defaults, *(action.choices or ())) if each is not None]
            assert all(map(RANGES[action.dest].allows, values)), action.dest


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 10**400], ids=["nan", "inf", "-inf", "huge"])
def test_no_range_holds_what_a_float_cannot(value):
    assert [name for name, limits in RANGES.items() if limits.allows(value)] == ["clip_grad"] * (
        value > 0
    )  # No clipping.


@pytest.mark.parametrize(
    ("name", "inside", "outside"),
    [
        ("hidden_dropout", 0, 1),
        ("attention_dropout", 0.99, -0.5),
        ("adam_beta2", 0, 1),
        ("clip_grad", 0, -1),
        ("moe_aux_loss_coeff", 0, -0.01),
        ("rotary_base", 1, 0),
        ("micro_batch_size", 1, 0),
        ("num_layers", 1, 10**9),
        ("eval_iters", 0, -1),
        ("eval_interval", 0, -1),
        ("mtp_num_layers", 0, -1),
        ("profile_ranks", -1, -2),
        ("moe_layer_freq", -1, -2),
    ],
)
def test_where_a_range_ends(name, inside, outside):
    assert RANGES[name].allows(inside)
    assert not RANGES[name].allows(outside)
