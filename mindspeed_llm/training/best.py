"""`--keep-best` and `--early-stopping-patience`."""

from collections.abc import Callable
from dataclasses import asdict

import torch
import torch.distributed as dist
from megatron.training import get_run_config, get_train_state
from megatron.training.callbacks import Callback, CallbackContext

from mindspeed_llm import console, device
from mindspeed_llm.checkpoint.ranking import STATE_NAME, Ranking
from mindspeed_llm.checkpoint.state import State, Stateful, StoredState
from mindspeed_llm.training.metrics import append_metrics


def is_last_step(iteration: int) -> bool:
    return iteration >= get_run_config().train.train_iters


class BestCheckpoint(Callback, Stateful):
    """All ranks decide on the last one's figure, which costs one broadcast for each validation.

    Args:
        key: The figure's, among a validation's losses.
        saves_expire: Each save deletes the one before.
    """

    state_name = STATE_NAME

    def __init__(self, ranking: Ranking, key: str, metrics_file: str | None, *, saves_expire: bool) -> None:
        self.ranking, self._key, self._file, self._saves_expire = ranking, key, metrics_file, saves_expire
        self._keeps, self._patience = ranking.settings["keep_best"], ranking.settings["early_stopping_patience"]
        self._owes_save = False
        self._schedule: dict[str, int | None] = {}

    def has_waited_enough(self) -> bool:
        return bool(self._patience) and self.ranking.waited() >= self._patience

    def state_to_save(self) -> State:
        self._owes_save = False
        return State(asdict(self.ranking))

    def restore_state(self, stored: StoredState) -> None:
        """The resolver has done so, since the state decides whether there is a run."""

    def on_train_step_end(self, context: CallbackContext) -> None:
        """Megatron's last validation would come after its last save, which could not record it."""
        if is_last_step(context.train_state.iteration + 1):
            validation, now = get_run_config().validation, {"eval_interval": 1, "start_eval_at_iter": None}
            self._schedule = {name: getattr(validation, name) for name in now}
            vars(validation).update(now)

    def on_eval_end(self, context: CallbackContext) -> None:
        ranking, iteration = self.ranking, get_train_state().iteration
        ranking.add(iteration, _last_ranks(float(context.total_loss_dict[self._key]) if console.is_speaker() else 0))
        if self._keeps and iteration and ranking.leader(among=(ranking.best, iteration)) == iteration:
            ranking.best, self._owes_save = iteration, True
            ranking.only_as_best += [iteration] * self._saves_expire
        if stops := self.has_waited_enough() and not is_last_step(iteration):
            # The run ends as any other does: with a save, and the test.
            get_run_config().train.train_iters = iteration
            console.say(f"stopping early at iteration {iteration}: {ranking.why_it_stops()}")
        if is_last_step(iteration):
            self._report(iteration, stops=stops)

    def end_step(self, decide: Callable[[], bool], save: Callable[[], None]) -> bool:
        """For `patches.saving.ending_steps_through`."""
        vars(get_run_config().validation).update(self._schedule)
        exits, iteration = decide(), get_train_state().iteration
        if self._owes_save and not is_last_step(iteration):  # After that, Megatron saves anyway.
            self.ranking.only_as_best += [iteration] * (not self._saves_expire)
            save()
        return exits

    def _report(self, iteration: int, *, stops: bool) -> None:
        ranking = self.ranking
        leader = ranking.leader()
        if ranking.best and ranking.best == leader:
            console.say(f"{ranking.in_words(leader)}; --ckpt-step best takes that checkpoint")
        elif ranking.best:
            console.say(
                f"warning: {ranking.in_words(leader)}, which has no checkpoint. --ckpt-step best takes iteration "
                f"{ranking.best}, with {ranking.value_at(ranking.best):.4f}."
            )
        best = ranking.best if self._keeps else leader
        record = {"iteration": iteration, "best_iteration": best, f"best_{ranking.figure}": ranking.value_at(best)}
        console.emit_json(record := record | {"stopped_early": stops})
        if console.is_speaker():
            append_metrics(self._file, record)


def _last_ranks(value: float) -> float:
    """Only the last pipeline stage has the figure. It is in fp32, so nothing is rounded."""
    if dist.get_world_size() == 1:
        return value
    shared = device.current().upload(torch.tensor([value], dtype=torch.float32))
    dist.broadcast(shared, src=dist.get_world_size() - 1)
    return float(shared)
