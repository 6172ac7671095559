"""MMLU on the page: against chance, and against the starting model."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lightning_lm.data.mmlu_subjects import CATEGORIES, CATEGORY_OF
from lightning_lm.metrics.intervals import NORMAL_QUANTILE, unanimous_standard_error
from lightning_lm.report.blocks import Plot, Section, Table
from lightning_lm.report.conditions import group_conditions
from lightning_lm.report.estimates import Estimate
from lightning_lm.report.findings import describe_result, sentence
from lightning_lm.report.runs import LoadedRun
from lightning_lm.report.style import GREY, add_legend, line_style
from lightning_lm.report.wording import ABSENT, fine_percent

_CHANCE = 0.25


def mmlu_section(runs: Sequence[LoadedRun]) -> Section | None:
    runs = [run for run in runs if "mmlu/accuracy" in run.final]
    if not runs:
        return None
    conditions = group_conditions(runs)
    finding = describe_result(conditions, "mmlu/accuracy", "MMLU accuracy", fine_percent)
    if len(runs) == 1:
        finding = sentence(conditions[0], "mmlu/accuracy", _claim(runs[0].final))
    return Section("MMLU", [_curves(runs), _table(runs, ["accuracy", *CATEGORIES])], finding, results=["mmlu/accuracy"])


def mmlu_subjects_section(runs: Sequence[LoadedRun]) -> Section | None:
    # By the table, since the harness's task "mmlu" has metrics of its own under that name.
    asked = {row["subject"] for run in runs for row in run.folder.table("mmlu")}
    subjects = sorted(name for name in asked if any(f"mmlu/{name}" in run.final for run in runs))
    return Section("MMLU by subject", [_table(runs, subjects)], collapsed=True) if subjects else None


def _claim(final: Mapping[str, float]) -> str:
    questions = final["mmlu/questions"]
    accuracy = Estimate.of_share(final["mmlu/accuracy"], questions)
    low, high = accuracy.interval or (0, 1)
    against = "above" if low > _CHANCE else "below" if high < _CHANCE else "indistinguishable from"
    claim = f"MMLU accuracy on {questions:,.0f} questions is {fine_percent(accuracy.mean)} "
    claim += f"(95% interval {accuracy.ends(fine_percent)}), {against} chance"
    if "mmlu/change_standard_error" in final:
        # Release 0.1.0 logged an error of 0 where every answer changed alike.
        error = final["mmlu/change_standard_error"] or unanimous_standard_error(questions)
        change = Estimate.around(final["mmlu/change"], NORMAL_QUANTILE * error, (-1, 1))
        spread = f"({change.ends(_points)})" if change.margin is None else f"± {100 * change.margin:.1f}"
        claim += f"; the change from the starting model is {_points(change.mean)} {spread} points"
        claim += "" if abs(change.mean) > NORMAL_QUANTILE * error else ", which is within the noise"
    return claim


def _points(change: float) -> str:
    return f"{100 * change:+.1f}"


def _question_counts(run: LoadedRun) -> Counter[str]:
    """Return how many questions each subject and category has, and under "accuracy" all of them."""
    subjects = [row["subject"] for row in run.folder.table("mmlu")]
    counts = Counter(subjects) + Counter(CATEGORY_OF[name] for name in subjects if name in CATEGORY_OF)
    counts["accuracy"] = int(run.final.get("mmlu/questions", len(subjects)))
    return counts


def _cell(values: Mapping[str, float], counts: Mapping[str, int], name: str) -> str:
    if f"mmlu/{name}" not in values:
        return ABSENT
    return Estimate.of_share(values[f"mmlu/{name}"], counts[name]).text(fine_percent)


def _table(runs: Sequence[LoadedRun], names: Sequence[str]) -> Table:
    columns = {run.name: (run.final, _question_counts(run)) for run in runs}
    if len(runs) == 1:
        (last,) = columns.values()
        start = {name: history[0] for name, history in runs[0].history.items() if 0 in history and runs[0].steps}
        columns = ({"Starting model": (start, last[1])} if "mmlu/accuracy" in start else {}) | {"Last": last}
    rows = [
        ["all" if name == "accuracy" else name.replace("_", " "), *(_cell(*own, name) for own in columns.values())]
        for name in names
        if any(f"mmlu/{name}" in values for values, _ in columns.values())
    ]
    return Table(["Questions", *columns], rows, "Accuracy, with its 95% binomial interval. Chance is 25%.")


def _curves(runs: Sequence[LoadedRun]) -> Plot | None:
    runs = [run for run in runs if len(run.history.get("mmlu/accuracy", ())) > 1]

    def draw(figure: Figure) -> None:
        axes, lines = figure.subplots(), []
        for index, run in enumerate(runs):
            history, questions = run.history["mmlu/accuracy"], run.final.get("mmlu/questions", 0)
            bars = [Estimate.of_share(share, questions).error_bar or [[0], [0]] for share in history.values()]
            style = {"marker": "o", "capsize": 3, **line_style(index)}
            lines.append(axes.errorbar(list(history), list(history.values()), np.hstack(bars), **style)[0])
        axes.set(xlabel="Optimizer steps", ylabel="Accuracy")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        chance = axes.axhline(_CHANCE, color=GREY, linestyle="--")
        add_legend(figure, [*lines, chance], [*(run.name for run in runs), "chance"])

    return Plot("mmlu", "MMLU during training, with 95% intervals over questions.", draw, (8.0, 2.8)) if runs else None
