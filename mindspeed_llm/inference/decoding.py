"""How tokens are chosen, and when a text ends."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Self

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

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """An option that is None keeps its default."""
        names = [field.name for field in fields(cls)]
        if unknown := options.keys() - names:
            raise UserError(f"{min(unknown)} is not an option of decoding. Choose from {', '.join(names)}.")
        return cls(**{name: value for name, value in options.items() if value is not None})

    def __post_init__(self) -> None:
        for kind, words, names in (
            (Integral, "a whole number", ("max_new_tokens", "top_k", "num_beams", "seed")),
            (Real, "a number", ("temperature", "top_p", "repetition_penalty", "length_penalty")),
            (Sequence, "a text, or a list of texts", ("stop",)),
        ):
            for name in names:
                if not isinstance(getattr(self, name), kind | None):
                    raise UserError(f"{name} is {getattr(self, name)!r}. Give {words}.")
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        limits = {
            "max_new_tokens": (self.max_new_tokens >= 1, "a whole number above 0"),
            "temperature": (0 <= (self.temperature or 0) < math.inf, "0 or more"),
            "top_k": (self.top_k is None or self.top_k >= 1, "a whole number above 0"),
            "top_p": (self.top_p is None or 0 < self.top_p <= 1, "a number above 0, and 1 at most"),
            "repetition_penalty": (0 < self.repetition_penalty < math.inf, "a number above 0"),
            "num_beams": (self.num_beams >= 1, "a whole number above 0"),
            "length_penalty": (abs(self.length_penalty) <= 10, "a number from -10 to 10"),
            "stop": (all(stop and isinstance(stop, str) for stop in self.stop), "text that is not empty"),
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
