"""Tasks on the page and in the terminal: against chance, and against the starting model or another."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lightning_lm.report.blocks import Block, Paragraph, Plot, Section, Table
from lightning_lm.report.conditions import group_conditions
from lightning_lm.report.findings import describe_result, sentence
from lightning_lm.report.runs import LoadedRun
from lightning_lm.report.style import GREY, INK, add_legend, line_style
from lightning_lm.report.wording import ABSENT, Format, counted, fine_percent, number

Row = Mapping[str, Any]

_SHARES = ("acc", "exact_match", "f1", "rouge_", "stopped")
_MOST_PANELS, _MOST_CHANGES, _LONGEST_TEXT = 12, 10, 160
_SIGNIFICANT = 0.05
_START = "the starting model"


def tasks_section(runs: Sequence[LoadedRun]) -> Section | None:
    tables = {run.name: run.folder.table("tasks") for run in runs}
    runs = [run for run in runs if tables[run.name]]
    if not runs:
        return None
    rows, conditions = tables[runs[0].name], group_conditions(runs)
    headlines = list({row["task"]: row for row in reversed(rows)}.values())[::-1][:_MOST_PANELS]
    first, results = headlines[0], list(map(_name, headlines))
    if len(runs) > 1:
        finding = describe_result(conditions, _name(first), f"{first['metric']} on {first['task']}", _format(first))
        return Section("Tasks", [_curves(runs, headlines), _comparison(tables)], finding, results=results)
    other = runs[0].settings.get("against") or _START
    claim = _claim(first, other)
    if moved := [row["task"] for row in headlines[1:] if row.get("change") is not None and _is_beyond_noise(row)]:
        claim += f"; the change is beyond the noise on {', '.join(moved)}"
    finding = f"On {claim}."
    if runs[0].stage == "fit":
        finding = sentence(conditions[0], _name(first), f"on {claim}")
    plot = _curves(runs, headlines) or _points(headlines, other)
    return Section("Tasks", [plot, result_table(rows, other), *_changes(runs[0], other)], finding, results=results)


def result_table(rows: Sequence[Row], other: str) -> Table:
    """Return the rows of `tables/tasks.jsonl` for reading. `other` names the model that they are compared with."""
    columns = {
        "Task": [row["task"] for row in rows],
        "Metric": [row["metric"] for row in rows],
        "Questions": [f"{row['questions']:,}" for row in rows],
        "Result": [_with_interval(row) for row in rows],
        "Chance": [_optional(row, "chance") for row in rows],
        "Before": [_optional(row, "before") for row in rows],
        "Change": [_change(row) if row.get("change") is not None else ABSENT for row in rows],
        "Gained, lost": [
            ABSENT if row.get("gained") is None else f"{row['gained']:,}, {row['lost']:,}" for row in rows
        ],
        "p": [ABSENT if row.get("p_value") is None else f"{row['p_value']:.2g}" for row in rows],
    }
    columns = {name: cells for name, cells in columns.items() if set(cells) != {ABSENT}}
    caption = "In brackets are 95% intervals over questions."
    if "Before" in columns:
        caption += f" Before is {other}. A share's change is in points, and p is from McNemar's exact test."
    if any(row["from_bounds"] for row in rows):
        caption += " A diffusion model's log-likelihoods are lower bounds, so its perplexities are upper bounds."
    for column, model in (("cut", "the model"), ("cut_before", other)):
        if cut := {row["task"]: row[column] for row in rows if row.get(column)}:
            counts = ", ".join(f"{count:,} in {task}" for task, count in cut.items())
            caption += f" Some requests were cut from the left to fit {model}: {counts}."
    return Table(list(columns), list(zip(*columns.values(), strict=True)), caption, text_columns=2)


def as_text(table: Table) -> str:
    lines = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligned = [
        [cell.ljust(widths[at]) if at < table.text_columns else cell.rjust(widths[at]) for at, cell in enumerate(line)]
        for line in lines
    ]
    return "\n".join([*("  ".join(line) for line in aligned), table.caption])


def _name(row: Row) -> str:
    return f"{row['task']}/{row['metric']}"


def _is_share(row: Row) -> bool:
    values = [row.get(name) or 0 for name in ("value", "before")]
    return row["metric"].startswith(_SHARES) and all(0 <= value <= 1 for value in values)


def _format(row: Row) -> Format:
    return fine_percent if _is_share(row) else number


def _optional(row: Row, column: str) -> str:
    return ABSENT if row.get(column) is None else _format(row)(row[column])


def _with_interval(row: Row) -> str:
    value = _optional(row, "value")
    return value if row["low"] is None else f"{value} ({_optional(row, 'low')} to {_optional(row, 'high')})"


def _change(row: Row) -> str:
    def signed(value: float) -> str:
        return f"{100 * value:+.1f}" if _is_share(row) else f"{value:+.4g}"

    if row["change_low"] is None or row["change_high"] is None:
        return signed(row["change"])
    return f"{signed(row['change'])} ({signed(row['change_low'])} to {signed(row['change_high'])})"


def _claim(row: Row, other: str) -> str:
    claim = f"{counted(row['questions'], 'question')} of {row['task']}, {row['metric']} is "
    claim += _with_interval(row).replace("(", "(95% interval ")
    if row["chance"] is not None and row["low"] is not None:
        side = (
            "above"
            if row["low"] > row["chance"]
            else "below"
            if row["high"] < row["chance"]
            else "indistinguishable from"
        )
        claim += f", {side} chance"
    if row.get("change") is not None:
        claim += f"; the change from {other} is {_change(row)}{' points' * _is_share(row)}"
        claim += "" if _is_beyond_noise(row) else ", which is within the noise"
    return claim


def _is_beyond_noise(row: Row) -> bool:
    if row["p_value"] is not None:
        return row["p_value"] < _SIGNIFICANT
    return row["change_low"] is not None and not row["change_low"] <= 0 <= row["change_high"]


def _comparison(tables: Mapping[str, Sequence[Row]]) -> Table:
    by_name = {run: {_name(row): row for row in rows} for run, rows in tables.items() if rows}
    names = dict.fromkeys(name for own in by_name.values() for name in own)
    rows = [
        [name, *(_with_interval(own[name]) if name in own else ABSENT for own in by_name.values())] for name in names
    ]
    return Table(["Metric", *by_name], rows, "In brackets are 95% intervals over questions.")


def _changes(run: LoadedRun, other: str) -> list[Block]:
    def short(text: Any) -> str:
        text = ABSENT if text is None else str(text)
        return text if len(text) <= _LONGEST_TEXT else f"…{text[-_LONGEST_TEXT:]}"

    if not (changed := run.folder.table("changed")):
        return []
    columns = ("task", "prompt", "reference", "answer_before", "answer")
    rows = [[short(row.get(column)) for column in columns] for row in changed[:_MOST_CHANGES]]
    said = f"The answer or its score differs from that of {other} on {counted(len(changed), 'question')}."
    table = Table(["Task", "Prompt", "Reference", "Before", "Now"], rows, "All are in tables/changed.jsonl.", 5)
    return [Paragraph(said), table]


def _panels(figure: Figure, rows: Sequence[Row]) -> list[Axes]:
    """Return a panel for each row, with its title and its line of chance."""
    columns = min(3, len(rows))
    panels = [figure.add_subplot(math.ceil(len(rows) / columns), columns, at + 1) for at in range(len(rows))]
    for axes, row in zip(panels, rows, strict=True):
        axes.set_title(_name(row))
        if _is_share(row):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if "perplexity" in row["metric"]:
            axes.set_yscale("log")
        if row["chance"] is not None:
            axes.axhline(row["chance"], color=GREY, linestyle="--", linewidth=0.8, label="chance")
    return panels


def _legend(figure: Figure) -> None:
    handles = {label: one for axes in figure.axes for one, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    add_legend(figure, list(handles.values()), list(handles))


def _size(rows: Sequence[Row]) -> tuple[float, float]:
    return 8.0, 0.5 + 2.3 * math.ceil(len(rows) / 3)


def _curves(runs: Sequence[LoadedRun], rows: Sequence[Row]) -> Plot | None:
    def draw(figure: Figure) -> None:
        for axes, row in zip(_panels(figure, rows), rows, strict=True):
            for index, run in enumerate(runs):
                values = run.history.get(_name(row), {})
                ends = [run.history.get(f"{_name(row)}_{end}", {}) for end in ("low", "high")]
                bars = np.array([[abs(end.get(step, value) - value) for step, value in values.items()] for end in ends])
                axes.errorbar(
                    list(values),
                    list(values.values()),
                    bars,
                    marker="o",
                    capsize=3,
                    label=run.name,
                    **line_style(index),
                )
            if len(runs) == 1 and row.get("before") is not None:
                axes.axhline(row["before"], color=INK, linestyle=":", label=_START)
            axes.set_xlabel("Optimizer steps")
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        _legend(figure)

    if not any(len(run.history.get(_name(row), ())) > 1 for run in runs for row in rows):
        return None
    return Plot("tasks", "Each task during training, with 95% intervals over questions.", draw, _size(rows))


def _points(rows: Sequence[Row], other: str) -> Plot | None:
    rows = [row for row in rows if row["value"] is not None]

    def draw(figure: Figure) -> None:
        for axes, row in zip(_panels(figure, rows), rows, strict=True):
            bars = [[0 if row[end] is None else abs(row[end] - row["value"])] for end in ("low", "high")]
            axes.errorbar([0], [row["value"]], bars, marker="o", capsize=3, label="this model", **line_style(0))
            if row.get("before") is not None:
                axes.axhline(row["before"], color=INK, linestyle=":", label=other)
            axes.set_xticks([])
            axes.margins(y=0.15)
        _legend(figure)

    return Plot("tasks", "Each task, with its 95% interval over questions.", draw, _size(rows)) if rows else None
