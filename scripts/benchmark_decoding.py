"""Greedy decoding in one process, in turn with transformers' `generate` on the same prompts.

python scripts/benchmark_decoding.py [--model NAME_OR_DIR] [--bf16] [--device cpu]
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import peers
import torch

from mindspeed_llm import device
from mindspeed_llm.api import load
from mindspeed_llm.inference import generation

PROMPT_TOKENS = 32


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(ours: Any, theirs: Any, batch: int, options: argparse.Namespace) -> None:
    prompts = torch.randint(100, 10_000, (batch, PROMPT_TOKENS), device=theirs.device)
    given = {"attention_mask": torch.ones_like(prompts), "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    cases = [
        lambda: ours.generate(prompts.tolist(), max_new_tokens=options.tokens),
        lambda: theirs.generate(prompts, max_new_tokens=options.tokens, **given).tolist(),
    ]
    rounds = [[batch * options.tokens / seconds(case) for case in cases] for _ in range(1 + options.rounds)][1:]
    rates = list(zip(*rounds, strict=True))
    spreads = [f"{statistics.median(each):,.1f} ({min(each):,.1f} to {max(each):,.1f})" for each in rates]
    print(
        f"| {batch} | {' | '.join(spreads)} | {statistics.median(rates[0]) / statistics.median(rates[1]):.2f} x |",
        flush=True,
    )


def time_by_length(ours: Any, tokens: int) -> None:
    times, land = [], generation._Flight.land
    generation._Flight.land = lambda flight: times.append(time.perf_counter()) or land(flight)
    ours.generate([[100] * PROMPT_TOKENS], max_new_tokens=tokens + 1)
    quarters = itertools.batched((after - before for before, after in itertools.pairwise(times)), tokens // 4)
    medians = ", ".join(f"{1000 * statistics.median(quarter):.1f}" for quarter in quarters)
    print(f"\nMilliseconds a token in each quarter of {tokens:,}: {medians}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64, help="new tokens for each prompt (default: 64)")
    parser.add_argument("--long", type=int, default=1024, help="new tokens of the one long text (default: 1024)")
    parser.add_argument("--rounds", type=int, default=3, help="after one that warms up (default: 3)")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda", "npu"])
    options = parser.parse_args()
    ours = load(hf_model=options.model, bf16=options.bf16, device=options.device)
    ours.stop_tokens = frozenset()  # Both sides write every token.
    dtype = torch.bfloat16 if options.bf16 else torch.float32
    theirs = peers.load(options.model, dtype, qlora=False).eval()
    print(f"{device.current().describe()}, {torch.get_num_threads()} threads, torch {torch.__version__}, {dtype}\n")
    print("| Batch | Our tokens/s (range) | transformers' | Our speed |\n|---|---|---|---|")
    for batch in (1, 8):
        compare(ours, theirs, batch, options)
    time_by_length(ours, options.long)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
