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
        result: Tensor | None = None
        for index, source in enumerate(weight.sources):
            # Opened for each tensor, so that mapped pages do not pile up in the process's memory.
            with safe_open(self._files[source], "pt") as file:
                stored = file.get_slice(source)
                sample = stored[slice(0, 1), *columns]
                if result is None:  # Padded vocabulary rows are in no run, and stay zero.
                    result = sample.new_zeros(sum(map(len, region.rows)), *sample.shape[1:])
                result = result.to(torch.promote_types(result.dtype, sample.dtype))
                for run in (run for run in runs if run.source == index):
                    result[run.offset : run.offset + run.stop - run.start] = stored[
                        slice(run.start, run.stop), *columns
                    ]
        assert result is not None
        return result
