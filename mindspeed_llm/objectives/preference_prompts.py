"""Computing a pair's prompt once: the rejected side is stored from where it leaves the chosen one."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from megatron.core.transformer import TransformerConfig

from mindspeed_llm import device
from mindspeed_llm.layers.shared_tokens import SharedTokens
from mindspeed_llm.models.blocks import MLA, Attention, AttentionByLayer
from mindspeed_llm.training import coupling
from mindspeed_llm.training.batch import HostBatch, Side

# These tell sequences apart only in `attend_packed`. Their subclasses may not.
_MIXERS = (Attention, AttentionByLayer, MLA)
# Below this share of a micro-batch, the copies around attention could cost more memory than is saved.
_LEAST_SHARE = 1 / 8


def can_share(args: Namespace, config: TransformerConfig) -> bool:
    """Whether a prompt has the same states and the same effects, once or twice."""
    follows_length = args.scaled_rope and args.scaled_rope["rope_type"] == "dynamic"
    obstacles = (
        args.context_parallel_size > 1,
        args.fp8,
        follows_length or any("divisors" in rope for rope in args.ropes or ()),
        not args.skip_train and coupling.has_dropout(args, config.adapter),
        *coupling.of_losses(args).values(),
        *coupling.of_routing(args).values(),
    )
    return (
        args.fast_path
        and not any(obstacles)
        and all(type(each.mixer) in _MIXERS for each in config.architecture.layers)
    )


def _shared_inputs(chosen: Side, rejected: Side) -> int:
    """How many first tokens are the same, and predict no answer on either side."""
    count = min(int(trained[1:].argmax()) for _, trained in (chosen, rejected))
    differs = chosen[0][:count] != rejected[0][:count]
    return int(differs.argmax()) if differs.any() else count


@dataclass(frozen=True)
class SharedPrompts:
    """`counts` has, for each side of a micro-batch, how many first tokens it takes from the side before."""

    counts: Sequence[int]

    @classmethod
    def of(cls, sides: Sequence[Side]) -> Self | None:
        """None if there is too little to gain."""
        counts = [count for pair in zip(sides[::2], sides[1::2], strict=True) for count in (0, _shared_inputs(*pair))]
        return cls(counts) if sum(counts) > _LEAST_SHARE * sum(len(ids) - 1 for ids, _ in sides) else None

    def stored(self, sides: Sequence[Side]) -> list[Side]:
        return [(ids[count:], trained[count:]) for (ids, trained), count in zip(sides, self.counts, strict=True)]

    def restored(self, host: HostBatch) -> HostBatch:
        """The batch of the `stored` sides, with the positions and the sizes of the whole ones."""
        values, counts = host.values.clone(), self._with_padding(host)
        host.table(values)[3] += torch.from_numpy(counts.repeat(host.sizes))
        values[-len(counts) :] += torch.from_numpy(counts.cumsum())
        return replace(host, values=values, sizes=(host.sizes + counts).tolist())

    def tokens(self, restored: HostBatch) -> SharedTokens:
        counts = self._with_padding(restored)
        sizes = restored.sizes - counts
        firsts = np.arange(sizes.sum()) + counts.cumsum().repeat(sizes)
        sources = np.empty(sum(restored.sizes), np.int64)
        sources[firsts] = np.arange(len(firsts))
        starts = np.cumsum([0, *restored.sizes])
        for side in np.flatnonzero(counts):
            sources[starts[side] :][: counts[side]] = sources[starts[side - 1] :][: counts[side]]
        both = device.current().upload(torch.from_numpy(np.concatenate([sources, firsts])))
        return SharedTokens(*both.split([len(sources), len(firsts)]))

    def _with_padding(self, host: HostBatch) -> np.ndarray:
        return np.pad(self.counts, (0, len(host.sizes) - len(self.counts)))
