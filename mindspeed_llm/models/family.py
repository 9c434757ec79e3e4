"""The tables that describe a Hugging Face model family in Megatron's terms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from mindspeed_llm.layers.placement import Placement

type Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Weight:
    """One Megatron parameter, and the Hugging Face tensors whose rows it holds. `{layer}` is a layer's number.

    Attributes:
        shapes: Each source's shape, from the architecture.
        grouped: The sources are interleaved, one share of each per query group, rather than stacked.
        present: Whether a model with this architecture has the weight.
        split_axis: For a layer's linear, the axis along which tensor parallelism splits it.
    """

    parameter: str
    sources: tuple[str, ...]
    shapes: Callable[[Settings], list[tuple[int, ...]]]
    grouped: bool = False
    present: Callable[[Settings], bool] = lambda architecture: True
    split_axis: int | None = None

    def groups(self, architecture: Settings) -> int:
        return architecture["num_query_groups"] if self.grouped else 1

    def placement(self, architecture: Settings) -> Placement:
        shapes = self.shapes(architecture)
        stride = 1 if self.grouped else len(shapes)
        return Placement((sum(shape[0] for shape in shapes), *shapes[0][1:]), self.split_axis, stride)


@dataclass(frozen=True, kw_only=True)
class Family:
    """Tables from config fields to the names of Megatron's arguments, and from its parameters to tensors.

    Attributes:
        fields: Config fields that are copied to an argument, which no flag may then contradict.
        default_fields: The same, but a flag may override them.
        constants: Arguments that are the same for the whole family.
        derive: The arguments that take more than a copy. Raises `UnsupportedField`.
        describe: The other way: the config fields that take more than a copy. None removes a field.
        ignored_tensors: Endings of the tensors that real files carry and transformers ignores.
    """

    fields: Mapping[str, str]
    default_fields: Mapping[str, str]
    constants: Settings
    derive: Callable[[Settings], dict[str, Any]]
    describe: Callable[[Settings], dict[str, Any]]
    weights: tuple[Weight, ...]
    ignored_tensors: tuple[str, ...]

    def architecture(self, config: Settings) -> dict[str, Any]:
        return {**self.constants, **{name: config[field] for field, name in self.fields.items()}, **self.derive(config)}

    def config(self, architecture: Settings, others: Settings) -> dict[str, Any]:
        described = self.describe(architecture)
        config = {**others, **{field: architecture[name] for field, name in self.fields.items()}, **described}
        return {field: value for field, value in config.items() if described.get(field, "") is not None}

    def weights_of(self, architecture: Settings) -> dict[str, Weight]:
        """The table, written out for each layer and keyed by Megatron's parameter name."""
        weights = {}
        for weight in self.weights:
            if weight.present(architecture):
                for layer in range(architecture["num_layers"] if "{layer}" in weight.parameter else 1):
                    parameter, *sources = (name.format(layer=layer) for name in (weight.parameter, *weight.sources))
                    weights[parameter] = replace(weight, parameter=parameter, sources=tuple(sources))
        return weights

    def defaults(self, config: Settings) -> dict[str, Any]:
        return {name: config[field] for field, name in self.default_fields.items()}


class UnsupportedField(Exception):
    """A config field that changes the maths in a way that we do not implement."""

    def __init__(self, field: str, value: Any, supported: str) -> None:
        super().__init__(f"{field} is {value!r}, but only {supported} is supported")
