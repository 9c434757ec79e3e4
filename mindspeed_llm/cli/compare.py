"""`mindspeed-llm compare`: the losses as a table, and the answers one below the other."""

import textwrap
from collections.abc import Iterator, Sequence

from mindspeed_llm import console
from mindspeed_llm.cli.replies import shown
from mindspeed_llm.job import comparing, loading
from mindspeed_llm.job.comparing import BASE, BASE_4BIT, TUNED, Row
from mindspeed_llm.job.config import JobConfig

_LONGEST_PROMPT = 600  # Characters. The question is at its end.
_LABEL = 15


def run(config: JobConfig) -> None:
    with loading.together(config) as environment:
        job = comparing.resolve(config, environment)
    rows = comparing.run(job)
    if config.namespace().json:
        for row in rows:
            console.emit_json(row)
        return
    is_quantized = bool(job.tuned.adapter and job.tuned.adapter.quantization)
    names = {TUNED: "fine-tuned", BASE_4BIT: "4-bit base", BASE: "original base" if is_quantized else "base"}
    source = "of --data-path" if "data_path" in config.given else "that the run held out"
    lines = [*_table([row for row in rows if "model" in row], names, source)]
    for row in (row for row in rows if "record" in row):
        prompt = str(row["prompt"])
        texts = {"prompt": "..." * (len(prompt) > _LONGEST_PROMPT) + prompt[-_LONGEST_PROMPT:], "record": row["answer"]}
        texts |= {label: row[name] for name, label in names.items() if name in row}
        lines += ["", f"--- record {row['record']}", *(_labelled(label, str(text)) for label, text in texts.items())]
    console.say(shown("\n".join(lines)))


def _table(rows: Sequence[Row], names: dict[str, str], source: str) -> Iterator[str]:
    yield f"{rows[0]['records']:,} records {source}, with {rows[0]['tokens']:,} tokens in their answers\n"
    yield f"{'':{_LABEL}}{'loss':>8}{'perplexity':>12}"
    for row in rows:
        line = f"{names[str(row['model'])]:{_LABEL}}{row['loss']:8.4f}{row['perplexity']:12.5g}"
        if "tuned_is_better_on" in row:
            line += f"   the fine-tune is better on {row['tuned_is_better_on']:,} of {row['records']:,}"
        yield line


def _labelled(label: str, text: str) -> str:
    return f"{label:{_LABEL}}" + textwrap.indent(text.strip() or "(nothing)", " " * _LABEL)[_LABEL:]
