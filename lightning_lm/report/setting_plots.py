"""A metric's final value against each setting that the runs vary."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from lightning_lm.report.blocks import Plot
from lightning_lm.report.conditions import Condition
from lightning_lm.report.estimates import Estimate
from lightning_lm.report.style import add_legend, line_style, marker_style
from lightning_lm.report.wording import printable

# With more, the runs are no grid, and a line through them would mean nothing.
_MOST_SETTINGS = 4


def setting_plots(conditions: Sequence[Condition], metrics: Sequence[str]) -> list[Plot]:
    """Return a plot for each metric and setting, with a line for each combination of the other settings."""
    finished = [one for one in conditions if one.runs[0].finished]
    names = list(dict.fromkeys(name for one in finished for name in one.distinguishing))
    settings = {tuple(one.distinguishing.get(name) for name in names) for one in finished}
    if len(names) > _MOST_SETTINGS or len(settings) < len(finished):
        return []
    plots = (_plot(finished, metric, name, names) for metric in metrics for name in names)
    return [plot for plot in plots if plot]


def _plot(conditions: Sequence[Condition], metric: str, name: str, names: Sequence[str]) -> Plot | None:
    lines: dict[str, dict[str, Estimate]] = {}
    for one in conditions:
        if (estimate := one.estimate(metric)) and math.isfinite(estimate.mean):
            others = ", ".join(f"{other}={one.distinguishing.get(other, 'null')}" for other in names if other != name)
            lines.setdefault(others, {})[one.distinguishing.get(name, "null")] = estimate
    if all(len(line) < 2 for line in lines.values()):
        return None
    values = list(dict.fromkeys(value for line in lines.values() for value in line))
    numbers = _as_numbers(values)
    places = dict(zip(values, numbers or range(len(values)), strict=True))

    def draw(figure: Figure) -> None:
        axes, handles = figure.subplots(), []
        for index, (label, line) in enumerate(lines.items()):
            style: dict[str, Any] = line_style(index) | marker_style(index) | ({} if numbers else {"linestyle": "none"})
            ordered = sorted(line, key=places.__getitem__)
            handles += axes.plot(
                [places[one] for one in ordered], [line[one].mean for one in ordered], label=label or metric, **style
            )
            for value in (value for value in ordered if line[value].interval):
                bar = line[value].error_bar
                drawn = axes.errorbar(places[value], line[value].mean, bar, fmt="none", color=style["color"], capsize=3)
                drawn.lines[2][0].set_label(label or metric)
        if numbers and min(numbers) > 0 and max(numbers) >= 4 * min(numbers):
            axes.set_xscale("log")
        axes.set_xticks(list(places.values()), [_tick(value) for value in values])
        axes.set_xticks([], minor=True)
        axes.set(xlabel=printable(name), ylabel=printable(metric))
        axes.margins(x=0.08)
        axes.grid(axis="y")
        if len(lines) > 1:
            add_legend(figure, handles, list(lines))

    caption = f"The final {metric} against {name}."
    if any(estimate.interval for line in lines.values() for estimate in line.values()):
        caption += " Bars are 95% intervals: of the mean over seeds, or binomial for a share of 0% or 100%."
    if left_out := len(conditions) - sum(map(len, lines.values())):
        caption += f" Left out, because a run has no such number: {left_out} of the {len(conditions)} conditions."
    return Plot(f"{metric}_by_{name}".replace("/", "_"), caption, draw, size=(8.0, 2.7))


def _as_numbers(values: Sequence[str]) -> list[float]:
    """Return the values as numbers, or none if they are categories."""
    try:
        numbers = list(map(float, values))
    except ValueError:
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def _tick(value: str) -> str:
    return printable(value if len(value) <= 20 else f"…{value[-19:]}")
