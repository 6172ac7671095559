"""A model's results on some tasks, alone or beside another model's, as metrics and as tables."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning_lm.evaluation.tasks.measures import Measure

Row = dict[str, Any]


@dataclass(frozen=True)
class TaskResults:
    """`measures` are by task or group and then by metric. `rows` has each question's answer."""

    measures: dict[str, dict[str, Measure]]
    rows: list[Row]
    cut: dict[str, int]
    from_bounds: bool

    def table(self, other: "TaskResults | None" = None) -> list[Row]:
        """Return a row for each metric of each task: with `other`, also that model's value and the paired change."""
        rows = []
        for task, measures in self.measures.items():
            for metric, measure in measures.items():
                low, high = measure.interval() or (None, None)
                row = {"task": task, "metric": metric, "value": measure.value, "low": low, "high": high}
                row |= {"questions": measure.questions, "cut": self.cut.get(task), "chance": measure.chance}
                row["higher_is_better"] = measure.higher_is_better
                row["from_bounds"] = self.from_bounds or bool(other and other.from_bounds)
                row["cut_before"] = other.cut.get(task) if other else None
                theirs = other.measures[task].get(metric) if other else None
                rows.append(row if theirs is None else row | _compared(measure, theirs))
        return rows

    def changed(self, other: "TaskResults") -> Iterator[Row]:
        """Yield the questions on which the two models' answers or scores differ, with the other's beside ours."""
        for mine, theirs in zip(self.rows, other.rows, strict=True):
            names = ["answer", *(name for name in self.measures[mine["task"]] if name in mine)]
            if any(mine[name] != theirs.get(name) for name in names):
                yield mine | {f"{name}_before": theirs.get(name) for name in names}


def metrics_of(table: list[Row]) -> dict[str, float]:
    """Return a `table` as `<task>/<metric>`, and beside each its `_low`, `_high`, `_before`, `_change` and so on."""
    metrics = {}
    for row in table:
        name = f"{row['task']}/{row['metric']}"
        metrics[name] = row["value"]
        for part in ("low", "high", "before", "change", "change_low", "change_high", "p_value"):
            if row.get(part) is not None:
                metrics[f"{name}_{part}"] = row[part]
        metrics.setdefault(f"{row['task']}/questions", float(row["questions"]))
        for suffix in ("", "_before"):
            if row[f"cut{suffix}"]:
                metrics[f"{row['task']}/cut_requests{suffix}"] = float(row[f"cut{suffix}"])
    return metrics


def _compared(mine: Measure, theirs: Measure) -> Row:
    row: Row = {"before": theirs.value}
    if mine.questions != theirs.questions:  # A task may score only some answers, and then they are not in pairs.
        return row
    difference = mine.minus(theirs)
    low, high = difference.interval or (None, None)
    row |= {"change": difference.value, "change_low": low, "change_high": high}
    return row | {"gained": difference.gained, "lost": difference.lost, "p_value": difference.p_value}
