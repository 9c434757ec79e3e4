"""`compare`: a fine-tune and its base, on the same held-out samples."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from mindspeed_llm.checkpoint import new_rows
from mindspeed_llm.checkpoint.record import Checkpoint
from mindspeed_llm.checkpoint.sources import Weights, open_base
from mindspeed_llm.data.samples import Samples
from mindspeed_llm.errors import UserError
from mindspeed_llm.hf.loading import HfWeights
from mindspeed_llm.inference import comparison
from mindspeed_llm.inference.comparison import Measured
from mindspeed_llm.inference.decoding import Decoding
from mindspeed_llm.inference.model import LanguageModel
from mindspeed_llm.job import held_out, isolation, loading
from mindspeed_llm.job.config import JobConfig
from mindspeed_llm.job.environment import Environment
from mindspeed_llm.job.loading import ResolvedModel
from mindspeed_llm.job.megatron_errors import refusals_as_errors
from mindspeed_llm.job.prompts import decoding_of
from mindspeed_llm.models.adapted import AdaptedGPTModel
from mindspeed_llm.models.gpt import model_config

type Row = dict[str, object]

TUNED, BASE, BASE_4BIT = "tuned", "base", "base_4bit"
_OF_THE_DATA = ("data_path", "map_keys", "workers", "eval_samples")
_OF_A_RUN = ("split", "split_method", "split_seed", "valid_data_path", "json_keys", "stage")
_LARGEST_EXPONENT = 700


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """
    Attributes:
        base: Where it is not `tuned` with its adapters off. The two are never in memory together.
        samples: None where files are not read.
    """

    tuned: ResolvedModel
    base: ResolvedModel | None
    samples: Samples | None
    decoding: Decoding

    @property
    def largest(self) -> ResolvedModel:
        return self.base or self.tuned


def resolve(config: JobConfig, environment: Environment) -> Comparison:
    """The start of `compare`, and so of its `plan`."""
    if name := next(filter(config.given.__contains__, _OF_A_RUN), None):
        raise UserError(
            f"compare takes no {config.given[name].flag}. It scores what the run in --load held out, or all of the "
            "records in --data-path."
        )
    options, data = config.namespace(), {name: config.given[name] for name in _OF_THE_DATA if name in config.given}
    decoding, found = decoding_of(options), options.load and Checkpoint.find("--load", options.load)
    # Nothing but the comparison needs the base of a run that was trained in full.
    left_out = {*data, *(["base"] if found and found.record and not found.record.base else [])}
    for_model = replace(config, given={name: each for name, each in config.given.items() if name not in left_out})
    tuned = loading.resolve_model(for_model, environment)
    with environment.hub.active():
        base = _base_of(tuned, config, environment)
        samples = held_out.samples_of(tuned, data, environment)
    if samples is not None and "eval_samples" in data:
        samples = samples.take(comparison.spread(options.eval_samples, len(samples)))
    return Comparison(tuned=tuned, base=base, samples=samples, decoding=decoding)


def _base_of(tuned: ResolvedModel, config: JobConfig, environment: Environment) -> ResolvedModel | None:
    options, adapter, record = config.namespace(), tuned.adapter, tuned.start.record
    if not (options.load or options.lora_load):
        raise UserError(
            "there is no fine-tune to compare. Give its checkpoint to --load, or its adapter to --lora-load."
        )
    if not (options.original_base or (adapter and adapter.quantization)):
        raise UserError("--no-original-base would be ignored without a 4-bit base. Leave it out.")
    if adapter and (options.lora_load or (record and record.adapter) or held_out.is_unseen(tuned)):
        if not (adapter.quantization and options.original_base):
            return None
        return _with_weights(tuned, replace(tuned.weights, adapter=replace(adapter, quantization=None)))
    if adapter:
        name = "qlora" if options.qlora else "lora_r"
        raise UserError(f"{tuned.arguments.flag(name)}: --load {options.load} has no adapters. Leave the flag out.")
    if held_out.is_unseen(tuned):
        return None
    moved_to = options.base or options.hf_model
    if record and record.base:
        reference, moved_to = record.base, moved_to if record.base["kind"] == HfWeights.kind else options.base
        rows = new_rows.in_reference(reference)
    elif record and record.origin and (location := record.started_from or moved_to):
        reference = {"kind": HfWeights.kind, "location": location, "digest": record.origin}
        rows = record.new_rows
    elif record and record.origin:
        raise UserError(f"--load {options.load} does not say where its base is. Name that with --base.")
    else:
        raise UserError(
            f"--load {options.load} does not record a Hugging Face model that it started from, so it has no base. "
            "`evaluate` scores any one model."
        )
    if not environment.reads_files:
        return None
    initial = open_base(reference, moved_to, vars(tuned.arguments.args))
    return _with_weights(tuned, Weights(initial=initial, new_rows=rows))


def _with_weights(model: ResolvedModel, weights: Weights) -> ResolvedModel:
    with refusals_as_errors():
        config = model_config(model.arguments.args, weights.adapter)
    return replace(model, config=config, weights=weights, adapter=weights.adapter)


def run(job: Comparison) -> list[Row]:
    """What `--json` prints: a row for each model, and then one for each answered record."""
    assert job.samples is not None
    questions = comparison.questions_of(job.samples, job.tuned.arguments.args.answers)
    measure = functools.partial(comparison.measure, samples=job.samples, questions=questions, decoding=job.decoding)
    model = job.tuned.build()
    stop_tokens, decode = model.chat_stop_tokens, model.prompts.encoder.decode
    measured = {TUNED: measure(model)}
    if adapter := job.tuned.adapter:
        with _as_base(model):
            measured[BASE_4BIT if adapter.quantization else BASE] = measure(model)
    if job.base is not None:
        del model
        isolation.free_memory()
        with _as_base(model := job.base.build()):
            measured[BASE] = measure(model)
    answers: list[Row] = [
        {
            "record": question.number,
            "prompt": decode(question.prompt),
            "answer": decode(question.answer[: -1 if question.answer[-1] in stop_tokens else None]),
            **{name: each.answers[place] for name, each in measured.items()},
        }
        for place, question in enumerate(questions)
    ]
    return [*_losses(measured), *answers]


@contextlib.contextmanager
def _as_base(model: LanguageModel) -> Iterator[None]:
    with contextlib.ExitStack() as switched_off:
        for stage in model.pipeline.stages:
            if isinstance(stage, AdaptedGPTModel):
                switched_off.enter_context(stage.without_adapters())
        yield


def _losses(measured: Mapping[str, Measured]) -> Iterator[Row]:
    for name, each in measured.items():
        tokens = int(each.tokens.sum())
        loss = float(each.losses.sum()) / tokens
        row: Row = {"model": name, "loss": loss, "perplexity": math.exp(min(loss, _LARGEST_EXPONENT))}
        row |= {"records": len(each.losses), "tokens": tokens}
        yield row if name == TUNED else row | {"tuned_is_better_on": int((measured[TUNED].losses < each.losses).sum())}
