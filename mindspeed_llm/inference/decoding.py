"""How tokens are chosen, and when a text ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mindspeed_llm.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """Greedy, unless a temperature above 0, `top_k` or `top_p` is set."""

    max_new_tokens: int = 128
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float = 1.0
    num_beams: int = 1
    length_penalty: float = 1.0
    stop: Sequence[str] = ()
    seed: int = 1234

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        limits = {
            "max_new_tokens": (self.max_new_tokens >= 1, "a whole number above 0"),
            "temperature": (0 <= (self.temperature or 0) < math.inf, "0 or more"),
            "top_k": (self.top_k is None or self.top_k >= 1, "a whole number above 0"),
            "top_p": (self.top_p is None or 0 < self.top_p <= 1, "a number above 0, and 1 at most"),
            "repetition_penalty": (0 < self.repetition_penalty < math.inf, "a number above 0"),
            "num_beams": (self.num_beams >= 1, "a whole number above 0"),
            "length_penalty": (abs(self.length_penalty) <= 10, "a number from -10 to 10"),
            "stop": (all(self.stop), "text that is not empty"),
        }
        for name, (is_allowed, allowed) in limits.items():
            if not is_allowed:
                raise UserError(f"--{name.replace('_', '-')} is {getattr(self, name)!r}. Give {allowed}.")
        if self.num_beams > 1 and self.samples:
            raise UserError("--num-beams does not work with --temperature, --top-k or --top-p. Leave one side out.")
        if self.num_beams == 1 and self.length_penalty != 1:
            raise UserError("--length-penalty would be ignored without --num-beams. Add that, or leave it out.")

    @property
    def samples(self) -> bool:
        return self.temperature != 0 and (self.temperature, self.top_k, self.top_p) != (None, None, None)
