"""Whether a job's reference is a copy of its starting adapters, and where that comes from."""

from mindspeed_llm import objectives
from mindspeed_llm.errors import UserError
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.resume import Start
from mindspeed_llm.peft.settings import AdapterSettings
from mindspeed_llm.training.reference import StartingAdapters


def starting_adapters(
    arguments: Arguments, start: Start, adapter: AdapterSettings | None, *, trains: bool
) -> StartingAdapters | None:
    args, objective = arguments.args, objectives.of(arguments.args)
    if adapter is None or not objective.keeps_start(vars(args)):
        return None
    stored = start.record.training if start.record and start.record.adapter else {}
    is_same_run = start.continues if trains else stored.get("stage") == objective.name
    if start.checkpoint is None or not is_same_run:
        return StartingAdapters()
    if not objective.keeps_start(stored):
        asked = arguments.spelt(objective.reference_setting or "stage")
        anew = ", or start a new run with --load, --finetune and another --save" if trains else ""
        raise UserError(
            f"{asked}: the run in {start.checkpoint.folder} had its base as the reference, and did not keep the "
            f"adapters that it began with. Leave the flag out{anew}."
        )
    return StartingAdapters(start.checkpoint.path)
