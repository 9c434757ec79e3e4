"""What `plan` says beside what the same jobs then take, and how long it needs for a very large one.

    python scripts/benchmark_plan.py [NAME ...]

On a CPU under Linux. Measured memory is how far a rank's peak resident size lies above its size before the model is
built, less what the same job takes with a model of next to no size: the libraries that load on first use.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from forked import commands, resident_mib, tiny

from mindspeed_llm.training.run import Job
from tests.support import families, tuning

SIZES = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "vocab_size": 32000}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64, "max_position_embeddings": 4096}
LATENT = {"q_lora_rank": 192, "kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64}
MODELS = {
    "llama": SIZES | HEADS,
    "qwen3": SIZES | HEADS,
    "gpt2": {"n_embd": 512, "n_layer": 8, "n_head": 8, "n_inner": 2048, "n_positions": 1024, "vocab_size": 32000},
    "deepseek_v3": SIZES | LATENT | {"num_attention_heads": 8, "num_key_value_heads": 8, "moe_intermediate_size": 256},
}
BATCH = ("--seq-length", 1024, "--micro-batch-size", 2)
PACKED = ("--pack", "--seq-length", 1024, "--micro-batch-size", 2, "--global-batch-size", 2)
RUNS = {
    "Llama, fp32": ("pretrain", "llama", 1, BATCH),
    "Llama, bf16, recomputed": ("pretrain", "llama", 1, (*BATCH, "--bf16", *commands.RECOMPUTE)),
    "Llama, DP2 with a sharded optimizer": ("pretrain", "llama", 2, (*BATCH, *commands.SHARDED)),
    "Qwen3, bf16, TP2 with SP": ("pretrain", "qwen3", 2, (*BATCH, "--bf16", *commands.TP2, *commands.SP)),
    "Qwen3, PP2": ("pretrain", "qwen3", 2, (*BATCH, *commands.PP2, "--global-batch-size", 4)),
    "Llama, CP2": ("pretrain", "llama", 2, (*commands.ULYSSES, "--seq-length", 4096)),
    "GPT-2": ("pretrain", "gpt2", 1, BATCH),
    "DeepSeek-V3, EP2": ("pretrain", "deepseek_v3", 2, (*BATCH, *commands.EP2)),
    "Llama, LoRA": ("finetune", "llama", 1, (*PACKED, "--lora-r", 16)),
    "Qwen3, bf16, QLoRA": ("finetune", "qwen3", 1, (*PACKED, "--bf16", "--qlora")),
}


def measure(folder: Path, command: str, flags: tuple[Any, ...], ranks: int) -> list[tuple[int, float]]:
    """Each rank's parameters and growth."""

    def install() -> None:
        real, before = Job._run, []

        def run(*args: Any) -> None:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
            before.append(resident_mib())
            real(*args)

        def on_train_end(self: Any, context: Any) -> None:
            figures = [commands.parameters_in(context.model), resident_mib("VmHWM") - before[0]]
            (folder / f"rank-{os.environ['RANK']}").write_text(json.dumps(figures))

        Job._run, commands.TrainingMetrics.on_train_end = run, on_train_end

    commands.succeed(command, *flags, ranks=ranks, before=install)
    return [json.loads((folder / f"rank-{rank}").read_text()) for rank in range(ranks)]


def compare(folder: Path, name: str) -> bool:
    command, family, ranks, flags = RUNS[name]
    data = ("--data-path", folder / ("corpus.jsonl" if command == "pretrain" else "chats.jsonl"))
    flags = (*flags, *data, "--split", "100,0,0", "--train-iters", 2)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4} if family != "gpt2" else {}
    small = families.save_model(folder / f"small-{family}", family, **heads)
    job = (*families.flags(families.save_model(folder / family, family, **MODELS[family])), *flags)
    planned = json.loads(commands.succeed("plan", command, "--world-size", ranks, "--json", *job).stdout)["stages"]
    empty = measure(folder, command, (*families.flags(small), *flags, "--seq-length", 64), ranks)
    measured, is_good = measure(folder, command, job, ranks), True
    for number, stage in enumerate(planned):
        rank = number * ranks // len(planned)
        parameters, growth = measured[rank][0], measured[rank][1] - empty[rank][1]
        error, label = stage["total_mib"] / growth - 1, name + f", stage {number}" * (len(planned) > 1)
        count = f"{parameters:,}" + ("" if parameters == stage["parameters"] else f", not {stage['parameters']:,}")
        print(f"| {label} | {count} | {stage['total_mib']:,.0f} | {growth:,.0f} | {error:+.0%} |", flush=True)
        is_good &= parameters == stage["parameters"] and abs(error) <= 0.15
    return is_good


def time_the_largest(folder: Path) -> None:
    """Transformers' default config of DeepSeek-V3 is the real model's."""
    (folder / "config.json").write_text(json.dumps({"model_type": "deepseek_v3"}))
    words = (
        "plan pretrain --world-size 1024 --device-memory 64 --json --mock-data --train-iters 10 --bf16 --seq-length "
        "4096 --global-batch-size 4096 --pipeline-model-parallel-size 16 --expert-model-parallel-size 64 --hf-model"
    )
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-m", "mindspeed_llm", *words.split(), folder])
    print(
        f"\n{json.loads(output)['parameters']:,} parameters on 1,024 ranks, ranked: {time.perf_counter() - start:.1f} s"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        os.environ["XDG_CACHE_HOME"], folder = name, Path(name)
        records = [{"prompt": text[:3], "completion": text} for text in tiny.texts(600)]
        tuning.save_records(folder / "chats.jsonl", records)
        tiny.save_jsonl(folder / "corpus.jsonl", tiny.texts(600))
        print("| Run | Parameters on a rank | Planned MiB | Measured MiB | Error |\n|---|---|---|---|---|")
        results = [compare(folder, run) for run in RUNS if any(word in run for word in sys.argv[1:] or [""])]
        if not sys.argv[1:]:
            time_the_largest(folder)
    if not all(results):
        sys.exit("error: a count differs, or memory by more than 15%.")


if __name__ == "__main__":
    main()
