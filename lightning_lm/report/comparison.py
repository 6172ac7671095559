"""The section that sets several runs side by side."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from lightning_lm.errors import UserError, suggest
from lightning_lm.report.blocks import Block, Paragraph, Section, Table
from lightning_lm.report.conditions import (
    Condition,
    changed_contents,
    data_differs,
    group_conditions,
    metric_names,
    seeds_of_other_data,
    varied_seeds,
)
from lightning_lm.report.groups import groups_with
from lightning_lm.report.plots import parameter_plot
from lightning_lm.report.runs import LoadedRun
from lightning_lm.report.setting_plots import setting_plots
from lightning_lm.report.tables import Column
from lightning_lm.report.wording import ABSENT, count, fine_percent, value_range


def main_metrics(runs: Sequence[LoadedRun], sections: Sequence[Section], patterns: Sequence[str] = ()) -> list[str]:
    """Return the metrics that match the patterns, or by default the sections' results and the usual headline ones."""
    logged = metric_names(runs)
    for pattern in patterns:
        if not any(_matches(metric, pattern) for metric in logged):
            raise UserError(
                f"No run has a metric {pattern!r}.{suggest(pattern, logged)} summary.json lists a run's own."
            )
    chosen = [metric for pattern in patterns for metric in logged if _matches(metric, pattern)]
    if not patterns:
        group = next(iter(groups_with("exact_match", logged)), None)
        usual = [column.key for column in _headline_columns(group, logged) if "memorized_step" not in column.key]
        chosen = [*(metric for section in sections for metric in section.results), *usual]
    return [metric for metric in dict.fromkeys(chosen) if metric in logged]


def _matches(metric: str, pattern: str) -> bool:
    return metric == pattern or fnmatchcase(metric, pattern)


def comparison_section(runs: Sequence[LoadedRun], plotted: Sequence[str]) -> Section | None:
    """Return the section on several runs, which shows the `plotted` metrics against the settings that differ."""
    if len(runs) == 1:
        return None
    conditions = group_conditions(runs)
    metrics = metric_names(runs)
    group = next(iter(groups_with("exact_match", metrics)), None)
    columns = [column for column in _headline_columns(group, metrics) if column.key in metrics]
    blocks = [
        _results_table(conditions, columns) if columns or any(run.parameters or run.steps for run in runs) else None,
        _note_on_seeds(conditions),
        _note_on_data(conditions),
        *(_note_on_other_data(*pair) for pair in seeds_of_other_data(runs)),
        *setting_plots(conditions, plotted),
        *_size_plots(conditions, group),
        _settings_table(conditions),
    ]
    return Section("Comparison", blocks)


def _headline_columns(group: str | None, metrics: Sequence[str]) -> list[Column]:
    recitation = [
        Column(f"{group}/exact_match", f"Exact match: {group}", fine_percent),
        Column("held_out/exact_match", "Exact match: held_out", fine_percent),
        Column(f"{group}/memorized_step", "First step above 90%", count),
    ]
    return [
        *(recitation if group not in (None, "held_out") else []),
        *(Column(f"{name}/exposure", f"Exposure (bits): {name}") for name in groups_with("exposure", metrics)),
        Column("capacity/bits_per_parameter", "Bits per parameter"),
        Column("val/loss", "Validation loss"),
        Column("test/loss", "Test loss"),
    ]


def _results_table(conditions: Sequence[Condition], columns: Sequence[Column]) -> Table:
    rows = []
    for condition in conditions:
        sizes = [run.parameters for run in condition.runs if run.parameters]
        steps = [run.steps for run in condition.runs if run.steps is not None and not run.only_measures]
        rows.append(
            [
                condition.label,
                str(len(condition.runs)),
                value_range(sizes) if sizes else ABSENT,
                value_range(steps) if steps else ABSENT,
                *(condition.text(column.key, column.form) for column in columns),
            ]
        )
    return Table(["Condition", "n", "Parameters", "Steps", *(column.heading for column in columns)], rows)


def _note_on_seeds(conditions: Sequence[Condition]) -> Paragraph:
    varied = dict.fromkeys(key for condition in conditions for key in varied_seeds(condition.runs))
    if not varied:
        return Paragraph("Each condition is a single run, so a difference between two may be no more than seed noise.")
    return Paragraph(
        f"Runs that differ only in {', '.join(varied)} are one condition. A number with ± is the mean of its n runs "
        "and half the width of the 95% t interval. An interval that would leave the metric's range is cut there, and "
        "given by its ends. Runs that all agree have none, or for a share the binomial one over its rows. Where only "
        "some of them have a number, theirs are listed instead."
    )


def _note_on_data(conditions: Sequence[Condition]) -> Paragraph | None:
    labels = [condition.label for condition in conditions if data_differs(condition.runs)]
    if not labels:
        return None
    return Paragraph(
        f"The runs of {'; '.join(labels)} have different data fingerprints: "
        "each seed makes its own choice from the same sources."
    )


def _note_on_other_data(run: LoadedRun, other: LoadedRun) -> Paragraph:
    return Paragraph(
        f"{run.name} and {other.name} have the same settings but different data, and are not averaged. "
        f"They differ in {', '.join(changed_contents(run, other))}."
    )


def _size_plots(conditions: Sequence[Condition], group: str | None) -> list[Block | None]:
    def against_size(name: str, metric: str, what: str, y_label: str, shares: bool = False) -> Block | None:
        caption = f"{what}, against model size."
        return parameter_plot(f"{name}_by_size", caption, conditions, metric, y_label, shares=shares)

    capacity = against_size("capacity", "capacity/bits_per_parameter", "Memorized bits", "Bits per parameter")
    if group is None:
        return [against_size("loss", "val/loss", "Final validation loss", "Validation loss"), capacity]
    return [
        against_size("exact_match", f"{group}/exact_match", f"Final exact match of {group}", "Exact match", True),
        against_size(
            "memorized_step", f"{group}/memorized_step", f"When {group} first passed 90%", "First step above 90%"
        ),
        capacity,
    ]


def _settings_table(conditions: Sequence[Condition]) -> Table:
    header = ["Condition", "Runs", "Settings that differ"]
    rows = [
        [
            condition.label,
            "\n".join(run.name for run in condition.runs),
            "\n".join(f"{name} = {value}" for name, value in condition.distinguishing.items()) or ABSENT,
        ]
        for condition in conditions
    ]
    return Table(header, rows, "What each condition is made of. Null settings are left out.", text_columns=len(header))
