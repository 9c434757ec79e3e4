"""PEFT's names for what is trained outside the layers' linears: the embedding, the head, and whole modules."""

import collections
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mindspeed_llm.models.architecture import EMBEDDING, HEAD
from mindspeed_llm.models.mappings import TensorMapping
from mindspeed_llm.peft.settings import EMBED_TOKENS, LM_HEAD, TABLES, AdapterSettings, key_in_table, key_of_whole

PREFIX = "base_model.model."
ROWS = "token_adapter.trainable_tokens_delta"  # Despite the name, the rows themselves.


class OtherTensor(NamedTuple):
    """PEFT's `name`, our `key`, and our shape without padding."""

    name: str
    key: str
    shape: tuple[int, ...]
    is_transposed: bool = False


def table_module(weights: Mapping[str, TensorMapping], table: str) -> str:
    return LM_HEAD if table == LM_HEAD else _name_of(weights[EMBEDDING]).removesuffix(".weight")


def whole_modules(weights: Mapping[str, TensorMapping]) -> dict[str, list[str]]:
    """By transformers' names, the modules that can be trained in full, with our names of their parameters."""
    members = collections.defaultdict(list)
    for weight in weights.values():
        for source in weight.sources:
            members[_name_of(weight, source).rpartition(".")[0]].append(weight)
    parents = {name.rsplit(".", depth)[0] for name in members for depth in range(1, name.count(".") + 1)}
    modules = {
        name: [each.parameter.name for each in own]
        for name, own in members.items()
        if name not in parents and all(map(_is_plain, own))
    }
    return {name: own for name, own in modules.items() if own != [HEAD]} | {LM_HEAD: [HEAD]}


def _is_plain(weight: TensorMapping) -> bool:
    """It is stored as it is held, and the loss has a gradient for it."""
    own = weight.parameter
    is_special = own.projections or own.is_buffer or own.is_frozen or own.expert is not None or "indexer" in own.name
    return not is_special and weight.place is None and weight.source_shapes() == [own.shape()] and len(own.parts) == 1


def _name_of(weight: TensorMapping, source: str | None = None) -> str:
    source = source or weight.sources[0]
    return weight.module_of(source) + ".weight" * source.endswith(".weight")


def other_tensors(weights: Mapping[str, TensorMapping], settings: AdapterSettings) -> Iterator[OtherTensor]:
    tokens, width = shape = weights[EMBEDDING].parameter.shape()
    for table in TABLES:
        module, rank = PREFIX + table_module(weights, table), settings.size_at(table).rank
        down, up = (key_in_table(table, letter) for letter in "AB")
        if table == EMBED_TOKENS and table in settings.targets:
            yield OtherTensor(f"{module}.lora_embedding_A", down, (tokens, rank), is_transposed=True)
            yield OtherTensor(f"{module}.lora_embedding_B", up, (width, rank))
        elif table in settings.targets:
            yield OtherTensor(f"{module}.lora_A.weight", down, (rank, width))
            yield OtherTensor(f"{module}.lora_B.weight", up, (tokens, rank))
        elif rows := settings.rows.get(table):
            yield OtherTensor(f"{module}.{ROWS}", key_in_table(table, "rows"), (len(rows), width))
    for name in (name for name in settings.whole if name != HEAD):
        yield OtherTensor(PREFIX + _name_of(weights[name]), key_of_whole(name), weights[name].parameter.shape())
    if settings.is_whole(LM_HEAD):  # PEFT's files hold a tied one twice.
        yield OtherTensor(f"{PREFIX}{LM_HEAD}.weight", key_of_whole(EMBEDDING if settings.ties_head else HEAD), shape)


def other_fields(weights: Mapping[str, TensorMapping], settings: AdapterSettings) -> dict[str, object]:
    saved = {*settings.whole, *([HEAD] if settings.is_whole(LM_HEAD) else [])}
    return {
        "modules_to_save": [name for name, own in whole_modules(weights).items() if own[0] in saved],
        "trainable_token_indices": {table_module(weights, table): rows for table, rows in settings.rows.items()},
        "ensure_weight_tying": settings.ties_head and settings.is_whole(EMBED_TOKENS),
    }
