"""What the blocks declare, against the model that is built and the record that is stored."""

import json
import os

import pytest

from mindspeed_llm.compat.dialect import config_of
from mindspeed_llm.errors import UserError
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.entries import gather
from mindspeed_llm.job.model_flags import architecture_of, defaults_of
from mindspeed_llm.job.parser import default_config
from mindspeed_llm.job.resume import training_of
from mindspeed_llm.models import blocks
from mindspeed_llm.models.architecture import EMBEDDING, HEAD, Architecture
from mindspeed_llm.models.blocks.base import Feature, Split
from mindspeed_llm.models.blocks.mlp import DenseMLP
from mindspeed_llm.models.blocks.parameter import Parameter
from mindspeed_llm.models.gpt import stage_of
from mindspeed_llm.models.shards import shards_of, stored_tensors
from mindspeed_llm.models.stages import balanced_split, costs
from mindspeed_llm.sizing.parameter_count import ParameterCount
from tests.support import families
from tests.support.commands import (
    CP2,
    EXPERTS,
    MLA,
    ROPE,
    SCRATCH_MODEL,
    SP,
    TP2,
    ULYSSES,
    assert_refused,
    at_step,
    pretrain,
)

SMALL = {"num_layers": 4, "hidden_size": 32, "num_attention_heads": 4, "vocab_size": 100, "swiglu": True}
MOE = {"num_experts": 6, "moe_router_topk": 2, "moe_ffn_hidden_size": 10}
RUN = (*SCRATCH_MODEL, "--vocab-size", 100, "--mock-data", "--seq-length", 16, "--train-iters", 1)
_SHARED = ("--moe-shared-expert-intermediate-size", 24, "--moe-shared-expert-gate")
_ROUTER_BIAS = ("--moe-router-enable-expert-bias", "--moe-router-score-function", "sigmoid")
MODELS = {
    "attention and dense, with biases": ("--embed-layernorm", "--qk-layernorm"),
    "GQA and MoE": (*ROPE, "--num-query-groups", 2, "--add-qkv-bias", *EXPERTS, "--moe-layer-freq", 2, *_SHARED, *SP),
    "MLA and MoE": (*ROPE, *MLA, "--qk-layernorm", *EXPERTS, *_ROUTER_BIAS, *SP),
}


BY_NAME = ("qwen3_5_moe", "olmo3", "gpt_oss", "gemma4_text", "gemma4", "glm_moe_dsa")


@pytest.mark.parametrize("name", [*MODELS, *BY_NAME])
def test_declared_parameters_are_the_built_ones(family_model, corpus, tmp_path, name):
    """On two tensor-parallel ranks, so that each one's split is checked too."""

    def compare(context):
        (stage,) = map(stage_of, context.model)
        built = {
            shard.name: [list(shard.placement.shape), shard.placement.axis is not None]
            for key, tensor in stored_tensors(stage).items()
            for shard in shards_of(stage, key, tensor)
        }
        for key in built.keys() & {EMBEDDING, HEAD}:
            built[key][0][0] = stage.config.unpadded_vocab_size
        declared = {each.name: [each.shape(), each.is_split] for each in stage.config.architecture.parameters()}
        (tmp_path / os.environ["RANK"]).write_text(json.dumps([declared, built]))

    named = name in BY_NAME and (*families.flags(family_model(name)), "--data-path", corpus, "--seq-length", 16)
    pretrain(*(named or (*RUN, *MODELS[name])), "--train-iters", 1, *TP2, ranks=2, before=at_step(1, compare))
    declared, built = json.loads((tmp_path / "0").read_text())
    assert declared == built


def test_those_models_have_every_kind_of_block(family_model):
    settings = [
        vars(config_of("pretrain", gather(list(map(str, (*RUN, *flags))))).namespace()) for flags in MODELS.values()
    ]
    settings += [HfModel(str(family_model(name))).architecture for name in BY_NAME]
    kinds = {type(block) for each in settings for block in Architecture.of(each).distinct_blocks}
    assert kinds == {*blocks.MIXERS, *blocks.MLPS}


@pytest.mark.parametrize("name", [*families.CONFIGS, *families.VARIED])
def test_a_checkpoint_records_every_setting_that_a_block_reads(family_model, name):
    """This also catches a misspelt key, which would read as off."""
    architecture, arguments = (
        Architecture.of(HfModel(str(family_model(name))).architecture),
        Arguments(default_config()),
    )
    vars(arguments.args).update(mtp_num_layers=1, indexer={"top_k": 1})  # Some are recorded only with these.
    arguments.args.stage = "pretrain"
    recorded = architecture_of(arguments) | defaults_of(arguments)
    assert architecture.settings.keys() <= {*recorded, *training_of(arguments).keys() & {"indexer_loss_coeff"}}
    assert Architecture.of(json.loads(json.dumps(architecture.settings))) == architecture


def test_each_layer_has_its_own_record():
    patterns = {"moe_layer_freq": [0, 1, 1, 1], "window_size": [7, 0], "window_attn_skip_freq": 2}
    architecture = Architecture.of(SMALL | MOE | patterns)
    described = [(layer.mixer.core.window, layer.mlp.name) for layer in architecture.layers]
    assert described == [((7, 0), "dense MLP"), (None, "MoE"), ((7, 0), "MoE"), (None, "MoE")]
    assert len(architecture.distinct_layers) == 3
    assert [each.size for each in architecture.split_sizes(Split.EP)] == [6]
    with pytest.raises(UserError, match="--moe-layer-freq must have an entry for each of the 4 layers"):
        Architecture.of(SMALL | MOE | {"moe_layer_freq": [0, 1]})


@pytest.mark.parametrize(
    ("changes", "feature", "obstacle"),
    [
        ({"attention_output_gate": True}, Feature.LORA, "--attention-output-gate"),
        (MOE | {"glu_linear_offset": 1.0}, Feature.LORA, "--num-experts 6"),
        ({"softmax_type": "off-by-one"}, Feature.GENERATION, "--softmax-type"),
        ({"window_size": [3, 3]}, Feature.CP, "--window-size"),
    ],
)
def test_a_setting_can_stand_in_a_features_way(changes, feature, obstacle):
    assert Architecture.of(SMALL).obstacle(feature) is None
    assert Architecture.of(SMALL | changes).obstacle(feature) == obstacle


@pytest.mark.parametrize(
    ("feature", "flags"), [(Feature.TP, TP2), (Feature.CP, CP2), (Feature.PACKING, ("--reset-attention-mask",))]
)
def test_a_feature_that_a_block_does_not_list_is_refused(monkeypatch, feature, flags):
    monkeypatch.setattr(DenseMLP, "supports", DenseMLP.supports - {feature})
    says = f"{feature.value} does not work with dense MLP layers"
    assert_refused("plan", "pretrain", "--world-size", 2, *RUN, *flags, says=says)


def test_a_block_that_cannot_generate_is_refused_before_it_is_built(monkeypatch, llama):
    monkeypatch.setattr(DenseMLP, "supports", DenseMLP.supports - {Feature.GENERATION})
    assert_refused("plan", "generate", "--hf-model", llama, says="generating text does not work with dense MLP layers")


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (("--ffn-hidden-size", 45), "does not divide the 45 feed-forward units"),
        ((*EXPERTS, "--moe-ffn-hidden-size", 9), "does not divide the 9 units of an expert"),
        ((*EXPERTS, "--moe-shared-expert-intermediate-size", 9), "does not divide the 9 units of the shared experts"),
        (("--num-attention-heads", 2, *ULYSSES), "cannot share a rank's 1 attention heads among 2 ranks"),
    ],
)
def test_a_layout_must_divide_the_sizes_that_the_blocks_name(flags, says):
    assert_refused("plan", "pretrain", "--world-size", 4, *RUN, *ROPE, *TP2, *flags, says=says)


def test_a_size_that_no_layer_has_need_not_divide():
    pretrain(*RUN, *ROPE, *EXPERTS, "--ffn-hidden-size", 45, "--moe-ffn-hidden-size", 8, *TP2, ranks=2)


def test_the_planner_and_the_balancer_count_a_kind_that_they_have_never_seen(monkeypatch):
    class Costly(DenseMLP):
        @classmethod
        def of(cls, settings, layer):
            return super().of(settings, layer) if layer == 0 else None

        def parameters(self):
            return iter([*super().parameters(), Parameter("mlp.table", (1000,), self.hidden_size)])

        def flops(self, length, sequences):
            return 1e12

    settings = SMALL | {"ffn_hidden_size": 48}
    before = ParameterCount(Architecture.of(settings), None).total
    monkeypatch.setattr(blocks, "MLPS", (Costly, *blocks.MLPS))
    assert ParameterCount(Architecture.of(settings), None).total == before + 1000 * 32
    assert balanced_split(*costs(settings, 16, 1, updates_weights=True), 2) == [1, 3]
