"""For programs that run on one rank only, such as a chat: the other ranks make its calls with it."""

import contextlib
from collections.abc import Callable
from typing import Any

from mindspeed_llm import console
from mindspeed_llm.errors import UserError
from mindspeed_llm.inference.model import LanguageModel


class Leader:
    def __init__(self, model: LanguageModel) -> None:
        self.model = model

    def call(self, method: str, *args: Any, **options: Any) -> Any:
        """One of the model's methods, on all ranks. `on_text` stays on this one."""
        self.model.pipeline.ranks.from_last(
            (method, args, {name: each for name, each in options.items() if name != "on_text"})
        )
        return getattr(self.model, method)(*args, **options)


def lead(model: LanguageModel, program: Callable[[Leader], None]) -> None:
    """Run the program on the last rank. If it fails, the launcher ends the others."""
    ranks = model.pipeline.ranks
    if console.is_speaker():
        program(Leader(model))
        ranks.from_last(None)
        return
    # A call that is refused here is refused to the leader too, which says why.
    while (call := ranks.from_last(None)) is not None:
        method, args, options = call
        with contextlib.suppress(UserError):
            getattr(model, method)(*args, **options)
