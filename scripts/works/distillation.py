"""Distillation's loss: both output layers and the divergence, forward and backward."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_llm import device
from works import peers
from works.jobs import OURS
from works.measuring import Cases, Figures, Setup, median_seconds

TOKENS, STUDENT, TEACHER, WORDS, BETA = 1024, 1024, 2048, 151_936, 0.5
FLOPS = TOKENS * WORDS * (6 * STUDENT + 2 * TEACHER)


def _inputs(dtype: torch.dtype) -> list[Tensor]:
    """The student's states and weight, then the teacher's."""

    def drawn(rows: int, width: int, std: float) -> Tensor:
        values = torch.empty(rows, width, dtype=dtype, device=device.current().torch_device()).normal_(std=std)
        return values.requires_grad_(width == STUDENT)

    return [drawn(rows, width, std) for width in (STUDENT, TEACHER) for rows, std in ((TOKENS, 1), (WORDS, 0.02))]


def _timed(loss_of: Callable[..., Tensor], inputs: list[Tensor], repeats: int) -> Figures:
    here = device.current()
    before = here.peak_memory_mib()

    def work() -> None:
        inputs[0].grad = inputs[1].grad = None
        loss_of(*inputs).backward()

    seconds = median_seconds(work, repeats, warms_up=here.name != "cpu")
    return Figures(seconds, TOKENS, FLOPS, here.peak_memory_mib() - before)


def ours(setup: Setup) -> Figures:
    """As in training, where the weight's gradient goes to an fp32 buffer that is there already."""
    from megatron.core import ModelParallelConfig

    from mindspeed_llm.layers import SegmentedColumnParallelLinear
    from mindspeed_llm.layers.fused_divergence import Divergence
    from mindspeed_llm.layers.main_grad import do_without_placeholders

    options = {
        "config": ModelParallelConfig(),
        "init_method": None,
        "bias": False,
        "skip_weight_param_allocation": True,
    }
    student, teacher = (SegmentedColumnParallelLinear(width, WORDS, **options) for width in (STUDENT, TEACHER))
    hidden, weight, *theirs = inputs = _inputs(setup.dtype)
    vars(weight).update(main_grad=torch.zeros_like(weight, dtype=torch.float32), grad_added_to_main_grad=False)
    do_without_placeholders([weight])
    rows, one = torch.arange(TOKENS, device=hidden.device), torch.ones((), device=hidden.device)
    loss_of = functools.partial(
        student.divergence, hidden, teacher.logits_of(*theirs), Divergence(BETA, 1, WORDS), weight, one, rows=rows
    )
    return _timed(lambda *inputs: loss_of()[0], inputs, setup.repeats)


def plain(setup: Setup) -> Figures:
    from trl.experimental.gkd import GKDTrainer

    def loss_of(hidden: Tensor, weight: Tensor, *theirs: Tensor) -> Tensor:
        return GKDTrainer.generalized_jsd_loss(F.linear(hidden, weight), F.linear(*theirs), beta=BETA)

    peers.widen_products(setup)
    return _timed(loss_of, _inputs(setup.dtype), setup.repeats)


def chunked(setup: Setup) -> Figures:
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    def loss_of(hidden: Tensor, weight: Tensor, their_hidden: Tensor, their_weight: Tensor) -> Tensor:
        mask = torch.ones(1, TOKENS, device=hidden.device)
        return _chunked_divergence_loss(hidden[None], their_hidden[None], weight, their_weight, mask, BETA)[0]

    peers.widen_products(setup)
    return _timed(loss_of, _inputs(setup.dtype), setup.repeats)


_CASES: Cases = {OURS: ours, "TRL, plain": plain, "TRL, chunked": chunked}
WORKS = {"distill": _CASES}
