"""MMLU on the page: against chance, and against the starting model."""

import math
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lightning_lm.report.blocks import Plot, Section, Table
from lightning_lm.report.conditions import group_conditions
from lightning_lm.report.findings import describe_result, sentence
from lightning_lm.report.runs import LoadedRun
from lightning_lm.report.style import GREY, add_legend, line_style
from lightning_lm.report.wording import ABSENT, fine_percent

_CHANCE, _Z = 0.25, 1.96
_CATEGORIES = ("stem", "humanities", "social_sciences", "other")
_NO_SUBJECTS = ("accuracy", "accuracy_before", "change", "questions", "calibration_error", *_CATEGORIES)


def mmlu_section(runs: Sequence[LoadedRun]) -> Section | None:
    runs = [run for run in runs if "mmlu/accuracy" in run.final]
    if not runs:
        return None
    conditions = group_conditions(runs)
    finding = describe_result(conditions, "mmlu/accuracy", "MMLU accuracy", fine_percent)
    if len(runs) == 1:
        finding = sentence(conditions[0], "mmlu/accuracy", _claim(runs[0].final))
    return Section("MMLU", [_curves(runs), _table(runs, ["accuracy", *_CATEGORIES])], finding)


def mmlu_subjects_section(runs: Sequence[LoadedRun]) -> Section | None:
    names = {name.removeprefix("mmlu/") for run in runs for name in run.final if name.startswith("mmlu/")}
    subjects = sorted(name for name in names if name not in _NO_SUBJECTS and not name.endswith("_standard_error"))
    return Section("MMLU by subject", [_table(runs, subjects)], collapsed=True) if subjects else None


def _claim(final: Mapping[str, float]) -> str:
    accuracy, margin = final["mmlu/accuracy"], _Z * final.get("mmlu/accuracy_standard_error", math.inf)
    # With few questions all may be right or wrong, and then their own spread says nothing.
    noise = max(margin, _Z * math.sqrt(_CHANCE * (1 - _CHANCE) / final["mmlu/questions"]))
    against = "no different from" if abs(accuracy - _CHANCE) <= noise else "above" if accuracy > _CHANCE else "below"
    claim = f"MMLU accuracy on {final['mmlu/questions']:,.0f} questions is {_cell(final, 'accuracy')}, {against} chance"
    if "mmlu/change_standard_error" in final:
        change, margin = 100 * final["mmlu/change"], 100 * _Z * final["mmlu/change_standard_error"]
        claim += f"; the change from the starting model is {change:+.1f} ± {margin:.1f} points"
        claim += "" if abs(change) > margin else ", which is within the noise"
    return claim


def _cell(values: Mapping[str, float], name: str) -> str:
    if f"mmlu/{name}" not in values:
        return ABSENT
    error = values.get(f"mmlu/{name}_standard_error")
    return f"{values[f'mmlu/{name}']:.1%}" + ("" if error is None else f" ± {100 * _Z * error:.1f}")


def _table(runs: Sequence[LoadedRun], names: Sequence[str]) -> Table:
    columns = {run.name: run.final for run in runs}
    if len(runs) == 1:
        start = {name: history[0] for name, history in runs[0].history.items() if 0 in history and runs[0].steps}
        columns = ({"Starting model": start} if "mmlu/accuracy" in start else {}) | {"Last": runs[0].final}
    rows = [
        ["all" if name == "accuracy" else name.replace("_", " "), *(_cell(own, name) for own in columns.values())]
        for name in names
        if any(f"mmlu/{name}" in own for own in columns.values())
    ]
    return Table(["Questions", *columns], rows, "Accuracy, ± 1.96 standard errors in points. Chance is 25%.")


def _curves(runs: Sequence[LoadedRun]) -> Plot | None:
    runs = [run for run in runs if len(run.history.get("mmlu/accuracy", ())) > 1]

    def draw(figure: Figure) -> None:
        axes, lines = figure.subplots(), []
        for index, run in enumerate(runs):
            history, errors = run.history["mmlu/accuracy"], run.history.get("mmlu/accuracy_standard_error", {})
            margins = [_Z * errors.get(step, 0) for step in history]
            style = {"marker": "o", "capsize": 3, **line_style(index)}
            lines.append(axes.errorbar(list(history), list(history.values()), margins, **style)[0])
        axes.set(xlabel="Optimizer steps", ylabel="Accuracy")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        chance = axes.axhline(_CHANCE, color=GREY, linestyle="--")
        add_legend(figure, [*lines, chance], [*(run.name for run in runs), "chance"])

    return Plot("mmlu", "MMLU during training, with 95% intervals over questions.", draw, (8.0, 2.8)) if runs else None
