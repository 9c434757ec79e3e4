"""GRPO's step: a rollout where one is due, and then the clipped policy loss on its share of that."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Unpack, cast

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.datasets.utils import Split
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region
from megatron.training import get_train_state
from megatron.training.config import PretrainConfigContainer
from torch import Tensor
from torch.nn import Module

from mindspeed_llm import device
from mindspeed_llm.checkpoint.state import State, Stateful, StoredState
from mindspeed_llm.models.gpt import stage_of
from mindspeed_llm.objectives.grpo import GrpoOptions
from mindspeed_llm.objectives.grpo_rollout import Judge, Rollout, Sums, advantages_of
from mindspeed_llm.rewards.finding import Reward
from mindspeed_llm.training.batch import Batch
from mindspeed_llm.training.loaders import Schedule, draw
from mindspeed_llm.training.providers import SampleData
from mindspeed_llm.training.reference import as_reference
from mindspeed_llm.training.rollout_step import RolloutStep, side_of
from mindspeed_llm.training.sample_step import Layout, Output
from mindspeed_llm.training.sampler import Sampler
from mindspeed_llm.training.step import Report

_MOST_CORRECTION = 2.0


class _Pass(NamedTuple):
    """On the last stage, `output` is each token's log-probability, and `places` its index in the rollout."""

    output: Tensor
    batch: Batch
    counted: Tensor
    places: Tensor


class GrpoStep(RolloutStep, Stateful):
    state_name = "grpo"

    def __init__(
        self,
        run_config: PretrainConfigContainer,
        data: SampleData,
        *,
        sampler: Sampler,
        settings: GrpoOptions,
        rewards: Sequence[Reward],
        **layout: Unpack[Layout],
    ) -> None:
        super().__init__(run_config, data, sampler=sampler, **layout)
        self._settings = settings
        self._judge = Judge(settings, rewards, self._sampler, [rows.samples for rows in self._data.rows.values()])
        correction = settings.grpo_importance_correction
        self._corrects = correction == "on" or (correction == "auto" and self._config.params_dtype != torch.float32)
        self._rollout: Rollout | None = None
        self._held_out_batches = 0

    def state_to_save(self) -> State:
        is_unfinished = get_train_state().iteration % self._settings.steps_on_a_rollout
        return self._rollout.as_state() if self._rollout and is_unfinished else State({})

    def restore_state(self, stored: StoredState) -> None:
        self._rollout = Rollout.restored(stored) if stored.values and stored.values["basis"] == self._basis else None

    @property
    def _basis(self) -> list[float]:
        decoding = self._sampler.decoding
        return [decoding.temperature or 1.0, decoding.max_new_tokens, self._settings.grpo_mask_truncated]

    def run_schedule(self, schedule: Schedule, **options: object) -> list[Report]:
        models, settings = cast(list[Module], options["model"]), self._settings
        if not models[0].training:
            return self._validate(models, options)
        number, place = divmod(get_train_state().iteration, settings.steps_on_a_rollout)
        first_step = number * settings.steps_on_a_rollout
        if self._rollout is None or self._rollout.first_step != first_step:
            self._rollout = self._roll_out(models, number, first_step)
            self._sides = []
        rollout = self._rollout
        if not self._sides:
            self._lay_out(rollout, stage_of(models[-1]))
        for name, is_needed in (("old", settings.steps_on_a_rollout > 1), ("reference", settings.grpo_kl_beta > 0)):
            if is_needed and name not in rollout.log_probs:
                rollout.log_probs[name] = self._log_probs(name == "reference", schedule, options)
        chosen = self._trained_in(place % settings.grpo_steps_per_rollout)
        self._weights = self._token_weights(chosen)
        self._run_on(self._batches_of(chosen), schedule, options)
        pairs = device.current().upload(torch.tensor([[value, 1.0] for value in rollout.figures.values()]))
        for name, pair in zip(rollout.figures, pairs, strict=True):
            self.more_metrics[name] = name
            self.readback.add(name, pair)
        return []

    def _roll_out(self, models: list[Module], number: int, first_step: int) -> Rollout:
        count, size = self._settings.prompts_in_a_rollout, self._settings.grpo_group_size
        rows, samples = self._data.stream.rows(number * count, count), self._data.rows[Split.train].samples
        prompts, first = self._prompts(Split.train, rows), number * count * size
        completions = self._sampler.complete(models, Split.train, prompts, group_size=size, first=first)
        judged = self._judge(samples, rows, completions)
        self._judge.log(samples, rows, completions, judged, iteration=first_step + 1, split="train")
        known = np.ma.masked_invalid(judged.totals)
        figures = {
            name: total / count for name, (total, count) in self._judge.sums(judged, completions).items() if count
        }
        figures["reward_std"] = float(known.std(ddof=1)) if known.count() > 1 else 0.0
        figures["tied_groups_share"] = float((known.max(1) == known.min(1)).filled(True).mean())
        return Rollout(
            first_step,
            rows,
            np.concatenate([each.token_ids for each in completions]),
            np.array([len(each.token_ids) for each in completions]),
            np.array([each.ended_by != "stop" for each in completions]),
            advantages_of(judged.totals, self._settings.grpo_scale_rewards),
            figures,
            self._basis,
            {"sampler": torch.from_numpy(np.concatenate([each.log_probs for each in completions]))},
        )

    def _lay_out(self, rollout: Rollout, last: GPTModel) -> None:
        size, answers = self._settings.grpo_group_size, np.split(rollout.token_ids, rollout.starts[1:])
        prompts = self._prompts(Split.train, rollout.rows)
        self._sides = [side_of(prompts[number // size], answer) for number, answer in enumerate(answers)]
        # The token at a position predicts the next one.
        self._firsts = rollout.starts - np.repeat(list(map(len, prompts)), size) + 1
        self._is_trained = ~(rollout.is_truncated & self._settings.grpo_mask_truncated)
        if last.post_process:
            rollout.log_probs = {name: device.current().upload(each) for name, each in rollout.log_probs.items()}

    def _trained_in(self, step: int) -> np.ndarray:
        own = np.arange(len(self._sides)).reshape(self._settings.grpo_steps_per_rollout, -1)[step]
        return own[self._is_trained[own]]

    def _batches_of(self, chosen: np.ndarray) -> list[np.ndarray]:
        rows = cast(Rollout, self._rollout).rows[chosen // self._settings.grpo_group_size]
        return self._micro_batches(chosen, Split.train, rows)

    def _token_weights(self, chosen: np.ndarray) -> np.ndarray:
        """By completion. Megatron divides by the step's tokens, which keeps the scale of the experts' losses."""
        lengths, settings = cast(Rollout, self._rollout).lengths, self._settings
        in_a_step = len(lengths) // settings.grpo_steps_per_rollout
        divisors = {
            "grpo": in_a_step * lengths,
            "dr_grpo": in_a_step * self._sampler.decoding.max_new_tokens,
        }.get(settings.grpo_loss_type, max(1, lengths[self._is_trained].sum()) / settings.grpo_steps_per_rollout)
        return np.full(len(lengths), lengths[chosen].sum()) / divisors

    def _log_probs(self, of_reference: bool, schedule: Schedule, options: dict[str, object]) -> Tensor:
        """Of the whole rollout, on the micro-batches that will be trained on, so that they round alike."""
        models, here = cast(list[Module], options["model"]), device.current()
        is_last = stage_of(models[-1]).post_process
        found = torch.zeros(len(cast(Rollout, self._rollout).token_ids) * is_last, device=here.torch_device())

        def keep(done: _Pass, output: Tensor) -> tuple[Tensor, Tensor, Report]:
            found.index_add_(0, done.places.flatten(), (output * done.batch.weights).flatten())
            return found.new_zeros(()), found.new_zeros((), dtype=torch.int32), {}

        def forward(samples: Iterator[np.ndarray], model: Module) -> tuple[Tensor, object]:
            with as_reference(stage_of(model)) if of_reference else contextlib.nullcontext():
                done = self._forward(next(samples), model)
            return done.output, functools.partial(keep, done)

        steps = range(self._settings.grpo_steps_per_rollout)
        batches = [batch for step in steps for batch in self._batches_of(self._trained_in(step))]
        with contextlib.ExitStack() as restoring, torch.no_grad():
            for model in models:
                restoring.callback(model.train)
                model.eval()
            self._run_on(batches, schedule, options | {"forward_step_func": forward, "forward_only": True})
        if is_last and (group := parallel_state.get_data_parallel_group(with_context_parallel=True)).size() > 1:
            dist.all_reduce(found, group=group)
        return found

    def _forward(self, chosen: np.ndarray, model: Module) -> _Pass:
        stage, upload = stage_of(model), device.current().upload
        host = self._laid_out(self._next_sides(iter([chosen])), stage)
        values = upload(host.values)
        batch = self._unpacked(host, values, stage)
        with _at_temperature(stage, self._sampler.decoding.temperature or 1.0):
            output = model(**batch.inputs(), output_processor=self._token_losses)
        if not stage.post_process:
            return _Pass(output, batch, values, values)
        firsts = upload(torch.from_numpy(np.append(self._firsts[chosen], 0)))
        places = (firsts[batch.owners] + batch.positions) * batch.weights.long()
        return _Pass(-output, batch, host.table(values)[2], places)

    def __call__(self, samples: object, model: Module) -> Output:
        stage, chosen = stage_of(model), next(cast(Iterator[np.ndarray], samples))
        done = self._forward(chosen, model)
        return done.output, functools.partial(self._loss, done._replace(output=done.places), chosen, stage)

    def _loss(self, done: _Pass, chosen: np.ndarray, stage: GPTModel, new: Tensor) -> tuple[Tensor, Tensor, Report]:
        rollout, settings, batch, mask = cast(Rollout, self._rollout), self._settings, done.batch, done.batch.weights
        table = np.ones((3, len(chosen) + 1), np.float32)
        table[:, :-1] = rollout.advantages[chosen], self._weights[chosen], rollout.lengths[chosen]
        advantages, weights, lengths = device.current().upload(torch.from_numpy(table))[:, batch.owners]
        known = {name: each[done.places] * mask for name, each in rollout.log_probs.items()}
        old = known.get("old", new.detach())
        moved = (new - old) * mask
        ratio = token_ratio = moved.exp()
        if settings.grpo_importance_level == "sequence":
            sums = self._by_sequence(moved.flatten(), batch, len(chosen), stage)
            if self._split().ranks > 1:  # Every rank's tokens have a gradient for the whole sequence's ratio.
                sums = copy_to_tensor_model_parallel_region(sums, stage.pg_collection.cp)
            ratio = (sums[batch.owners] / lengths).exp()
        is_high, lowest = (ratio > settings.upper_bound) & (advantages > 0), 1 - settings.grpo_clamp_eps_lower
        if settings.grpo_loss_type == "cispo":
            losses, is_clipped = -ratio.detach().clamp(max=settings.upper_bound) * advantages * new, is_high
        else:
            losses = -torch.min(ratio * advantages, ratio.clamp(lowest, settings.upper_bound) * advantages)
            is_clipped = is_high | ((ratio < lowest) & (advantages < 0))
        gap = (old - known["sampler"]) * mask
        figures = {"clipped_share": is_clipped, "sampler_gap": gap.abs()}
        if self._corrects:
            losses = losses * gap.exp().clamp(max=_MOST_CORRECTION)
        if settings.grpo_kl_beta:
            behind = (known["reference"] - new) * mask
            figures["kl"] = token_ratio * (behind.expm1() - behind)
            losses = losses + settings.grpo_kl_beta * figures["kl"]
        loss, tokens, report = self._report(done.counted, True, (losses * weights * mask).sum())
        sums = (torch.stack([each.detach().float() for each in figures.values()]) * mask).sum((1, 2))
        pairs = torch.stack([sums, mask.sum().expand_as(sums)], 1)
        return loss, tokens, report | dict(zip(figures, pairs, strict=True))

    def _validate(self, models: list[Module], options: dict[str, object]) -> list[Report]:
        """One completion of each prompt. Megatron's first batch does them all, to fill the sampler's batches."""
        split, _, _ = self._rows_of_step(draw(options))
        is_first = self._held_out_batches % self._run.validation.eval_iters == 0
        self._held_out_batches += 1
        if not is_first:
            return []
        samples, sets = self._data.rows[split].samples, self._data.sets.get(split)
        rows = np.arange(len(samples))
        completions = self._sampler.complete(models, split, self._prompts(split, rows), group_size=1, first=0)
        judged = self._judge(samples, rows, completions)
        name = "validation" if split == Split.valid else "test"
        self._judge.log(samples, rows, completions, judged, iteration=get_train_state().iteration, split=name)
        if not stage_of(models[-1]).post_process:
            return []
        parts = [part for part in np.split(rows, sets.edges[1:-1]) if len(part)] if sets else [rows]
        # Megatron would report a mean of nothing as 0.
        scored = [name for name, (_, count) in self._judge.sums(judged, completions).items() if count]
        sums = [self._judge.sums(judged, completions, part) for part in parts]
        reports = [self._as_report({"reward": (math.nan, 1)} | {name: each[name] for name in scored}) for each in sums]
        self.set_losses.expect([int(part[0]) for part in parts])
        self.set_losses.add(reports)
        return reports

    def _as_report(self, sums: Sums) -> Report:
        """Megatron adds up the replicas' reports, and all of them have the same."""
        self.more_metrics.update({name: name for name in sums})
        sums = {"lm loss": (-sums["reward"][0], sums["reward"][1]), **sums}
        is_first = parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0
        return dict(zip(sums, device.current().upload(torch.tensor(list(sums.values())) * is_first), strict=True))


@contextlib.contextmanager
def _at_temperature(stage: GPTModel, temperature: float) -> Iterator[None]:
    """Backward keeps the head that forward had."""
    if not stage.post_process or temperature == 1:
        yield
        return
    layer, head = stage.output_layer, stage.output_layer.head
    layer.head = head.at_temperature(temperature)
    try:
        yield
    finally:
        layer.head = head
