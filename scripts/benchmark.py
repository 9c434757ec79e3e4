"""Time us and our peers in turn, each case in its own process, and print the ratios.

    python scripts/benchmark.py [head] [step] [qlora] [--rounds N] [--fp32] [--device cpu]

head: the output layer and its loss, forward and backward, for 4,096 tokens, width 1,024 and 151,936 words.
step: a whole training step of SmolLM2-135M on 2 x 1,024 tokens, with fused AdamW and no recomputation.
qlora: the same step with a 4-bit base, and adapters of rank 16 on every linear.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import peers
import torch
import torch.nn.functional as F

from mindspeed_llm import device
from mindspeed_llm.cli.allocator import lean_environment
from mindspeed_llm.cli.main import main as run_command

MODEL, BATCH, SEQUENCE = "HuggingFaceTB/SmolLM2-135M", 2, 1024
LARGE_SEQUENCE = 2048
TOKENS, WIDTH, WORDS = 4096, 1024, 151_936
OURS = "mindspeed_llm"

type Figures = dict[str, float]


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    """The first call warms up, and does not count."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work()
        if device.current().name != "cpu":
            torch.get_device_module(device.current().name).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def time_head(loss_of: Callable[..., torch.Tensor], dtype: torch.dtype, repeats: int) -> Figures:
    where = device.current().torch_device()
    hidden = torch.empty(TOKENS, WIDTH, dtype=dtype, device=where).normal_().requires_grad_()
    weight = torch.empty(WORDS, WIDTH, dtype=dtype, device=where).normal_(std=0.02).requires_grad_()
    labels = torch.randint(WORDS, (TOKENS,), device=where)
    before = device.current().peak_memory_mib()

    def work() -> None:
        hidden.grad = weight.grad = None
        loss_of(hidden, weight, labels).backward()

    return {"seconds": median_seconds(work, repeats), "mib": device.current().peak_memory_mib() - before}


def our_head(dtype: torch.dtype, repeats: int) -> Figures:
    from megatron.core import ModelParallelConfig

    from mindspeed_llm.layers import SegmentedColumnParallelLinear

    head = SegmentedColumnParallelLinear(
        WIDTH, WORDS, config=ModelParallelConfig(), init_method=None, bias=False, skip_weight_param_allocation=True
    )
    shares = torch.full((TOKENS,), 1 / TOKENS, device=device.current().torch_device())
    return time_head(lambda hidden, weight, labels: head.weighted_loss(hidden, labels, shares, weight), dtype, repeats)


def plain_head(dtype: torch.dtype, repeats: int) -> Figures:
    return time_head(
        lambda hidden, weight, labels: F.cross_entropy(F.linear(hidden, weight).float(), labels), dtype, repeats
    )


def transformers_step(dtype: torch.dtype, repeats: int, *, qlora: bool = False) -> Figures:
    where = device.current().torch_device()
    model = peers.load(MODEL, dtype, qlora=qlora)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-4, fused=True)
    tokens = torch.randint(model.config.vocab_size, (BATCH, SEQUENCE), device=where)

    def work() -> None:
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"seconds": median_seconds(work, repeats), "mib": device.current().peak_memory_mib()}


def our_step(dtype: torch.dtype, repeats: int, extra_flags: str = "") -> Figures:
    """Through the real command, so it includes fetching the batch, clipping, and fp32 master weights."""
    flags = (
        f"--hf-model {MODEL} --mock-data --split 100,0,0 --seq-length {SEQUENCE} --micro-batch-size {BATCH} "
        f"--train-iters {1 + repeats} --lr 1e-4 {'--bf16' if dtype == torch.bfloat16 else ''} {extra_flags}"
    )
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder) / "metrics.jsonl"
        run_command(["pretrain", *flags.split(), "--data-cache-path", folder, "--metrics-file", str(metrics)])
        steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    seconds = statistics.median(step["tokens"] / step["tokens_per_s"] for step in steps[1:])
    return {"seconds": seconds, "mib": steps[-1]["peak_memory_mib"]}


CASES: dict[str, dict[str, Callable[[torch.dtype, int], Figures]]] = {
    "head": {OURS: our_head, "plain PyTorch": plain_head},
    "step": {
        OURS: our_step,
        "transformers": transformers_step,
        "Megatron (--no-fast-path)": lambda dtype, repeats: our_step(dtype, repeats, "--no-fast-path"),
    },
    "qlora": {
        OURS: lambda dtype, repeats: our_step(dtype, repeats, "--qlora"),
        "transformers + PEFT + bitsandbytes": lambda dtype, repeats: transformers_step(dtype, repeats, qlora=True),
    },
}


def json_lines(arguments: list[str]) -> list[Figures]:
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=lean_environment())
    if result.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{result.stderr[-2000:]}")
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]


def describe_machine(dtype: torch.dtype) -> None:
    here = device.current()
    print(f"{here.describe()}, {torch.get_num_threads()} threads, torch {torch.__version__}, {dtype}")
    matrix = torch.randn(2048, 2048, device=here.torch_device()).to(here.product_dtype(dtype))
    seconds = median_seconds(lambda: matrix @ matrix, 9)
    print(f"torch's matrix product in {matrix.dtype}: {2 * 2048**3 / seconds / 1e9:,.0f} GFLOP/s")
    if here.product_dtype(dtype) != dtype:
        print("This CPU has no bf16 products, so we widen them to fp32. So do the peers, unless --stock-peers.")


def print_table(work: str, results: dict[str, list[Figures]]) -> None:
    tokens, memory = (TOKENS, "extra MiB") if work == "head" else (BATCH * SEQUENCE, "peak MiB")
    medians = {
        case: [statistics.median(run[key] for run in runs) for key in ("seconds", "mib")]
        for case, runs in results.items()
    }
    our_seconds, our_mib = medians[OURS]
    print(f"\n| {work} | seconds (range) | tokens/s | {memory} | our speed | our memory |\n|---|---|---|---|---|---|")
    for case, (seconds, mib) in medians.items():
        times = [run["seconds"] for run in results[case]]
        ratios = " | " if case == OURS else f"{seconds / our_seconds:.2f} x | {our_mib / mib:.1%}"
        spread = f"{seconds:.3g} ({min(times):.3g} to {max(times):.3g})"
        print(f"| {case} | {spread} | {tokens / seconds:,.0f} | {mib:,.0f} | {ratios} |", flush=True)


def compare(work: str, rounds: int, flags: list[str]) -> None:
    results: dict[str, list[Figures]] = {case: [] for case in CASES[work]}
    for number in range(1, rounds + 1):
        for case, runs in results.items():
            runs.append(json_lines([os.path.abspath(__file__), work, "--case", case, *flags])[-1])
            print(f"round {number}, {work}, {case}: {runs[-1]['seconds']:.3g} s", file=sys.stderr)
    print_table(work, results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", metavar="WORK", help="head, step or qlora (default: all)")
    parser.add_argument("--rounds", type=int, default=2, help="how often each case gets its turn (default: 2)")
    parser.add_argument("--repeats", type=int, default=2, help="timed passes per turn, after a warm-up (default: 2)")
    parser.add_argument("--fp32", action="store_true", help="instead of bf16")
    parser.add_argument("--stock-peers", action="store_true", help="never widen the peers' products")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda", "npu"])
    parser.add_argument("--large", action="store_true", help="a random 1B Llama on 2 x 2,048 tokens; downloads nothing")
    parser.add_argument("--large-model", help=argparse.SUPPRESS)
    parser.add_argument("--case", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if set(options.works) - set(CASES) or min(options.rounds, options.repeats) < 1:
        parser.error("WORK is head, step or qlora, and the counts are above 0")
    device.select(options.device)
    dtype = torch.float32 if options.fp32 else torch.bfloat16
    if options.large or options.large_model:
        global MODEL, SEQUENCE
        MODEL, SEQUENCE = options.large_model, LARGE_SEQUENCE
    if options.case:
        with peers.best_products(dtype, enabled=options.case != OURS and not options.stock_peers):
            print(json.dumps(CASES[options.works[0]][options.case](dtype, options.repeats)))
        return
    describe_machine(dtype)
    shared = ["--repeats", str(options.repeats), *["--fp32"] * options.fp32, *["--stock-peers"] * options.stock_peers]
    with tempfile.TemporaryDirectory() as folder:
        if options.large:
            peers.save_large_llama(folder)
            shared += ["--large-model", folder]
        for work in options.works or CASES:
            compare(work, options.rounds, shared)


if __name__ == "__main__":
    main()
