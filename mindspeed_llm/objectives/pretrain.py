"""Predicting each next token of plain text."""

from argparse import Namespace
from typing import TYPE_CHECKING

from mindspeed_llm.objectives.base import Objective

if TYPE_CHECKING:
    from mindspeed_llm.training.step import ForwardStep


class Pretrain(Objective):
    name = "pretrain"
    data = "text"
    predicts_tokens = True

    def forward_step(self, args: Namespace) -> type["ForwardStep"]:
        from mindspeed_llm.training.step import ForwardStep

        return ForwardStep
