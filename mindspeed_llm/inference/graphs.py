"""Decoding steps as graphs."""

import functools
from argparse import Namespace
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from mindspeed_llm import console, device
from mindspeed_llm.device.capture import GraphPool, Guard, NotCapturable

type Compute = Callable[[Tensor | None], Tensor]


def obstacle(args: Namespace) -> str | None:
    return "MoE" if args.num_experts else "--fp8-format" if args.fp8 else None


def are_used(asked: str, args: Namespace) -> bool:
    """For that value of --device-graphs."""
    return (asked == "on" or (asked == "auto" and device.current().trusts_graphs)) and not obstacle(args)


def state_of(stages: Sequence[Module]) -> Hashable:
    """A graph follows the weights' values, but not their moving, nor an adapter's being switched off."""
    addresses = [each.data_ptr() for stage in stages for each in (*stage.parameters(), *stage.buffers())]
    return *addresses, *(vars(module).get("enabled") for stage in stages for module in stage.modules())


class StepGraphs:
    """A kind of step runs eagerly once, which compiles its kernels and starts its communicators."""

    def __init__(self) -> None:
        self._pool: GraphPool | None = None
        self._graphs: dict[Hashable, _Graph | None] = {}
        self.has_failed = False

    def run(self, key: Hashable, compute: Compute, received: Tensor | None) -> Tensor:
        """`key` has all that `compute` depends on, apart from values on the device."""
        if self.has_failed or key not in self._graphs:
            self._graphs[key] = None
            return compute(received)
        if (graph := self._graphs[key]) is None:
            self._pool = self._pool or device.current().new_graph_pool()
            try:
                graph = self._graphs[key] = _Graph(self._pool, compute, received)
            except NotCapturable as error:
                self.has_failed = True
                console.say(f"note: generating without --device-graphs, because {error}.")
                return compute(received)
        return graph.replay(received)

    def forget(self) -> None:
        self._graphs, self._pool = {}, None


class _Graph:
    def __init__(self, pool: GraphPool, compute: Compute, received: Tensor | None) -> None:
        self._received = None if received is None else received.clone()
        guard = Guard(device.current().torch_device())
        with torch.cuda.stream(_capturing_stream(torch.cuda.current_device())), pool.capture() as self._graph, guard:
            self._output = compute(self._received)
        with torch.enable_grad():
            guard.check_only_these_remain([self._output])
        self._borrowed = guard.borrowed

    def replay(self, received: Tensor | None) -> Tensor:
        if self._received is not None and received is not None:
            self._received.copy_(received)
        self._graph.replay()
        return self._output.clone()


@functools.cache
def _capturing_stream(index: int) -> torch.cuda.Stream:
    """The default one cannot capture."""
    return torch.cuda.Stream(index)
