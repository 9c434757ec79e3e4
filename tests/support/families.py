"""A tiny random model of each family, with settings that bite, and transformers' results for it."""

import functools
import json
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from tests.support import tiny, tuning

_COMMON = {"vocab_size": tiny.VOCABULARY, "initializer_range": 0.1, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
_LLAMA = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-3,
    "pad_token_id": tiny.EOS,
}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.7, "logits_scaling": 3.0}
_DEEPSEEK = _LLAMA | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 6,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "n_routed_experts": 16,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 300.0, **parameters}}


_YARN = {"factor": 8.0, "original_max_position_embeddings": 16}
_LLAMA3 = rope("llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=2.0, original_max_position_embeddings=16)
# The part of a name before any dash is the model_type.
CONFIGS = {
    "llama": _LLAMA | _LLAMA3,
    "llama-dynamic": _LLAMA
    | rope("dynamic", factor=3.0)
    | {"max_position_embeddings": 12, "mlp_bias": True, "attention_bias": True},
    "mistral": _LLAMA | rope("linear", factor=2.0) | {"sliding_window": 7, "head_dim": 16},
    "qwen2": _LLAMA | rope("yarn", **_YARN) | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": _LLAMA
    | rope("yarn", **_YARN, attention_factor=1.4, beta_fast=2.0, beta_slow=0.5, truncate=False)
    | {"head_dim": 16, "tie_word_embeddings": True},
    "bloom": {"hidden_size": 48, "n_layer": 3, "n_head": 6, "layer_norm_epsilon": 1e-3},
    "granite": _LLAMA | _GRANITE | {"attention_bias": True},
    "granitemoehybrid": _LLAMA
    | _GRANITE
    | {
        "layer_types": ["attention"] * 3,
        "num_local_experts": 0,
        "shared_intermediate_size": 72,
        "position_embedding_type": "rope",
        "mamba_n_heads": 8,
        "tie_word_embeddings": True,
    },
    "gemma2": _LLAMA
    | {
        "head_dim": 16,
        "query_pre_attn_scalar": 5,
        "sliding_window": 7,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 2.0,
    },
    "gpt2": {"n_embd": 48, "n_layer": 3, "n_head": 6, "n_positions": 128, "n_inner": 80}
    | dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0),
    "mixtral": _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 11},
    "qwen3_moe": _LLAMA
    | {
        "head_dim": 16,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 24,
        "mlp_only_layers": [1],
        "norm_topk_prob": False,
    },
    "deepseek_v2": _DEEPSEEK
    | rope("yarn", **_YARN, mscale=0.707, mscale_all_dim=0.707)
    | {"q_lora_rank": None, "num_experts_per_tok": 4, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK
    | rope("yarn", **_YARN, mscale=1.3, mscale_all_dim=0.8, beta_fast=2.0)
    | {"q_lora_rank": 28, "num_experts_per_tok": 3},
}
WITH_EXPERTS = ("mixtral", "qwen3_moe", "deepseek_v2", "deepseek_v3")


def save_model(folder, name, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(name.partition("-")[0], **json.loads(json.dumps(_COMMON | CONFIGS[name] | changes)))
    model = AutoModelForCausalLM.from_config(config)
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:  # Norms, biases and routers' biases start as ones and zeros, which would hide a mix-up.
            tensor += 0.1 * torch.randn_like(tensor)
        elif not tensor.any():
            tensor.normal_(std=0.1)
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder / "words")
    (folder / "words" / "chat_template.jinja").write_text(tuning.TEMPLATE)
    return folder


def flags(folder):
    """The tokenizer lies apart, since beside some families' configs transformers would read it as their own kind."""
    return "--hf-model", folder, "--tokenizer-model", folder / "words"


def load(folder, **changes):
    config = PreTrainedConfig.get_config_dict(folder)[0] | changes
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, config=AutoConfig.for_model(**config), output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model.eval()


def tensors(folder):
    return load_file(Path(folder) / "model.safetensors")


def logits(model, ids):
    """For all but the last token. Dynamic rope would otherwise remember the longest sequence that it has met."""
    model(ids[:, :1], use_cache=False)
    return model(ids, use_cache=False).logits[:, :-1]


def text_loss(model, batch):
    tokens, labels, *_ = batch
    return F.cross_entropy(logits(model, torch.cat([tokens, labels[:, -1:]], 1)).flatten(0, 1), labels.flatten())


def answer_loss(model, records):
    # A sample ends with its last trained token, and dynamic rope goes by the length.
    pairs = [[each[:, :-1] for each in tuning.ids_and_labels(record["messages"])] for record in records]
    scores = torch.cat([logits(model, ids)[0] for ids, _ in pairs])
    return F.cross_entropy(scores, torch.cat([labels[0, 1:] for _, labels in pairs]))


def loss_and_gradients(folder, loss_of):
    """The gradients are named and laid out as the files' tensors are."""
    model = load(folder)
    loss = loss_of(model)
    loss.backward()
    grads = {name: parameter.grad for name, parameter in model.named_parameters(remove_duplicate=False)}
    for name, tensor in model.state_dict().items():
        tensor.copy_(0 if grads.get(name) is None else grads[name])
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        return loss.item(), {name: tensor.clone() for name, tensor in tensors(scratch).items()}


def assert_close_by_norm(actual, expected):
    assert actual.keys() == expected.keys()
    whole = functools.reduce(torch.hypot, (tensor.norm() for tensor in expected.values()))
    for name, tensor in expected.items():
        # The second term is for gradients that are zero but for rounding, such as a key's bias.
        assert (actual[name] - tensor).norm() <= 1e-5 * tensor.norm() + 1e-7 * whole, name


RANK, SCALE = 3, 5 / 3


def save_adapter(model_folder, folder, merged):
    """Non-zero factors for every linear of the layers, in PEFT's format; and the model with them merged by hand."""
    torch.manual_seed(1)
    weights, factors = tensors(model_folder), {}
    for name, weight in weights.items():
        if weight.dim() == 2 and (".layers." in name or ".h." in name) and not name.endswith(".gate.weight"):
            matrix = as_matrix(name, weight)
            down, up = 0.1 * torch.randn(RANK, matrix.size(1)), 0.1 * torch.randn(len(matrix), RANK)
            factors |= dict(zip(factor_names(name), (down, up), strict=True))
            weights[name] = weight + as_matrix(name, SCALE * up @ down)
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": 5}))
    merged.mkdir()
    save_file({name: tensor.contiguous() for name, tensor in weights.items()}, merged / "model.safetensors")
    (merged / "config.json").write_text((model_folder / "config.json").read_text())
    return factors


def as_matrix(name, weight):
    return weight.t() if ".c_" in name else weight  # GPT-2's are stored transposed.


def factor_names(name):
    return [f"base_model.model.{name.removesuffix('weight')}lora_{letter}.weight" for letter in "AB"]
