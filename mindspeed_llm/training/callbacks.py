"""Small changes to the course of Megatron's training loop."""

from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.num_microbatches_calculator import update_num_microbatches
from megatron.core.utils import unwrap_model
from megatron.training import get_timers, get_train_state
from megatron.training.callbacks import Callback
from megatron.training.datasets.data_samplers import build_pretraining_data_loader
from megatron.training.training import evaluate_and_print_results

from mindspeed_llm import device
from mindspeed_llm.layers.main_grad import do_without_placeholders
from mindspeed_llm.training.providers import SampleData, TrainingData
from mindspeed_llm.training.step import ForwardStep


class FusedAdam(Callback):
    """Chooses the kernel of torch's Adam. Runs after loading, because a checkpoint stores its own run's choice."""

    def __init__(self, fused: bool) -> None:
        self._fused = fused

    def on_data_init_start(self, context: Any) -> None:
        for wrapper in getattr(context.optimizer, "chained_optimizers", [context.optimizer]):
            adam = getattr(wrapper, "optimizer", None)
            if not isinstance(adam, torch.optim.Adam):
                continue
            fused = self._fused and (adam.defaults["decoupled_weight_decay"] or device.current().fuses_plain_adam)
            for group in adam.param_groups:
                group["fused"] = fused or None
            for parameter, state in adam.state.items():
                if "step" in state:
                    on_device = fused or adam.defaults["capturable"]
                    state["step"] = state["step"].to(parameter.device if on_device else "cpu")


class NoPlaceholders(Callback):
    """Autograd would make the embedding's and the head's dense, add them up, and add that to the buffer."""

    def on_train_start(self, context: Any) -> None:
        for stage in context.model:
            if isinstance(stage, DistributedDataParallel) and not stage.ddp_config.overlap_grad_reduce:
                do_without_placeholders(stage.parameters())


class StartAt(Callback):
    """Continues a run whose checkpoint Megatron did not load."""

    def __init__(self, iteration: int, samples: int, *, moves_schedule: bool) -> None:
        self._iteration, self._samples, self._moves_schedule = iteration, samples, moves_schedule

    def on_data_init_start(self, context: Any) -> None:
        state = get_train_state()
        state.iteration = state.resume_iteration = self._iteration
        state.consumed_train_samples = self._samples
        update_num_microbatches(consumed_samples=self._samples)
        if self._moves_schedule:
            context.scheduler.step(increment=self._samples)


class SaveBase(Callback):
    """For --qlora-save-dequantize. Runs after loading, which reads only the adapters."""

    def on_train_start(self, context: Any) -> None:
        for stage in unwrap_model(context.model):
            stage.saves_base = True


class ValidationSchedule(Callback):
    """Adds a validation before the first step if asked, and drops the last one if it would be a repeat."""

    def __init__(
        self, data: TrainingData | SampleData, step: ForwardStep, listeners: list[Callback], *, at_start: bool
    ) -> None:
        self._data, self._step, self._listeners, self._at_start = data, step, listeners, at_start
        self._validated_at: int | None = None

    def on_train_start(self, context: Any) -> None:
        state = context.train_state
        state.do_valid = self._data.has_validation
        if not (self._at_start and state.do_valid and state.iteration == 0):
            return
        loaders = [build_pretraining_data_loader(self._data.validation, 0) for _ in context.model]
        iterators = [None if loader is None else iter(loader) for loader in loaders]
        get_timers()("interval-time").stop()
        consumed = state.consumed_valid_samples
        evaluate_and_print_results(
            "iteration 0",
            self._step,
            iterators if len(iterators) > 1 else iterators[0],
            context.model,
            0,
            None,
            context.model[0].config,
            callback_manager=self._listeners,
        )
        state.consumed_valid_samples = consumed
        get_timers()("interval-time", log_level=0).start(barrier=True)

    def on_eval_end(self, context: Any) -> None:
        self._validated_at = context.train_state.iteration

    def on_train_end(self, context: Any) -> None:
        if self._validated_at == context.train_state.iteration:
            context.train_state.do_valid = False
