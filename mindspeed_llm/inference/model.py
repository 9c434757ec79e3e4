"""A loaded model, in terms of texts."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from mindspeed_llm.data.messages import Tool
from mindspeed_llm.errors import UserError
from mindspeed_llm.inference import rollouts, scoring
from mindspeed_llm.inference.decoding import Decoding
from mindspeed_llm.inference.generation import Engine
from mindspeed_llm.inference.pipeline import Pipeline
from mindspeed_llm.inference.prompts import Conversation, Prompts, Text, checked_tools
from mindspeed_llm.inference.rollouts import Completion
from mindspeed_llm.inference.rows import Generation, Rules, TextRow
from mindspeed_llm.inference.scoring import Score

type TextCallback = Callable[[int, str], object]


class LanguageModel:
    """Every rank makes each call, with the same arguments, and gets all of the results."""

    def __init__(
        self,
        stages: Sequence[Any],
        prompts: Prompts,
        stop_tokens: Collection[int],
        batch_size: int,
        seed: int = Decoding.seed,
        *,
        has_graphs: bool = False,
    ) -> None:
        self.seed = seed
        self.pipeline, self.prompts, self.batch_size = Pipeline(stages), prompts, batch_size
        self.stop_tokens = frozenset(stop_tokens)
        self._engine = Engine(self.pipeline, has_graphs=has_graphs)

    @property
    def tokenizer(self) -> Any:
        """Transformers' tokenizer, or None for another kind."""
        return self.prompts.encoder.hugging_face

    @property
    def context_length(self) -> int:
        return self.prompts.context_length

    @functools.cached_property
    def chat_stop_tokens(self) -> frozenset[int]:
        return self.stop_tokens | {self.prompts.chat_encoder.terminator(), self.tokenizer.eos_token_id}

    def generate(
        self, prompts: Sequence[Text], *, on_text: TextCallback | None = None, **decoding: Any
    ) -> list[Generation]:
        """Continue each text, or list of token ids. `decoding` takes the fields of `Decoding`."""
        rows = [self.prompts.encode(each, f"prompt {number}", spare=1) for number, each in _numbered(prompts)]
        return self.continue_tokens(rows, Decoding.of({"seed": self.seed} | decoding), is_chat=False, on_text=on_text)

    def chat(
        self,
        conversations: Sequence[Conversation],
        *,
        tools: Sequence[Mapping[str, object] | Callable[..., object]] = (),
        on_text: TextCallback | None = None,
        **decoding: Any,
    ) -> list[Generation]:
        """The next answer in each list of messages. A tool is a JSON schema, or a function to derive one from."""
        known = checked_tools(tools, "tools")
        labelled = [(f"conversation {number}", each) for number, each in _numbered(conversations)]
        rows = [
            self.prompts.encode(self.prompts.encode_chat(each, label, known), label, spare=1)
            for label, each in labelled
        ]
        chosen = Decoding.of({"seed": self.seed} | decoding)
        return self.continue_tokens(rows, chosen, is_chat=True, tools=[known] * len(rows), on_text=on_text)

    def continue_tokens(
        self,
        rows: Sequence[list[int]],
        decoding: Decoding,
        *,
        is_chat: bool,
        tools: Sequence[Sequence[Tool]] | None = None,
        shows_special_tokens: bool = False,
        first: int = 0,
        on_text: TextCallback | None = None,
    ) -> list[Generation]:
        """For rows that `prompts` has checked, each with its `tools`. Their numbers, from `first`, seed their draws."""
        stops = self.prompts.special_tokens_with(decoding.stop) | (
            self.chat_stop_tokens if is_chat else self.stop_tokens
        )
        rules, texts = Rules(decoding, stops, self.context_length, on_text), []
        for number, (row, own) in enumerate(zip(rows, tools or [()] * len(rows), strict=True), first):
            decode = functools.partial(
                self.prompts.encoder.decode, skip_special_tokens=not (own or shows_special_tokens)
            )
            texts.append(TextRow(number, row, rules, decode, own))
        return self._engine.generate(texts, rules, self.batch_size)

    def roll_out(
        self, rows: Sequence[list[int]], decoding: Decoding, *, group_size: int, first: int, is_chat: bool
    ) -> list[Completion]:
        """`group_size` completions of each row, in order. Their numbers, from `first`, seed their draws."""
        rules = Rules(decoding, self.chat_stop_tokens if is_chat else self.stop_tokens, self.context_length)
        return rollouts.roll_out(
            self._engine, rows, rules, group_size=group_size, first=first, batch_size=self.batch_size
        )

    def score(self, texts: Sequence[Text], contexts: Sequence[Text] | None = None) -> list[Score]:
        """The log-probabilities of each text's tokens after its context. Without one, of all but its first token."""
        numbered, given = _numbered(texts), None if contexts is None else dict(_numbered(contexts))
        if given is not None and len(given) != len(numbered):
            raise UserError(f"there are {len(numbered)} texts and {len(given)} contexts. Give one for each.")
        rows, counts = [], []
        for number, text in numbered:
            label = f"text {number}"
            before = [] if given is None else self.prompts.encode(given[number], f"context {number}")
            ids = self.prompts.encode(text, label, spare=len(before) - 1, whole=not before)
            if len(before + ids) < 2:
                raise UserError(f"{label} is one token, so there is nothing to predict. Give it a context.")
            rows.append(before + ids)
            counts.append(len(ids) if before else len(ids) - 1)
        return scoring.score(self.pipeline, rows, counts, self.batch_size)

    def hidden_states(self, texts: Sequence[Text], layers: Sequence[int]) -> list[dict[int, Tensor]]:
        """For each text, its [token, width] states on the CPU, by layer. Layers count as transformers' do."""
        depths = range(self.pipeline.config.num_layers + 1)
        layers = list(layers) if isinstance(layers, Iterable) else [layers]
        if outside := [layer for layer in layers if layer not in range(-len(depths), len(depths))]:
            raise UserError(f"there is no layer {outside[0]}. Choose from 0, the embedding, to {depths[-1]}.")
        rows = [self.prompts.encode(text, f"text {number}") for number, text in _numbered(texts)]
        found = scoring.hidden_states(self.pipeline, rows, [depths[layer] for layer in layers], self.batch_size)
        return [{layer: states[depths[layer]] for layer in layers} for states in found]


def _numbered[Item](items: Iterable[Item]) -> list[tuple[int, Item]]:
    if isinstance(items, Iterable) and not isinstance(items, str):
        numbered = list(enumerate(items, 1))
        if not any(isinstance(item, int | Mapping) for _, item in numbered):
            return numbered
    raise UserError("give a list, with an entry for each text or conversation.")
