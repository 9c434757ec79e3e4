"""What adapters there are, and on which projections."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

# The embedding and the LM head, which have a row for each token. These are their names among the targets too.
EMBED_TOKENS, LM_HEAD = TABLES = ("embed_tokens", "lm_head")
TABLE_MODULES = {EMBED_TOKENS: "embedding.word_embeddings", LM_HEAD: "output_layer"}
ONE_EXPERT = re.compile(r"local_experts\.[^.]+\.")  # Grouped experts are one module, without this in its name.


class Size(NamedTuple):
    rank: int
    scale: float


@dataclass(frozen=True)
class Quantization:
    """All that the codes of a 4-bit base depend on, beside the weights.

    Attributes:
        tensor_ranks: Each of that many shards of a weight was quantised by itself.
        dtype: The type that the weights had then, and that they are dequantised to.
        expert_tensor_ranks: In place of `tensor_ranks`, for experts.
    """

    tensor_ranks: int
    double: bool
    dtype: str
    expert_tensor_ranks: int = 1

    def for_experts(self) -> Self:
        return replace(self, tensor_ranks=self.expert_tensor_ranks)


@dataclass(frozen=True, kw_only=True)
class AdapterSettings:
    """
    Attributes:
        targets: Projections and tables, sorted.
        fused: Megatron's linears whose projections share one A.
        ranks: Where they differ from `rank`, by `place_of`. So are `alphas`.
        rows: By table, the tokens whose rows are trained, ascending.
        whole: The parameters that are trained in full.
        ties_head: The head is tied, and takes the embedding's trained rows or weight.
    """

    rank: int
    alpha: float
    dropout: float
    targets: list[str]
    fused: list[str] = field(default_factory=list)
    quantization: Quantization | None = None
    dora: bool = False
    rslora: bool = False
    ranks: dict[str, int] = field(default_factory=dict)
    alphas: dict[str, float] = field(default_factory=dict)
    rows: dict[str, list[int]] = field(default_factory=dict)
    whole: list[str] = field(default_factory=list)
    ties_head: bool = False

    @property
    def scale(self) -> float:
        return self.size_at("").scale

    def size_at(self, place: str) -> Size:
        rank = self.ranks.get(place, self.rank)
        return Size(rank, self.alphas.get(place, self.alpha) / (rank**0.5 if self.rslora else rank))

    def owner_of(self, table: str) -> str:
        """The table under which its trained rows or weight are listed."""
        return EMBED_TOKENS if self.ties_head else table

    def rows_of(self, table: str) -> list[int]:
        return self.rows.get(self.owner_of(table), [])

    def is_whole(self, table: str) -> bool:
        return f"{TABLE_MODULES[self.owner_of(table)]}.weight" in self.whole

    def changes(self, table: str) -> bool:
        return table in self.targets or bool(self.rows_of(table)) or self.is_whole(table)

    @property
    def has_own_rows(self) -> bool:
        """Whether it trains rows of both tables. Only then may its vocabulary differ from the base's."""
        return all(self.is_whole(table) or self.rows_of(table) for table in TABLES)

    @property
    def parts_tables(self) -> bool:
        """Whether a head that was tied now differs from the embedding."""
        return not self.ties_head and any(map(self.changes, TABLES))

    def variations(self) -> list[str]:
        """On plain LoRA, in words."""
        counts = {
            "projection(s) with their own rank or alpha": len(self.ranks | self.alphas),
            "token(s) with trained rows": len({token for rows in self.rows.values() for token in rows}),
            "tensor(s) trained in full": len(self.whole),
        }
        return ["DoRA"] * self.dora + ["rsLoRA"] * self.rslora + [f"{n} {what}" for what, n in counts.items() if n]

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        quantization = stored["quantization"] and Quantization(**stored["quantization"])
        return replace(cls(**stored), quantization=quantization)


def place_of(linear: str, projection: str) -> str:
    """`linear` is its name in the whole model, or its weight's. A layer's experts have one place."""
    return f"{ONE_EXPERT.sub('', linear).removesuffix('.weight')}.{projection}"


def key_of_whole(name: str) -> str:
    """What a checkpoint calls a parameter that is trained in full beside adapters."""
    module, _, own = name.rpartition(".")
    return f"{module}.adapter.{own}"


def key_in_table(table: str, part: str) -> str:
    """`part` is `rows`, or the letter of one of LoRA's matrices."""
    return f"{TABLE_MODULES[table]}.adapter.{part if part == 'rows' else f'{table}_{part}'}"
