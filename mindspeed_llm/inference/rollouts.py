"""Completions to train on: ids and the sampler's log-probabilities, with no text."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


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
