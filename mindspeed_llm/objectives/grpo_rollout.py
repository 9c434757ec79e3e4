"""A rollout: completions of some prompts, their rewards, and their advantages."""

import collections
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, cast

import numpy as np
import torch
import torch.distributed as dist
from megatron.training import get_run_config, get_train_state
from torch import Tensor
from transformers import TrainerState

from mindspeed_llm import console, logs
from mindspeed_llm.checkpoint.state import State, StoredState
from mindspeed_llm.data.prompt_records import PromptRecord
from mindspeed_llm.data.samples import Samples
from mindspeed_llm.errors import UserError
from mindspeed_llm.inference.ranks import current_ranks
from mindspeed_llm.inference.rollouts import Completion
from mindspeed_llm.objectives.grpo import GrpoOptions
from mindspeed_llm.rewards.finding import Reward
from mindspeed_llm.rewards.scoring import Group, Scores, score
from mindspeed_llm.training.sampler import Sampler

_STD_GUARD = 1e-4
_ARRAYS = ("rows", "token_ids", "lengths", "is_truncated", "advantages")

type Sums = dict[str, tuple[float, float]]  # For each figure, a sum and a count.


def advantages_of(rewards: np.ndarray, scale: str) -> np.ndarray:
    """From [group, completion] rewards. One that is NaN leaves the statistics, and gets 0."""
    known = np.ma.masked_invalid(rewards)
    # In a tied group, rounding would leave differences that the division then magnifies.
    centred = np.ma.where((known.max(1) == known.min(1))[:, None], 0, known - known.mean(1, keepdims=True))
    if scale != "none":
        centred = centred / (known.std(1 if scale == "group" else None, ddof=1, keepdims=True) + _STD_GUARD)
    return np.where(np.isnan(rewards), 0, centred.filled(0)).ravel()


@dataclass
class Rollout:
    """Every rank holds all of it.

    Attributes:
        rows: Of the prompts. The arrays after it have an entry for each completion, or their tokens end to end.
        basis: The settings that its log-probabilities and lengths depend on.
        log_probs: Of those tokens, on the last pipeline stage: the `sampler`'s, the `old` policy's, the `reference`'s.
    """

    first_step: int
    rows: np.ndarray
    token_ids: np.ndarray
    lengths: np.ndarray
    is_truncated: np.ndarray
    advantages: np.ndarray
    figures: dict[str, float]
    basis: list[float]
    log_probs: dict[str, Tensor] = field(default_factory=dict)

    @property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    def as_state(self) -> State:
        tensors = {name: torch.from_numpy(getattr(self, name)) for name in _ARRAYS}
        parts = {"rollout": tensors, "log_probs": self.log_probs} if console.is_speaker() else {}
        return State({"first_step": self.first_step, "figures": self.figures, "basis": self.basis}, parts)

    @classmethod
    def restored(cls, stored: StoredState) -> Self:
        fields = dict(stored.values)
        fields.update((name, each.numpy()) for name, each in stored.part("rollout").items())
        return cls(**fields, log_probs=stored.part("log_probs"))


@dataclass(frozen=True)
class Judged:
    """`by_reward` is [group, completion, reward], and `totals` its weighted sum. NaN stands for None."""

    by_reward: np.ndarray
    totals: np.ndarray
    scores: Sequence[Scores]


class Judge:
    """Each rank scores some groups, on the host. No device waits in a collective meanwhile."""

    def __init__(
        self, settings: GrpoOptions, rewards: Sequence[Reward], sampler: Sampler, data: Sequence[Samples]
    ) -> None:
        self._settings, self._rewards, self._sampler = settings, rewards, sampler
        files = (file.records for samples in data for file in samples.files if file.records)
        self._columns = dict.fromkeys(name for records in files for name in records.column_names())
        self._offsets = {file: file.record_offsets() for samples in data for file in samples.files}
        for reward in rewards:
            reward.check(self._columns)

    def _record(self, samples: Samples, row: int) -> PromptRecord:
        number, start, _ = samples.spans[row, 0]
        file = samples.files[number]
        prompt, columns = file.records.record(int(self._offsets[file].searchsorted(start)))
        return PromptRecord(prompt, self._columns | columns)

    def __call__(self, samples: Samples, rows: np.ndarray, completions: Sequence[Completion]) -> Judged:
        ranks, size = dist.get_world_size(), len(completions) // len(rows)
        groups = [
            Group(
                *self._record(samples, row),
                list(map(self._sampler.text_of, own)),
                [each.token_ids.tolist() for each in own],
            )
            for row, own in list(zip(rows, itertools.batched(completions, size), strict=True))[dist.get_rank() :: ranks]
        ]
        state = TrainerState(global_step=get_train_state().iteration, max_steps=get_run_config().train.train_iters or 1)
        own: list[Scores] | str
        try:
            own = score(self._rewards, groups, state, self._settings.reward_timeout)
        except UserError as error:
            own = str(error)
        found = current_ranks().from_all(own)
        if problem := next((each for each in found if isinstance(each, str)), None):
            raise UserError(problem)
        scores = [cast(list[Scores], found[number % ranks])[number // ranks] for number in range(len(rows))]
        by_reward = np.array([each.values for each in scores]).transpose(0, 2, 1)
        if np.isnan(by_reward).all():
            console.say(f"warning: no --reward scored any completion of these {len(rows)} prompt(s). All gave None.")
        totals = np.nansum(by_reward * [reward.weight for reward in self._rewards], 2)
        return Judged(by_reward, np.where(np.isnan(by_reward).all(2), np.nan, totals), scores)

    def sums(self, judged: Judged, completions: Sequence[Completion], groups: np.ndarray | None = None) -> Sums:
        """Over those groups, or all."""
        chosen, shape = slice(None) if groups is None else groups, judged.totals.shape
        figures = {
            "reward": judged.totals[chosen],
            **{f"reward_{each.name}": judged.by_reward[chosen, :, at] for at, each in enumerate(self._rewards)},
            "completion_tokens": np.reshape([len(each.token_ids) for each in completions], shape)[chosen],
            "truncated_share": np.reshape([each.ended_by != "stop" for each in completions], shape)[chosen],
        }
        logged = collections.defaultdict[str, list[float]](list)
        for number, scores in enumerate(judged.scores):
            for name, values in scores.metrics.items():
                logged[f"logged_{name}"] += values if groups is None or number in groups else []
        figures |= {name: np.array(values) for name, values in logged.items()}
        return {name: (float(np.nansum(each)), float((each == each).sum())) for name, each in figures.items()}

    def log(
        self, samples: Samples, rows: np.ndarray, completions: Sequence[Completion], judged: Judged, **labels: object
    ) -> None:
        if not (self._settings.log_completions and console.is_speaker()):
            return
        path, size = Path(self._settings.log_completions).expanduser(), judged.totals.shape[1]
        with logs.appending_lines(f"--log-completions {path}", path), path.open("a") as file:
            for number, completion in enumerate(completions):
                group, member = divmod(number, size)
                extras = judged.scores[group].extras
                record = {
                    **{name: values[member] for name, values in extras.items() if len(values) == size},
                    **labels,
                    "prompt": self._record(samples, rows[group]).prompt,
                    "completion": self._sampler.text_of(completion),
                    "ended_by": completion.ended_by,
                    "reward": float(judged.totals[group, member]),
                    **{
                        f"reward_{each.name}": float(value)
                        for each, value in zip(self._rewards, judged.by_reward[group, member], strict=True)
                    },
                }
                file.write(console.json_line(record))
