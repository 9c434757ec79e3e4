import json
import random
import re
from xml.etree import ElementTree

import pytest

from mindspeed_llm.cli.main import main
from mindspeed_llm.report.chart import thinned, ticks
from mindspeed_llm.report.history import read_history
from mindspeed_llm.report.page import page
from tests.support.commands import SHORT_RUN, pretrain


def drawn(page, title):
    """For each run, the labels of its dots."""
    chart = re.search(f"<h2>{title}</h2>(<svg.*?</svg>)", page.read_text())[1].replace("&times;", "x")
    return [[label.text for label in run.iter("title")] for run in ElementTree.fromstring(chart).iter("g")]


def test_a_resumed_runs_steps_appear_once_beside_another_run(llama, corpus, tmp_path):
    flags = ("--hf-model", llama, "--data-path", corpus, *SHORT_RUN, "--train-iters", 4, "--eval-interval", 2)
    flags += (
        "--eval-samples",
        2,
        "--save",
        tmp_path,
        "--save-interval",
        1,
        "--metrics-file",
        tmp_path / "metrics.jsonl",
    )
    pretrain(*flags, "--exit-interval", 3)
    other = (tmp_path / "metrics.jsonl").read_text()
    (tmp_path / "<b>.jsonl").write_text(other)
    pretrain(*flags, "--load", tmp_path, "--ckpt-step", 1)
    main(["report", str(tmp_path), str(tmp_path / "<b>.jsonl"), "--output", str(page := tmp_path / "report.html")])
    for title, expected in (("Loss", [[1, 2, 3, 4], [1, 2, 3]]), ("Validation loss", [[2, 4], [2]])):
        assert [[int(re.search(r"\d+", label)[0]) for label in run] for run in drawn(page, title)] == expected
    assert drawn(page, "Loss")[0][0] == f"step 1: {json.loads(other.splitlines()[0])['loss']:.5g}"
    assert not re.search("<b>|<script|http|src=", page.read_text())


def test_what_came_after_the_resumed_step_is_forgotten_and_a_torn_line_is_passed_over(tmp_path):
    lines = [{"iteration": step, "loss": 9} for step in (1, 2, 3)] + [{"iteration": 3, "validation_loss": 9}]
    text = (
        "".join(json.dumps(line) + "\r\n" for line in lines) + '{"iteration": 4, "lo{"iteration": 2, "loss": null}\n\n'
    )
    (tmp_path / "m").write_text(text, encoding="utf-8-sig")
    history = read_history(tmp_path / "m")
    assert (history.series["loss"], history.series["validation_loss"]) == ([(1, 9), (2, None)], [])
    assert (history.restarts, history.damaged_lines) == (1, [5])
    assert "<td>2</td><td>not finite</td>" in page({"run": history})


@pytest.mark.parametrize("seed", range(30))
def test_axes_cover_their_values_and_thinning_keeps_spikes(seed):
    draw = random.Random(seed)
    low = draw.choice([0, -1, 1]) * 10 ** draw.uniform(-8, 8)
    high = low + draw.choice([0, 1]) * 10 ** draw.uniform(-8, 8)
    marks = ticks(low, high)
    assert 2 <= len(marks) <= 8 and marks[0] <= low + 1e-12 * abs(low) and marks[-1] >= high - 1e-12 * abs(high)
    points = [(step, draw.random()) for step in range(draw.randint(9, 9000))]
    spike, gap = draw.sample(range(len(points)), 2)
    points[spike], points[gap] = (spike, 50), (gap, None)
    assert {points[spike], points[gap]} <= set(thinned(points)) <= set(points) and len(thinned(points)) <= 1003


def test_nothing_but_a_report_is_overwritten(tmp_path, capsys):
    (metrics := tmp_path / "m.jsonl").write_text(text := '{"iteration": 1, "loss": 2.0}\n')
    for _ in range(2):
        main(["report", str(metrics), "--output", str(tmp_path / "r.html")])
    for words, says in [
        ([metrics, "--output", metrics], "is not an earlier report"),
        ([tmp_path / "r.html"], "holds no metrics"),
        ([tmp_path], "metrics.jsonl cannot be read"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            main(["report", *map(str, words)])
        assert says in capsys.readouterr().err
    assert metrics.read_text() == text
