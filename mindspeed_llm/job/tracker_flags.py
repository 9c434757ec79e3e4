"""`--report-to`: which trackers a job has, and what each is told about its run."""

import os
from argparse import Namespace
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path

from megatron.training.global_vars import _wandb_run_id

from mindspeed_llm import __version__
from mindspeed_llm.errors import UserError
from mindspeed_llm.job.arguments import Arguments, plain
from mindspeed_llm.job.idle import switch_off
from mindspeed_llm.training.run import Job
from mindspeed_llm.training.trackers.clients import CLIENTS
from mindspeed_llm.training.trackers.protocol import Run
from mindspeed_llm.training.trackers.redaction import Value, shown
from mindspeed_llm.training.trackers.reporting import reporting_to

_PROJECT = "mindspeed-llm"
# Logged even with their defaults, since runs are compared by them.
_ALWAYS = (
    *("seed", "optimizer", "min_lr", "lr_decay_style", "weight_decay", "clip_grad", "adam_beta1", "adam_beta2", "bf16"),
    *("world_size", "tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"),
)
_OF_THIS_RANK = ("rank", "local_rank")


def _trackers(args: Namespace) -> list[str]:
    asked = [*(args.report_to or ()), *(["wandb"] if args.wandb_project else ())]
    return [name for name in CLIENTS if name in asked]


def check(arguments: Arguments) -> None:
    args = arguments.args
    if "none" in (args.report_to or ()) and (others := _trackers(args)):
        raise UserError(f"--report-to none contradicts the flag that asks for {others[0]}. Leave one out.")
    switch_off(arguments, ("tracker_project", "run_name", "tracker_dir"), {"without --report-to": not _trackers(args)})
    for name in _trackers(args):
        if not _is_installed(CLIENTS[name].module):
            flag = f"--report-to {name}" if name in (args.report_to or ()) else "--wandb-project"
            raise UserError(f"{flag} needs a library. Run `pip install {CLIENTS[name].requirement}`, or leave it out.")


def _is_installed(module: str) -> bool:
    """A folder of logs that has its name is no library."""
    spec = find_spec(module)
    return spec is not None and spec.origin is not None


def tracking(arguments: Arguments, job: Job, first_iteration: int) -> AbstractContextManager[None]:
    args, (record,) = arguments.args, job.run_config.model.extra_checkpoint_metadata.values()
    run_id = record["run"]
    runs = [_run_for(name, arguments, run_id, first_iteration) for name in _trackers(args)]
    return reporting_to(runs, with_megatrons=bool(args.wandb_project and args.tensorboard_dir))


def _run_for(tracker: str, arguments: Arguments, run_id: str, first_iteration: int) -> Run:
    args = arguments.args
    folder = Path(args.tracker_dir or args.save or ".").absolute()
    project = args.tracker_project or os.environ.get(CLIENTS[tracker].project_variable) or _PROJECT
    name = args.run_name or (args.save and Path(args.save).absolute().name) or run_id[:8]
    if tracker == "wandb":  # Megatron's flags keep their meaning.
        folder = Path(args.wandb_save_dir or folder).absolute()
        project, name = args.wandb_project or project, args.wandb_exp_name or name
        run_id = args.wandb_run_id or _wandb_run_id(args.wandb_exp_name or run_id)
    if tracker == "tensorboard":  # A folder has one writer, and --tensorboard-dir's is Megatron.
        folder = Path(args.tensorboard_dir or folder / "tensorboard").absolute() / f"run-{run_id[:8]}"
    return Run(
        tracker=tracker,
        id=run_id,
        project=project,
        name=name,
        folder=str(folder),
        first_iteration=first_iteration,
        settings=_settings(arguments),
        entity=args.wandb_entity,
        is_verbose=args.verbose,
    )


def _settings(arguments: Arguments) -> dict[str, Value]:
    return {"command": arguments.config.command, "mindspeed_llm": __version__} | {
        name: shown(name, value)
        for name, value in sorted(vars(arguments.args).items())
        if not (name.startswith("_") or name in _OF_THIS_RANK)
        and (name in _ALWAYS or arguments.given(name) or plain(value) != plain(arguments.default_of(name)))
    }
