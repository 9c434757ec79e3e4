"""Reading a Hugging Face model's tensors as parts of Megatron's parameters."""

import torch
from safetensors import safe_open
from torch import Tensor

from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.hf.sharding import row_runs
from mindspeed_llm.layers.placement import Region


class HfWeights:
    kind = "hugging-face"

    def __init__(self, model: HfModel) -> None:
        self.model, self.label, self.location = model, f"--hf-model {model.name}", model.location
        self._files = model.tensor_files  # Checks them before any rank builds the model.

    def digest(self) -> str:
        return self.model.digest()

    def has(self, name: str) -> bool:
        return name in self.model.weights

    def describe(self, name: str) -> str:
        return " or ".join(self.model.weights[name].sources)

    def read(self, name: str, region: Region) -> Tensor:
        """Touches only the region's own slices of the files."""
        weight, architecture = self.model.weights[name], self.model.architecture
        source_rows = [shape[0] for shape in weight.shapes(architecture)]
        runs = row_runs(source_rows, weight.groups(architecture), region.rows)
        columns = () if region.columns is None else (region.columns,)
        parts: dict[int, Tensor] = {}
        for index, source in enumerate(weight.sources):
            # Opened for each tensor, so that mapped pages do not pile up in the process's memory.
            with safe_open(self._files[source], "pt") as file:
                stored = file.get_slice(source)
                parts |= {run.offset: stored[run.start : run.stop, *columns] for run in runs if run.source == index}
        # Padded vocabulary rows come last, and are in no run.
        missing = sum(map(len, region.rows)) - sum(map(len, parts.values()))
        rows = [parts[offset] for offset in sorted(parts)] or [torch.empty(0, *weight.shapes(architecture)[0][1:])]
        return torch.cat([*rows, rows[0].new_zeros(missing, *rows[0].shape[1:])])
