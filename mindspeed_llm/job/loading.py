"""From flags to a loaded model, without Megatron's training loop or its global arguments."""

import contextlib
import dataclasses
import datetime
import functools
import json
import os
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.utils import unwrap_model
from megatron.training.models.gpt import GPTModelConfig

from mindspeed_llm import console, device, objectives, sharing
from mindspeed_llm.checkpoint.sources import Weights, open_stored
from mindspeed_llm.checkpoint.stored import StoredWeights
from mindspeed_llm.config import LayerSettings
from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.errors import UserError
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.inference import graphs
from mindspeed_llm.inference.decoding import Decoding
from mindspeed_llm.inference.model import LanguageModel
from mindspeed_llm.inference.prompts import Prompts, stop_tokens
from mindspeed_llm.job import (
    adapter_flags,
    idle,
    indexer_flags,
    layout,
    model_flags,
    mtp_flags,
    refusals,
    resolver,
    resume,
    revisions,
    stages,
    vocabulary,
    weight_sources,
)
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.config import JobConfig
from mindspeed_llm.job.environment import Environment, host_group_of
from mindspeed_llm.job.megatron_errors import refusals_as_errors, validate
from mindspeed_llm.job.options import TEMPLATE_FLAGS
from mindspeed_llm.job.prompts import GivenPrompt, decoding_of, given_prompts
from mindspeed_llm.job.tasks import LocalTasks
from mindspeed_llm.models.gpt import model_config
from mindspeed_llm.models.rope import context_length
from mindspeed_llm.peft.settings import AdapterSettings

_DEFAULT_BATCH = 8
_TYPICAL_LENGTH = 512  # For weighing the stages: few texts fill a long context.


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the command is to do with the model."""

    decodings: Mapping[str, Decoding] = field(default_factory=dict)
    prompts: Sequence[GivenPrompt] = ()
    local_tasks: LocalTasks | None = None


@dataclass(frozen=True, kw_only=True)
class ResolvedModel:
    """A checked model, before any rank has built it. Where files are not read, it has no `encoder`."""

    arguments: Arguments
    request: Request
    start: resume.Start
    config: GPTModelConfig
    weights: Weights
    adapter: AdapterSettings | None
    encoder: Encoder | None
    hf_files: Mapping[str, str]
    terminators: Sequence[int]

    @functools.cached_property
    def prompts(self) -> Prompts:
        assert self.encoder is not None
        return Prompts(self.encoder, self.arguments.args.seq_length, self.arguments.args.vocab_size)

    @property
    def generation_config(self) -> dict[str, object]:
        return json.loads(self.hf_files.get("generation_config.json", "{}"))

    def build(self) -> LanguageModel:
        args = self.arguments.args
        stops = stop_tokens({name: json.loads(text) for name, text in self.hf_files.items()}, self.prompts.encoder)
        stops.update(self.terminators, [self.prompts.chat_encoder.terminator()] if args.prompt_type else [])
        own, has_graphs = self.built_stages(self.weights), args.device_graphs == "on"
        return LanguageModel(own, self.prompts, stops, args.micro_batch_size, args.seed, has_graphs=has_graphs)

    def built_stages(self, weights: Weights) -> list[GPTModel]:
        config = self.config
        config.transformer.variable_seq_lengths = True
        config.pre_wrap_hooks.append(weights.install)
        _join_ranks(self.arguments.args)
        groups = ProcessGroupCollection.use_mpu_process_groups()
        with refusals_as_errors(also_failures=False):
            built = config.get_builder_cls()(config).build_distributed_models(groups, wrap_with_ddp=False)
        return [stage.eval().requires_grad_(False) for stage in unwrap_model(built)]


def is_inference(config: JobConfig) -> bool:
    """Whether it runs without Megatron's loop, and so is for `resolve_model`."""
    return config.command in ("generate", "chat", "compare", "load") or "task" in config.given


def resolve_together(config: JobConfig) -> ResolvedModel:
    """Where every rank of a launcher asks for the model."""
    with together(config) as environment:
        return resolve_model(config, environment)


@contextlib.contextmanager
def together(config: JobConfig) -> Iterator[Environment]:
    """The ranks share the work of resolving, and fail as one."""
    with (
        contextlib.closing(host_group_of(config)) as host_group,
        host_group.failing_together(),
        sharing.among(host_group),
    ):
        yield Environment(console.note)


def resolve_model(config: JobConfig, environment: Environment) -> ResolvedModel:
    """The start of `generate`, `chat`, `evaluate --task` and `api.load`, and so of their `plan`."""
    with environment.hub.active():
        return _resolve_model(config, environment)


def _resolve_model(config: JobConfig, environment: Environment) -> ResolvedModel:
    arguments = Arguments.of(config, environment.tell)
    args, request = arguments.args, _request(arguments, environment)
    resolver.begin(arguments, "generate", environment)
    arguments.default({"micro_batch_size": _DEFAULT_BATCH})
    if name := next(filter(arguments.given, refusals.FOR_TRAINING), None):
        raise UserError(f"{arguments.flag(name)} has no use in generating text or running a --task. Leave it out.")
    vars(args).update(skip_train=True, perform_initialization=False, global_batch_size=None)
    args.stage = objectives.for_data("text").name

    revisions.follow_checkpoint(arguments, environment, trains=False)
    has_unseen_weights = environment.drop_absent_weights(arguments)
    loaded = weight_sources.route_lora_load(arguments)
    start = resume.choose_start(arguments, trains=False)
    if not (has_unseen_weights or args.hf_model or start.checkpoint):
        raise UserError("there is no model to run. Give --hf-model, or --load with one of our checkpoints.")
    hf_model = environment.described_model(arguments, start)
    if start.checkpoint and not (start.record or hf_model or args.num_layers):
        raise UserError(f"--load {args.load} does not say what model it holds. Add its model's flags, or --hf-model.")
    adapter = _settle_model(arguments, start, hf_model, loaded)
    weight_sources.check(arguments, start, adapter, has_unseen_weights=has_unseen_weights)
    encoder, tokenizer_size = environment.tokenizer(arguments, start)
    adapter, new_rows = vocabulary.settle(arguments, start, hf_model, encoder, adapter, loaded)
    model_flags.settle_vocabulary(arguments, tokenizer_size, start.rank_files)
    stages.settle_split(arguments, min(args.seq_length, _TYPICAL_LENGTH), updates_weights=False)

    if environment.reads_files:
        weights = weight_sources.plan_weights(arguments, start, hf_model, adapter, loaded, trains=False, rows=new_rows)
        weights = _with_stored(args, weights, start, loaded)
    else:
        weights = resolver.unread_weights(arguments, start, adapter)
    validate(args)
    with refusals_as_errors():
        model = model_config(args, weights.adapter)
    return ResolvedModel(
        arguments=arguments,
        request=request,
        start=start,
        config=model,
        weights=weights,
        adapter=adapter,
        encoder=encoder,
        hf_files=start.record.hf_files if start.record else hf_model.config_files() if hf_model else {},
        terminators=start.record.terminators if start.record else (),
    )


def _request(arguments: Arguments, environment: Environment) -> Request:
    args, command = arguments.args, arguments.config.command
    if command == "evaluate":
        local_tasks = arguments.local_tasks()
        if (name := next(filter(vars(args).get, TEMPLATE_FLAGS), None)) and not args.apply_chat_template:
            raise UserError(
                f"{arguments.flag(name)} would be ignored without --apply-chat-template. Add that, or leave it out."
            )
        return Request(local_tasks=local_tasks)
    if command in ("load", "compare"):
        return Request()
    if command == "chat":
        arguments.imply("chat", chat=True)
    decodings = arguments.decodings(decoding_of)
    return Request(decodings=decodings, prompts=given_prompts(arguments, environment))


def _settle_model(
    arguments: Arguments, start: resume.Start, hf_model: HfModel | None, loaded: weight_sources.LoadedAdapter | None
) -> AdapterSettings | None:
    args = arguments.args
    mtp_flags.before_the_model(arguments, start, hf_model, trains=False)
    indexer_flags.before_the_model(arguments, hf_model)
    model_flags.adopt_model(arguments, hf_model, start.checkpoint, start.rank_files)
    indexer_flags.settle_model(arguments, start, hf_model)
    adapter = adapter_flags.settle_adapter(arguments, start, hf_model, loaded)
    mtp_flags.settle(arguments, start, trains=False, has_adapters=adapter is not None)
    if not (length := args.max_position_embeddings or args.seq_length):
        raise UserError("the model's context has no size. Give --max-position-embeddings.")
    args.max_position_embeddings = context_length(vars(args) | {"max_position_embeddings": length})
    args.seq_length = args.seq_length or min(args.max_position_embeddings, model_flags.dense_length(args))
    if args.seq_length > model_flags.dense_length(args):
        raise UserError(
            f"--seq-length {args.seq_length} is past this model's index_topk. Its sparse attention generates only up "
            f"to there, where it is dense. Use {model_flags.dense_length(args)} or less."
        )
    args.indexer_loss_coeff = 0.0
    _check(arguments)
    return adapter


def _check(arguments: Arguments) -> None:
    args = arguments.args
    args.bias_dropout_fusion = False  # It would compile a kernel for one addition.
    arguments.default(
        {"moe_token_dispatcher_type": "alltoall", "distributed_timeout_minutes": device.current().timeout_minutes}
    )
    LayerSettings.of(args)
    refusals.refuse_combinations(arguments)
    refusals.refuse_for_generation(arguments)
    if args.context_parallel_size > 1:  # Its ranks would only be replicas.
        raise UserError(f"generating text does not work with {arguments.flag('context_parallel_size')}. Leave it out.")
    layout.data_parallel_size(arguments)
    layout.check_model_divides(arguments)
    idle.check(arguments, reads_data=False)
    if (obstacle := graphs.obstacle(args)) and args.device_graphs == "on":
        arguments.tell(f"note: --device-graphs does not work with {obstacle}, so it is off.")
    args.device_graphs = "on" if graphs.are_used(args.device_graphs, args) else "off"


def _with_stored(args: Namespace, weights: Weights, start: resume.Start, loaded: object) -> Weights:
    """With what training would leave to Megatron's loading."""
    if start.checkpoint and start.record and start.record.adapter:
        stored = StoredWeights(start.checkpoint.path)
        return dataclasses.replace(weights, factors=lambda name, shape: stored.whole(name))
    if weights.adapter and loaded is None:  # A bare 4-bit base: new adapters would add nothing.
        weights = dataclasses.replace(weights, adapter=dataclasses.replace(weights.adapter, targets=[]))
    if weights.initial is None and start.checkpoint:
        return dataclasses.replace(weights, initial=open_stored(start.checkpoint.path, vars(args)))
    return weights


def _join_ranks(args: Namespace) -> None:
    """Uses the groups that exist already, so that a program can load a second model, or one beside its own."""
    timeout, here = datetime.timedelta(minutes=args.distributed_timeout_minutes), device.current()
    if not dist.is_initialized():
        torch.cuda.set_device(0 if args.external_gpu_device_mapping else int(os.environ.get("LOCAL_RANK", 0)))
        store, rank = (dist.HashStore(), 0) if args.world_size == 1 else (None, int(os.environ["RANK"]))
        # Under torch_npu_run, torch does not take the size and the rank from the environment.
        dist.init_process_group(
            here.distributed_backend, timeout=timeout, world_size=args.world_size, rank=rank, store=store
        )
    sizes = {
        "tensor_model_parallel_size": parallel_state.get_tensor_model_parallel_world_size,
        "pipeline_model_parallel_size": parallel_state.get_pipeline_model_parallel_world_size,
        "expert_model_parallel_size": parallel_state.get_expert_model_parallel_world_size,
        "expert_tensor_parallel_size": parallel_state.get_expert_tensor_parallel_world_size,
        "virtual_pipeline_model_parallel_size": parallel_state.get_virtual_pipeline_model_parallel_world_size,
    }
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(
            **{name: getattr(args, name) for name in sizes},
            distributed_timeout_minutes=args.distributed_timeout_minutes,
            order="tp-cp-ep-pp-dp" if args.use_tp_pp_dp_mapping else "tp-cp-ep-dp-pp",
            create_gloo_process_groups=args.use_gloo_process_groups,
        )
    for name, size in sizes.items():
        if size() != getattr(args, name) and (args.num_experts or not name.startswith("expert")):
            raise UserError(f"this process has a {name} of {size()} already, and all of its models share one layout.")
    if not tensor_parallel.get_cuda_rng_tracker().get_states():
        tensor_parallel.model_parallel_cuda_manual_seed(args.seed)
