"""Reading a Hugging Face model's tensors as parts of Megatron's parameters."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.hf.sharding import Run, batched_runs, row_runs
from mindspeed_llm.hf.tensor_files import PickledFile
from mindspeed_llm.layers.placement import Region
from mindspeed_llm.models.weight import Weight

_PIECE_ELEMENTS = 2**21


class HfWeights:
    kind = "hugging-face"

    def __init__(self, model: HfModel) -> None:
        self.model, self.label, self.location = model, f"--hf-model {model.name}", model.location
        self._places = model.tensor_files  # Checks them before any rank builds the model.

    def digest(self) -> str:
        return self.model.digest()

    def has(self, name: str) -> bool:
        return name in self.model.weights

    def describe(self, name: str) -> str:
        return " or ".join(self.model.weights[name].sources)

    def pieces(self, name: str, region: Region) -> Iterator[Tensor]:
        """The region's rows, a few megabytes at a time. Touches only its own slices of the files."""
        weight = self.model.weights[name]
        parameter, runs = weight.parameter, _runs(weight, region)
        columns = () if parameter.columns is None else (region.columns or slice(None),)
        for batch in batched_runs(runs, max(1, _PIECE_ELEMENTS // (parameter.columns or 1))):
            # Opened for each piece, so that mapped pages do not pile up in the process's memory.
            with contextlib.ExitStack() as stack:
                places = {run.source: self._places[weight.sources[run.source]] for run in batch}
                files = {file: stack.enter_context(file.open()) for file in {file for file, _ in places.values()}}
                stored = {source: files[file](key) for source, (file, key) in places.items()}
                indices = [(stored[run.source], (slice(run.start, run.stop), *columns)) for run in batch]
                yield torch.cat([each[at[::-1]].t() if weight.is_transposed else each[at] for each, at in indices])
        # Padded vocabulary rows come last, and are in no run.
        if padding := sum(map(len, region.rows)) - sum(run.stop - run.start for run in runs):
            yield torch.zeros(parameter.shape(padding))

    def close(self) -> None:
        PickledFile.forget()


def _runs(weight: Weight, region: Region) -> list[Run]:
    parts = weight.parameter.parts
    if weight.is_interleaved:
        return row_runs([sum(parts)], 1, region.rows)
    runs = row_runs(parts, weight.parameter.groups, region.rows)
    if not weight.is_fused:
        return runs
    return [Run(0, (shift := sum(parts[: run.source])) + run.start, shift + run.stop, run.offset) for run in runs]
