"""A job's arguments, with the values of MindSpeed-LLM's flags beside them."""

from collections.abc import Callable
from typing import Any

from mindspeed_llm import console
from mindspeed_llm.compat import triggers
from mindspeed_llm.compat.parsing import take_mindspeed_values
from mindspeed_llm.compat.table import FLAGS, Treatment
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.config import JobConfig

_LONGEST = "--max-new-tokens"


class MindSpeedArguments(Arguments):
    """
    Attributes:
        pending: The values of MindSpeed-LLM's own flags, until each is translated.
        is_mindspeed: The command has such a flag.
        has_mindspeed_defaults: It has one that takes effect, so it gets the defaults that change the maths.
        spec: The name of the layer spec of MindSpeed-LLM's that it gives.
    """

    spec: str | None = None

    def __init__(self, config: JobConfig, tell: Callable[[str], None] = console.say) -> None:
        super().__init__(config, tell)
        self.pending = take_mindspeed_values(self.args)
        self._given = {name: flag for name, flag in self._given.items() if hasattr(self.args, name)}
        flags = [each.flag for each in config.given.values()]
        if "task" in config.given and config.command == "evaluate":  # There it is `evaluation.py`'s.
            self.pending |= {_LONGEST: self.forget("max_new_tokens")} if self.given("max_new_tokens") else {}
        else:
            flags = [flag for flag in flags if flag != _LONGEST]
        self.has_mindspeed_defaults = triggers.among(config.command, flags, triggers.FOR_DEFAULTS)
        self.is_mindspeed = self.has_mindspeed_defaults or triggers.among(config.command, flags, triggers.MARKING)
        foreign = [flag for flag in flags if flag not in FLAGS or FLAGS[flag].treatment is not Treatment.ADOPTED]
        self._has_foreign_flag = triggers.among(config.command, foreign, triggers.MARKING)

    @property
    def is_plainly_mindspeed(self) -> bool:
        """By more than the memory and overlap flags, which are ours too and must change no result."""
        return self.has_mindspeed_defaults or self._has_foreign_flag

    def take(self, flag: str) -> Any:
        """The value of one of MindSpeed-LLM's flags, which now counts as dealt with. None if it was not given."""
        return self.pending.pop(flag, None)
