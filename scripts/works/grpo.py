"""A GRPO step with LoRA: sampling 2 x 8 completions, scoring them, and one update. TRL samples with `generate`."""

import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

from mindspeed_llm import device
from works import peers
from works.jobs import OURS, RANK
from works.measuring import Cases, Figures, Setup, metrics_of, seconds_a_step

PROMPTS, GROUP, NEW_TOKENS = 2, 8, 32
# Model-written. A base model goes on from them, and seldom ends within the limit.
_TEXTS = [f"Chapter {number}. The history of the town begins with its river, and with the" for number in range(16)]


def ours(setup: Setup) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "prompts.jsonl")).write_text(
            "".join(json.dumps({"prompt": each}) + "\n" for each in _TEXTS)
        )
        sizes = "--grpo-prompts-per-step", PROMPTS, "--grpo-group-size", GROUP, "--max-new-tokens", NEW_TOKENS
        job = "--stage", "grpo", "--reward", "length:20", "--lora-r", RANK, "--data-path", data, "--split", "100,0,0"
        steps = metrics_of("finetune", *setup.flags, *job, *sizes, "--train-iters", 2 + setup.repeats)
    return _figures(seconds_a_step(steps), [step["completion_tokens"] for step in steps[1:]])


def trl(setup: Setup) -> Figures:
    model = peers.load(setup)
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    clock: list[float] = []

    class Clock(TrainerCallback):
        def on_log(self, *args: object, **kwargs: object) -> None:
            clock.append(time.perf_counter())

    def length(completions: list[str], **_: object) -> list[float]:
        return [-abs(len(each) - 20) for each in completions]

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=2 + setup.repeats,
            per_device_train_batch_size=PROMPTS * GROUP,
            num_generations=GROUP,
            max_completion_length=NEW_TOKENS,
            bf16=not setup.fp32,
            use_cpu=device.current().name == "cpu",
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        prompts = Dataset.from_dict({"prompt": _TEXTS})
        trainer = GRPOTrainer(model, length, config, prompts, callbacks=[Clock()], peft_config=peers.lora_config())
        trainer.train()
    seconds = statistics.median(later - earlier for earlier, later in itertools.pairwise(clock[:-1]))
    return _figures(seconds, [row["completions/mean_length"] for row in trainer.state.log_history[1:-1]])


def _figures(seconds: float, lengths: list[float]) -> Figures:
    return Figures(seconds, round(statistics.mean(lengths) * PROMPTS * GROUP), mib=device.current().peak_memory_mib())


WORKS: dict[str, Cases] = {"grpo": {OURS: ours, "TRL": trl}}
