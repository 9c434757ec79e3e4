"""What a job optimizes. Imports nothing heavy, so that `--help` answers at once."""

from argparse import Namespace

from mindspeed_llm.objectives.base import DataKind, Objective
from mindspeed_llm.objectives.distill import Distill
from mindspeed_llm.objectives.dpo import Dpo
from mindspeed_llm.objectives.grpo import Grpo
from mindspeed_llm.objectives.kto import Kto
from mindspeed_llm.objectives.orpo import Orpo
from mindspeed_llm.objectives.pretrain import Pretrain
from mindspeed_llm.objectives.sft import Sft
from mindspeed_llm.objectives.simpo import Simpo

__all__ = ["OBJECTIVES", "DataKind", "Objective", "for_data", "of"]

# By the value of --stage. The first for each kind of data is its default.
OBJECTIVES: dict[str, Objective] = {
    each.name: each
    for each in (
        Pretrain(),
        Sft(),
        Dpo(),
        Simpo(),
        Orpo(),
        Kto(),
        Grpo(),
        Distill(),
    )
}


def of(args: Namespace) -> Objective:
    return OBJECTIVES[args.stage].under(args)


def for_data(kind: DataKind) -> Objective:
    return next(each for each in OBJECTIVES.values() if each.data == kind)
