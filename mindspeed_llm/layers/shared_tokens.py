"""Tokens that open several packed sequences, and are stored once."""

from typing import NamedTuple

from torch import Tensor


class SharedTokens(NamedTuple):
    """Only the attention kernel sees whole sequences, so it needs no mask. All other layers see each token once.

    Attributes:
        sources: For each token of the whole sequences, its place among the stored ones.
        firsts: For each stored token, its first place in the whole sequences.
    """

    sources: Tensor
    firsts: Tensor

    def repeated(self, stored: Tensor) -> Tensor:
        return stored.index_select(0, self.sources)

    def once(self, whole: Tensor) -> Tensor:
        return whole.index_select(0, self.firsts)
