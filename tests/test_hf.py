"""Reading Hugging Face folders: the sharding arithmetic, and what is refused."""

import json
import os
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mindspeed_llm.errors import UserError
from mindspeed_llm.hf import loading
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.hf.sharding import row_runs
from mindspeed_llm.layers.parallel_linear import even_slices
from mindspeed_llm.layers.placement import shard_ranges
from tests.support.commands import PP2, TP2, assert_refused, evaluate


@pytest.mark.parametrize("seed", range(60))
def test_runs_rebuild_each_ranks_shard(seed):
    generator = random.Random(seed)
    groups, ranks, stride = generator.randint(1, 4), generator.randint(1, 5), generator.randint(1, 2)
    sources = [
        1000 * (index + 1) + torch.arange(groups * generator.randint(1, 9)) for index in range(generator.randint(1, 3))
    ]
    fused = torch.cat([source.view(groups, -1) for source in sources], dim=1).flatten()
    padding = -len(fused) % (ranks * stride) + ranks * stride * generator.randint(0, 9)
    padded = torch.cat([fused, fused.new_zeros(padding)])
    for rank in range(ranks):
        expected = padded.view(stride, ranks, -1)[:, rank].flatten()
        shard = torch.zeros_like(expected)
        for run in row_runs(
            [len(source) for source in sources], groups, shard_ranges(len(padded), rank, ranks, stride)
        ):
            shard[run.offset : run.offset + run.stop - run.start] = sources[run.source][run.start : run.stop]
        assert torch.equal(shard, expected)


def test_even_slices_cover_everything_once():
    for length in range(40):
        for count in range(1, 45):
            parts = [range(length)[part] for part in even_slices(length, count)]
            assert [index for part in parts for index in part] == list(range(length))
            assert all(length // count <= len(part) <= length // count + 1 and part for part in parts)


def test_each_rank_reads_only_its_own_slices(llama, corpus, tmp_path):
    def count_reads():
        real_open, log = loading.safe_open, tmp_path / os.environ["RANK"]

        class Counting:
            def __init__(self, *args):
                self.file = real_open(*args)

            def __enter__(self):
                return self

            def __exit__(self, *error):
                pass

            def get_slice(self, name):
                self.stored = self.file.get_slice(name)
                return self

            def __getitem__(self, index):
                with log.open("a") as file:
                    print(self.stored[index].numel(), file=file)
                return self.stored[index]

        loading.safe_open = Counting

    evaluate("--hf-model", llama, "--data-path", corpus, *TP2, *PP2, ranks=4, before=count_reads)
    total = sum(tensor.numel() for tensor in load_file(llama / "model.safetensors").values())
    for rank in range(4):
        assert sum(map(int, (tmp_path / str(rank)).read_text().split())) == pytest.approx(total / 4, rel=0.02)


@pytest.fixture
def folder(tied_llama, tmp_path):
    return shutil.copytree(tied_llama, tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}}, "'yarn'"),
        ({"rope_parameters": None, "rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
        ({"num_hidden_layers": 5}, "model.layers.4.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 3}, "no place for the tensor model.layers.3"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"vocab_size": 250}, r"has shape \(251, 64\), not \(250, 64\)"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused(folder, changes, says):
    edit_config(folder, **changes)
    with pytest.raises(UserError, match=says):
        assert HfModel(str(folder)).tensor_files


def test_tensors_that_transformers_ignores_are_accepted(folder):
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    edit_tensors(folder, lambda t: t.update(extra, **{"lm_head.weight": t["model.embed_tokens.weight"].clone()}))
    assert "lm_head.weight" in HfModel(str(folder)).tensor_files
    edit_tensors(folder, lambda tensors: tensors["lm_head.weight"].add_(1))
    with pytest.raises(UserError, match="differs from"):
        assert HfModel(str(folder)).tensor_files


def test_damaged_weights_are_refused(folder, corpus):
    edit_tensors(folder, lambda tensors: tensors["model.layers.3.mlp.up_proj.weight"][5].fill_(torch.nan))
    flags = ("--hf-model", folder, "--data-path", corpus)
    assert_refused("evaluate", *flags, *PP2, ranks=2, says="model.layers.3.mlp.up_proj.weight holds NaN")
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    assert_refused("evaluate", *flags, says="model.safetensors is damaged or cut short")
    path.unlink()
    assert_refused("evaluate", *flags, says="it has no model.safetensors")
