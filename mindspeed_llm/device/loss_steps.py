"""The fused loss's steps between its products, in plain PyTorch."""

import torch
from torch import Tensor


def exponentiate(
    products: Tensor, bias: Tensor | None, index: Tensor, piece: Tensor | None, multiplier: float, cap: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's peak, its sum of exponentials, and its logit at `index`. `piece` gets what backward needs.

    `piece` may be `products` itself, which is spoilt in any case.
    """
    logits = products.float()
    if bias is not None:
        logits += bias
    if multiplier != 1:
        logits *= multiplier
    if cap:
        logits.div_(cap).tanh_().mul_(cap)
    picked, peak = logits.gather(1, index).squeeze(1), logits.amax(1, keepdim=True)
    slope = 1 - (logits / cap).square_() if cap and piece is not None else None
    exponentials = logits.sub_(peak).exp_()
    total = exponentials.sum(1, keepdim=True)
    if piece is not None:
        piece.copy_(exponentials if slope is None else exponentials.mul_(slope))
    return peak, total, picked


def to_gradient(piece: Tensor, factor: Tensor, index: Tensor, inside: Tensor, at_label: Tensor) -> None:
    """Scale each row, then put `at_label` at its `index` if that is `inside`."""
    piece.mul_(factor)
    piece.scatter_(1, index, torch.where(inside[:, None], at_label[:, None].to(piece.dtype), piece.gather(1, index)))
