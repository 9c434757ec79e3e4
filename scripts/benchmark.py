"""Time us and our peers in turn, each case in its own process, and print the ratios.

head               the output layer and its loss, for 4,096 tokens, width 1,024 and 151,936 words
distill            distillation's loss, for 1,024 tokens, widths 1,024 and 2,048, and 151,936 words
step, lora, qlora  a training step of SmolLM2-135M on 2 x 1,024 tokens; adapters have rank 16, on every linear
finetune           a LoRA step of `finetune` with its default batches, on 8 samples of about 190 tokens
dp2, pp2           two ranks against one, with a core or an accelerator for each
decode1, decode8   64 greedy tokens for each of 1 or 8 prompts
grpo               a GRPO step with LoRA, on 2 x 8 completions of 32 tokens
start              a tiny model's start, up to the end of its first step
epoch              one QLoRA epoch, start to finish; needs --train and --test
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict

import torch
from works import decoding, distillation, epoch, grpo, head, markdown, models, peers, refitting, start, steps
from works.jobs import JOBS, WITH_GRAPHS
from works.measuring import Figures, Setup, product_ceiling
from works.traces import Failed

from mindspeed_llm import device
from mindspeed_llm.cli.allocator import lean_environment
from mindspeed_llm.cluster.host import cores

WORKS = head.WORKS | distillation.WORKS | steps.WORKS | decoding.WORKS | grpo.WORKS | start.WORKS | epoch.WORKS
COLUMNS = ("Work", "Case", "Seconds (range)", "Tokens/s", "Of ceiling", "MiB", "Our speed (range)", "Our memory")


def run_case(work: str, case: str, setup: Setup) -> Figures:
    command = [sys.executable, __file__, work, "--case", case, "--setup", json.dumps(asdict(setup))]
    environment = lean_environment() | {"BENCHMARK_STARTED": str(time.time())}
    command += ["--device", device.current().name]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    if result.returncode:
        raise Failed(f"{work}, {case} failed:\n{result.stderr[-3000:]}")
    return Figures(**json.loads(result.stdout.splitlines()[-1]))


def with_range(values: list[float], style: str) -> str:
    middle, low, high = (format(pick(values), style) for pick in (statistics.median, min, max))
    return f"{middle} ({low} to {high})" if len(values) > 1 else middle


def row(runs: list[Figures], ours: list[Figures], ceiling: float) -> list[str]:
    first, times = runs[0], [run.seconds for run in runs]
    seconds = statistics.median(times)
    mib, our_mib = (statistics.median(run.mib or 0 for run in each) for each in (runs, ours))
    speeds = [
        (we.tokens or 1) / we.seconds / ((they.tokens or 1) / they.seconds) for we, they in zip(ours, runs, strict=True)
    ]
    return [
        with_range(times, ",.0f" if seconds >= 100 else "#.3g"),
        f"{first.tokens / seconds:,.{int(first.tokens < 100 * seconds)}f}" if first.tokens else "",
        f"{first.flops / seconds / ceiling / first.machine_share:.0%}" if first.flops else "",
        f"{mib:,.0f}" if mib else "",
        "" if runs is ours else with_range(speeds, ".2f"),
        f"{our_mib / mib:.{int(our_mib < mib / 10)}%}" if mib and runs is not ours else "",
    ]


def measure(work: str, cases: list[str], rounds: int, setup: Setup, ceilings: list[float]) -> dict[str, list[Figures]]:
    """A case that fails is dropped, so that it does not cost the others' figures."""
    results: dict[str, list[Figures]] = {case: [] for case in cases}
    for number in range(1, rounds + 1):
        for case in list(results):
            ceilings.append(product_ceiling(setup.dtype))  # Again and again, since a shared machine's speed drifts.
            try:
                results[case].append(run := run_case(work, case, setup))
            except Failed as failure:
                print(failure, file=sys.stderr)
                del results[case]
            else:
                print(f"round {number}, {work}, {case}: {run.seconds:.4g} s", file=sys.stderr)
    return results


def compare(work: str, results: dict[str, list[Figures]], ceiling: float) -> None:
    ours = results.get(next(iter(WORKS[work])), [])
    for case, runs in results.items():
        losses = [run.test_loss for run in runs if run.test_loss is not None]
        name = f"{case}, to a test loss of {statistics.median(losses):.3f}" if losses else case
        base = ours or runs  # If ours failed, there are no ratios.
        print(markdown.line([f"`{work}`" if runs is base else "", name, *row(runs, base, ceiling)]), flush=True)


def cases_of(work: str, options: argparse.Namespace) -> list[str]:
    here, cases = device.current(), []
    for case in WORKS[work]:
        reasons = {
            f"a {here.name} has no graphs": case == WITH_GRAPHS and not here.has_graphs,
            "an NPU's packed attention cannot be replayed": (case, work, here.name) == (WITH_GRAPHS, "finetune", "npu"),
            "--eager-peers": "compiled" in case and options.eager_peers,
            "torch.compile is off on an NPU": "compiled" in case and here.name == "npu",
            "its kernels need a GPU": "Liger" in case and here.name != "cuda",
            "liger-kernel is not installed": "Liger" in case and importlib.util.find_spec("liger_kernel") is None,
        }
        if reason := next(filter(reasons.get, reasons), None):
            print(f"{work}, {case} is left out: {reason}", file=sys.stderr)
        else:
            cases.append(case)
    return cases


def reason_to_leave_out(work: str, options: argparse.Namespace) -> str | None:
    if work == "epoch" and not (options.train and options.test and not options.large):
        return "it needs --train and --test, and no --large"
    if work == "epoch" and epoch.has_chat_template(options.model):
        return "the peer's samples are in our default template, so it needs a --model without one"
    if work == "start" and importlib.util.find_spec("triton") is None:
        return "without triton, Megatron cannot be imported by itself"
    if work in ("dp2", "pp2") and (device.current().max_local_ranks() or cores()) < 2:
        return "it needs two cores or two accelerators"
    return None


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", metavar="WORK", help="default: all that can run")
    parser.add_argument("--rounds", type=int, default=2, help="how often each case gets its turn (default: 2)")
    parser.add_argument("--repeats", type=int, default=1, help="timed passes per turn, after a warm-up (default: 1)")
    parser.add_argument("--train", metavar="FILE", help="lines of JSON with `question` and `answer`, as GSM8K's")
    parser.add_argument("--test", metavar="FILE", help="the same, held out")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="another Llama")
    parser.add_argument("--large", action="store_true", help="a random 1B Llama on 2 x 2,048 tokens; downloads nothing")
    parser.add_argument("--fp32", action="store_true", help="instead of bf16")
    parser.add_argument("--stock-peers", action="store_true", help="do not give the peers our way to multiply")
    parser.add_argument("--eager-peers", action="store_true", help="leave the compiled peers out")
    parser.add_argument(
        "--traced", action="store_true", help="also trace the steps, and print that beside the measured"
    )
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda", "npu"])
    parser.add_argument("--case", help=argparse.SUPPRESS)
    parser.add_argument("--setup", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if set(options.works) - set(WORKS) or min(options.rounds, options.repeats) < 1:
        parser.error(f"WORK is one of {', '.join(WORKS)}, and the counts are above 0")
    for path in (options.train, options.test):
        if path and not os.path.isfile(path):
            parser.error(f"{path} is not a file")
    device.select(options.device)
    if options.traced and (options.fp32 or device.current().name == "cpu"):
        parser.error("--traced predicts bf16 steps on an accelerator, so it needs one, and no --fp32")
    for work in options.works if not options.case else ():
        if reason := reason_to_leave_out(work, options):
            parser.error(f"{work} cannot run: {reason}")
    return options


def main() -> None:
    options, here = parse(), device.current()
    if options.case:
        print(f"\n{json.dumps(asdict(WORKS[options.works[0]][options.case](Setup(**options.setup))))}")
        return
    with tempfile.TemporaryDirectory() as folder:
        if options.large:
            peers.save_llama(folder, **models.SIZES_1B)
        model, sequence = (folder, models.SEQUENCE) if options.large else (options.model, 1024)
        setup = Setup(
            model, sequence, options.fp32, options.repeats, not options.stock_peers, options.train, options.test
        )
        print(f"{here.describe()}, {torch.get_num_threads()} threads, torch {torch.__version__}, {setup.dtype}")
        if here.product_dtype(setup.dtype) != setup.dtype:
            print("This CPU has no bf16 products, so we widen them to fp32. So do the peers, unless --stock-peers.")
        print(f"\n{markdown.heading(COLUMNS)}", flush=True)
        ceilings: list[float] = []
        results: dict[str, dict[str, list[Figures]]] = {}
        failed: list[str] = []
        for work in options.works or WORKS:
            if reason := reason_to_leave_out(work, options):
                print(f"{work} is left out: {reason}", file=sys.stderr)
                continue
            cases, first = cases_of(work, options), len(ceilings)
            results[work] = measure(work, cases, options.rounds, setup, ceilings)
            compare(work, results[work], statistics.median(ceilings[first:]))
            failed += [f"{work}, {case}" for case in cases if case not in results[work]]
        print(
            f"\nThe matrix-product ceiling: {with_range([each / 1e9 for each in ceilings], ',.0f')} GFLOP/s", flush=True
        )
        if options.traced:
            failed += refitting.print_table({work: results[work] for work in results if work in JOBS}, setup)
    if failed:
        sys.exit(f"error: these failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
