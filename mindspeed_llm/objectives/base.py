"""All that the rest of the package may ask about an objective."""

from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, ClassVar, Literal

from mindspeed_llm.options import Options

if TYPE_CHECKING:
    from mindspeed_llm.training.step import ForwardStep

type DataKind = Literal["text", "samples", "pairs", "labelled", "prompts"]


class Objective(ABC):
    """
    Attributes:
        name: The value of `--stage`, which checkpoints hold.
        options: Its own settings. A checkpoint records them, a resumed run and `evaluate` inherit them, and they are
            refused beside another objective.
        shared_options: More of them, which other objectives have too.
        fixed: Those that a resumed run may not change.
        chosen_by: Those that choose its data, which a resumed run inherits before all others.
        given_again: Those that are never inherited.
        incidental: Those that change no result.
        predicts_tokens: Its loss is the next token's cross-entropy, so MTP's and an indexer's losses can join it.
        has_reference: It also runs the model that the run started from, frozen.
        has_teacher: It also runs `--teacher`, which its forward step is given as `teacher`.
        reference_setting: The one of its settings that chooses that model where there are adapters: `base`, or
            `start`, which has the starting adapters. Without such a setting, it is `start`.
        metrics: What its step reports beside the loss, each with its key in a row of metrics. With any, the loss is
            not a cross-entropy, and has no perplexity.
        judged_by: The figure of a validation that makes a checkpoint the best: the loss, or a key of `metrics`.
    """

    name: ClassVar[str]
    data: ClassVar[DataKind]
    options: ClassVar[type[Options] | None] = None
    shared_options: ClassVar[tuple[type[Options], ...]] = ()
    fixed: ClassVar[tuple[str, ...]] = ()
    chosen_by: ClassVar[tuple[str, ...]] = ()
    given_again: ClassVar[tuple[str, ...]] = ()
    incidental: ClassVar[tuple[str, ...]] = ()
    predicts_tokens: ClassVar[bool] = False
    has_reference: ClassVar[bool] = False
    has_teacher: ClassVar[bool] = False
    reference_setting: ClassVar[str | None] = None
    metrics: ClassVar[Mapping[str, str]] = {}
    judged_by: ClassVar[str] = "lm loss"
    higher_is_better: ClassVar[bool] = False
    works_with_graphs: ClassVar[bool] = True
    works_with_fsdp: ClassVar[bool] = True

    @property
    def reads_text(self) -> bool:
        return self.data == "text"

    @property
    def reads_pairs(self) -> bool:
        return self.data == "pairs"

    @property
    def reads_prompts(self) -> bool:
        """Then it samples its answers from the model."""
        return self.data == "prompts"

    @property
    def sequences_per_sample(self) -> int:
        return 2 if self.reads_pairs else 1

    @property
    def groups(self) -> tuple[type[Options], ...]:
        return (*filter(None, [self.options]), *self.shared_options)

    @property
    def settings(self) -> tuple[str, ...]:
        return tuple(name for group in self.groups for name in group.names())

    def under(self, args: Namespace) -> "Objective":
        """Where a setting changes its attributes, such as the data that it reads, a subclass's instance."""
        return self

    def defaults(self) -> dict[str, object]:
        """Of its own settings, and of any others that it would have otherwise."""
        return {name: value for group in self.groups for name, value in asdict(group()).items()}

    def batch_size(self, args: Namespace) -> int | None:
        """Where its own settings decide --global-batch-size."""
        return None

    def samples_per_epoch(self, args: Namespace, rows: int) -> int:
        """As --global-batch-size counts them."""
        return rows

    def keeps_start(self, settings: Mapping[str, object]) -> bool:
        """Whether a run with adapters keeps a frozen copy of them as they began."""
        name = self.reference_setting
        return self.has_reference and (name is None or settings.get(name) == "start")

    def summary(self, args: Namespace, *, has_adapters: bool) -> list[tuple[str, str]]:
        """Its rows of the summary, each with a label."""
        return []

    def default_lr(self, *, has_weights: bool, has_adapters: bool) -> float:
        return 2e-4 if has_adapters else 5e-5 if has_weights else 3e-4

    def check(self, args: Namespace) -> None:  # noqa: B027
        """Raises `UserError` for settings that it cannot work with. They include the architecture."""

    @abstractmethod
    def forward_step(self, args: Namespace) -> Callable[..., "ForwardStep"]:
        """Called as `ForwardStep` is for text, and as `SampleStep` is for samples and pairs."""
