"""Sampling answers from the weights that are being trained."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from megatron.core.datasets.utils import Split
from megatron.core.utils import unwrap_model
from torch.nn import Module

from mindspeed_llm.inference.decoding import Decoding
from mindspeed_llm.inference.model import LanguageModel
from mindspeed_llm.inference.prompts import Prompts
from mindspeed_llm.inference.rollouts import Completion

_SEEDS_APART = 1_000_003


@dataclass
class Sampler:
    prompts: Prompts
    stop_tokens: Collection[int]
    decoding: Decoding
    batch_size: int
    is_chat: bool
    has_graphs: bool = False
    _model: LanguageModel | None = field(default=None, init=False)

    def complete(
        self, models: Sequence[Module], split: Split, rows: Sequence[list[int]], *, group_size: int, first: int
    ) -> list[Completion]:
        """Every rank gets all of them. The split and the numbers from `first` name their draws."""
        self._model = self._model or LanguageModel(
            unwrap_model(models), self.prompts, self.stop_tokens, self.batch_size, has_graphs=self.has_graphs
        )
        decoding = replace(self.decoding, seed=self.decoding.seed + _SEEDS_APART * split.value)
        return self._model.roll_out(rows, decoding, group_size=group_size, first=first, is_chat=self.is_chat)

    def text_of(self, completion: Completion) -> str:
        ids = completion.token_ids[: -1 if completion.ended_by == "stop" else None]
        return self.prompts.encoder.decode(ids.tolist(), skip_special_tokens=True)
