"""What `lightning_lm.edit` returns, prints and saves."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import harmonic_mean
from typing import Any, Self

from lightning_lm.evaluation.tasks.results import metrics_of
from lightning_lm.workflows.editing.evaluation import CONTESTS

Row = dict[str, Any]

_MOST_SHOWN = 10


@dataclass
class EditResult:
    """The result of `edit`: the edited `model` and its `tokenizer`, with the scores.

    The edits are in force until `undo()`, or until the end of a `with` block.

    `metrics` is what `summary.json` holds, and `outcomes` what `edits.jsonl` does.
    """

    model: Any
    tokenizer: Any
    metrics: dict[str, float]
    outcomes: list[Row]
    undo: Callable[[], None]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def edit_metrics(table: list[Row]) -> dict[str, float]:
    """Return the scores by name, with the number of edits behind each, and CounterFact's overall score."""
    metrics = {name: value for name, value in metrics_of(table).items() if not name.endswith("/questions")}
    for row in table:
        if row["metric"] in CONTESTS:
            metrics[f"{row['task']}/{row['metric']}_edits"] = float(row["questions"])
        if row["metric"] == "edit_success":
            metrics[f"{row['task']}/edits"] = float(row["questions"])
    for suffix in ("", "_before") if all(f"edit/{name}" in metrics for name in CONTESTS) else ():
        metrics[f"edit/score{suffix}"] = float(harmonic_mean([metrics[f"edit/{name}{suffix}"] for name in CONTESTS]))
    return metrics


def failures(outcomes: Sequence[Row]) -> list[Row]:
    """Return the edits whose target is not what greedy decoding gives, except earlier ones that never were."""
    return [row for row in outcomes if not row["edit_success"] and (row["edit_success_before"] or not row["earlier"])]


def outcome_lines(outcomes: Sequence[Row], is_saved: bool) -> Iterator[str]:
    """Yield the first edits before and after, and those that did not take: all of them, unless a file has them."""
    new, failed = [row for row in outcomes if not row["earlier"]], failures(outcomes)
    for row in new[:_MOST_SHOWN]:
        yield f"{row['prompt']!r} → {row['target']!r}"
        for when, suffix in (("before:", "_before"), ("after: ", "")):
            yield f"  {when} p(target) = {row[f'probability{suffix}']:<9.3g} {row[f'continuation{suffix}']!r}"
    if len(new) > 1:
        now, then = (sum(row[name] for row in new) / len(new) for name in ("edit_success", "edit_success_before"))
        yield f"{now:.1%} of {len(new):,} edits hold, against {then:.1%} before."
    if len(outcomes) == 1 and failed:
        yield "The edit does not hold: greedy decoding does not give the target."
    elif failed:
        shown = failed[: 2 * _MOST_SHOWN] if is_saved else failed
        yield f"Greedy decoding does not give the target for {len(failed):,} of them:"
        for row in shown:
            yield f"  {row['place']}: {row['prompt']!r} → {row['target']!r}, but it writes {row['continuation']!r}"
        if len(shown) < len(failed):
            yield f"  The other {len(failed) - len(shown):,} are in tables/failed.jsonl."
