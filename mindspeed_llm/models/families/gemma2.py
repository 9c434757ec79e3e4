"""Gemma 2."""

from mindspeed_llm.models.families.llama import like_llama
from mindspeed_llm.models.family import Rule
from mindspeed_llm.models.rope import ROPE
from mindspeed_llm.models.rules import ATTENTION_BIAS, HEAD_SIZE, LAYER_WINDOWS

_SCALES = Rule(
    lambda config: {
        "embedding_multiplier_scale": config["hidden_size"] ** 0.5,
        "softmax_scale": config["query_pre_attn_scalar"] ** -0.5,
    },
    lambda a: {"query_pre_attn_scalar": round(a["softmax_scale"] ** -2) if a["softmax_scale"] else a["kv_channels"]},
)

GEMMA2 = like_llama(
    "gemma2",
    "Gemma2ForCausalLM",
    fields={"attn_logit_softcapping": "attn_logit_softcapping", "final_logit_softcapping": "output_logit_softcapping"},
    constants={
        **dict.fromkeys(("swiglu", "squared_relu", "quick_geglu"), False),
        "activation": "gated_gelu_tanh",
        "post_norm": True,
        "layernorm_zero_centered_gamma": True,
    },
    rules=(HEAD_SIZE, ROPE, ATTENTION_BIAS, LAYER_WINDOWS, _SCALES),
    required={
        "hidden_act": None,  # Real configs have it, and transformers reads only the next.
        "hidden_activation": ("gelu_pytorch_tanh", "gelu_new"),
        "use_bidirectional_attention": (None, False),
    },
    layer_modules={
        "self_attn_bda.norm": "post_attention_layernorm",
        "pre_mlp_layernorm": "pre_feedforward_layernorm",
        "mlp_bda.norm": "post_feedforward_layernorm",
    },
)
