"""Which metrics are drawn together, and where."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from vla_rl.report.drawing import COLOURS, Chart, Curve, draw
from vla_rl.report.runs import Run

MOST_IN_A_PANEL, MOST_OTHERS = 24, 48
HELD_OUT = "val/"


class Panel(NamedTuple):
    title: str
    patterns: tuple[str, ...]
    caption: str = ""
    banded: bool = False
    log: bool = False


RESULTS = (
    Panel("Reward", ("reward",), "Of the training samples.", banded=True),
    Panel("Held-out reward", ("val/reward",), "With its 95% interval."),
    Panel("Success", ("success",), "The share of training episodes.", banded=True),
    Panel("Held-out success", ("val/success",), "With its 95% interval."),
    Panel("Reward by function", ("reward/*",), "Before weighting."),
    Panel("Held-out reward by function", ("val/reward/*",)),
    Panel("Success by task", ("success/*",)),
    Panel("Held-out success by task", ("val/success/*",)),
    Panel("Loss", ("loss",), "It shows progress in SFT, but not in GRPO."),
    Panel("Held-out loss", ("val/loss",)),
    Panel("Loss by dataset", ("loss/*",)),
)
HEALTH = (
    Panel("KL", ("kl",), "Per unit, to the starting policy."),
    Panel("Entropy", ("entropy",), "Per unit. It falls as the policy gets surer."),
    Panel("logprob_gap", ("logprob_gap",), "Between drawing a sample and scoring it.", log=True),
    Panel("Gradient norm", ("grad_norm",), "Before clipping.", log=True),
    Panel("Length", ("length/mean", "length/max"), "Units per sample."),
    Panel("Flat groups", ("flat_share",), "The share whose rewards are all equal."),
    Panel("Cut off", ("truncated_share",), "The share of samples that hit the limit."),
    Panel("Seconds per step", ("time/step",)),
)


class Charts(NamedTuple):
    results: list[Chart]
    health: list[Chart]
    others: list[Chart]
    constant: list[tuple[str, float]]
    """Metrics that have one value throughout, and need no chart."""
    left_out: int


def charts_of(runs: Sequence[Run]) -> Charts:
    curves: dict[str, list[Curve]] = {}
    for colour, run in enumerate(runs):
        label = run.name if len(runs) > 1 else ""
        for name, series in run.metrics.items():
            if name != "step" and not name.startswith(HELD_OUT):  # The validation log has those, and step 0 too.
                curves.setdefault(name, []).append(Curve(label, series, colour))
        for name in run.validation:
            if name != "step" and "_interval:" not in name:
                series, low, high = run.held_out(name)
                curves.setdefault(HELD_OUT + name, []).append(Curve(label, series, colour, (low, high)))
    results, health = (
        [chart for panel in panels for chart in _take(panel, curves, len(runs) > 1)] for panels in (RESULTS, HEALTH)
    )
    constant = {name: some[0].series.values[0] for name, some in sorted(curves.items()) if _is_constant(some)}
    names = sorted(curves.keys() - constant.keys())
    others = [draw(name, "", curves[name]) for name in names[:MOST_OTHERS]]
    shown = list(constant.items())[: 4 * MOST_OTHERS]
    return Charts(_without_repeats(results), health, others, shown, len(curves) - len(others) - len(shown))


def _take(panel: Panel, curves: dict[str, list[Curve]], overlaid: bool) -> Iterator[Chart]:
    """It removes what it draws from `curves`. Colours tell runs apart, or else the panel's metrics."""
    names = [name for pattern in panel.patterns for name in sorted(curves) if fnmatchcase(name, pattern)]
    taken = {name: curves.pop(name) for name in names[:MOST_IN_A_PANEL]}
    if list(panel.patterns) == names[:1]:
        yield draw(panel.title, panel.caption, taken[names[0]], panel.banded, panel.log)
    elif overlaid:
        yield from (draw(f"{panel.title}: {_short(name)}", panel.caption, some) for name, some in taken.items())
    else:
        lines = [one._replace(label=_short(name), colour=n) for n, (name, (one,)) in enumerate(taken.items())]
        yield from (draw(panel.title, panel.caption, lines[at : at + COLOURS]) for at in range(0, len(lines), COLOURS))


def _without_repeats(charts: Sequence[Chart]) -> list[Chart]:
    """Often the reward is the success, and there is one function or task. The first chart then stands for all."""
    alike: dict[object, list[Chart]] = {}
    for chart in charts:
        kind = chart.title.startswith("Held-out"), "loss" in chart.title.lower()
        alike.setdefault((chart.content, kind), []).append(chart)
    return [first._replace(also=[chart.title.lower() for chart in rest]) for first, *rest in alike.values()]


def _short(name: str) -> str:
    return name.removeprefix(HELD_OUT).partition("/")[2]


def _is_constant(curves: Sequence[Curve]) -> bool:
    return all((curve.series.values == curves[0].series.values[0]).all() for curve in curves)
