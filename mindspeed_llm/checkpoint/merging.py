"""Merging what adapters trained into one whole weight of the base."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from mindspeed_llm.hf import adapters
from mindspeed_llm.models.architecture import EMBEDDING, HEAD
from mindspeed_llm.models.mappings import TensorMapping
from mindspeed_llm.peft.settings import EMBED_TOKENS, LM_HEAD, AdapterSettings, key_in_table, key_of_whole, place_of

type Factors = Callable[[str], Tensor | None]  # None for a linear without an adapter.

_TABLES = {EMBEDDING: EMBED_TOKENS, HEAD: LM_HEAD}


def merged(weight: TensorMapping, parts: list[Tensor], settings: AdapterSettings, factors: Factors) -> list[Tensor]:
    """Each of the weight's parts, in fp32; or the same object, where nothing changes it."""
    parameter = weight.parameter

    def read(key: str) -> Tensor:
        return cast(Tensor, factors(key)).float()

    if parameter.name in settings.whole:
        return [read(key_of_whole(parameter.name))[: len(parts[0])]]
    if table := _TABLES.get(parameter.name):
        return [_merged_table(table, parts[0], settings, read)]
    result = list(parts)
    for index, projection in enumerate(parameter.projections):
        names = adapters.factor_names(weight, projection, settings)
        down, up = map(factors, names) if projection in settings.targets else (None, None)
        if down is not None and up is not None:
            scale = settings.size_at(place_of(parameter.name, projection)).scale
            result[index] = own = torch.addmm(parts[index].float(), up.float(), down.float(), alpha=scale)
            if settings.dora:
                own.mul_((read(adapters.magnitude_name(names[1])) / own.norm(dim=1)).nan_to_num_(0, 0, 0)[:, None])
    return result


def _merged_table(table: str, base: Tensor, settings: AdapterSettings, read: Callable[[str], Tensor]) -> Tensor:
    if rows := settings.rows.get(table):
        return base.index_copy(0, torch.tensor(rows), read(key_in_table(table, "rows")))
    if table not in settings.targets:
        return base
    down, up = (read(key_in_table(table, letter)) for letter in "AB")
    by_token, other = (down, up.t()) if table == EMBED_TOKENS else (up, down)
    return torch.addmm(base, by_token[: len(base)], other, alpha=settings.size_at(table).scale)
