"""The sentences that state a result."""

import math
from collections.abc import Sequence

from lightning_lm.report.conditions import Condition
from lightning_lm.report.estimates import Estimate
from lightning_lm.report.wording import Format, counted, number, value_range


def sentence(condition: Condition, metric: str, claim: str) -> str:
    """`claim`, in lower case and with no full stop, with when `metric` was measured and over how many seeds."""
    steps = [step for run in condition.runs if (step := run.last_step_of(metric)) is not None]
    first = condition.runs[0]
    if first.only_measures:
        kind = "audit" if first.settings.get("data.audit") else "evaluation"
        opening = f"In this {kind}, " if first.finished else f"In this unfinished {kind}, "
    elif len(steps) == len(condition.runs):
        opening = f"After {value_range(steps)} step{'' if set(steps) == {1} else 's'} "
        opening += "" if first.finished else "of an unfinished run "
    else:
        opening = "At the end of training " if first.finished else "In this unfinished run "
    seeds = len(condition.runs)
    if seeds == 1:
        pooled = ""
    elif "±" in claim:
        pooled = f" (mean ± 95% interval over {seeds} seeds)"
    elif len(set(condition.values(metric))) > 1:
        pooled = f" (mean and 95% interval over {seeds} seeds)"
    else:
        pooled = f" (mean over {seeds} seeds)"
    return f"{opening}{claim}{pooled}."


def describe_result(conditions: Sequence[Condition], metric: str, noun: str, form: Format = number) -> str | None:
    """A finding for any page: the value of `metric`, or its extremes over the conditions. `noun` names it."""
    if len(conditions) > 1:
        comparison = compare_conditions(conditions, metric, noun, form)
        return f"{comparison}." if comparison else None
    estimate = conditions[0].estimate(metric)
    return sentence(conditions[0], metric, f"{noun} is {estimate.text(form)}") if estimate else None


def compare_conditions(conditions: Sequence[Condition], metric: str, noun: str, form: Format = number) -> str | None:
    """A sentence, less its full stop, that names the conditions with the lowest and highest value of `metric`."""
    measured = [(estimate, condition) for condition in conditions if (estimate := condition.estimate(metric))]
    unmeasured = len(conditions) - len(measured)
    # A run that stopped early would come out worst for that reason alone.
    finished = [pair for pair in measured if pair[1].runs[0].finished]
    left_out = len(measured) - len(finished) if len(finished) > 1 else 0
    measured = finished if left_out else measured
    finite = sorted((pair for pair in measured if math.isfinite(pair[0].mean)), key=lambda pair: pair[0].mean)
    subject = noun[:1].upper() + noun[1:]
    if not finite:
        return f"{subject} is not finite in any condition that measured it" if measured else None

    def extreme(index: int) -> str:
        estimate, condition = finite[index]
        ties = sum(other.mean == estimate.mean for other, _ in finite) - 1
        seeds = f" (n = {estimate.n})" if estimate.n > 1 else ""
        tied = f" (tied with {ties} more)" if ties else ""
        return f"{estimate.text(form)}{seeds} with {condition.label}{tied}"

    low, high = finite[0][0], finite[-1][0]
    if len(finite) == 1:
        claim = f"{subject} is {extreme(0)}"
    elif low.mean == high.mean:
        widest = max((estimate for estimate, _ in finite), key=_width)
        claim = f"{subject} is {widest.text(form)} in each of {len(finite)} conditions"
    else:
        claim = f"{subject} ranges from {extreme(0)} to {extreme(-1)}"
        claim += ", and their 95% intervals overlap" if low.overlaps(high) else ""
    if left_out:
        claim += f", leaving out {counted(left_out, 'unfinished run')}"
    if diverged := len(measured) - len(finite):
        claim += f"; it is not finite in {diverged} of the {len(conditions)} conditions"
    if unmeasured:
        claim += f"; it is missing from {unmeasured} of the {len(conditions)} conditions"
    return claim


def _width(estimate: Estimate) -> float:
    return estimate.interval[1] - estimate.interval[0] if estimate.interval else 0.0
