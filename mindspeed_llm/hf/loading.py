"""Copying a Hugging Face model into Megatron's pipeline stages, each rank reading only its own slices."""

import re
from typing import Any

import torch
from safetensors import safe_open

from mindspeed_llm.errors import UserError
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.hf.sharding import row_runs, shard_ranges
from mindspeed_llm.models.family import Weight

# --embed-layernorm may be added to a model that was trained without it.
_STARTS_FRESH = "embedding.word_embeddings.norm."
# TransformerEngine keeps a layer's norms inside the linears that follow them.
_FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


@torch.no_grad()
def load_weights(model: HfModel, stages: list[Any]) -> list[Any]:
    """A hook to run before Megatron wraps the stages, so that the optimizer's master weights start from these."""
    for stage in stages:
        for local_name, parameter in stage.named_parameters():
            name = _global_name(stage, local_name)
            if name in model.weights:
                _fill(parameter, model.weights[name], model, stage.tp_group)
            elif not name.startswith(_STARTS_FRESH):
                raise UserError(f"--hf-model {model.name} has no weights for {name}. Leave out the flag that adds it.")
    return stages


def _global_name(stage: Any, name: str) -> str:
    for fused, separate in _FUSED_NORMS.items():
        name = name.replace(fused, separate)
    # Each stage numbers its layers from 0.
    return re.sub(
        r"(?<=^decoder\.layers\.)\d+", lambda index: str(stage.decoder.layers[int(index[0])].layer_number - 1), name
    )


def _fill(parameter: Any, weight: Weight, model: HfModel, group: Any) -> None:
    axis = parameter.partition_dim if getattr(parameter, "tensor_model_parallel", False) else None
    rows, columns = [range(len(parameter))], slice(None)
    if axis == 0:
        rows = shard_ranges(len(parameter) * group.size(), group.rank(), group.size(), parameter.partition_stride)
    elif axis == 1:
        columns = slice(group.rank() * parameter.size(1), (group.rank() + 1) * parameter.size(1))
    source_rows = [shape[0] for shape in weight.shapes(model.architecture)]
    runs = row_runs(source_rows, model.architecture["num_query_groups"] if weight.grouped else 1, rows)
    parameter.zero_()  # Padded vocabulary rows are in no run.
    for index, source in enumerate(weight.sources):
        # Opened for each tensor, so that mapped pages do not pile up in the process's memory.
        with safe_open(model.tensor_files[source], "pt") as file:
            stored = file.get_slice(source)
            for run in (run for run in runs if run.source == index):
                part = stored[run.start : run.stop, columns] if axis == 1 else stored[run.start : run.stop]
                parameter[run.offset : run.offset + len(part)] = part
    if not parameter.isfinite().all():
        raise UserError(
            f"--hf-model {model.name}: {' or '.join(weight.sources)} holds NaN or infinity as {parameter.dtype}. "
            "Fetch the model again, or use --bf16 in place of --fp16."
        )
