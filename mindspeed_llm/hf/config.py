"""A Hugging Face config, filled in; and the one that describes an architecture of Megatron's."""

import contextlib
import json
from fnmatch import fnmatchcase
from typing import Any

import transformers

from mindspeed_llm.hf.quantized import without_quantization
from mindspeed_llm.models.families import all_families, family_of
from mindspeed_llm.models.family import Family, UnsupportedField, differences
from mindspeed_llm.models.remote_code import RemoteCodeFamily
from mindspeed_llm.models.rope import with_yarn_defaults
from mindspeed_llm.models.rules import layer_pattern
from mindspeed_llm.models.settings import Settings, expert_layers, windowed_layers

# Arguments that take effect only through another. Where that one is on, the family's tables cover them.
_DEPENDENT = (
    "mup_* yarn_* beta_* rope_type rope_scaling_factor attention_latent_norm_epsilon *max_position_embeddings "
    "kv_channels num_query_groups mtp_*"
)
_TIED = "tie_word_embeddings"


class Inexpressible(Exception):
    def __init__(self, arguments: list[str], model_type: str) -> None:
        self.arguments, self.model_type = arguments, model_type


def filled_config(stored: Settings) -> dict[str, Any]:
    """Through transformers, which fills in what old files leave out, and knows each field's other names."""
    # A copy, with the floats that JSON lacks decoded as transformers encodes them.
    fields = json.loads(
        json.dumps(stored), object_hook=lambda each: float(each["__float__"]) if "__float__" in each else each
    )
    family = family_of(stored)
    if isinstance(family, RemoteCodeFamily):
        return family.filled(fields)
    known_as = family.config_type or family.model_type
    whole = transformers.CONFIG_MAPPING[known_as].from_dict(fields | {"model_type": known_as})
    config = whole.text_config if family.text_type else whole
    if getattr(config, "rope_parameters", None):  # As the model does; only now do top-level fields override these.
        config.standardize_rope_params()
    filled = config.to_dict() | {alias: getattr(config, alias, None) for alias in config.attribute_map}
    if family.text_type is None:
        return filled
    if config.model_type != family.text_type:
        raise UnsupportedField("the text model's type", config.model_type, family.text_type)
    # Either level may say. If neither does, the defaults of some wrappers are wrong for their own releases.
    said = [each[_TIED] for each in (stored, stored.get("text_config") or {}) if each.get(_TIED) is not None]
    tokens = {"eos_token_id": stored["eos_token_id"]} if stored.get("eos_token_id") else {}
    return filled | tokens | {_TIED: said[0] if said else whole.tie_word_embeddings and filled.get(_TIED, True)}


def with_text_fields(family: Family, config: Settings, fields: Settings) -> dict[str, Any]:
    if family.text_type is None:
        return _tidied({**config, **fields})
    return {**config, "text_config": _tidied({**config.get("text_config", {}), **fields})}


def stated_vocabulary(config: Settings) -> int:
    return filled_config(without_quantization(dict(config)))["vocab_size"]


def with_vocabulary(config: Settings, size: int) -> dict[str, Any]:
    grown = with_text_fields(family_of(config), config, {"vocab_size": size})
    return grown | dict.fromkeys(grown.keys() & {"vocab_size"}, size)


def untied(family: Family, config: Settings) -> dict[str, Any]:
    return with_text_fields(family, config, {_TIED: False}) | {_TIED: False}


def without_remote_code(family: Family, config: Settings) -> dict[str, object]:
    """An export has none of the files that an `auto_map` names, and computes what transformers' own class does."""
    if isinstance(family, RemoteCodeFamily):  # There is no such class.
        return dict(config)
    result = {name: value for name, value in config.items() if name != "auto_map"}
    if isinstance(text := config.get("text_config"), dict):
        result["text_config"] = without_remote_code(family, text)
    return result | ({"model_type": family.config_type} if family.config_type else {})


def implied(architecture: Settings) -> dict[str, Any]:
    """With the values that Megatron derives from others written out, and patterns spelt as the families spell them."""
    a = with_yarn_defaults(architecture)
    if a["multi_latent_attention"]:
        a["attention_latent_norm_epsilon"] = a["attention_latent_norm_epsilon"] or a["layernorm_epsilon"]
    elif not a["group_query_attention"]:
        a |= {"group_query_attention": True, "num_query_groups": a["num_attention_heads"]}
    if a["add_bias_linear"]:
        a |= {"add_qkv_bias": True, "attention_output_bias": True}
    if a["num_experts"] and a["multi_latent_attention"]:
        a["moe_router_topk_scaling_factor"] = a["moe_router_topk_scaling_factor"] or 1.0
    if a["num_experts"]:
        a["moe_layer_freq"] = layer_pattern(expert_layers(a), for_all=1)
    if a["window_size"]:
        a["window_attn_skip_freq"] = layer_pattern(windowed_layers(a), for_all=None)
    return a


def describe(a: Settings, defaults: Settings, own: dict[str, Any] | None) -> tuple[Family, dict[str, Any]]:
    """A config that computes the same function: the model's `own` itself where that still holds.

    Args:
        defaults: The value of each argument when its flag is left out.
    """
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It would warn of each candidate's default token ids.
    try:
        return _first_that_matches([_updated(own, a)] if own else _from_scratch(a), a, defaults)
    finally:
        transformers.logging.set_verbosity(level)


def _first_that_matches(
    candidates: list[tuple[Family, dict[str, Any]]], a: Settings, defaults: Settings
) -> tuple[Family, dict[str, Any]]:
    faults = []
    for family, config in candidates:
        if not (names := _unmatched(family, config, a, defaults)):
            return family, config
        faults.append((names, family.model_type))
    names, model_type = min(faults, key=lambda fault: len(fault[0]), default=(["multi_latent_attention"], "llama"))
    raise Inexpressible(sorted(names), model_type)


def _updated(own: dict[str, Any], a: Settings) -> tuple[Family, dict[str, Any]]:
    family, filled, config = family_of(own), filled_config(own), own
    for rule in family.rules:
        if differences(rule.derive(filled), a):
            config = with_text_fields(family, config, rule.describe(a))
    return family, config


def _from_scratch(a: Settings) -> list[tuple[Family, dict[str, Any]]]:
    candidates = []
    for family in sorted(all_families().values(), key=lambda family: family.model_type != "llama"):
        is_latent = family.constants.get("multi_latent_attention", False)
        if not family.describes_new_models or is_latent != a["multi_latent_attention"]:
            continue
        # Most families cannot even state a given architecture, and transformers raises errors of many kinds.
        with contextlib.suppress(Exception):
            config = _tidied(family.config(a))
            family.architecture(filled_config(config))
            candidates.append((family, config))
    return candidates


def _tidied(config: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if value is not None or not name.startswith("rope_")}


def _unmatched(family: Family, config: Settings, a: Settings, defaults: Settings) -> list[str]:
    covered = family.architecture(filled_config(config))
    dependent = [*_DEPENDENT.split(), *([] if a["num_experts"] else ["moe_*"])]
    others = [name for name in a.keys() - covered.keys() if not any(fnmatchcase(name, each) for each in dependent)]
    return differences(covered | {name: defaults.get(name) for name in others}, a)


def with_context_length(family: Family, config: dict[str, Any], length: int) -> dict[str, Any]:
    """Unless the model's rope scaling depends on that field."""
    if "max_position_embeddings" not in family.default_fields:
        return config
    field = {"max_position_embeddings": length}
    longer = with_text_fields(family, config, field) if family.text_type else config | field
    is_same = family.architecture(filled_config(longer)) == family.architecture(filled_config(config))
    return longer if is_same else config
