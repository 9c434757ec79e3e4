"""Settling `--keep-best` and `--early-stopping-patience`, with what the run's checkpoint remembers."""

from dataclasses import replace
from pathlib import Path

from megatron.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split
from megatron.core.datasets.utils import Split

from mindspeed_llm import objectives
from mindspeed_llm.checkpoint.ranking import Ranking
from mindspeed_llm.checkpoint.save_folder import SaveFolder
from mindspeed_llm.checkpoint.saving import SavePolicy
from mindspeed_llm.errors import UserError
from mindspeed_llm.job.arguments import Arguments, Source, plain
from mindspeed_llm.job.environment import Environment
from mindspeed_llm.job.job_data import Data
from mindspeed_llm.job.resume import Start
from mindspeed_llm.rewards import finding
from mindspeed_llm.training.best import BestCheckpoint

_SWITCHES = ("keep_best", "early_stopping_patience")
_SAMPLES = ("eval_samples", "full_validation")
# Other data is another run, but a resumed one may change these.
_BASIS = (*_SAMPLES, "eod_mask_loss", "reset_attention_mask", "reset_position_ids")


def inherit(arguments: Arguments, start: Start) -> Ranking | None:
    """Or a resume that left out --keep-best would delete the best."""
    stored = Ranking.of(start.checkpoint.path) if start.checkpoint and start.continues else None
    if stored is None:
        return None
    if not start.is_own_run:
        arguments.tell("note: the best checkpoint and the patience of the run in --load do not pass to another folder.")
        return None
    names_samples = any(map(arguments.given, (*_SAMPLES, "eval_iters")))
    inherited = {name: each for name, each in stored.settings.items() if not (names_samples and name in _SAMPLES)}
    arguments.default(inherited, Source.CHECKPOINT)
    return stored


def settle(
    arguments: Arguments, environment: Environment, stored: Ranking | None, policy: SavePolicy
) -> BestCheckpoint | None:
    args, objective, flag = arguments.args, objectives.of(arguments.args), _flag(arguments)
    if flag is None or args.skip_train:
        return None
    if args.keep_best and not args.save:
        raise UserError("--keep-best would be ignored without --save. Add that, or leave it out.")
    if not args.eval_interval:
        raise UserError(f"{flag} compares validations, and there is only one, at the end. Add --eval-interval N.")
    if objective.reads_text and arguments.given("eval_iters"):
        raise UserError(
            f"{flag} compares validations, and with --eval-iters each scores other samples. Use --eval-samples N."
        )
    by_batches = ("eval_iters", "eval_global_batch_size") if arguments.given("eval_iters") else ()
    ranking = Ranking(
        figure=f"validation_{objective.metrics.get(objective.judged_by, 'loss')}",
        higher_is_better=objective.higher_is_better,
        settings={name: getattr(args, name) for name in (*_SWITCHES, "eval_interval", *_SAMPLES)},
        basis={
            name: list(map(finding.from_anywhere, args.reward)) if name == "reward" else plain(getattr(args, name))
            for name in (*_BASIS, *by_batches, *objective.settings)
            if name not in objective.incidental
        },
    )
    if stored:
        listings = environment.from_hosts(SaveFolder(Path(args.save)).iterations)
        ranking = _carried_on(arguments, stored, ranking, {each for listing in listings for each in listing})
    return BestCheckpoint(ranking, objective.judged_by, args.metrics_file, saves_expire=policy.deletes_previous)


def _flag(arguments: Arguments) -> str | None:
    return next((arguments.flag(name) for name in _SWITCHES if getattr(arguments.args, name)), None)


def _carried_on(arguments: Arguments, stored: Ranking, new: Ranking, saved: set[int]) -> Ranking:
    if not arguments.args.keep_best:  # Or the next save would delete it, as if a better one had come.
        stored = replace(stored, only_as_best=[each for each in stored.only_as_best if each != stored.best])
    if changed := [name for name in stored.basis | new.basis if stored.basis.get(name) != new.basis.get(name)]:
        stays = f" Iteration {stored.best}, the best so far, stays in the folder." if stored.best in saved else ""
        arguments.tell(
            f"warning: {arguments.flag(changed[0])} has changed, so earlier validations cannot be compared, and the "
            f"best checkpoint and the patience start afresh.{stays}"
        )
        return replace(new, only_as_best=stored.only_as_best, former=sorted(stored.kept()))
    best = stored.leader(among=saved) if arguments.args.keep_best else None
    if arguments.args.keep_best and stored.best and stored.best not in saved:
        arguments.tell(
            f"warning: iteration {stored.best} was the best, but its checkpoint is gone. Another takes over."
        )
    return replace(stored, settings=new.settings, best=best)


def check_data(arguments: Arguments, data: Data) -> None:
    """Once it is divided."""
    args = arguments.args
    has_share = args.split and parse_and_normalize_split(args.split)[Split.valid.value]
    if not (Split.valid in data.rows if data.rows else has_share or args.valid_data_path):
        raise UserError(f"{_flag(arguments)} needs validation data. Give --split a share of it, or --valid-data-path.")


def has_stopped(arguments: Arguments, best: BestCheckpoint, iteration: int) -> bool:
    if not best.has_waited_enough():
        return False
    arguments.tell(
        f"{arguments.args.save} stopped early at iteration {iteration}: {best.ranking.why_it_stops()}. To go on, "
        "raise --early-stopping-patience, or give it 0."
    )
    return True
