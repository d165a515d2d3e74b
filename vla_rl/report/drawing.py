"""Turns curves into the coordinates of an SVG chart. The template writes the markup, and escapes the text."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from vla_rl.report.series import Series, figure

WIDTH, HEIGHT = 360, 190
LEFT, RIGHT, TOP, BOTTOM = 50, 346, 8, 168
POINTS = 120
"""About the most in a line, however long the run."""
FEW = 30
"""So many values are drawn as they are."""
COLOURS = 8
Z = 1.96


class Curve(NamedTuple):
    label: str
    series: Series
    colour: int
    bounds: tuple[np.ndarray, np.ndarray] | None = None
    """Each value's interval. Such a curve is never averaged."""


class Line(NamedTuple):
    label: str
    colour: int
    last: str
    points: str
    raw: str
    band: str
    dots: list[tuple[str, str, str]]
    """x, y and what pointing at it shows."""


class Chart(NamedTuple):
    title: str
    caption: str
    lines: list[Line]
    x_ticks: list[tuple[str, str]]
    y_ticks: list[tuple[str, str]]
    content: int
    """Equal for charts of the same values."""
    also: Sequence[str] = ()
    """Other charts that would look the same."""


class _Shape(NamedTuple):
    line: Series
    raw: Series
    band: Series
    """An outline: along the low ends and back along the high ones."""


def draw(title: str, caption: str, curves: Sequence[Curve], banded: bool = False, log: bool = False) -> Chart:
    """`banded` adds an interval to moving means. `log` allows that scale where the values need it."""
    shapes = [_shape(curve, banded, with_raw=len(curves) == 1) for curve in curves]
    steps = np.concatenate([curve.series.steps for curve in curves])
    values = np.concatenate([part.values for shape in shapes for part in shape])
    first, last = min(0, steps.min()), max(1, steps.max())
    y_ticks, y = _vertical(values.min(), values.max(), log)

    def x(step: np.ndarray) -> np.ndarray:
        return LEFT + (RIGHT - LEFT) * (step - first) / (last - first)

    def points(series: Series) -> str:
        return outline(x(series.steps), y(series.values))

    lines = []
    for curve, shape in zip(curves, shapes, strict=True):
        marked = shape.line if len(curve.series) <= FEW else Series()
        places = zip(x(marked.steps), y(marked.values), strict=True)
        dots = [(f"{across:.1f}", f"{up:.1f}", _tip(curve, index)) for index, (across, up) in enumerate(places)]
        line, raw, band = map(points, shape)
        lines.append(Line(curve.label, curve.colour % COLOURS, figure(shape.line.values[-1]), line, raw, band, dots))
    x_ticks = _round_values(first, last, least=1)
    x_ticks = x_ticks[(x_ticks >= first) & (x_ticks <= last)]
    content = hash(tuple((one.colour, one.series.steps.tobytes(), one.series.values.tobytes()) for one in curves))
    return Chart(title, caption, lines, _labelled(x_ticks, x), _labelled(y_ticks, y), content)


def outline(xs: np.ndarray, ys: np.ndarray) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs.tolist(), ys.tolist(), strict=True))


def spread(count: int, most: int) -> np.ndarray:
    """Evenly spaced indices, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _shape(curve: Curve, banded: bool, with_raw: bool) -> _Shape:
    series = curve.series
    if curve.bounds or len(series) <= FEW:
        some = spread(len(series), POINTS)
        band = _band(series.steps[some], *(ends[some] for ends in curve.bounds)) if curve.bounds else Series()
        return _Shape(series[some], Series(), band)
    some, reach = spread(len(series), POINTS // 2), max(4, min(len(series) // 25, len(series) // POINTS + 10))
    windows = [series.values[max(0, middle - reach) : middle + reach + 1] for middle in some.tolist()]
    line = Series(series.steps[some], np.array([window.sum() / len(window) for window in windows]))
    band = Series()
    if banded:
        half = np.array([Z * window.std(ddof=1) / math.sqrt(len(window)) for window in windows])
        band = _band(line.steps, line.values - half, line.values + half)
    return _Shape(line, _extremes(series) if with_raw else Series(), band)


def _band(steps: np.ndarray, low: np.ndarray, high: np.ndarray) -> Series:
    return Series(np.concatenate([steps, steps[::-1]]), np.concatenate([low, high[::-1]]))


def _extremes(series: Series) -> Series:
    """The lowest and highest of each stretch, so that no spike is lost."""
    if len(series) <= 2 * POINTS:
        return series
    stretches = np.array_split(np.arange(len(series)), POINTS)
    kept = {one[pick(series.values[one])] for one in stretches for pick in (np.argmin, np.argmax)}
    return series[np.array(sorted(kept))]


def _tip(curve: Curve, index: int) -> str:
    text = f"step {curve.series.steps[index]:,.0f}: {figure(curve.series.values[index])}"
    low, high = (ends[index] for ends in curve.bounds) if curve.bounds else (0, 0)
    return f"{text} ({figure(low)} to {figure(high)})" if low < high else text


def _vertical(low: float, high: float, log: bool) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """The ticks, and the height on the chart of any value."""
    scale: Callable[[np.ndarray], np.ndarray] = np.asarray
    if log and 0 < 100 * low < high:
        scale, least, most = np.log10, math.floor(math.log10(low)), math.ceil(math.log10(high))
        stride = math.ceil((most - least) / 5)
        ticks = 10.0 ** np.arange(least, most + stride, stride)
    elif high - low > max(1e-30, 0.02 * abs(high)):
        ticks = _round_values(low, high)
    else:  # The labels would all read alike.
        ticks = _round_values(min(0, low), max(0, high) if abs(high) > 1e-30 else 1)
    bottom, top = scale(ticks[[0, -1]])
    return ticks, lambda values: BOTTOM - (BOTTOM - TOP) * (scale(values) - bottom) / (top - bottom)


def _round_values(low: float, high: float, least: float = 0) -> np.ndarray:
    """About five, which enclose the range."""
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = max(least, next(power * times for times in (1, 2, 5, 10) if power * times * 5.5 >= high - low))
    return gap * np.arange(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)


def _labelled(ticks: np.ndarray, place: Callable[[np.ndarray], np.ndarray]) -> list[tuple[str, str]]:
    labels = (f"{tick / 1000:.3g}k" if 1e4 <= abs(tick) < 1e6 else f"{tick + 0.0:.4g}" for tick in ticks)
    return [(f"{at:.1f}", label) for at, label in zip(place(ticks), labels, strict=True)]
