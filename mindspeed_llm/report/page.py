"""The page: a table of the runs, and a chart for each figure. It has no script, and fetches nothing."""

import html
import statistics
from collections.abc import Callable, Mapping

from mindspeed_llm.report.chart import figure, line_chart
from mindspeed_llm.report.history import History, Points

OPENING = '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="mindspeed-llm">'
# Okabe and Ito's, which people with any colour vision can tell apart. Later runs repeat them with dashes.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_TITLES = {
    "loss": "Loss",
    "validation_loss": "Validation loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_s": "Tokens a second",
    "peak_memory_mib": "Peak memory, MiB",
}
_LAST = {"Last loss": "loss", "Last validation": "validation_loss"}
_COLUMNS: dict[str, tuple[str, Callable[[list[float]], float]]] = {
    "Best validation": ("validation_loss", min),
    "Median tokens/s": ("tokens_per_s", statistics.median),
    "Peak MiB": ("peak_memory_mib", max),
}
_STYLE = """
:root { color-scheme: light dark; font: 15px system-ui, sans-serif }
body { max-width: 1120px; margin: 2rem auto; padding: 0 1rem }
.runs { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .4rem .6rem; text-align: right; border-bottom: 1px solid #8884 }
th:first-child { text-align: left; overflow-wrap: anywhere; min-width: 9rem }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 0 2rem }
h2 { font-size: 1rem; margin: 1.6rem 0 .4rem }
text, circle { fill: currentColor; font-size: 12px }
.grid { stroke: #8884 }
.line { fill: none; stroke: currentColor; stroke-width: 1.6; stroke-linejoin: round }
"""


def page(runs: Mapping[str, History]) -> str:
    styles = "".join(
        f".run{number} {{ color: {_COLOURS[number % len(_COLOURS)]}; "
        f"stroke-dasharray: 6 {3 * (number // len(_COLOURS))} }}\n"
        for number in range(len(runs))
    )
    head = "".join(
        f"<th>{title}</th>" for title in ("Run", "Last step", *_LAST, *_COLUMNS, "Steps not finite", "Restarts")
    )
    rows = "\n".join(_row(number, *run) for number, run in enumerate(runs.items()))
    charts = "\n".join(
        f"<section><h2>{title}</h2>{line_chart(title, [run.series[key] for run in runs.values()])}</section>"
        for key, title in _TITLES.items()
        if any(_finite(run, key) for run in runs.values())
    )
    return (
        f'{OPENING}<meta name="viewport" content="width=device-width"><title>Training report</title>\n'
        f"<style>{_STYLE}{styles}</style></head>\n<body><h1>Training report</h1>\n"
        f'<div class="runs"><table><tr>{head}</tr>\n'
        f"{rows}</table></div>\n<main>\n{charts}\n</main></body></html>\n"
    )


def _finite(history: History, key: str) -> list[float]:
    return [value for _, value in history.series[key] if value is not None]


def _last(points: Points) -> str:
    if not points:
        return ""
    return "not finite" if (value := points[-1][1]) is None else figure(value)


def _row(number: int, name: str, history: History) -> str:
    last = max(points[-1][0] for points in history.series.values() if points)
    figures = [_last(history.series[key]) for key in _LAST.values()]
    figures += [
        figure(summary(values)) if (values := _finite(history, key)) else "" for key, summary in _COLUMNS.values()
    ]
    broken = {step for key in ("loss", "grad_norm") for step, value in history.series[key] if value is None}
    cells = "".join(f"<td>{cell}</td>" for cell in (f"{last:,}", *figures, len(broken), history.restarts))
    key = f'<svg class="run{number}" width="28" height="10"><path class="line" d="M0 5H24"/></svg>'
    return f"<tr><th>{key} {html.escape(name)}</th>{cells}</tr>"
