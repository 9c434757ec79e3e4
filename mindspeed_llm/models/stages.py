"""Dividing a model's layers among pipeline stages by what they cost."""

import itertools
import math
from collections.abc import Callable, Sequence

from mindspeed_llm.models.parameters import Settings, head_sizes, parameters_of
from mindspeed_llm.models.rules import windowed_layers

# An optimizer step moves about 30 bytes for each parameter. A device does about this many operations in that time.
_UPDATE_OPERATIONS = 1000


def costs(a: Settings, length: int, sequences: int, *, updates_weights: bool) -> tuple[float, list[float], float]:
    """The operations of one step: for the embedding, for each layer, and for the head."""
    # Two for each weight that a token meets, and twice that again in backward.
    per_weight, update = 6 * length * sequences, _UPDATE_OPERATIONS * updates_weights
    layers = []
    for is_windowed in windowed_layers(a):
        reach = min(length, a["window_size"][0] + 1) if is_windowed else length
        mean_keys = reach - reach * reach / (2 * length)
        layers.append(per_weight * mean_keys * a["num_attention_heads"] * sum(head_sizes(a)))
    embedding, head = 0.0, (per_weight + update) * a["vocab_size"] * a["hidden_size"]
    for parameter in parameters_of(a):
        if parameter.layer is not None:
            share = 1 if parameter.expert is None else a["moe_router_topk"] / a["num_experts"]
            layers[parameter.layer] += (per_weight * share + update) * parameter.size
        elif parameter.name.startswith("embedding."):  # A lookup multiplies nothing.
            embedding += update * parameter.size
    return embedding, layers, head


def balanced_split(embedding: float, layers: Sequence[float], head: float, stages: int) -> list[int]:
    """How many layers each stage gets, one at least: the slowest as fast as can be, and then the rest as even."""
    totals = [0.0, *itertools.accumulate([layers[0] + embedding, *layers[1:]])]
    totals[-1] += head

    slowest, _ = _best(totals, stages, max)
    return _best(totals, stages, lambda earlier, cost: earlier + cost * cost if cost <= slowest else math.inf)[1]


def _best(totals: Sequence[float], stages: int, add: Callable[[float, float], float]) -> tuple[float, list[int]]:
    """The lowest score of all splits, and a split that has it. `add` scores one stage more."""
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for stage in range(stages):
        best = {
            stop: min(
                (add(score, totals[stop] - totals[start]), [*counts, stop - start])
                for start, (score, counts) in best.items()
                if start < stop
            )
            for stop in range(stage + 1, len(totals))
        }
    return best[len(totals) - 1]
