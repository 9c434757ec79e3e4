"""Supervised fine-tuning: predicting the tokens of the answers."""

from argparse import Namespace
from typing import TYPE_CHECKING

from mindspeed_llm.objectives.base import Objective

if TYPE_CHECKING:
    from mindspeed_llm.training.sample_step import SampleStep


class Sft(Objective):
    name = "sft"
    data = "samples"
    predicts_tokens = True

    def forward_step(self, args: Namespace) -> type["SampleStep"]:
        from mindspeed_llm.training.sample_step import SampleStep

        return SampleStep
