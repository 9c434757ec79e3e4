"""Completions to train on: ids and the sampler's log-probabilities, with no text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mindspeed_llm.errors import UserError
from mindspeed_llm.inference.generation import Engine
from mindspeed_llm.inference.pipeline import OVERFLOW
from mindspeed_llm.inference.rows import ENDS, OVERFLOWED, Row, Rules
from mindspeed_llm.inference.sampling import Sampler


class Completion(NamedTuple):
    """
    Attributes:
        token_ids: The new ones, with the one that ended them.
        log_probs: Each one's under the sampler, at its temperature.
        ended_by: "stop", "max_new_tokens" or "context".
    """

    token_ids: NDArray[np.int32]
    log_probs: NDArray[np.float32]
    ended_by: str


def roll_out(
    engine: Engine, prompts: Sequence[list[int]], rules: Rules, *, group_size: int, first: int, batch_size: int
) -> list[Completion]:
    if rules.decoding.stop or rules.decoding.num_beams > 1:
        raise UserError("a rollout takes neither stop strings nor beams. Leave them out.")
    ranks = engine.pipeline.ranks
    groups = [
        [Row(first + index, prompts[index // group_size], rules) for index in indices]
        for indices in share_of(list(map(len, prompts)), group_size, ranks.copy, ranks.copies)
    ]
    engine.complete(groups, Sampler(rules.decoding, is_for_training=True), batch_size)
    found: dict[int, Completion] = {}
    for packed in ranks.from_all_copies(_packed([row for group in groups for row in group], first)):
        found |= _unpacked(packed)
    if any(each.ended_by == OVERFLOWED for each in found.values()):
        raise UserError(OVERFLOW)
    return [found[index] for index in range(len(prompts) * group_size)]


def share_of(lengths: Sequence[int], group_size: int, copy: int, copies: int) -> list[range]:
    """A copy's completions for prompts of those lengths. Groups are split only where copies would have none."""
    order = sorted(range(len(lengths)), key=lambda prompt: -lengths[prompt])
    if len(order) >= copies or not order:
        return [range(prompt * group_size, (prompt + 1) * group_size) for prompt in order[copy::copies]]
    part, place = divmod(copy, len(order))
    start, parts = order[place] * group_size, len(range(place, copies, len(order)))
    own = range(start + part, start + group_size, parts)
    return [own] if own else []


def _packed(rows: Sequence[Row], first: int) -> NDArray[np.int32]:
    """Their count; each one's index, end and length; and each one's tokens and the bits of its scores."""
    table = [(row.number - first, ENDS.index(str(row.ended_by)), len(row.tokens)) for row in rows]
    values = (np.frombuffer(each, np.int32) for row in rows for each in (row.tokens, row.scores))
    return np.concatenate([np.array([len(rows)], np.int32), np.array(table, np.int32).ravel(), *values])


def _unpacked(packed: NDArray[np.int32]) -> dict[int, Completion]:
    found, at = {}, 1 + 3 * int(packed[0])
    for index, end, length in packed[1:at].reshape(-1, 3).tolist():
        tokens, scores = packed[at : at + 2 * length].reshape(2, length)
        found[index], at = Completion(tokens, scores.view(np.float32), ENDS[end]), at + 2 * length
    return found
