"""The tables that describe a Hugging Face model family in Megatron's terms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

type Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Weight:
    """One Megatron parameter, and the Hugging Face tensors whose rows it holds. `{layer}` is a layer's number.

    Attributes:
        shapes: Each source's shape, from the architecture.
        grouped: The sources are interleaved, one share of each per query group, rather than stacked.
        present: Whether a model with this architecture has the weight.
    """

    parameter: str
    sources: tuple[str, ...]
    shapes: Callable[[Settings], list[tuple[int, ...]]]
    grouped: bool = False
    present: Callable[[Settings], bool] = lambda architecture: True


@dataclass(frozen=True, kw_only=True)
class Family:
    """Tables from config fields to the names of Megatron's arguments, and from its parameters to tensors.

    Attributes:
        fields: Config fields that are copied to an argument, which no flag may then contradict.
        default_fields: The same, but a flag may override them.
        constants: Arguments that are the same for the whole family.
        derive: The arguments that take more than a copy. Raises `UnsupportedField`.
        ignored_tensors: Endings of the tensors that real files carry and transformers ignores.
    """

    fields: Mapping[str, str]
    default_fields: Mapping[str, str]
    constants: Settings
    derive: Callable[[Settings], dict[str, Any]]
    weights: tuple[Weight, ...]
    ignored_tensors: tuple[str, ...]

    def architecture(self, config: Settings) -> dict[str, Any]:
        return {**self.constants, **{name: config[field] for field, name in self.fields.items()}, **self.derive(config)}

    def defaults(self, config: Settings) -> dict[str, Any]:
        return {name: config[field] for field, name in self.default_fields.items()}


class UnsupportedField(Exception):
    """A config field that changes the maths in a way that we do not implement."""

    def __init__(self, field: str, value: Any, supported: str) -> None:
        super().__init__(f"{field} is {value!r}, but only {supported} is supported")
