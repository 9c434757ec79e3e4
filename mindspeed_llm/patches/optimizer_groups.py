"""For LoRA+ and Muon. Parameters without the marks of `training.optimizer.groups` are treated as Megatron would."""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig, get_standard_config_overrides
from megatron.core.optimizer.emerging_optimizers import TensorParallelMuon
from megatron.core.optimizer.optimizer_config import ParamKey, ParamPredicate
from torch import Tensor

from mindspeed_llm.device.muon import BATCH_ELEMENTS
from mindspeed_llm.patching import Patch

type Overrides = dict[ParamKey, dict[str, float]]


def _lr_ratio(parameter: Tensor) -> float:
    return getattr(parameter, "lr_ratio", 1)


def _with_lr_ratios(original: Callable[..., MegatronOptimizer]) -> Callable[..., MegatronOptimizer]:
    @functools.wraps(original)
    def get_megatron_optimizer(
        config: OptimizerConfig,
        model_chunks: list[torch.nn.Module],
        config_overrides: Overrides | None = None,
        *args: object,
        **kwargs: object,
    ) -> MegatronOptimizer:
        for ratio in {_lr_ratio(each) for chunk in model_chunks for each in chunk.parameters()} - {1}:
            has_it = ParamPredicate(f"lr_ratio_{ratio}", lambda each, ratio=ratio: _lr_ratio(each) == ratio)
            others = get_standard_config_overrides(config) if config_overrides is None else config_overrides
            rates = {"max_lr": ratio * config.lr, "min_lr": ratio * config.min_lr}
            config_overrides = others | {ParamKey(predicate=has_it): rates}
        return original(config, model_chunks, config_overrides, *args, **kwargs)

    return get_megatron_optimizer


def _answering_for_stacks(answer: bool, original: Callable[[Tensor], bool]) -> Callable[[Tensor], bool]:
    return functools.wraps(original)(lambda param: answer if hasattr(param, "stacks_matrices") else original(param))


def _expert_by_expert(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(original)
    def orthogonalize(self: TensorParallelMuon, p: Tensor, grad: Tensor, **kwargs: object) -> Tensor:
        if grad.dim() != 3:
            return original(self, p, grad, **kwargs)
        group, axis, shape = self.pg_collection.expt_tp, getattr(p, "partition_dim", -1), list(grad.shape)
        is_split = axis > 0 and group.size() > 1 and self.tp_mode != "blockwise"
        if is_split:
            shape[axis] *= group.size()
        result, experts = torch.empty_like(grad), max(1, BATCH_ELEMENTS // (shape[1] * shape[2]))
        for source, target in zip(grad.split(experts), result.split(experts), strict=True):
            # The library's "distributed" mode would normalise a batch as one matrix.
            target.copy_(
                self.scaled_orthogonalize_fn(source, group, axis if is_split else None, "duplicated", shape[1:])
            )
        return result

    return orthogonalize


class _Broadcasts(list[dist.Work | None]):
    def wait(self) -> None:
        for work in filter(None, self):
            work.wait()


def _gather_by_broadcasts(
    local: Tensor, sizes: list[int], group: dist.ProcessGroup, *, out: Tensor | None = None, async_op: bool = False
) -> tuple[list[Tensor], _Broadcasts | None]:
    slots = list(out[: sum(sizes)].split(sizes)) if out is not None else [local.new_empty(size) for size in sizes]
    slots[group.rank()].copy_(local.detach())
    works = _Broadcasts(
        dist.broadcast(slot, group=group, group_src=owner, async_op=True)
        for owner, slot in enumerate(slots)
        if slot.numel()
    )
    if async_op:
        return slots, works
    works.wait()
    return slots, None


_MUON = "megatron.core.optimizer.emerging_optimizers"
_UNTIL = "Megatron's Muon takes stacked experts."

PATCHES = (
    Patch(
        name="optimizer-lr-ratios",
        target="megatron.core.optimizer:get_megatron_optimizer",
        action="wrap",
        using=_with_lr_ratios,
        signature="config, model_chunks, config_overrides, ...",
        why="LoRA+ needs groups with learning rates of their own, and `pretrain()` takes none from its caller.",
        until="It does.",
    ),
    Patch(
        name="muon-takes-stacks",
        target=f"{_MUON}:_is_nonlinear_or_embedding",
        action="wrap",
        using=functools.partial(_answering_for_stacks, False),
        signature="param",
        why="Muon leaves stacked experts and their adapters to Adam. Silent.",
        until=_UNTIL,
    ),
    Patch(
        name="muon-shards-stacks",
        target="megatron.core.optimizer.layer_wise_optimizer:is_managed_by_layer_wise_optimizer",
        action="wrap",
        using=functools.partial(_answering_for_stacks, True),
        signature="param",
        why="Under the distributed optimizer, stacked experts would lie in Adam's buffers.",
        until=_UNTIL,
    ),
    Patch(
        name="muon-by-expert",
        target=f"{_MUON}:TensorParallelMuon.orthogonalize",
        action="wrap",
        using=_expert_by_expert,
        signature="self, p, grad, kwargs",
        why="It expects one matrix, where each expert of a stack is one.",
        until=_UNTIL,
    ),
    Patch(
        name="muon-uneven-gather",
        target="megatron.core.distributed.param_gather:all_gather_v",
        action="replace",
        using=_gather_by_broadcasts,
        signature="local, sizes, group, out, async_op",
        why="Sharded Muon gathers parts of unequal sizes, which Gloo refuses. Only NCCL is known to take them.",
        until="Every backend does.",
        devices=("cpu", "npu"),
    ),
)
