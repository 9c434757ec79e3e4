"""`plan generate --trace`: one decoding step of a full batch at the end of its context, as one rank."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch.distributed as dist
from megatron.core.transformer import MegatronModule
from torch import Tensor

from mindspeed_llm import console, device
from mindspeed_llm.checkpoint.blanks import BlankWeights, blank_factor
from mindspeed_llm.checkpoint.sources import Weights
from mindspeed_llm.device.tracing.costs import bytes_of
from mindspeed_llm.device.tracing.meter import METER
from mindspeed_llm.device.tracing.rates import H100
from mindspeed_llm.device.tracing.step import Figures, Step
from mindspeed_llm.errors import UserError
from mindspeed_llm.inference.batches import STEPS_AHEAD
from mindspeed_llm.inference.generation import Engine
from mindspeed_llm.inference.pipeline import Pipeline
from mindspeed_llm.inference.ranks import Ranks
from mindspeed_llm.inference.rows import Row, Rules
from mindspeed_llm.inference.sampling import Sampler
from mindspeed_llm.job import trace
from mindspeed_llm.job.loading import ResolvedModel
from mindspeed_llm.models.blocks.cache import CacheStep, KeyValueCache

# A batch's first step compiles, and its second is captured.
_TRACED_STEP = 3
# The prefill chooses one, and the step after the traced one must begin.
_NEW_TOKENS = _TRACED_STEP + 2


class _Finished(BaseException):
    pass


class _LastRank(Ranks):
    """Of the only copy that has rows. No other rank exists to hear its decisions."""

    def __init__(self, copies: int) -> None:
        self.copies, self.copy, self.decides, self._group = copies, 0, True, None


class _MeteredPipeline(Pipeline):
    """Counts from the start of one pass to the start of the next."""

    metered: Step
    cache: KeyValueCache

    def __init__(self, stages: Sequence[MegatronModule], ranks: Ranks) -> None:
        super().__init__(stages, ranks)
        self._to_go = 1 + (_TRACED_STEP - 1) * self.depth

    def through(self, compute: Callable[[MegatronModule, Tensor | None], Tensor], tokens: int) -> Tensor | None:
        if self._to_go == 0:
            METER.begin_step()
        elif self._to_go < 0:
            self.metered = METER.end_step()
            raise _Finished
        self._to_go -= 1
        return super().through(compute, tokens)

    def step(
        self, stage: MegatronModule, received: Tensor | None, tokens: Tensor, positions: Tensor, cache: CacheStep
    ) -> Tensor:
        self.cache = cache.whole
        return super().step(stage, received, tokens, positions, cache)


def of(model: ResolvedModel, notes: list[str]) -> Figures:
    args, decoding = model.arguments.args, next(iter(model.request.decodings.values()))
    if decoding.num_beams > 1:
        raise UserError("--trace cannot follow --num-beams. Trace the job without that, or leave out --trace.")
    if args.seq_length <= _NEW_TOKENS:
        raise UserError(f"--trace needs room for {_NEW_TOKENS} new tokens. Give a larger --seq-length.")
    rank = args.world_size - 1
    trace.note_limits(args, notes)
    vars(args).update(rank=rank, use_gloo_process_groups=False)
    weights = Weights(initial=BlankWeights(vars(args)), adapter=model.weights.adapter, factors=blank_factor)
    with (
        trace.as_rank(rank, is_quiet=not args.verbose),
        trace.failures_in_one_line(),
        console.keeping_notes(notes),
        METER,
    ):
        backend = device.current().distributed_backend
        dist.init_process_group(backend, rank=rank, world_size=args.world_size, store=dist.HashStore())
        pipeline = _MeteredPipeline(model.built_stages(weights), _LastRank(args.data_parallel_size))
        rules = Rules(replace(decoding, max_new_tokens=_NEW_TOKENS), (), args.seq_length)
        prompt, count = [0] * (args.seq_length - _NEW_TOKENS), args.micro_batch_size * pipeline.depth
        engine = Engine(pipeline, has_graphs=args.device_graphs == "on")
        with contextlib.suppress(_Finished):
            engine.complete([[Row(number, prompt, rules) for number in range(count)]], Sampler(decoding), count)
    if pipeline.runs_ahead:
        notes.append(
            f"note: the host reads the tokens once in {STEPS_AHEAD} steps. The traced step is one of the rest."
        )
    figures = pipeline.metered.figures(0, with_times=device.current().name == "cuda")
    if figures["floor_ms"] is not None:
        read = _weight_bytes(pipeline, args.micro_batch_size) + pipeline.cache.bytes_up_to(args.seq_length)
        figures["floor_ms"] = round(1e3 * read / H100.best_bandwidth, 3)
    return figures


def _weight_bytes(pipeline: Pipeline, rows: int) -> float:
    """The least that a step reads: no table that it only looks rows up in, and the experts that its rows can reach."""
    config, total = pipeline.config, 0.0
    tokens = rows * (config.expert_model_parallel_size if pipeline.shares_experts else 1)
    reached = min(1, tokens * config.moe_router_topk / (config.num_moe_experts or 1))
    for stage in pipeline.stages:
        is_the_head = stage.post_process and stage.share_embeddings_and_output_weights
        for name, tensor in itertools.chain(stage.named_parameters(), stage.named_buffers()):
            if "embedding" not in name or (is_the_head and tensor is stage.shared_embedding_or_output_weight()):
                total += bytes_of(tensor) * (reached if ".experts." in name else 1)
    return total
