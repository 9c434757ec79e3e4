"""Giving a pipeline stage's embedding and LM head their adapters, and keeping or loosening the tie between them."""

from collections.abc import Iterator

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from mindspeed_llm.layers.head import SegmentedColumnParallelLinear
from mindspeed_llm.peft.settings import EMBED_TOKENS, LM_HEAD, TABLES, AdapterSettings
from mindspeed_llm.peft.tables import TableLora, TrainedRows

type Table = tensor_parallel.VocabParallelEmbedding | tensor_parallel.ColumnParallelLinear


def tables_of(stage: GPTModel) -> Iterator[tuple[str, Table, Tensor]]:
    """Each with its weight, which a tied head borrows."""
    if stage.pre_process:
        yield EMBED_TOKENS, stage.embedding.word_embeddings, stage.embedding.word_embeddings.weight
    if stage.post_process:
        own = stage.output_layer.weight
        yield LM_HEAD, stage.output_layer, stage.embedding.word_embeddings.weight if own is None else own


def adapt(stage: GPTModel, settings: AdapterSettings) -> None:
    if stage.share_embeddings_and_output_weights and not settings.ties_head and any(map(settings.is_whole, TABLES)):
        _untie(stage)
    for table, module, weight in tables_of(stage):
        if table in settings.targets:
            module.adapter = TableLora(settings, table, weight)
        elif not settings.rows_of(table):
            continue
        elif table == LM_HEAD and settings.ties_head and stage.pre_process:
            vars(module)["adapter"] = stage.embedding.word_embeddings.adapter  # Not as a second submodule.
        else:
            module.adapter = TrainedRows(settings.rows_of(table), weight, stage.tp_group.rank() * len(weight))
            if settings.ties_head and stage.pre_process != stage.post_process:
                # Megatron's marks: a bucket of its own on both stages, and counted once in the gradient norm.
                vars(module.adapter.rows).update(shared_embedding=True, shared=table == LM_HEAD)
        if table == LM_HEAD and not isinstance(module, SegmentedColumnParallelLinear):
            SegmentedColumnParallelLinear.adopt(module)


def tied_rows(stage: GPTModel) -> Tensor | None:
    adapters = (getattr(module, "adapter", None) for _, module, _ in tables_of(stage))
    rows = (each.rows for each in adapters if isinstance(each, TrainedRows))
    return next((each for each in rows if getattr(each, "shared_embedding", False)), None)


def _untie(stage: GPTModel) -> None:
    for _, module, weight in list(tables_of(stage)):
        if module.weight is None:
            module.weight = torch.nn.Parameter(weight.detach().clone(), requires_grad=False)
            vars(module.weight).update(vars(weight))
        vars(module.weight).update(shared=False, shared_embedding=False, zero_out_wgrad=False)
    stage.share_embeddings_and_output_weights = False
