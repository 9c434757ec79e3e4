"""A second, frozen model beside the trained one, on the same ranks and in the same layout."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.models.gpt import GPTModelConfig
from torch import Tensor

from mindspeed_llm.layers.fused_divergence import Logits
from mindspeed_llm.layers.head import SegmentedColumnParallelLinear
from mindspeed_llm.models.gpt import stage_of
from mindspeed_llm.training.batch import Batch


class Teacher(Callback):
    """It has one stage on each pipeline rank, whatever virtual stages the student has.

    Args:
        config: With a hook that installs the weights.
        entries: How many of the vocabulary's first rows stand for the tokens that the two models share.
        timeout: Of the process groups that its experts may need.
    """

    stage: GPTModel

    def __init__(self, config: GPTModelConfig, entries: int, timeout: timedelta) -> None:
        self.config, self.entries, self._timeout = config, entries, timeout
        self._sending: tuple[dist.Work | None, Tensor] | None = None

    def on_data_init_start(self, context: CallbackContext) -> None:
        """The first event after Megatron has loaded the student."""
        builder, groups = self.config.get_builder_cls()(self.config), ProcessGroupCollection.use_mpu_process_groups()
        config = self.config.transformer
        if config.num_moe_experts and config.expert_model_parallel_size != groups.ep.size():
            _regroup_experts(groups, config.expert_model_parallel_size, self._timeout)
        with _without_virtual_stages():
            (built,) = builder.build_distributed_models(groups, wrap_with_ddp=False)
        self.stage = stage_of(built).eval().requires_grad_(False)

    @torch.no_grad()
    def final_states(self, batch: Batch) -> Tensor | None:
        """On the last pipeline stage, the [token, width] states of the batch's `head_rows`. All stages call it."""
        stage, group = self.stage, self.stage.pg_collection.pp
        if not stage.pre_process:
            stage.set_input_tensor(received := self._room_for(batch))
            dist.recv(received, dist.get_global_rank(group, group.rank() - 1), group)
        with _without_virtual_stages():
            output = stage(**batch.inputs(), output_processor=_chosen_states)
        stage.set_input_tensor(None)
        if stage.post_process:
            return output
        self.finish_sending()
        sent = output.to(stage.config.params_dtype).contiguous()
        self._sending = dist.isend(sent, dist.get_global_rank(group, group.rank() + 1), group), sent
        return None

    def finish_sending(self) -> None:
        if self._sending is not None and self._sending[0] is not None:
            self._sending[0].wait()
        self._sending = None

    def logits_of(self, states: Tensor) -> Logits:
        stage = self.stage
        weight = stage.shared_embedding_or_output_weight() if stage.share_embeddings_and_output_weights else None
        return stage.output_layer.logits_of(states, weight)

    def _room_for(self, batch: Batch) -> Tensor:
        """Every rank has the batch, so stages need not tell each other its shape."""
        config, (rows, tokens) = self.stage.config, batch.tokens.shape
        tokens //= config.tensor_model_parallel_size if config.sequence_parallel else 1
        rows *= config.cargo.widening if config.cargo else 1
        return batch.tokens.new_empty(tokens, rows, config.hidden_size, dtype=config.params_dtype)


@contextlib.contextmanager
def _without_virtual_stages() -> Iterator[None]:
    """Megatron's uneven splits ask the process for those, and not the model's config."""
    count = parallel_state.get_virtual_pipeline_model_parallel_world_size()
    parallel_state.set_virtual_pipeline_model_parallel_world_size(None)
    try:
        yield
    finally:
        parallel_state.set_virtual_pipeline_model_parallel_world_size(count)


def _regroup_experts(groups: ProcessGroupCollection, size: int, timeout: timedelta) -> None:
    """As Megatron would have grouped the ranks, had the job that expert-parallel size."""
    tensor, stages = groups.expt_tp.size(), groups.pp.size()
    replicas = dist.get_world_size() // (tensor * size * stages)
    grid = parallel_state.RankGenerator(tp=tensor, ep=size, dp=replicas, pp=stages, cp=1, order="tp-cp-ep-dp-pp")
    for name, axes in {"ep": "ep", "tp_ep": "tp-ep", "expt_dp": "dp"}.items():
        for ranks in grid.get_ranks(axes):
            group = parallel_state.create_group(ranks, timeout, group_desc=f"TEACHER_{name.upper()}")
            if dist.get_rank() in ranks:
                setattr(groups, name, group)


def _chosen_states(
    *, hidden_states: Tensor, output_layer: SegmentedColumnParallelLinear, context: Tensor, **_: object
) -> Tensor:
    return output_layer.chosen_states(hidden_states, context)
