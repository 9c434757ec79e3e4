"""Llama 2 and 3, SmolLM, and other models whose model_type is "llama"."""

from typing import Any

from mindspeed_llm.models.family import Family, Settings, UnsupportedField, Weight

# Megatron's Llama 3 scaling has these built in.
_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def _rope(parameters: Settings) -> dict[str, Any]:
    kind = parameters.get("rope_type", "default")
    if kind not in ("default", "linear", "llama3"):
        raise UnsupportedField("the rope scaling's type", kind, "default, linear or llama3")
    required = {"partial_rotary_factor": 1} | (_LLAMA3_ROPE if kind == "llama3" else {})
    for field, value in required.items():
        if parameters.get(field, value) != value:
            raise UnsupportedField(f"the rope scaling's {field}", parameters[field], str(value))
    return {
        "rotary_base": parameters["rope_theta"],
        "rotary_seq_len_interpolation_factor": parameters["factor"] if kind == "linear" else None,
        "use_rope_scaling": kind == "llama3",
    } | ({"rope_scaling_factor": parameters["factor"]} if kind == "llama3" else {})


def _derive(config: Settings) -> dict[str, Any]:
    if config["hidden_act"] not in ("silu", "swish"):
        raise UnsupportedField("hidden_act", config["hidden_act"], "silu")
    if config["mlp_bias"] and not config["attention_bias"]:
        raise UnsupportedField("mlp_bias", True, "mlp_bias together with attention_bias")
    return _rope(config["rope_parameters"]) | {
        "untie_embeddings_and_output_weights": not config["tie_word_embeddings"],
        "attention_output_bias": config["attention_bias"],
    }


def _describe(a: Settings) -> dict[str, Any]:
    scaling = None
    if a["use_rope_scaling"]:
        scaling = {"rope_type": "llama3", "factor": float(a["rope_scaling_factor"])} | _LLAMA3_ROPE
    elif a["rotary_seq_len_interpolation_factor"]:
        scaling = {"rope_type": "linear", "factor": float(a["rotary_seq_len_interpolation_factor"])}
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "tie_word_embeddings": not a["untie_embeddings_and_output_weights"],
        # The older spelling, which every version of transformers reads.
        "rope_theta": float(a["rotary_base"]),
        "rope_scaling": scaling,
        "rope_parameters": None,
    }


def _linear(parameter: str, sources: list[str], rows: Any, columns: Any, bias_setting: str) -> tuple[Weight, Weight]:
    """A linear's weight and its optional bias. `rows` gives one number per source."""
    axis = 0 if parameter.endswith(("qkv", "fc1")) else 1
    parameter, grouped = f"decoder.layers.{{layer}}.{parameter}", parameter.endswith("qkv")
    weights, biases = (tuple(f"model.layers.{{layer}}.{name}.{end}" for name in sources) for end in ("weight", "bias"))
    return (
        Weight(
            f"{parameter}.weight",
            weights,
            lambda a: [(count, columns(a)) for count in rows(a)],
            grouped,
            split_axis=axis,
        ),
        Weight(
            f"{parameter}.bias", biases, lambda a: [(count,) for count in rows(a)], grouped, lambda a: a[bias_setting]
        ),
    )


def _norm(parameter: str, source: str) -> Weight:
    return Weight(f"{parameter}.weight", (f"{source}.weight",), lambda a: [(_hidden(a),)])


def _hidden(a: Settings) -> int:
    return a["hidden_size"]


def _ffn(a: Settings) -> int:
    return a["ffn_hidden_size"]


def _queries(a: Settings) -> int:
    return a["num_attention_heads"] * a["kv_channels"]


def _keys(a: Settings) -> int:
    return a["num_query_groups"] * a["kv_channels"]


def _vocabulary(a: Settings) -> list[tuple[int, ...]]:
    return [(a["vocab_size"], _hidden(a))]


LLAMA = Family(
    fields={
        "num_hidden_layers": "num_layers",
        "hidden_size": "hidden_size",
        "intermediate_size": "ffn_hidden_size",
        "num_attention_heads": "num_attention_heads",
        "num_key_value_heads": "num_query_groups",
        "head_dim": "kv_channels",
        "rms_norm_eps": "layernorm_epsilon",
        "vocab_size": "vocab_size",
        "attention_bias": "add_qkv_bias",
        "mlp_bias": "add_bias_linear",
    },
    default_fields={
        "max_position_embeddings": "max_position_embeddings",
        "attention_dropout": "attention_dropout",
        "initializer_range": "init_method_std",
    },
    constants={
        "group_query_attention": True,
        "normalization": "RMSNorm",
        "swiglu": True,
        "position_embedding_type": "rope",
        "rotary_percent": 1.0,
        "rotary_interleaved": False,
    },
    derive=_derive,
    describe=_describe,
    weights=(
        Weight("embedding.word_embeddings.weight", ("model.embed_tokens.weight",), _vocabulary),
        Weight(
            "output_layer.weight",
            ("lm_head.weight",),
            _vocabulary,
            present=lambda a: a["untie_embeddings_and_output_weights"],
        ),
        _norm("decoder.final_layernorm", "model.norm"),
        _norm("decoder.layers.{layer}.input_layernorm", "model.layers.{layer}.input_layernorm"),
        _norm("decoder.layers.{layer}.pre_mlp_layernorm", "model.layers.{layer}.post_attention_layernorm"),
        *_linear(
            "self_attention.linear_qkv",
            ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
            lambda a: [_queries(a), _keys(a), _keys(a)],
            _hidden,
            "add_qkv_bias",
        ),
        *_linear(
            "self_attention.linear_proj",
            ["self_attn.o_proj"],
            lambda a: [_hidden(a)],
            _queries,
            "attention_output_bias",
        ),
        *_linear(
            "mlp.linear_fc1", ["mlp.gate_proj", "mlp.up_proj"], lambda a: [_ffn(a)] * 2, _hidden, "add_bias_linear"
        ),
        *_linear("mlp.linear_fc2", ["mlp.down_proj"], lambda a: [_hidden(a)], _ffn, "add_bias_linear"),
    ),
    ignored_tensors=("rotary_emb.inv_freq",),
)
