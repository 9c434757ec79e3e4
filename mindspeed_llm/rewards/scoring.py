"""Calling the rewards on groups of completions, and checking what they return."""

import asyncio
import collections
import copy
import functools
import inspect
import math
import os
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, SupportsFloat

from mindspeed_llm.errors import UserError, one_line
from mindspeed_llm.rewards import built_in
from mindspeed_llm.rewards.deadline import Overdue, deadline
from mindspeed_llm.rewards.finding import Reward


class Group(NamedTuple):
    """One prompt's completions. `prompt` is text, or a list of messages."""

    prompt: object
    columns: Mapping[str, object]
    texts: Sequence[str]
    token_ids: Sequence[list[int]]


@dataclass
class Scores:
    """
    Attributes:
        values: For each reward and each completion. NaN where it gave None.
        metrics: What the rewards logged, to be averaged.
        extras: More columns for the log of completions.
    """

    values: list[list[float]] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=lambda: collections.defaultdict(list))
    extras: dict[str, list[object]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Iterable[object]) -> None:
        self.extras[str(column)] = [
            each if isinstance(each, str | int | float | None) else str(each) for each in values
        ]


def score(rewards: Sequence[Reward], groups: Sequence[Group], trainer_state: object, timeout: float) -> list[Scores]:
    """Each call has one whole group, so that no result depends on how groups are dealt to ranks."""
    found = [Scores() for _ in groups]
    for reward in rewards:
        results = [
            _guarded(reward, timeout, _call, reward, *each, trainer_state) for each in zip(groups, found, strict=True)
        ]
        if any(inspect.isawaitable(each) for result in results for each in _parts(result)):
            results = _guarded(reward, timeout, _awaited, results)
        for group, scores, result in zip(groups, found, results, strict=True):
            scores.values.append(_guarded(reward, timeout, _checked, reward, result, len(group.texts), scores))
    return found


class _OneEach(list[object]):
    """The results of a function that scores one completion at a time."""


def _parts(result: object) -> Sequence[object]:
    return result if isinstance(result, _OneEach) else [result]


def _call(reward: Reward, group: Group, scores: Scores, trainer_state: object) -> object:
    columns, count = group.columns, len(group.texts)
    if reward.style == "built-in":
        return [reward.function(text, columns) for text in group.texts]
    if reward.style == "verl":
        judge = columns.get("reward_model")
        if isinstance(judge, Mapping) and "ground_truth" in judge:
            truth = judge["ground_truth"]
        else:
            truth = built_in.answer_in(columns, built_in.ANSWERS)
            truth = str(truth) if isinstance(truth, int | float) else truth  # As verl's own data has it.
        own = {
            "data_source": columns.get("data_source"),
            "ground_truth": truth,
            "extra_info": columns.get("extra_info") or {},
        }
        return _OneEach(reward.call(copy.deepcopy(own) | {"solution_str": text}) for text in group.texts)
    is_chat = not isinstance(group.prompt, str)
    # Copies, so that one function cannot change what the next one sees.
    repeated = {
        name: [copy.deepcopy(value) for _ in range(count)]
        for name, value in (*columns.items(), ("prompts", group.prompt))
    }
    return reward.call(
        {
            **repeated,
            "completions": [[{"role": "assistant", "content": text}] if is_chat else text for text in group.texts],
            "completion_ids": [list(each) for each in group.token_ids],
            "trainer_state": trainer_state,
            "log_metric": scores.log_metric,
            "log_extra": scores.log_extra,
        }
    )


def _awaited(results: Sequence[object]) -> list[object]:
    """All of this rank's groups at once."""

    async def value_of(result: object) -> object:
        if isinstance(result, _OneEach):
            return _OneEach(await asyncio.gather(*map(value_of, result)))
        return await result if isinstance(result, Awaitable) else result

    async def together() -> list[object]:
        return await asyncio.gather(*map(value_of, results))

    return asyncio.run_coroutine_threadsafe(together(), _loop()).result()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, since clients bind themselves to it. A notebook's main thread has its own already."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_loop.cache_clear)  # A child has the loop, but not its thread.


def _checked(reward: Reward, result: object, count: int, scores: Scores) -> list[float]:
    if isinstance(result, str | bytes | Mapping) or not isinstance(result, Iterable):
        raise reward.error(
            f"returned a {type(result).__name__}. Return a list, with a number or None for each completion"
        )
    if len(values := list(result)) != count:
        raise reward.error(f"returned {len(values)} value(s) for {count} completions. Return one for each")
    numbers = []
    for value in values:
        if isinstance(result, _OneEach) and isinstance(value, Mapping) and "score" in value:
            for name in (name for name, each in value.items() if name != "score" and isinstance(each, int | float)):
                scores.log_metric(name, value[name])
            value = value["score"]
        if value is not None and not (isinstance(value, SupportsFloat) and math.isfinite(float(value))):
            raise reward.error(f"returned {value!r:.80}. Return a finite number, or None where it does not apply")
        numbers.append(math.nan if value is None else float(value))
    return numbers


def _guarded[**Given, Result](
    reward: Reward, timeout: float, function: Callable[Given, Result], *args: Given.args, **kwargs: Given.kwargs
) -> Result:
    late = reward.error(f"did not return within {timeout:g} seconds. Mend it, or raise --reward-timeout")
    try:
        with deadline(timeout, str(late)):
            return function(*args, **kwargs)
    except Overdue:
        raise late from None
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == _file_of(reward)]
        place = f" at line {frames[-1].lineno}" if frames and reward.style != "built-in" else ""
        raise reward.error(
            f"raised {type(error).__name__}{place}: {one_line(error, 300)}. Mend it, or the data"
        ) from error


def _file_of(reward: Reward) -> str | None:
    return getattr(getattr(reward.function, "__code__", None), "co_filename", None)
