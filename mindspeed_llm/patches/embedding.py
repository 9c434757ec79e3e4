"""`VocabParallelEmbedding` with a borrowed weight, a layernorm and a multiplier."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import layers as megatron_layers
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.config import LayerSettings, Traits
from mindspeed_llm.layers.embedding import lookup
from mindspeed_llm.layers.norm import sum_gradients_over_tensor_ranks
from mindspeed_llm.patching import Patch


def vocab_embedding_init_func(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def init(
        self: Any,
        num_embeddings: int,
        embedding_dim: int,
        *,
        config: Any,
        skip_weight_param_allocation: bool = False,
        **kwargs: Any,
    ) -> None:
        if skip_weight_param_allocation:
            uninitialised = copy.copy(config)
            uninitialised.perform_initialization = False
            original(self, num_embeddings, 0, config=uninitialised, **kwargs)
            self.weight, self.embedding_dim, self.config = None, embedding_dim, config
        else:
            original(self, num_embeddings, embedding_dim, config=config, **kwargs)
        settings = LayerSettings.of(config)
        self.multiplier = settings.embedding_multiplier_scale
        if (padding_id := Traits.of(config).embedding_padding_id) is not None:
            self.padding_row = padding_id - self.vocab_start_index
        if settings.embed_layernorm:
            self.norm = torch.nn.LayerNorm(
                embedding_dim,
                getattr(config, "layernorm_epsilon", 1e-5),
                device="cpu" if config.use_cpu_initialization else device.current().torch_device(),
                dtype=config.params_dtype,
            )
            # Not config.sequence_parallel: with learned positions the norm sees the whole sequence on every rank.
            sum_gradients_over_tensor_ranks(self.norm, self.reduce_scatter_embeddings)

    return init


def vocab_parallel_embedding_forward(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(original)
    def forward(self: Any, input_: Tensor, weight: Tensor | None = None) -> Tensor:
        if weight is None and (self.gtp_remat_size > 1 or self.use_inference_optimized_reduce_scatter):
            output = original(self, input_)
        else:
            output = _look_up_over_ranks(self, input_, _checked_weight(self, weight))
        if hasattr(self, "norm"):
            output = self.norm(output)
        multiplier = getattr(self, "multiplier", 1)
        return output if multiplier == 1 else output * multiplier

    return forward


def _checked_weight(embedding: Any, weight: Tensor | None) -> Tensor:
    weight = embedding.weight if weight is None else weight
    expected = (embedding.num_embeddings_per_partition, embedding.embedding_dim)
    if weight is None:
        raise RuntimeError("this embedding was built with skip_weight_param_allocation, so pass it a weight")
    if weight.shape != expected:
        raise RuntimeError(f"the embedding's weight has shape {tuple(weight.shape)}, not {expected}")
    return weight


def _look_up_over_ranks(embedding: Any, ids: Tensor, weight: Tensor) -> Tensor:
    group = embedding.tp_group
    if embedding.reduce_scatter_embeddings:
        ids = ids.transpose(0, 1).contiguous()
    if group.size() == 1:
        return _own_rows(embedding, ids, weight)
    elsewhere = (ids < embedding.vocab_start_index) | (ids >= embedding.vocab_end_index)
    rows = _own_rows(embedding, (ids - embedding.vocab_start_index).masked_fill_(elsewhere, 0), weight)
    reduce = (
        megatron_layers.reduce_scatter_to_sequence_parallel_region
        if embedding.reduce_scatter_embeddings
        else megatron_layers.reduce_from_tensor_model_parallel_region
    )
    ordered = megatron_layers.use_ordered_tp_reduce(group, rows.dtype)
    return reduce(rows.masked_fill(elsewhere.unsqueeze(-1), 0), group=group, ordered=ordered)


def _own_rows(embedding: torch.nn.Module, ids: Tensor, weight: Tensor) -> Tensor:
    padding_row, adapter = getattr(embedding, "padding_row", None), getattr(embedding, "adapter", None)
    rows = lookup(ids, weight, padding_row)
    return rows if adapter is None else adapter.embedded(rows, ids, padding_row)


def _with_trained_rows(original: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    @functools.wraps(original)
    def shared_weight(model_module: torch.nn.Module, config: object) -> Tensor | None:
        rows = getattr(model_module, "tied_rows", None)
        return original(model_module, config) if rows is None else rows

    return shared_weight


def _with_norm_in_checkpoints(original: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    @functools.wraps(original)
    def sharded_state_dict(self: Any, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None) -> dict:
        state = {} if self.weight is None else original(self, prefix, sharded_offsets, metadata)
        if hasattr(self, "norm"):
            state |= make_sharded_tensors_for_checkpoint(
                self.norm.state_dict(keep_vars=True),
                f"{prefix}norm.",
                sharded_offsets=sharded_offsets,
                tp_group=self.tp_group,
                dp_cp_group=metadata["dp_cp_group"],
            )
        return state

    return sharded_state_dict


_CLASS = "megatron.core.tensor_parallel.layers:VocabParallelEmbedding"

PATCHES = (
    Patch(
        name="embedding-init",
        target=f"{_CLASS}.__init__",
        action="wrap",
        using=vocab_embedding_init_func,
        signature="self, num_embeddings, embedding_dim, init_method, reduce_scatter_embeddings, config, ...",
        why="Adds the layernorm of --embed-layernorm, and skip_weight_param_allocation.",
        until="GPTModel takes its embedding from a spec.",
    ),
    Patch(
        name="embedding-forward",
        target=f"{_CLASS}.forward",
        action="wrap",
        using=vocab_parallel_embedding_forward,
        signature="self, input_",
        why="Takes a weight, applies the layernorm and the multiplier, and sums 16-bit gradients in fp32.",
        until="GPTModel takes its embedding from a spec.",
    ),
    Patch(
        name="embedding-checkpoint",
        target=f"{_CLASS}.sharded_state_dict",
        action="wrap",
        using=_with_norm_in_checkpoints,
        signature="self, prefix, sharded_offsets, metadata",
        why="Megatron saves only the weight, so distributed checkpoints would lose the layernorm.",
        until="GPTModel takes its embedding from a spec.",
    ),
    Patch(
        name="embedding-tied-rows",
        target="megatron.core.distributed.finalize_model_grads:_get_shared_word_embedding_weight",
        action="wrap",
        using=_with_trained_rows,
        signature="model_module, config",
        why="Beside a frozen tied embedding, the first and last pipeline stages must sum the trained rows' gradients.",
        until="A model can name the parameters that its pipeline stages share.",
    ),
)
