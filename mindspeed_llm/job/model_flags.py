"""The model's flags: taken from a checkpoint or a Hugging Face config, and checked against the command line."""

import fnmatch
import json
import re
import sys
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from mindspeed_llm.checkpoint.legacy.folder import DESCRIPTION, RankFolder
from mindspeed_llm.checkpoint.record import Checkpoint, RunRecord
from mindspeed_llm.config import LATER_TRAITS
from mindspeed_llm.errors import UserError
from mindspeed_llm.hf.config import stated_vocabulary
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.job import allow_list, idle
from mindspeed_llm.job.arguments import Arguments, Source, plain
from mindspeed_llm.job.parser import default_config
from mindspeed_llm.layers.routing import reroutes
from mindspeed_llm.models.families import all_families, family_of
from mindspeed_llm.models.mappings import TensorMapping
from mindspeed_llm.peft.settings import AdapterSettings

# Our own arguments that decide what function the weights compute.
_OUR_ARCHITECTURE = allow_list.names(
    "attention_output_bias embed_layernorm embedding_multiplier_scale output_multiplier_scale output_logit_softcapping",
    "softmax_scale beta_fast beta_slow activation alibi post_norm residual_multiplier scaled_rope router_group_scorers",
    "router_normalizes",
).union(LATER_TRAITS)
# A new run may stretch a checkpoint's context.
_RETUNABLE = (
    *("rotary_base", "rotary_seq_len_interpolation_factor", "rotary_scaling_factor"),
    *("use_rope_scaling", "rope_scaling_factor"),
)
_MODEL_DEFAULTS = (
    *("max_position_embeddings", "hidden_dropout", "attention_dropout", "init_method_std", "embedding_dropout"),
    *("embedding_padding_id", "moe_router_dtype", "moe_router_bias_update_rate"),
)
_TOKENIZER = (
    "tokenizer_type tokenizer_model vocab_file merge_file special_tokens null_tokenizer_* tiktoken_* tokenizer_hf_* "
    "tokenizer_sentencepiece_*"
)


def _matching(arguments: Arguments, patterns: str) -> dict[str, Any]:
    matches = re.compile("|".join(map(fnmatch.translate, patterns.split()))).match
    return {name: plain(value) for name, value in vars(arguments.args).items() if matches(name)}


def architecture_of(arguments: Arguments) -> dict[str, Any]:
    names = allow_list.ARCHITECTURE | _OUR_ARCHITECTURE
    in_effect = allow_list.ARCHITECTURE_IF_SET.difference(idle.switches_off(arguments.args))
    names |= {name for name in in_effect if getattr(arguments.args, name) != arguments.default_of(name)}
    names |= {"mtp_input"} if arguments.args.mtp_num_layers else set()
    return {name: plain(value) for name, value in vars(arguments.args).items() if name in names}


def default_architecture() -> dict[str, object]:
    return architecture_of(Arguments(default_config()))


def defaults_of(arguments: Arguments) -> dict[str, Any]:
    return _matching(arguments, " ".join([_TOKENIZER, *_MODEL_DEFAULTS]))


def weights_of(arguments: Arguments, hf_model: HfModel | None, record: RunRecord | None) -> dict[str, TensorMapping]:
    """By the names of the model's own family, or of the usual one for a model that was built from flags."""
    args = arguments.args
    usual = "deepseek_v3" if args.multi_latent_attention else "qwen3_next" if args.delta_net else "qwen3_moe"
    family = all_families()[usual]
    if record is not None and "config.json" in record.hf_files:
        family = family_of(json.loads(record.hf_files["config.json"]))
    family = hf_model.family if hf_model else family
    return family.weights_of(vars(args) | {"vocab_size": args.vocab_size or 0})


def described_model(
    name: str | None, checkpoint: Checkpoint | None, *, config_only: bool = False, flag: str = "--hf-model"
) -> HfModel | None:
    """The one that is named, or the one whose config our converter left in the checkpoint."""
    if not name and checkpoint and (checkpoint.path / DESCRIPTION).is_dir():
        name = str(checkpoint.path / DESCRIPTION)
    return HfModel(name, config_only=config_only, flag=flag) if name else None


def adopt_model(
    arguments: Arguments, hf_model: HfModel | None, checkpoint: Checkpoint | None, rank_files: RankFolder | None = None
) -> None:
    args, record = arguments.args, checkpoint.record if checkpoint else None
    arguments.translate_model(hf_model, record.architecture if record else {})
    if arguments.given("num_query_groups"):  # Megatron would ignore it without this.
        args.group_query_attention = True
    if args.use_rotary_position_embeddings:
        args.position_embedding_type = "rope"
    if hf_model is not None:
        # What a family does not mention, it lacks. Our own flags may add that, but a retyped model must not.
        lacking = {
            name: arguments.default_of(name) for name in architecture_of(arguments) if arguments.is_implied(name)
        }
        described = _with_added_tokens(hf_model, record)
        arguments.adopt(lacking | described, Source.CONFIG_JSON, f"the config.json of {hf_model.name}")
        arguments.default(hf_model.defaults, Source.CONFIG_JSON)
    if checkpoint is not None and record is not None:
        stored = dict(record.architecture)
        retuned = [name for name in _RETUNABLE if args.finetune and arguments.given(name)]
        if hf_model is not None:
            _check_same_model(hf_model, checkpoint, stored)
        # Never import code because a file says so.
        if (spec := stored.pop("spec", None)) and not args.spec:
            raise UserError(
                f"the checkpoint in {checkpoint.folder} was built with --spec {' '.join(spec)}. Give it again."
            )
        where = f"the checkpoint in {checkpoint.folder}"
        arguments.adopt({name: stored[name] for name in stored if name not in retuned}, Source.CHECKPOINT, where)
        # An older checkpoint was trained without the settings that came later, whatever --hf-model says.
        arguments.default({"embedding_padding_id": None})
        kept = {name: record.defaults[name] for name in _MODEL_DEFAULTS if name in record.defaults}
        arguments.default(kept | checkpoint.quantile_balancing(), Source.CHECKPOINT)
        if args.position_embedding_type == "learned_absolute":  # It is the size of a table.
            arguments.adopt({"max_position_embeddings": kept["max_position_embeddings"]}, Source.CHECKPOINT, where)
    if arguments.given("hidden_dropout"):
        args.embedding_dropout = None
    idle.check_zeros(arguments)
    if hf_model or record:
        _refuse_late_changes(arguments, hf_model, record)
    if hf_model:
        _refuse_additions(arguments, hf_model, record.architecture if record else {})
    missing = [name for name in ("num_layers", "hidden_size", "num_attention_heads") if getattr(args, name) is None]
    if missing:
        flags = ", ".join(map(arguments.flag, missing))
        raise UserError(
            f"there is no model to run. Give --hf-model, or --load with one of our checkpoints, or {flags}."
        )
    for warning in rank_files.warnings(vars(args)) if rank_files and not record else ():
        arguments.tell(warning)
    _choose_tokenizer(arguments, hf_model, checkpoint)


def _refuse_late_changes(arguments: Arguments, hf_model: HfModel | None, record: RunRecord | None) -> None:
    """Flags that would get past the comparison with a model's architecture, or have no effect on it."""
    args, stored = arguments.args, record.architecture if record else {}
    positions = args.position_embedding_type
    if args.use_rotary_position_embeddings and positions != "rope":
        raise UserError(
            f"--use-rotary-position-embeddings contradicts the model, whose positions are {positions}. Leave it out."
        )
    has_rope = (positions in ("rope", "yarn") and not args.ropes) or args.multi_latent_attention
    has_yarn = args.rope_type != "rope" if args.multi_latent_attention else positions == "yarn"
    for name in set(arguments.changed()).intersection(_RETUNABLE):
        is_idle = not (has_yarn if name == "rotary_scaling_factor" else has_rope)
        if is_idle and getattr(args, name) != stored.get(name):
            cure = "Change the rope in a copy of its config.json" if args.ropes else "Leave it out"
            raise UserError(f"{arguments.flag(name)} would be ignored: this model has no such rope. {cure}.")
    balancing = "moe_router_load_balancing_type"
    if record and reroutes(record.training[balancing]):
        arguments.default({balancing: record.training[balancing]})
    elif args.num_experts and reroutes(getattr(args, balancing)) and (hf_model or (record and record.hf_files)):
        raise UserError(f"{arguments.flag(balancing)} would change how the model chooses its experts. Use a loss.")


def _refuse_additions(arguments: Arguments, hf_model: HfModel, stored: Mapping[str, object]) -> None:
    """What a config does not mention, its model lacks."""
    args, harmless = arguments.args, {*hf_model.architecture, *_RETUNABLE, "spec", *idle.switches_off(arguments.args)}
    equivalents = {
        "ffn_hidden_size": 4 * args.hidden_size,
        "kv_channels": args.hidden_size // args.num_attention_heads,
        "num_query_groups": args.num_attention_heads,
        "group_query_attention": args.num_query_groups == args.num_attention_heads,
        "num_experts": 0,
        "moe_router_topk_scaling_factor": 1.0,
        "moe_layer_freq": [1] * args.num_layers,
    }
    for name in arguments.changed():
        is_architecture = name in allow_list.ARCHITECTURE or name in allow_list.ARCHITECTURE_IF_SET
        value = plain(getattr(args, name))
        if is_architecture and name not in harmless and all(each.get(name) != value for each in (equivalents, stored)):
            raise UserError(
                f"{arguments.spelt(name)} would change the model: the config.json of {hf_model.name} has no such "
                "setting. Leave the flag out."
            )


def _with_added_tokens(hf_model: HfModel, record: RunRecord | None) -> dict[str, object]:
    """Its architecture, with the vocabulary that the checkpoint has resized from its own."""
    if record is None or "config.json" not in record.hf_files:
        return hf_model.architecture
    size, original = record.architecture["vocab_size"], stated_vocabulary(json.loads(record.hf_files["config.json"]))
    may_shrink = record.adapter and AdapterSettings.from_dict(record.adapter).has_own_rows
    is_resized = original == hf_model.architecture["vocab_size"] and (size > original or may_shrink)
    return hf_model.architecture | ({"vocab_size": size} if is_resized else {})


def _check_same_model(hf_model: HfModel, checkpoint: Checkpoint, stored: Mapping[str, Any]) -> None:
    for name, value in _with_added_tokens(hf_model, checkpoint.record).items():
        if name not in _RETUNABLE and stored.get(name, value) != value:
            raise UserError(
                f"the checkpoint in {checkpoint.folder} is of another model than --hf-model {hf_model.name}: {name} is "
                f"{stored[name]} there and {value} here. Use another folder, or leave out --hf-model."
            )


def _choose_tokenizer(arguments: Arguments, hf_model: HfModel | None, checkpoint: Checkpoint | None) -> None:
    args = arguments.args
    if arguments.given("tokenizer_model") or (args.lora_load and args.tokenizer_model):
        arguments.default({"tokenizer_type": "HuggingFaceTokenizer"})
    elif args.tokenizer_type not in (None, "HuggingFaceTokenizer"):
        pass
    elif checkpoint is not None and checkpoint.record is not None:
        stored = checkpoint.record.defaults
        arguments.default(
            {name: stored[name] for name in _matching(arguments, _TOKENIZER) if name in stored}, Source.CHECKPOINT
        )
        if args.tokenizer_type == "HuggingFaceTokenizer" and (checkpoint.path / "tokenizer").is_dir():
            args.tokenizer_model = str(checkpoint.path / "tokenizer")
    elif hf_model is not None and hf_model.has_tokenizer:
        args.tokenizer_type, args.tokenizer_model = "HuggingFaceTokenizer", str(hf_model.folder)
    elif args.vocab_size is not None and args.tokenizer_type is None:
        args.tokenizer_type = "NullTokenizer"
        arguments.default({"null_tokenizer_eod_id": hf_model and hf_model.eos_id})
    else:
        raise UserError("there is no tokenizer. Give --tokenizer-model, or --vocab-size for data that is tokenised.")


def padded_vocabulary(args: Namespace, tensor_ranks: int) -> int:
    multiple = tensor_ranks * (args.make_vocab_size_divisible_by if args.pad_vocab_size else 1)
    return args.vocab_size + -args.vocab_size % multiple


def settle_vocabulary(arguments: Arguments, tokenizer_size: int, rank_files: RankFolder | None = None) -> None:
    """The model's config decides the size; the tokenizer does only for a new model."""
    args = arguments.args
    args.vocab_size = args.unpadded_vocab_size = arguments.vocabulary_size(rank_files) or tokenizer_size
    tensor = args.tensor_model_parallel_size
    arguments.default({"padded_vocab_size": padded_vocabulary(args, tensor)})
    if args.padded_vocab_size < args.vocab_size or args.padded_vocab_size % tensor:
        raise UserError(
            f"--padded-vocab-size {args.padded_vocab_size} must hold the {args.vocab_size} entries and divide by the "
            f"{tensor} tensor-parallel rank(s). Leave it out."
        )


def dense_length(args: Namespace) -> int:
    """Up to which an indexer chooses every key."""
    return args.indexer["top_k"] if args.indexer else sys.maxsize
