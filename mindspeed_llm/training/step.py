"""One micro-batch: fetching it, and the forward pass that Megatron's schedules call."""

import functools
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.training import get_tokenizer
from megatron.training.losses import build_loss_func
from torch import Tensor
from torch.nn import Module

from mindspeed_llm import device
from mindspeed_llm.config import LayerSettings
from mindspeed_llm.errors import UserError
from mindspeed_llm.layers import mtp
from mindspeed_llm.layers.context.split import ContextSplit, Documents
from mindspeed_llm.layers.rotary import dynamic_rope_of
from mindspeed_llm.layers.router_losses import has_router_losses
from mindspeed_llm.models.gpt import stage_of
from mindspeed_llm.patches.head import fuses_loss
from mindspeed_llm.training import indexer_loss, mtp_loss
from mindspeed_llm.training.graphs.replay import Pass, StageGraphs
from mindspeed_llm.training.readback import TRAINED_TOKENS, Readback
from mindspeed_llm.training.router_losses import Contents, RouterLosses
from mindspeed_llm.training.set_losses import SetLosses

type Report = dict[str, Tensor]

_FIELDS = ("tokens", "labels", "loss_mask", "position_ids")


def side_metrics(args: Namespace) -> dict[str, str]:
    """The losses that training reports beside the objective's, each with its key in a row of metrics."""
    names = [
        *map(mtp_loss.name_of, range(args.mtp_num_layers or 0)),
        *[indexer_loss.NAME] * bool(args.indexer_loss_coeff),
    ]
    return {name: name.replace(" ", "_") for name in names}


class ForwardStep:
    """Returns each micro-batch's summed loss and token count; Megatron divides by the whole batch's count."""

    def __init__(self, run_config: Any, *, general_mask: bool = False) -> None:
        self._run, self._general_mask = run_config, general_mask
        self._config = run_config.model.transformer
        self._vocab_size = LayerSettings.of(self._config).unpadded_vocab_size
        self._separates_documents = run_config.data.dataset.reset_attention_mask
        self._megatron_loss = build_loss_func(run_config)
        self.readback = Readback()
        self.more_metrics: dict[str, str] = {}  # As an objective's `metrics`, for those that a run names.
        self.set_losses = SetLosses({}, 1)
        self.graphs: dict[GPTModel, StageGraphs] = {}

    def run_schedule(self, schedule: Callable[..., list[Report]], **options: object) -> list[Report]:
        """In training, Megatron's loop gets no losses to sum: it would wait for each."""
        if self._config.cargo is not None:  # The schedule takes the shape of what stages send from this.
            options["micro_batch_size"] = cast(int, options["micro_batch_size"]) * self._config.cargo.widening
        if not cast(list[Module], options["model"])[0].training:
            reports = schedule(**options)
            self.set_losses.add(reports)
            return reports
        if has_router_losses(self._config) or self._config.indexer_loss_coeff:
            self._with_layers_losses(schedule, **options)
        else:
            self.readback.collect(schedule(**options))
        return []

    def _with_layers_losses(self, schedule: Callable[..., list[Report]], **options: object) -> None:
        """Draws the step's micro-batches first, since the weights of their terms depend on all of them."""
        models, given = cast(list[Module], options["model"]), options["data_iterator"]
        count = cast(int, options["num_microbatches"])
        loaders = cast(list[Iterator[object] | None], given if isinstance(given, list) else [given])
        drawn = [[loader and next(loader) for _ in range(count)] for loader in loaders]  # One for each virtual stage.
        iterators = [loader and iter(each) for loader, each in zip(loaders, drawn, strict=True)]
        options["data_iterator"] = iterators if loaders is given else iterators[0]
        contents = [self._contents(each, stage_of(models[0])) for each in drawn[0]]
        forward = RouterLosses(models, contents).replacing_megatrons(self) if has_router_losses(self._config) else self
        if not self._config.indexer_loss_coeff:
            self.readback.collect(schedule(**options | {"forward_step_func": forward}))
            return
        scale = self._loss_scale(torch.empty(0, device=device.current().torch_device()))
        loss = indexer_loss.StepIndexerLoss(models, contents, scale)
        self.readback.collect(schedule(**options | {"forward_step_func": loss.around(forward)}))
        self.readback.add(indexer_loss.NAME, loss.summed())

    def _contents(self, drawn: object, stage: GPTModel) -> Contents:
        """Of what the loader gave for one micro-batch in training. None, on a rank that has no loader."""
        rows, length = self._training_shape()
        trained = 0 if drawn is None else int(cast(dict[str, Tensor], drawn)["loss_mask"].count_nonzero())
        return Contents(torch.arange(rows)[:, None].expand(rows, length), trained)

    def __call__(self, samples: Iterator[dict[str, Tensor]] | None, model: Any) -> tuple[Tensor, Any]:
        stage = stage_of(model)
        if not self._needs_tokens(stage):
            return self._through(stage, self._pass_without_tokens(model)), None
        batch = self._next_batch(samples, stage)
        return self._run_pass(stage, self._pass(model, batch), batch)

    def _run_pass(self, stage: GPTModel, work: Pass, table: Tensor) -> tuple[Tensor, Callable[[Tensor], object]]:
        """`table` has the fields of the whole sequences."""
        report = functools.partial(self._report, table[2], stage.training)
        if (last := mtp.last_stage_of(stage)) is None or not stage.training:
            return self._through(stage, work), report
        targets = mtp.Targets.of(table[1], table[2], self._owners(table), self._config.mtp_num_layers)
        loss = mtp_loss.MtpLoss(stage, targets, self._split(), self._backward_scale(targets.weights))
        last.expect(loss.targets, loss.add)
        return self._through(stage, work), functools.partial(loss.after, report)

    def _owners(self, table: Tensor) -> Tensor:
        """For each [row, token], the number of its sequence within the row."""
        if not self._separates_documents:
            return torch.zeros_like(table[0])
        ends = table[0] == get_tokenizer().eod
        return ends.cumsum(1) - ends.long()

    def trial_pass(self, model: Module, seed: int) -> Pass:
        """Of random tokens, and as large as any in training."""
        if not self._needs_tokens(stage_of(model)):
            return self._pass_without_tokens(model)
        shape, random = self._training_shape(), torch.Generator().manual_seed(seed)
        tokens, labels = torch.randint(self._vocab_size or 2, (2, *shape), generator=random)
        counted, positions = torch.randint(2, shape, generator=random), torch.arange(shape[1]).expand(shape)
        return self._pass(model, device.current().upload(torch.stack([tokens, labels, counted, positions])))

    def stop_rounding(self) -> None:
        """Once no graph needs the micro-batches' sizes rounded up. Text has only one."""

    def _through(self, stage: GPTModel, work: Pass) -> Tensor:
        graphs = self.graphs.get(stage) if stage.training else None
        return work.compute(work.inputs) if graphs is None else graphs.run(work)

    def _needs_tokens(self, stage: GPTModel) -> bool:
        in_every_layer = self._separates_documents or dynamic_rope_of(stage) or self._config.per_layer_input_size
        return bool(stage.pre_process or stage.post_process or in_every_layer)

    def _training_shape(self) -> tuple[int, int]:
        return self._run.train.micro_batch_size, self._config.max_seq_length_per_sample

    def _pass_without_tokens(self, model: Module) -> Pass:
        rows, length = self._training_shape()
        nothing = torch.empty(0, device=device.current().torch_device())
        return Pass(nothing, lambda inputs, for_graph=False: model(None, None, None), None, (length, rows))

    def _pass(self, model: Module, batch: Tensor) -> Pass:
        return Pass(batch, functools.partial(self._compute, model), batch.shape, (batch.size(2), batch.size(1)))

    def _compute(self, model: Module, batch: Tensor, *, for_graph: bool = False) -> Tensor:
        stage, split = stage_of(model), self._split()
        mask = self._document_mask(batch) if self._separates_documents else None
        if (rope := dynamic_rope_of(stage)) is not None:
            length = batch.size(2)
            inputs = (
                batch[2].sum(1, keepdim=True) if self._config.variable_seq_lengths else batch.new_full((1, 1), length)
            )
            rope.follow(split.own(torch.arange(length, device=batch.device))[None], inputs + 1)
        tokens, labels, counted, positions = split.own(batch).unbind()
        head = {}
        if fuses_loss(stage):
            # In training nearly all tokens count, so it is cheaper to compute the others than to wait for their places.
            rows = torch.arange(labels.numel(), device=labels.device) if stage.training else None
            head = {"output_processor": self._summed_loss, "output_processor_context": rows}
        return model(tokens, positions, mask, labels=labels, loss_mask=counted.float(), **head)

    def _split(self) -> ContextSplit:
        return ContextSplit.of(self._config, parallel_state.get_context_parallel_rank())

    def _length_multiple(self) -> int:
        config = self._config
        chunks = 2 * config.context_parallel_size if config.context_parallel_size > 1 else 1
        return chunks * (config.tensor_model_parallel_size if config.sequence_parallel else 1)

    def _document_mask(self, batch: Tensor) -> Any:
        """What keeps a query from its future and from earlier documents, in the form that the attention takes."""
        documents, split = self._owners(batch), self._split()
        indexer = self._config.indexer
        is_sparse = indexer and (self._config.indexer_loss_coeff or batch.size(2) > indexer["top_k"])
        if split.ranks == 1 and not is_sparse:
            return split.document_masks(documents)[0]
        if self._general_mask and not is_sparse:
            return split.document_masks(documents)
        return Documents([row.bincount().tolist() for row in documents.cpu()])

    def _next_batch(self, samples: Any, stage: Any) -> Tensor:
        """The fields as one [4, batch, sequence] tensor, so that tensor-parallel ranks need one broadcast."""
        group, where = stage.tp_group, device.current().torch_device()
        if group.rank() == 0:
            sample = next(samples)
            batch = torch.stack([sample[field].long() for field in _FIELDS])
            self._check_ids(batch[:2])
            batch = device.current().upload(batch)
        else:
            rows = self._run.train.micro_batch_size if stage.training else self._run.validation.eval_micro_batch_size
            shape = (len(_FIELDS), rows, self._config.max_seq_length_per_sample)
            batch = torch.empty(shape, dtype=torch.long, device=where)
        if group.size() > 1:
            dist.broadcast(batch, dist.get_global_rank(group, 0), group=group)
        if self._config.variable_seq_lengths:
            longest = max(1, int(batch[2].sum(1).max()))
            batch = batch[:, :, : longest + -longest % self._length_multiple()].contiguous()
        return batch

    def _check_ids(self, ids: Tensor) -> None:
        # Under tensor parallelism, an id that no rank owns would silently embed as zeros.
        outside = ids[(ids < 0) | (ids >= (self._vocab_size or 2**62))]
        if len(outside):
            raise UserError(
                f"the data holds the token id {int(outside[0])}, but the model's vocabulary has {self._vocab_size} "
                "entries. Tokenise --data-path with the model's own tokenizer."
            )

    def _summed_loss(
        self,
        *,
        hidden_states: Tensor,
        output_layer: Any,
        output_weight: Any,
        labels: Tensor,
        loss_mask: Tensor,
        context: Tensor | None,
        **_: Any,
    ) -> Tensor:
        scale = self._backward_scale(loss_mask)
        return output_layer.weighted_loss(hidden_states, labels.t(), loss_mask.t(), output_weight, scale, rows=context)

    def _backward_scale(self, like: Tensor) -> Tensor | None:
        """The gradient that a summed loss will get. None if Megatron goes on to divide it."""
        return self._loss_scale(like) if self._config.calculate_per_token_loss else None

    def _loss_scale(self, like: Tensor) -> Tensor:
        one, scale = like.new_ones(()), self._config.grad_scale_func
        return one if scale is None else scale(one).reshape(())

    def _report(self, counted: Tensor, is_training: bool, output: Tensor) -> tuple[Tensor, Tensor, Report]:
        """`counted` covers the whole sequences, and `output` only this rank's tokens."""
        split, checks = self._split(), self._run.rerun_state_machine
        weights, loss = split.own(counted), output
        # A fused loss is weighted already, and needs Megatron's function only for its checks.
        if output.dim() or checks.check_for_nan_in_loss or checks.check_for_spiky_loss:
            loss, _, _ = self._megatron_loss(weights.float() if output.dim() else torch.ones_like(output), output)
        own_tokens = tokens = weights.sum(dtype=torch.int32)
        reported = torch.stack([loss.detach(), tokens.float()])
        if is_training and not self._config.calculate_per_token_loss:
            # Megatron divides by this count, and then averages over the context-parallel ranks too.
            loss, tokens = loss * split.ranks, counted.sum(dtype=torch.int32)
            reported /= tokens.clamp(min=1)
        return loss, tokens, {"lm loss": reported} | ({TRAINED_TOKENS: own_tokens} if is_training else {})
