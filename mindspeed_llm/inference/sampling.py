"""From [row, vocabulary] logits to tokens.

Adding Gumbel noise and taking the largest is exact, and rounding in the logits almost never changes its outcome.
A search of the cumulative sum would feel the rounding of every earlier entry.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.inference.decoding import Decoding

KEYS = 3
_BLOCK = 256


def keys_of(seed: int, draws: Iterable[tuple[int, int]]) -> NDArray[np.int64]:
    """A draw is named by its row's number and its step, so neither the layout nor the batch plays a part."""
    digests = [hashlib.sha256(f"{seed} {number} {step}".encode()).digest()[: 4 * KEYS] for number, step in draws]
    return np.frombuffer(b"".join(digests), ">u4").reshape(-1, KEYS).astype(np.int64)


def mark_seen(seen: Tensor, rows: Sequence[int], ids: Sequence[list[int]]) -> None:
    places = np.stack([np.repeat(rows, list(map(len, ids))), np.concatenate(ids)])
    seen[*device.current().upload(torch.from_numpy(places))] = True


def penalised(scores: Tensor, seen: Tensor, penalty: float) -> Tensor:
    return torch.where(seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)


@dataclass(frozen=True)
class Sampler:
    """
    Attributes:
        is_for_training: Its scores are the tokens' log-probabilities, and it draws by blocks.
    """

    decoding: Decoding
    is_for_training: bool = False

    @property
    def without_host_settings(self) -> Self:
        """Equal for all that launch the same kernels."""
        return replace(self, decoding=replace(self.decoding, max_new_tokens=1, stop=(), seed=0))

    @property
    def penalises(self) -> bool:
        return self.decoding.repetition_penalty != 1

    def choose(self, logits: Tensor, keys: Tensor, seen: Tensor | None = None) -> Tensor:
        """[(token, score), row] in fp32, where every token's number is exact. Overflow leaves no finite score."""
        decoding = self.decoding
        logits = logits if seen is None else penalised(logits, seen, decoding.repetition_penalty)
        if not decoding.samples:
            scores, tokens = (logits.log_softmax(1) if self.is_for_training else logits).max(1)
            return torch.stack([tokens.float(), scores])
        scores = logits.amax(1)
        logits = self._filtered(logits - scores[:, None])
        if self.is_for_training:
            tokens, scores = _by_blocks(logits, keys)
        else:
            tokens = logits.add_(device.current().gumbel_noise(keys, logits.size(1))).argmax(1)
        return torch.stack([tokens.float(), scores])

    def _filtered(self, logits: Tensor) -> Tensor:
        decoding = self.decoding
        if decoding.temperature not in (None, 1):
            logits /= decoding.temperature
        if decoding.top_k is not None and decoding.top_k < logits.size(1):
            logits.masked_fill_(logits < logits.topk(decoding.top_k).values[:, -1:], -math.inf)
        if decoding.top_p is not None and decoding.top_p < 1:
            chances, order = logits.softmax(1).sort(descending=True, stable=True)
            is_late = chances.cumsum(1) - chances >= decoding.top_p
            logits.masked_fill_(torch.empty_like(is_late).scatter_(1, order, is_late), -math.inf)
        return logits


def _by_blocks(logits: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """A block of tokens by its total chance, and then one of those: as exact, for some hundred numbers of noise."""
    rows, width = logits.shape
    size = min(width, _BLOCK)
    blocks = (F.pad(logits, (0, -width % size), value=-math.inf) if width % size else logits).view(rows, -1, size)
    masses, noise = blocks.exp().sum(2), device.current().gumbel_noise(keys, size + blocks.size(1))
    block = (masses.log() + noise[:, size:]).argmax(1)
    chosen = blocks.gather(1, block[:, None, None].expand(-1, 1, size))[:, 0]
    within = (chosen + noise[:, :size]).argmax(1)
    tokens = (block * size + within).clamp_(max=width - 1)  # After an overflow it may be padding.
    return tokens, chosen.gather(1, within[:, None])[:, 0] - masses.sum(1).log()
