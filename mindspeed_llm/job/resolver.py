"""The start of `pretrain`, `finetune` and `evaluate`, and so of their `plan`: each check, before a model is built."""

import os
import uuid
from dataclasses import asdict, dataclass, replace

from megatron.training.utils.common_utils import setup_multi_storage_client

from mindspeed_llm import digests, objectives
from mindspeed_llm.checkpoint.legacy.weights import RankWeights
from mindspeed_llm.checkpoint.record import RunRecord
from mindspeed_llm.checkpoint.recovery import Recovery
from mindspeed_llm.checkpoint.saving import SavePolicy
from mindspeed_llm.checkpoint.sources import Weights, reference_to
from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.errors import UserError
from mindspeed_llm.hf.loading import HfWeights
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.hub.session import Session
from mindspeed_llm.inference.prompts import Prompts
from mindspeed_llm.job import (
    best_flags,
    data_flags,
    job_data,
    length,
    lineage,
    model_flags,
    older_runs,
    references,
    refusals,
    resume,
    revisions,
    rollouts,
    save_flags,
    stages,
    teachers,
    terminators,
    training_flags,
    vocabulary,
    weight_sources,
)
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.config import JobConfig
from mindspeed_llm.job.environment import Environment
from mindspeed_llm.job.megatron_errors import refusals_as_errors
from mindspeed_llm.job.options import TaskOptions
from mindspeed_llm.peft.settings import AdapterSettings
from mindspeed_llm.training.best import BestCheckpoint
from mindspeed_llm.training.run import Job
from mindspeed_llm.training.sample_answers import SampleAnswers
from mindspeed_llm.training.step import side_metrics


@dataclass(frozen=True, kw_only=True)
class ResolvedJob:
    """Nothing has been written yet but the token cache. Where files are not read, `data` and `encoder` are empty."""

    arguments: Arguments
    trains: bool
    start: resume.Start
    adapter: AdapterSettings | None
    sources: data_flags.SourcesByFlag | None
    data: job_data.Data
    encoder: Encoder | None
    job: Job
    policy: SavePolicy
    best: BestCheckpoint | None
    recovery: Recovery | None
    length: length.Length
    hub: Session
    teacher: teachers.ResolvedTeacher | None


def begin(arguments: Arguments, command: str, environment: Environment) -> str:
    """The checks that need only the flags. Returns the command that they amount to."""
    args = arguments.args
    command = arguments.translate(command, environment.is_absent)
    arguments.default({"transformer_impl": "local"})
    refusals.refuse_unsupported(arguments)
    args.enable_msc = args.enable_msc and not args.disable_msc_deprecated
    with refusals_as_errors():
        setup_multi_storage_client(args.enable_msc)
    return command


def resolve(config: JobConfig, environment: Environment) -> ResolvedJob:
    cache_folder = config.namespace().data_cache_path
    with environment.sharing_work(), environment.hub.active(), digests.remembering_in(cache_folder):
        return _resolve(config, environment)


def _resolve(config: JobConfig, environment: Environment) -> ResolvedJob:
    arguments = Arguments.of(config, environment.tell)
    if name := next(filter(arguments.given, TaskOptions.names()), None):
        raise UserError(f"{arguments.flag(name)} would be ignored without --task. Add that, or leave it out.")
    command = begin(arguments, config.command, environment)
    args, trains = arguments.args, command != "evaluate"
    digest = environment.check_flags_agree(arguments)
    if trains and args.save and os.path.isfile(args.save):
        raise UserError(f"--save {args.save} is a file, and cannot be written as a folder. Choose another place.")
    revisions.follow_checkpoint(arguments, environment, trains=trains)
    sources = _find_data(arguments, environment, trains=trains)

    has_unseen_weights = environment.drop_absent_weights(arguments)
    loaded = weight_sources.route_lora_load(arguments)
    recovery = environment.recover(arguments, digest) if args.save else None
    start = _find_start(arguments, environment, command, recovery)
    ranking = best_flags.inherit(arguments, start)
    refusals.refuse_for_objective(arguments)
    job_data.check(arguments, sources, trains=trains)

    hf_model = environment.described_model(arguments, start)
    has_weights = bool(has_unseen_weights or args.hf_model or start.checkpoint)
    adapter = training_flags.settle(arguments, start, hf_model, loaded, trains=trains, has_weights=has_weights)
    rollouts.settle(arguments)
    weight_sources.check(arguments, start, adapter, has_unseen_weights=has_unseen_weights)
    reference = references.starting_adapters(arguments, start, adapter, trains=trains)
    policy = save_flags.settle(arguments)
    best = best_flags.settle(arguments, environment, ranking, policy)
    if args.sample_prompt:
        refusals.refuse_for_generation(arguments)
    if trains and hf_model and hf_model.asks_for_balance_loss and not arguments.given("moe_aux_loss_coeff"):
        arguments.tell("note: the config's router_aux_loss_coef is not applied. --moe-aux-loss-coeff adds Megatron's.")
    encoder, tokenizer_size = environment.tokenizer(arguments, start)
    adapter, new_rows = vocabulary.settle(arguments, start, hf_model, encoder, adapter, loaded)
    model_flags.settle_vocabulary(arguments, tokenizer_size, start.rank_files)
    stages.settle_split(arguments, args.seq_length, updates_weights=trains and adapter is None)
    teacher = teachers.resolve(arguments, environment, start, encoder)

    if encoder is not None and sources is not None:
        data = job_data.prepare(
            arguments, sources, encoder, trains=trains, continued=start.record if start.continues else None
        )
        weights = weight_sources.plan_weights(arguments, start, hf_model, adapter, loaded, trains=trains, rows=new_rows)
        weights = replace(weights, is_read_once=bool(weights.initial or weights.reference))
        if trains and adapter and weights.initial:
            terminators.warn_if_untrained(arguments, weights.initial, encoder, _terminators(data), adapter)
    else:
        data, weights = job_data.assumed(arguments, trains=trains), unread_weights(arguments, start, adapter)
    if weights.initial is not None:
        args.perform_initialization = False
    run_length = length.settle(arguments, start, data.per_epoch) if trains else length.Length()
    if best:
        best_flags.check_data(arguments, data)
        run_length.is_finished = run_length.is_finished or best_flags.has_stopped(
            arguments, best, run_length.first_iteration
        )
    record = _record(arguments, environment, start, hf_model, weights, data, digest, teacher)
    job = replace(_job(arguments, environment, weights, record, data, encoder, run_length), reference=reference)
    return ResolvedJob(
        arguments=arguments,
        trains=trains,
        start=start,
        adapter=adapter,
        sources=sources,
        data=data,
        encoder=encoder,
        job=teacher.joined_to(job) if teacher else job,
        policy=policy,
        best=best,
        recovery=recovery,
        length=run_length,
        hub=environment.hub,
        teacher=teacher,
    )


def unread_weights(arguments: Arguments, start: resume.Start, adapter: AdapterSettings | None) -> Weights:
    if start.rank_files is not None:  # Their shapes are known without them.
        RankWeights(start.rank_files, vars(arguments.args))
    return Weights(adapter=adapter)


def _find_data(arguments: Arguments, environment: Environment, *, trains: bool) -> data_flags.SourcesByFlag | None:
    args = arguments.args
    if not (environment.needs_inputs or args.train_iters or args.train_samples or args.epochs):
        args.train_iters = length.ASSUMED_STEPS
    if environment.needs_inputs or args.mock_data or data_flags.named_paths(arguments):
        data_flags.check_data_is_named(arguments, trains=trains)
    sources = environment.find_data(arguments, trains=trains)
    if not trains:
        training_flags.switch_training_off(arguments)
        kind = data_flags.kind_of_data(args, sources, has_json_keys=arguments.given("json_keys"))
        # Of pairs, it scores the chosen answers unless --stage says otherwise.
        args.stage = args.stage or objectives.for_data("text" if kind == "text" else "samples").name
    return sources


def _find_start(
    arguments: Arguments, environment: Environment, command: str, recovery: Recovery | None
) -> resume.Start:
    newest = recovery.iteration if recovery else None
    start = resume.choose_start(arguments, trains=command != "evaluate", newest=newest)
    start = resume.settle_objective(arguments, start, command)
    environment.check_agree({"the checkpoint to start from": start.checkpoint and start.checkpoint.identity()})
    if start.checkpoint and not newest:
        environment.check_whole(start.checkpoint)
    return start


def _terminators(data: job_data.Data) -> set[int]:
    found = {each.terminator for corpus in data.corpora.values() for each in corpus.manifests}
    return {token for token in found if token is not None}


def _carried_from(weights: Weights) -> dict[str, str] | None:
    return reference_to(weights.initial) if isinstance(weights.initial, HfWeights) and weights.initial.carries else None


def _record(
    arguments: Arguments,
    environment: Environment,
    start: resume.Start,
    hf_model: HfModel | None,
    weights: Weights,
    data: job_data.Data,
    digest: str | None,
    teacher: teachers.ResolvedTeacher | None,
) -> RunRecord:
    """Also has Megatron validate the arguments."""
    earlier, has_read = start.record or RunRecord(), environment.reads_files
    training = training_flags.finish(arguments, start) | (teacher.recorded if teacher else {})
    begins_here = has_read and (isinstance(weights.initial, HfWeights) or (earlier.origin and start.is_own_run))
    base = weights.initial if weights.adapter else weights.reference
    record = RunRecord(
        run=(earlier.run if start.is_own_run else None) or environment.rank_zeros(uuid.uuid4().hex),
        command=digest,
        terminators=sorted(_terminators(data).union(earlier.terminators)),
        token_format=older_runs.token_format(data.corpora),
        keeps_equal_pairs=bool(start.continues and start.record and start.record.keeps_equal_pairs),
        architecture=model_flags.architecture_of(arguments),
        defaults=model_flags.defaults_of(arguments),
        training=training,
        data={flag: corpus.identity() for flag, corpus in data.corpora.items()} if has_read else earlier.data,
        origin=hf_model.digest() if hf_model and begins_here else earlier.origin,
        adapter=asdict(weights.adapter) if weights.adapter else None,
        base=reference_to(base, weights.new_rows) if base else None,
        carried_from=earlier.carried_from or _carried_from(weights),
        hf_files=earlier.hf_files or (hf_model.config_files() if hf_model else {}),
        revisions=environment.hub.revisions(),
        started_from=lineage.started_from(start, hf_model),
        runs=lineage.runs(start, arguments.args.stage, data.corpora),
        new_rows=earlier.new_rows | {id: list(pieces) for id, pieces in weights.new_rows.items()},
    )
    if has_read and start.continues and start.checkpoint and start.record:
        updated = older_runs.comparable(arguments, start.record, record, data.corpora, hf_model)
        start = replace(start, checkpoint=replace(start.checkpoint, record=updated))
    resume.check_same_run(arguments, start, record, has_read=has_read)
    environment.check_agree(
        {
            "their data": record.data,
            "the model's weights": [record.origin, record.base and record.base["digest"]],
            "the model's config": [record.architecture, record.training, record.adapter],
        }
    )
    return record


def _job(
    arguments: Arguments,
    environment: Environment,
    weights: Weights,
    record: RunRecord,
    data: job_data.Data,
    encoder: Encoder | None,
    run_length: length.Length,
) -> Job:
    args, objective, answers = arguments.args, objectives.of(arguments.args), []
    if args.sample_prompt and encoder is not None:
        prompts = Prompts(
            encoder,
            min(max(args.seq_length, args.max_position_embeddings), model_flags.dense_length(args)),
            args.vocab_size,
        )
        answers = [SampleAnswers(args, prompts, record, is_chat=bool(_terminators(data)))]
    with refusals_as_errors():
        job = Job.configure(args, weights, record, answers, environment.store)
    return replace(
        job,
        forward_step=objective.forward_step(args),
        sampler=rollouts.sampler_of(arguments, encoder, record, data),
        reported={**objective.metrics, **side_metrics(args)},
        extra_samples=run_length.extra_samples,
        more_callbacks=run_length.callbacks,
    )
