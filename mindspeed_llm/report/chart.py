"""A line chart as inline SVG."""

import html
import itertools
import math
from collections.abc import Callable, Sequence

from mindspeed_llm.report.history import Points

_WIDTH, _HEIGHT = 520, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 24, 12, 40
_MOST_POINTS, _MOST_DOTS = 1000, 40


def thinned(points: Points) -> Points:
    """Keeps each stretch's lowest and highest point and a gap of its, so that no spike is lost."""
    if len(points) <= _MOST_POINTS:
        return points
    kept = {points[0], points[-1]}
    for stretch in itertools.batched(points, math.ceil(2 * len(points) / _MOST_POINTS)):
        finite = sorted((value, step) for step, value in stretch if value is not None)
        kept |= {(step, value) for value, step in finite[:1] + finite[-1:]}
        kept |= set(itertools.islice((point for point in stretch if point[1] is None), 1))
    return sorted(kept, key=lambda point: point[0])


def ticks(low: float, high: float, *, whole: bool = False) -> list[float]:
    """Round numbers that reach from below `low` to above `high`."""
    if high - low <= 1e-9 * max(abs(low), abs(high)):
        margin = 1 if whole else abs(low) / 10 or 1
        low, high = low - margin if low else 0, high + margin
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = max(next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5 >= high - low), whole)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.5g}"


def line_chart(title: str, runs: Sequence[Points]) -> str:
    """Each run's line has the class `run` and its number. At least one must have a finite point."""
    runs = [thinned(points) for points in runs]
    steps, values = (
        [step for run in runs for step, _ in run],
        [each for run in runs for _, each in run if each is not None],
    )
    across, up = ticks(min(steps), max(steps), whole=True), ticks(min(values), max(values))
    x, y = _scale(across, _LEFT, _WIDTH - _RIGHT), _scale(up, _HEIGHT - _BOTTOM, _TOP)
    parts = [f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{html.escape(title)} by step">']
    for tick in up:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{_WIDTH - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(tick)}" dy="4" text-anchor="end">{figure(tick)}</text>')
    parts += [f'<text x="{x(tick)}" y="{_HEIGHT - 22}" text-anchor="middle">{tick:,.0f}</text>' for tick in across]
    parts.append(f'<text x="{(_LEFT + _WIDTH - _RIGHT) / 2}" y="{_HEIGHT - 4}" text-anchor="middle">step</text>')
    for number, points in enumerate(runs):
        parts.append(f'<g class="run{number}">{_marks(points, x, y)}</g>')
    return "".join([*parts, "</svg>"])


def _scale(marks: Sequence[float], start: int, stop: int) -> Callable[[float], float]:
    return lambda value: round(start + (value - marks[0]) / (marks[-1] - marks[0]) * (stop - start), 1)


def _marks(points: Points, x: Callable[[float], float], y: Callable[[float], float]) -> str:
    moves, marks, is_joined = [], [], False
    for step, value in points:
        if value is None:
            label = f"<title>step {step}: not finite</title>"
            marks.append(f'<text x="{x(step)}" y="{_TOP + 8}" text-anchor="middle">&times;{label}</text>')
        else:
            moves.append(f"{'L' if is_joined else 'M'}{x(step)} {y(value)}")
            if len(points) <= _MOST_DOTS:
                marks.append(
                    f'<circle cx="{x(step)}" cy="{y(value)}" r="3"><title>step {step}: {figure(value)}</title></circle>'
                )
        is_joined = value is not None
    return f'<path class="line" d="{"".join(moves)}"/>{"".join(marks)}'
