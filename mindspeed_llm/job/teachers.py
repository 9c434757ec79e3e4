"""Resolving `--teacher`: a second model, checked as `evaluate` would check it in the student's layout."""

import contextlib
import copy
import functools
import hashlib
import json
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from pathlib import Path

from tokenizers import Tokenizer

from mindspeed_llm import objectives
from mindspeed_llm.checkpoint.blanks import BlankWeights, blank_factor
from mindspeed_llm.checkpoint.record import TRACKER
from mindspeed_llm.checkpoint.sources import Weights
from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.errors import UserError
from mindspeed_llm.hf.loading import HfWeights
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.job import layout, stages, training_flags
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.config import Given, JobConfig
from mindspeed_llm.job.environment import Environment
from mindspeed_llm.job.megatron_errors import refusals_as_errors, validate
from mindspeed_llm.job.resume import Start
from mindspeed_llm.models.gpt import model_config, uses_flash_attention
from mindspeed_llm.peft.settings import AdapterSettings, Quantization
from mindspeed_llm.training.run import Job
from mindspeed_llm.training.teacher import Teacher

# In a run record's `training`.
_KEY = "teacher_identity"
# All that the teacher takes from the student: the layout, the precision and the batches' form.
_SHARED = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "sequence_parallel", "use_tp_pp_dp_mapping"),
    *("context_parallel_size", "context_parallel_algo", "attention_mask_type", "bf16", "fp16", "device", "seed"),
    *("seq_length", "pack", "micro_batch_size", "global_batch_size", "trust_remote_code", "data_cache_path"),
    "output_layer_memory_mib",
)
_OF_EXPERTS = ("expert_model_parallel_size", "expert_tensor_parallel_size")


@dataclass(frozen=True, kw_only=True)
class ResolvedTeacher:
    """
    Attributes:
        adapter: Of a teacher in NF4, which is a 4-bit base with no adapters.
        model: Where files are not read, its weights are blank.
        recorded: What a run record's `training` gains.
    """

    arguments: Arguments
    adapter: AdapterSettings | None
    model: Teacher
    recorded: dict[str, object]

    def joined_to(self, job: Job) -> Job:
        return replace(job, forward_step=functools.partial(job.forward_step, teacher=self.model), reference=self.model)

    @property
    def own_expert_ranks(self) -> int | None:
        """None where it follows the student."""
        name = "expert_model_parallel_size"
        return getattr(self.arguments.args, name) if self.arguments.is_implied(name) else None

    def check_divides(self, sizes: Mapping[str, object]) -> None:
        """In a layout other than the job's."""
        trial = copy.copy(self.arguments)
        own = {"expert_model_parallel_size": size} if (size := self.own_expert_ranks) else {}
        trial.args = args = Namespace(**{**vars(trial.args), **sizes, **own})
        layout.check_model_divides(trial, self.model.config.transformer.architecture)
        if args.num_layers < args.pipeline_model_parallel_size:
            raise UserError("the teacher's layers cannot fill the stages.")


def resolve(
    student: Arguments, environment: Environment, start: Start, encoder: Encoder | None
) -> ResolvedTeacher | None:
    """Once the student's layout and vocabulary are settled. Leaves in `teacher` how to find it from any folder."""
    if not objectives.of(student.args).has_teacher:
        return None
    name = student.args.teacher
    if (Path(name).expanduser() / TRACKER).is_file():
        raise UserError(
            f"--teacher {name} is a checkpoint. Export it with `mindspeed-llm export`, and give the result."
        )
    hf_model = HfModel(name, config_only=not environment.reads_files, flag="--teacher")
    is_inherited = start.continues or (student.args.skip_train and not student.given("teacher"))
    stored = start.record.training.get(_KEY, {}) if start.record and is_inherited else {}
    with _as_the_teachers(name):
        arguments = _arguments_of(student, hf_model)
        adapter = training_flags.settle(arguments, Start(None), hf_model, None, trains=False, has_weights=True)
        args = arguments.args
        entries = _shared_entries(student.args, args, encoder, reads_files=environment.reads_files)
        _settle_as_the_student(arguments, student.args)
        stages.settle_split(arguments, args.seq_length, updates_weights=False)
        validate(args)
        if adapter is not None:  # A run keeps the codes that it began with, in any layout.
            codes = Quantization(**stored["quantization"]) if stored.get("quantization") else adapter.quantization
            adapter = replace(adapter, targets=[], quantization=codes)
        with refusals_as_errors():
            config = model_config(args, adapter)
    source = HfWeights(hf_model) if environment.reads_files else BlankWeights(vars(args))
    weights = Weights(initial=source, adapter=adapter, factors=blank_factor, is_read_once=environment.reads_files)
    config.pre_wrap_hooks.append(weights.install)
    config.transformer.variable_seq_lengths = True
    digest = _digest_of(hf_model) if environment.reads_files else stored.get("digest")
    environment.check_agree({"the teacher": digest})
    if start.checkpoint and stored and stored["digest"] != digest:
        anew = "" if student.args.skip_train else ", or start a new run with --load, --finetune and another --save"
        raise UserError(
            f"--teacher {name} is not the model that the run in {start.checkpoint.folder} learned from: its weights or "
            f"its config differ. Say where that one is now with --teacher{anew}."
        )
    student.args.teacher = hf_model.location
    timeout = timedelta(minutes=student.args.distributed_timeout_minutes)
    identity = {"digest": digest, "quantization": adapter and adapter.quantization and asdict(adapter.quantization)}
    return ResolvedTeacher(
        arguments=arguments, adapter=adapter, model=Teacher(config, entries, timeout), recorded={_KEY: identity}
    )


@contextlib.contextmanager
def _as_the_teachers(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"--teacher {name}: {error}") from error


def _arguments_of(student: Arguments, hf_model: HfModel) -> Arguments:
    own = student.args
    names = [*_SHARED, *(_OF_EXPERTS if hf_model.architecture.get("num_experts") else ())]
    names += ["ulysses_degree_in_cp"] if own.context_parallel_algo == "hybrid_cp_algo" else []
    given = {
        name: Given(student.flag(name), getattr(own, name), ())
        for name in names
        if getattr(own, name) != student.default_of(name)
    }
    given |= {"qlora": Given("--teacher-nf4", True, ())} if own.teacher_nf4 else {}
    # Its notes would repeat the student's.
    arguments = Arguments(JobConfig("evaluate", student.config.parser, given), lambda note: None)
    vars(arguments.args).update(
        stage=objectives.for_data("samples").name,
        hf_model=hf_model.name,
        transformer_impl="local",
        perform_initialization=False,
        enable_msc=own.enable_msc,
    )
    if size := own.teacher_expert_parallel_size:
        if not hf_model.architecture.get("num_experts"):
            raise UserError("it has no experts for --teacher-expert-parallel-size. Leave that out.")
        arguments.imply(f"--teacher-expert-parallel-size {size}", replacing=True, expert_model_parallel_size=size)
    training_flags.switch_training_off(arguments)
    return arguments


def _settle_as_the_student(arguments: Arguments, student: Namespace) -> None:
    """Each rank has the same rows of both heads, and both models get the same micro-batches."""
    args = arguments.args
    if args.vocab_size > student.padded_vocab_size:  # Neither the tokenizer nor the student has those.
        args.vocab_size = student.vocab_size
    args.unpadded_vocab_size, args.padded_vocab_size = args.vocab_size, student.padded_vocab_size
    args.micro_batch_tokens = student.micro_batch_tokens
    if uses_flash_attention(student) and not uses_flash_attention(args):
        raise UserError("its attention cannot keep samples apart that lie end to end. Choose another teacher.")
    if arguments.is_implied("expert_model_parallel_size") and student.use_tp_pp_dp_mapping:
        raise UserError("--teacher-expert-parallel-size does not work with --use-tp-pp-dp-mapping. Leave one out.")


def _shared_entries(student: Namespace, teacher: Namespace, encoder: Encoder | None, *, reads_files: bool) -> int:
    """How many rows of the heads stand for tokens. Refuses a teacher that means other tokens by them."""
    if not reads_files:  # `plan` compares the tokenizers where it has both.
        folders = student.tokenizer_model, teacher.tokenizer_model
        if student.add_tokens or not all(each and Path(each).expanduser().is_dir() for each in folders):
            return min(student.vocab_size, teacher.vocab_size)
    if student.tokenizer_type == teacher.tokenizer_type == "NullTokenizer":
        if student.vocab_size != teacher.vocab_size:
            raise UserError(
                f"it has {teacher.vocab_size} tokens and the student has {student.vocab_size}, and neither has a "
                "tokenizer to say which they share. Put the tokenizer's files into both folders."
            )
        return student.vocab_size
    if teacher.tokenizer_type == "NullTokenizer":
        raise UserError("it has no tokenizer to compare with the student's. Put its tokenizer's files into its folder.")
    if (tokenizer := (encoder or Encoder(copy.copy(student))).hugging_face) is None:
        raise UserError(f"its tokenizer cannot be compared with a {student.tokenizer_type}. Give the student the same.")
    own, theirs = tokenizer.get_vocab(), Encoder(teacher).hugging_face.get_vocab()
    if own != theirs and own != _as_in_the_file(Path(teacher.tokenizer_model)):
        _, token = min((id, token) for token, id in own.items() ^ theirs.items())
        ids = [f"{each[token]}" if token in each else "missing" for each in (theirs, own)]
        raise UserError(
            f"its tokenizer is not the student's: the token {token!r} is {ids[0]} there and {ids[1]} here. "
            f"Choose a teacher with the same tokenizer{', or leave out --add-tokens' * bool(student.add_tokens)}."
        )
    entries = min(max(own.values()) + 1, student.vocab_size)
    if teacher.vocab_size < entries:
        raise UserError(f"its vocab_size of {teacher.vocab_size} lacks some of the {entries} tokens. Choose another.")
    return entries


def _as_in_the_file(folder: Path) -> dict[str, int] | None:
    """Beside some families' configs, transformers adds that family's special tokens to any tokenizer."""
    file = folder / "tokenizer.json"
    return Tokenizer.from_file(str(file)).get_vocab() if file.is_file() else None


def _digest_of(hf_model: HfModel) -> str:
    config = json.loads(hf_model.config_files()["config.json"]) | {"transformers_version": None}
    return hashlib.sha256(json.dumps([hf_model.digest(), config], sort_keys=True).encode()).hexdigest()[:32]
