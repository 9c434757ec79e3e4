"""Gumbel noise from a hash of each row's three 32-bit keys and the column, which is the same on every device."""

import numpy as np
import torch
from torch import Tensor

MULTIPLIER = 0x45D9F3B
BELOW_ONE = 1 - 2**-24
_LOW_BITS = 2**32 - 1
_IN_THE_CACHE = 2**16


def gumbel(keys: Tensor, width: int) -> Tensor:
    bits = torch.arange(width, device=keys.device)
    for key in keys.split(1, 1):
        bits = bits ^ key
        bits = ((bits ^ (bits >> 16)) * MULTIPLIER) & _LOW_BITS
    return _from_bits((bits ^ (bits >> 16)).float())


def gumbel_on_the_host(keys: Tensor, width: int) -> Tensor:
    """In NumPy's unsigned integers, which torch has no arithmetic for, a few rows at a time."""
    noise, rows = torch.empty(len(keys), width), max(1, _IN_THE_CACHE // width)
    for own, part in zip(keys.split(rows), noise.split(rows), strict=True):
        bits = np.tile(np.arange(width, dtype=np.uint32), (len(own), 1))
        for key in own.numpy().astype(np.uint32).T:
            bits ^= key[:, None]
            bits ^= bits >> 16
            bits *= MULTIPLIER
        part.numpy()[:] = bits ^ (bits >> 16)
        _from_bits(part)
    return noise


def _from_bits(bits: Tensor) -> Tensor:
    """In place, through a uniform number that is strictly between 0 and 1."""
    return bits.add_(0.5).mul_(-(2**-32)).clamp_(min=-BELOW_ONE).log1p_().neg_().log_().neg_()
