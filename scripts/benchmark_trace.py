"""Predict a training step's cost on a GPU, for us and for the eager peers, with the meter of `plan --trace`.

It needs no accelerator and no weights, and downloads nothing.

step, lora, qlora  a 1B Llama on 2 x 2,048 tokens; adapters have rank 16, on every linear
finetune           LoRA on the same model, with `finetune`'s default batches of 8 samples of about 190 tokens
lora8b             an 8B Llama on 2 x 2,048 tokens
moe                Qwen3-30B-A3B on 2 x 2,048 tokens, as one rank of 64, with the experts split 16 ways
qwen3.5, gpt-oss   LoRA on Qwen3.5-0.8B's text model and on gpt-oss-20b, on 2 x 2,048 tokens
decode8b           one decoding step of the 8B Llama, for 64 rows of 2,048 tokens, beside the time to read all it needs
"""

import argparse
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from works import markdown, models, traces

from mindspeed_llm.cluster.host import cores

if TYPE_CHECKING:
    from mindspeed_llm.device.tracing.step import Figures


@dataclass(frozen=True)
class Row:
    """
    Attributes:
        targets: The most that `figure` should be, with graphs and without.
        layout: Our flags for several ranks. Such a row has no peer.
        has_graphs: MoE does without.
    """

    title: str
    work: str
    model: str
    targets: tuple[int | None, int | None]
    figure: Literal["step_ms", "elementwise_gb"] = "step_ms"
    layout: tuple[str, ...] = ()
    has_graphs: bool = True


EP16_OF_64 = "--world-size", "64", "--expert-model-parallel-size", "16", "--use-distributed-optimizer"
ROWS = {
    "step": Row("1B full", "step", "1b", (78, 85)),
    "lora": Row("1B LoRA", "lora", "1b", (60, 80)),
    "qlora": Row("1B QLoRA", "qlora", "1b", (60, 80)),
    "dora": Row("1B DoRA", "dora", "1b", (None, None)),
    "rows": Row("1B LoRA, 16 new tokens", "rows", "1b", (None, None)),
    "finetune": Row("1B LoRA, default `finetune`", "finetune", "1b", (35, 75)),
    "lora8b": Row("8B LoRA", "lora", "8b", (265, None)),
    "moe": Row("Qwen3-30B-A3B, EP16 of 64", "step", "moe", (None, 140), "elementwise_gb", EP16_OF_64, False),
    "qwen3.5": Row("Qwen3.5-0.8B LoRA", "lora", "qwen3.5", (None, None)),
    "gpt-oss": Row("gpt-oss-20b LoRA", "lora", "gpt-oss", (None, None), has_graphs=False),
}
COLUMNS: tuple[str, ...] = ("Work", "Eager peer", "With graphs (target)", "Without (target)")
COLUMNS += ("Host waits (peer)", "Optimizer bytes a parameter (peer)", "Peak MiB with graphs; without (peer)")

DECODING, DECODING_TARGET = "decode8b", 1.5
DECODING_COLUMNS = ("Work", "Reading the weights and the KV cache", "With graphs (target)", "Without", "Launches")

type Case = Literal["peer", "graphs", "eager"]
type Count = Literal["host_waits", "optimizer_bytes_per_parameter", "peak_memory_mib"]


def start(row: Row, model: str, pool: ThreadPoolExecutor) -> dict[Case, Future["Figures"]]:
    given = row.work, model, models.SEQUENCE
    cases: dict[Case, Future[Figures]] = {"eager": pool.submit(traces.ours, *given, graphs=False, flags=row.layout)}
    if row.has_graphs:
        cases["graphs"] = pool.submit(traces.ours, *given, graphs=True)
    if not row.layout:
        cases["peer"] = pool.submit(traces.peer, *given)
    return cases


def cells(row: Row, traced: dict[Case, "Figures"]) -> list[str]:
    def headline(case: Case, target: int | None = None) -> str:
        if case not in traced:
            return ""
        value, unit = traced[case][row.figure] or 0.0, "ms" if row.figure == "step_ms" else "elementwise GB"
        return f"{value:,.1f} {unit}" + ("" if target is None else f" ({target}{', missed' * (value > target)})")

    def beside_the_peer(figure: Count, style: str) -> str:
        ours = dict.fromkeys(format(traced[case][figure], style) for case in ("graphs", "eager") if case in traced)
        return "; ".join(ours) + (f" ({traced['peer'][figure]:{style}})" if "peer" in traced else "")

    return [
        row.title,
        headline("peer"),
        headline("graphs", row.targets[0]),
        headline("eager", row.targets[1]),
        beside_the_peer("host_waits", "d"),
        beside_the_peer("optimizer_bytes_per_parameter", ".1f"),
        beside_the_peer("peak_memory_mib", ",.0f"),
    ]


def decoding_cells(model: str, pool: ThreadPoolExecutor, *, has_target: bool) -> list[str]:
    replayed, eager = pool.map(lambda graphs: traces.decoding(model, models.SEQUENCE, graphs=graphs), (True, False))
    floor, times = replayed["floor_ms"] or 0.0, [each["step_ms"] or 0.0 for each in (replayed, eager)]
    with_graphs, without = (f"{time:,.1f} ms, {time / floor:.2f} x" for time in times)
    target = f" ({DECODING_TARGET} x{', missed' * (times[0] > DECODING_TARGET * floor)})" * has_target
    launches = f"{replayed['launches']}; {eager['launches']}"
    return [
        "8B decoding" if has_target else f"`{DECODING}`",
        f"{floor:,.1f} ms",
        with_graphs + target,
        without,
        launches,
    ]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: all")
    parser.add_argument("--model", metavar="DIR", help="another model's config.json, for the rows named; no targets")
    parser.add_argument("--processes", type=int, default=min(4, cores()), help="traces at once (default: %(default)s)")
    options = parser.parse_args()
    if set(options.rows) - {*ROWS, DECODING} or options.processes < 1:
        parser.error(f"ROW is one of {', '.join([*ROWS, DECODING])}, and --processes is above 0")
    if options.model and not (options.rows and Path(options.model, "config.json").is_file()):
        parser.error("--model needs a folder with a config.json, and the rows to trace it in")
    return options


def main() -> None:
    options = parse()
    rows = [
        replace(ROWS[name], title=f"`{name}`", targets=(None, None)) if options.model else ROWS[name]
        for name in options.rows or ROWS
        if name != DECODING
    ]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.processes) as pool:
        folders = [options.model or models.save_config(row.model, Path(folder)) for row in rows]
        started = [start(row, model, pool) for row, model in zip(rows, folders, strict=True)]
        try:
            for row, cases in zip(rows, started, strict=True):
                traced = {case: future.result() for case, future in cases.items()}
                if cases is started[0]:
                    print(f"Times are predicted for an {traced['eager']['hardware']}, in bf16. Nothing was measured.")
                    print(f"\n{markdown.heading(COLUMNS)}")
                print(markdown.line(cells(row, traced)), flush=True)
            if DECODING in (options.rows or [DECODING]):
                model = options.model or models.save_config("8b", Path(folder))
                print(f"\nOne decoding step, predicted and not measured.\n\n{markdown.heading(DECODING_COLUMNS)}")
                print(markdown.line(decoding_cells(model, pool, has_target=not options.model)))
        except traces.Failed as failure:
            sys.exit(f"error: {failure}")
        finally:
            pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
