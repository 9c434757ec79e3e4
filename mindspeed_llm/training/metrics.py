"""What a run reports as it goes: the metrics file, the progress bar and the results."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron.core.optimizer_param_scheduler import get_canonical_lr_for_logging
from megatron.training import get_train_state
from megatron.training.callbacks import Callback
from torch import Tensor
from tqdm import tqdm

from mindspeed_llm import console, logs
from mindspeed_llm.training.readback import Readback
from mindspeed_llm.training.set_losses import key_of, names_in


def _listed(figures: Mapping[str, float], digits: int) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value:.{digits}f}" for name, value in figures.items())


def append_metrics(path: str | None, record: Mapping[str, Any]) -> None:
    if path is not None:
        with logs.appending_lines(f"--metrics-file {path}", Path(path)), Path(path).open("a") as file:
            file.write(console.json_line(record))


class _Reporter(Callback):
    """`reported` is what the objective reports beside the loss, each with its key in a row."""

    def __init__(self, metrics_file: str | None, reported: Mapping[str, str]) -> None:
        self._file, self._reported = metrics_file, reported
        self._bar: Any = None

    def _own_figures(self, losses: Mapping[str, Tensor]) -> dict[str, float]:
        return {name: float(losses[key]) for key, name in self._reported.items() if key in losses}

    def _beside_loss(self, losses: Mapping[str, Tensor]) -> dict[str, float]:
        """With figures of its own, the loss is no cross-entropy."""
        loss = float(losses["lm loss"])
        return self._own_figures(losses) or {"perplexity": math.exp(loss) if loss < 700 else math.inf}

    def _report_sets(self, losses: Mapping[str, Tensor], digits: int) -> dict[str, float]:
        """Prints a line for each held-out set, if there are several, and returns their figures."""
        figures: dict[str, float] = {}
        for name in names_in(losses):
            own = {key: losses[key_of(key, name)] for key in losses if key_of(key, name) in losses}
            loss = float(own["lm loss"])
            console.say(f"  {name}: {loss:.{digits + 2}f} ({_listed(self._beside_loss(own), digits)})")
            figures |= {f"{key}/{name}": value for key, value in {"loss": loss, **self._own_figures(own)}.items()}
        return figures

    def _open_bar(self, description: str, total: int, done: int = 0) -> None:
        self._bar = tqdm(
            desc=description,
            total=total,
            initial=done,
            dynamic_ncols=True,
            disable=not (console.is_speaker() and console.on_terminal()),
            bar_format="{desc} {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}",
        )

    def _append(self, record: dict[str, Any]) -> None:
        append_metrics(self._file, record)


class TrainingMetrics(_Reporter):
    def __init__(
        self, readback: Readback, run_config: Any, metrics_file: str | None, reported: Mapping[str, str]
    ) -> None:
        super().__init__(metrics_file, reported)
        self._readback, self._run = readback, run_config
        self._seconds = self._counted_until = 0.0
        self._tokens = 0
        self._learning_rate: float | None = None

    def on_train_step_start(self, context: Any) -> None:
        if self._bar is None:
            self._open_bar("training", self._run.train.train_iters, context.train_state.iteration)
        # Megatron logs the next step's rate; this is the one that the step uses.
        self._learning_rate = get_canonical_lr_for_logging(context.optimizer.param_groups)
        self._counted_until = time.perf_counter()

    def on_train_step_end(self, context: Any) -> None:
        self._count_time()
        self._tokens += self._readback.tokens
        self._bar.update()

    def _count_time(self) -> None:
        before, self._counted_until = self._counted_until, time.perf_counter()
        self._seconds += self._counted_until - before

    def on_log(self, context: Any) -> None:
        self._count_time()  # The optimizer's kernels may still have been running.
        step_tokens, speed = self._readback.tokens, self._tokens / self._seconds
        self._seconds, self._tokens = 0.0, 0
        if not console.is_speaker():
            return
        record = {
            "iteration": context.train_state.iteration,
            "loss": float(context.loss_dict["lm loss"]),
            "grad_norm": None if context.grad_norm is None else float(context.grad_norm),
            "lr": self._learning_rate,
            "tokens": step_tokens,
            "tokens_per_s": round(speed, 2),
            "peak_memory_mib": self._readback.peak_memory_mib,
            **self._own_figures(context.loss_dict),
        }
        if not step_tokens:
            console.say(
                f"warning: step {record['iteration']} had no token to train on, so its loss of 0 means nothing."
            )
        shown = "reward" if "reward" in record else "loss"
        self._bar.set_postfix_str(f"{shown} {record[shown]:.4f}, {record['tokens_per_s']:,.0f} tokens/s")
        self._publish(record)

    def on_train_end(self, context: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    def on_checkpoint_saved(self, context: Any) -> None:
        console.say(f"saved iteration {context.durable_iteration} in {self._run.checkpoint.save}")

    def on_eval_end(self, context: Any) -> None:
        self._report_held_out("validation", context)

    def on_test_end(self, context: Any) -> None:
        self._report_held_out("test", context)

    def _report_held_out(self, name: str, context: Any) -> None:
        if console.is_speaker():
            iteration, losses = get_train_state().iteration, context.total_loss_dict
            loss = float(losses["lm loss"])
            console.say(f"{name} loss at iteration {iteration}: {loss:.4f} ({_listed(self._beside_loss(losses), 2)})")
            figures = {"loss": loss, **self._own_figures(losses), **self._report_sets(losses, 2)}
            self._publish({"iteration": iteration} | {f"{name}_{key}": value for key, value in figures.items()})

    def _publish(self, record: dict[str, Any]) -> None:
        self._append(record)
        console.emit_json(record)


class EvaluationResult(_Reporter):
    def __init__(
        self, count: int, run_config: Any, metrics_file: str | None, reported: Mapping[str, str], unit: str = "tokens"
    ) -> None:
        super().__init__(metrics_file, reported)
        self._count, self._unit, self._run = count, unit, run_config

    def on_eval_start(self, context: Any) -> None:
        self._open_bar("evaluating", self._run.validation.eval_iters)

    def on_eval_step_end(self, context: Any) -> None:
        self._bar.update()

    def on_eval_end(self, context: Any) -> None:
        self._bar.close()
        if console.is_speaker():
            loss, others = float(context.total_loss_dict["lm loss"]), self._beside_loss(context.total_loss_dict)
            console.say(f"loss {loss:.6f}, {_listed(others, 4)}, over {self._count:,} {self._unit}")
            by_set = self._report_sets(context.total_loss_dict, 4)
            console.emit_json({"loss": loss, **others, self._unit: self._count, **by_set})
            figures = {f"validation_{key}": value for key, value in {"loss": loss, **by_set}.items()}
            self._append({"iteration": context.train_state.iteration} | figures)
