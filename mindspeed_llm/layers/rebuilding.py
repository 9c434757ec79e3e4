"""A linear need not keep its input for backward when the step that made it keeps its own, and is cheap to repeat."""

from collections.abc import Callable

from torch import Tensor

Rebuild = Callable[[Tensor], Tensor]


def mark(output: Tensor, source: Tensor, rebuild: Rebuild) -> None:
    if output.requires_grad:
        output.made_from = source.detach(), rebuild, (output._version, source._version)  # type: ignore[attr-defined]


def what_to_keep(x: Tensor) -> tuple[Tensor, Rebuild | None]:
    """What `x` was made from, and how; or `x` itself, also if either has been changed in place since."""
    if hasattr(x, "made_from"):
        source, rebuild, versions = x.made_from
        if versions == (x._version, source._version):
            return source, rebuild
    return x, None
