"""The samples that `compare` scores: those of `--data-path`, or else those that the checkpoint's run held out."""

import copy
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from mindspeed_llm import objectives
from mindspeed_llm.checkpoint.record import RunRecord
from mindspeed_llm.data.samples import Samples
from mindspeed_llm.data.splits import shares_of
from mindspeed_llm.errors import UserError
from mindspeed_llm.job import data_flags, job_file, sample_flags, sample_rows
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.config import Given
from mindspeed_llm.job.entries import gather
from mindspeed_llm.job.environment import Environment
from mindspeed_llm.job.loading import ResolvedModel
from mindspeed_llm.job.parsing import parse

_CURE = "Name records that it was not trained on with --data-path"
_USUAL_LENGTH = 2048


def samples_of(model: ResolvedModel, data: Mapping[str, Given], environment: Environment) -> Samples | None:
    """`data` is the flags that say what to read. None where files are not read."""
    return _of_files(model, data, environment) if "data_path" in data else _of_the_run(model, data, environment)


def is_unseen(model: ResolvedModel) -> bool:
    """Whether `plan` went on without a checkpoint or an adapter that is not on its machine."""
    arguments = model.arguments
    return any(name in arguments.config.given and not arguments.given(name) for name in ("load", "lora_load"))


def _of_files(model: ResolvedModel, data: Mapping[str, Given], environment: Environment) -> Samples | None:
    arguments, record = copy.copy(model.arguments), model.start.record
    objective = objectives.for_data("samples")
    given = {name: each.value for name, each in data.items()}
    arguments.args = args = Namespace(**vars(arguments.args) | given | {"stage": objective.name})
    if data_flags.named_paths(arguments)["data_path"][1]:
        raise UserError("--data-path: compare scores every record once, so it takes no weights. Give the paths alone.")
    sources = environment.find_data(arguments, trains=False)
    if sources is None or model.encoder is None:
        return None
    (corpus,) = data_flags.load_corpora(arguments, sources, model.encoder, trains=False).values()
    usual = record.training["seq_length"] if record else _USUAL_LENGTH
    length = args.seq_length if arguments.given("seq_length") else min(args.seq_length, usual)
    samples = sample_flags.samples_of("--data-path", corpus, length, objective)
    if samples.skipped or samples.truncated:
        environment.tell(
            f"note: at {length:,} tokens, {samples.truncated:,} record(s) lose the end of their answer and "
            f"{samples.skipped:,} are skipped. --seq-length sets that length."
        )
    return samples


def _of_the_run(model: ResolvedModel, data: Mapping[str, Given], environment: Environment) -> Samples | None:
    """Its job file says where they are, and its record what they must be."""
    if "map_keys" in data:
        raise UserError("--map-keys would be ignored without --data-path. Add that, or leave it out.")
    if is_unseen(model):
        return None
    checkpoint, record = model.start.checkpoint, model.start.record
    if checkpoint is None or record is None or (model.adapter and not record.adapter):
        raise UserError(f"only one of our checkpoints knows what its run held out. {_CURE}.")
    run, flag = f"the run in {checkpoint.folder}", _flag_of(record, checkpoint.folder)
    if model.encoder is None:
        return None
    length, context = record.training["seq_length"], model.arguments.args.seq_length
    try:
        arguments = _arguments_of(model, checkpoint.folder, record, data)
        sources = {flag: data_flags.find_sources(arguments, trains=True)[flag]}
        corpus = data_flags.load_corpora(arguments, sources, model.encoder, trains=True, continued=record)[flag]
    except (UserError, KeyError) as error:
        raise UserError(f"the records that {run} held out cannot be read again. {_CURE}. ({error})") from error
    if corpus.identity() != record.data[flag]:
        raise UserError(
            f"{' '.join(corpus.names)} does not give the tokens that {run} had: the records or the chat template "
            f"have changed, so what it held out is unknown. {_CURE}."
        )
    samples = sample_flags.samples_of(flag, corpus, length, objectives.of(arguments.args))
    if flag == "--data-path":
        samples = sample_rows.held_out(corpus, samples, record.training)
    if samples.labels is not None:
        if not samples.labels.any():
            raise UserError(f"{run} held out no desirable answer. {_CURE}.")
        samples = samples.take(samples.labels.nonzero()[0])
    if (longest := min(length, int((samples.spans[:, 0, 2] - samples.spans[:, 0, 1]).max()))) > context:
        raise UserError(f"{run} held out a record of {longest:,} tokens. Raise --seq-length from {context:,} to that.")
    return samples


def _flag_of(record: RunRecord, folder: Path) -> str:
    """The one whose data the run validated on."""
    if objectives.OBJECTIVES[record.training["stage"]].reads_text:
        raise UserError(f"the run in {folder} held out a stretch of text, and no records. {_CURE}.")
    if record.training["stage"] == "grpo" or record.training.get("distill_on_policy"):
        raise UserError(
            f"the run in {folder} held out prompts, with no answers to score. Name records that have answers with "
            f"--data-path, or use `evaluate --stage {record.training['stage']}`."
        )
    if "--valid-data-path" in record.data:
        return "--valid-data-path"
    if not (record.training["split"] and shares_of(record.training["split"])[1]):
        raise UserError(f"the run in {folder} held nothing out for validation. {_CURE}.")
    return "--data-path"


def _arguments_of(model: ResolvedModel, folder: Path, record: RunRecord, data: Mapping[str, Given]) -> Arguments:
    config, own = model.arguments.config, model.arguments.args
    stored = parse("finetune", gather(["--config", str(job_file.path_in(folder))]), config.parser)
    arguments = Arguments.of(replace(stored, given={**stored.given, **data}, dialect=config.dialect), lambda note: None)
    arguments.translate("finetune", lambda flag, path: False)
    data_flags.check_data_is_named(arguments, trains=True)
    vars(arguments.args).update(stage=record.training["stage"], vocab_size=own.vocab_size, chat_template=None)
    arguments.args.data_cache_path = own.data_cache_path or arguments.args.data_cache_path
    return arguments
