"""What an attention kernel is asked to compute."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class AttentionRule:
    """Which keys a query sees. The last query lines up with the last key.

    Attributes:
        window: With `causal`, how many earlier keys it sees beside its own.
        visible: A mask that must hold as well, True where seen.
        softcap: Each scaled score becomes `softcap * tanh(score / softcap)`.
        slopes: ALiBi: for each head, how much a score falls with each token between the key and the query.
    """

    scale: float
    causal: bool = True
    window: int | None = None
    visible: Tensor | None = None
    dropout: float = 0.0
    softcap: float | None = None
    slopes: Tensor | None = None

    @property
    def changes_scores(self) -> bool:
        return self.softcap is not None or self.slopes is not None

    def is_windowed(self, keys: int) -> bool:
        return self.window is not None and self.window < keys - 1

    def needs_mask(self, queries: int, keys: int) -> bool:
        """Torch's kernels have no window, and line the first query up with the first key."""
        return self.visible is not None or self.is_windowed(keys) or (self.causal and queries not in (1, keys))

    def mask(self, queries: int, keys: int, where: torch.device) -> Tensor:
        if self.visible is not None and not self.causal:
            return self.visible
        seen = torch.ones(queries, keys, dtype=torch.bool, device=where)
        if self.causal:
            seen.tril_(keys - queries)
        if self.window is not None:
            seen.triu_(keys - queries - self.window)
        return seen if self.visible is None else seen & self.visible

    def without_dropout(self) -> Self:
        return replace(self, dropout=0.0)
