"""Metrics against steps, and against model size."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from lightning_lm.metrics.intervals import critical_t, metric_range
from lightning_lm.report.blocks import Plot
from lightning_lm.report.conditions import Condition
from lightning_lm.report.style import GREY, add_legend, line_style, marker_style
from lightning_lm.report.wording import abbreviated

_MOST_POINTS = 1000
_MOST_MARKED_POINTS = 15
_LEAST_SIZE_RATIO = 1.05  # One model with two different adapters is one size.


@dataclass(frozen=True)
class Curve:
    """A metric in each run of one condition, as step → value. A `baseline` is grey and dashed."""

    label: str
    histories: Sequence[Mapping[int, float]]
    baseline: bool = False
    metric: str = ""  # Its name gives the range that the band stays in.

    @classmethod
    def of(cls, condition: Condition, metric: str, label: str | None = None, baseline: bool = False) -> "Curve":
        # A measurement's step says nothing about how long its model was trained.
        histories = [run.history[metric] for run in condition.runs if metric in run.history and not run.only_measures]
        return cls(condition.label if label is None else label, histories, baseline, metric)

    @property
    def points(self) -> int:
        return max(map(len, self.histories), default=0)

    @property
    def is_pooled(self) -> bool:
        """Runs are averaged only if measured at the same steps, so that n is the same all along the line."""
        return len(self.histories) > 1 and all(one.keys() == self.histories[0].keys() for one in self.histories)


def condition_curves(conditions: Sequence[Condition], metric: str) -> list[Curve]:
    """A curve for each condition, even one without the metric, so that each keeps its colour from plot to plot."""
    return [Curve.of(condition, metric) for condition in conditions]


def line_plot(
    name: str, caption: str, curves: Sequence[Curve], y_label: str, *, shares: bool = False, log_y: bool = False
) -> Plot | None:
    """Curves against optimizer steps, or None if none has two points. `shares` gives an axis from 0% to 100%."""
    if all(curve.points < 2 for curve in curves):
        return None

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        handles, labels = [], []
        for index, curve in enumerate(curves):
            if curve.points:
                handles.append(_draw_curve(axes, curve, curves[:index], shares))
                labels.append(curve.label + (f" (n = {len(curve.histories)})" if len(curve.histories) > 1 else ""))
        axes.set_xlabel("Optimizer steps")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(nbins=8, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        _set_y_axis(axes, y_label, shares)
        if log_y:
            _use_log_y_if_wide(axes, curves)
        add_legend(figure, handles, labels)

    if any(curve.is_pooled for curve in curves):
        caption += " Bands are 95% t intervals of the mean over n seeds."
    if any(len(curve.histories) > 1 and not curve.is_pooled for curve in curves):
        caption += " Seeds that were measured at different steps are drawn apart, in one colour."
    if any(curve.points > _MOST_POINTS for curve in curves):
        caption += f" Curves of more than {_MOST_POINTS:,} points are averaged over neighbouring ones."
    return Plot(name, caption, draw, size=(8.0, 3.0))


def parameter_plot(
    name: str, caption: str, conditions: Sequence[Condition], metric: str, y_label: str, *, shares: bool = False
) -> Plot | None:
    """The final value of `metric` against parameters, or None unless it is known at two clearly different sizes."""
    points = [
        (index, condition.parameters, estimate)
        for index, condition in enumerate(conditions)
        if condition.parameters and (estimate := condition.estimate(metric)) and math.isfinite(estimate.mean)
    ]
    sizes = sorted({size for _, size, _ in points})
    if not sizes or sizes[-1] < _LEAST_SIZE_RATIO * sizes[0]:
        return None

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        handles, labels = [], []
        for index, size, estimate in points:
            style = marker_style(index)
            if estimate.interval:
                axes.errorbar(size, estimate.mean, estimate.error_bar, fmt="none", color=style["color"], capsize=3)
            handles += axes.plot(size, estimate.mean, linestyle="none", markersize=7, clip_on=False, **style)
            labels.append(conditions[index].label + (f" (n = {estimate.n})" if estimate.n > 1 else ""))
        axes.set_xlabel("Parameters (log scale)")
        use_log_counts(axes, decades=3)
        _set_y_axis(axes, y_label, shares)
        add_legend(figure, handles, labels)

    if any(estimate.interval for _, _, estimate in points):
        caption += " Bars are 95% intervals: of the mean over n seeds, or binomial for a share of 0% or 100%."
    drawn = {index for index, _, _ in points}
    if left_out := [condition.label for index, condition in enumerate(conditions) if index not in drawn]:
        caption += f" Left out, because a run has no such number: {'; '.join(left_out)}."
    return Plot(name, caption, draw, size=(8.0, 2.7))


def use_log_counts(axes: Axes, decades: float) -> None:
    """A log scale for the x values already drawn. Up to a span of `decades`, there is room for ticks at 2 and 5."""
    axes.set_xscale("log")
    low, high = axes.dataLim.intervalx
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 10**decades * low else (1,)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: abbreviated(value)))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _draw_curve(axes: Axes, curve: Curve, earlier: Sequence[Curve], shares: bool) -> Artist:
    rank = sum(other.baseline == curve.baseline for other in earlier)
    style = {"color": GREY, "linestyle": (0, (4, 2) + (1, 2) * rank)} if curve.baseline else line_style(rank)
    if curve.points <= _MOST_MARKED_POINTS:
        style |= {"marker": "o", "markersize": 3.5}
    thinned = [_thin(history) for history in curve.histories]
    if not curve.is_pooled:
        lines = [axes.plot(steps, values, **style)[0] for steps, values in thinned]
        return lines[0]
    steps, by_run = thinned[0][0], np.stack([values for _, values in thinned])
    mean = by_run.mean(axis=0)
    margin = critical_t(len(by_run) - 1) * by_run.std(axis=0, ddof=1) / math.sqrt(len(by_run))
    bounds = (0, 1) if shares else metric_range(curve.metric, by_run.ravel().tolist())
    low, high = np.clip([mean - margin, mean + margin], *bounds)
    axes.fill_between(steps, low, high, color=style["color"], alpha=0.16, linewidth=0)
    return axes.plot(steps, mean, **style)[0]


def _thin(history: Mapping[int, float]) -> tuple[np.ndarray, np.ndarray]:
    """Steps and values, averaged in windows if there are too many. What is not finite leaves a gap."""
    points = np.array(list(history.items()), dtype=float)
    points[~np.isfinite(points)] = np.nan
    if len(points) > _MOST_POINTS:
        points = np.stack([window.mean(axis=0) for window in np.array_split(points, _MOST_POINTS)])
    return points[:, 0], points[:, 1]


def _set_y_axis(axes: Axes, label: str, shares: bool) -> None:
    axes.set_ylabel(label)
    axes.grid(axis="y")
    if shares:
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _use_log_y_if_wide(axes: Axes, curves: Sequence[Curve]) -> None:
    values = [value for curve in curves for one in curve.histories for value in one.values() if math.isfinite(value)]
    if not values or min(values) <= 0 or max(values) < 30 * min(values):
        return
    axes.set_yscale("log")
    axes.set_ylim(min(values) / 1.3, max(values) * 1.3)  # A band may reach zero.
    axes.set_ylabel(f"{axes.get_ylabel()}, log scale")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
