"""Statistics as functions of row weights, so that a bootstrap over groups of rows sorts nothing twice.

A statistic takes [replicates, rows] weights, which count each row's copies, and gives NaN where it is undefined.
"""

from collections.abc import Callable, Mapping

import numpy as np

Statistic = Callable[[np.ndarray], np.ndarray]

REPLICATES = 500
_WEIGHTS_AT_ONCE = 2**19


def value_of(statistic: Statistic, rows: int) -> float:
    with np.errstate(all="ignore"):
        return float(statistic(np.ones((1, rows)))[0])


def resample(
    statistics: Mapping[str, Statistic], groups: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Each statistic on the same resamples of whole groups."""
    names, group = np.unique(groups, return_inverse=True)
    step = max(1, _WEIGHTS_AT_ONCE // len(group))
    parts = []
    for start in range(0, REPLICATES, step):
        copies = rng.multinomial(len(names), np.full(len(names), 1 / len(names)), min(step, REPLICATES - start))
        weights = copies.astype(float)[:, group]
        with np.errstate(all="ignore"):
            parts.append({name: statistic(weights) for name, statistic in statistics.items()})
    return {name: np.concatenate([part[name] for part in parts]) for name in statistics}


def interval(replicates: np.ndarray) -> tuple[float, float] | None:
    """The central 95%, or None if the statistic is undefined in more than a tenth of the resamples."""
    defined = replicates[np.isfinite(replicates)]
    if len(defined) < 0.9 * len(replicates):
        return None
    low, high = np.quantile(defined, [0.025, 0.975])
    return float(low), float(high)


def mean(values: np.ndarray) -> Statistic:
    values = values.astype(float)
    return lambda weights: weights @ values / weights.sum(1)


def r_squared(predicted: np.ndarray, truth: np.ndarray) -> Statistic:
    centred = truth.astype(float) - truth.mean(dtype=float)
    error, first, second = mean((predicted - truth.astype(float)) ** 2), mean(centred), mean(centred**2)
    return lambda weights: 1 - error(weights) / (second(weights) - first(weights) ** 2)


def spearman(predicted: np.ndarray, truth: np.ndarray) -> Statistic:
    rankings = _Ties(predicted), _Ties(truth)

    def statistic(weights: np.ndarray) -> np.ndarray:
        a, b = (ties.centred_ranks(weights) for ties in rankings)
        return (weights * a * b).sum(1) / np.sqrt((weights * a * a).sum(1) * (weights * b * b).sum(1))

    return statistic


def area_under_roc(scores: np.ndarray, positive: np.ndarray) -> Statistic:
    """A tie counts half."""
    ties = _Ties(scores)

    def statistic(weights: np.ndarray) -> np.ndarray:
        positives, negatives = ties.totals(weights * positive), ties.totals(weights * ~positive)
        return (positives * (negatives.cumsum(1) - negatives / 2)).sum(1) / (positives.sum(1) * negatives.sum(1))

    return statistic


def average_precision(scores: np.ndarray, positive: np.ndarray) -> Statistic:
    ties = _Ties(-scores)

    def statistic(weights: np.ndarray) -> np.ndarray:
        positives, chosen = ties.totals(weights * positive), ties.totals(weights).cumsum(1)
        return (positives * positives.cumsum(1) / np.maximum(chosen, 1)).sum(1) / positives.sum(1)

    return statistic


def sum_of_highest(scores: np.ndarray, values: np.ndarray, share: float) -> Statistic:
    """The values of the `share` of rows with the highest scores, summed, for each row of all. Ties share a place."""
    ties = _Ties(-scores)

    def statistic(weights: np.ndarray) -> np.ndarray:
        sizes, rows = ties.totals(weights), weights.sum(1)
        room = share * rows[:, None] - (sizes.cumsum(1) - sizes)
        taken = (room / np.maximum(sizes, 1)).clip(0, 1)
        return (taken * ties.totals(weights * values)).sum(1) / rows

    return statistic


class _Ties:
    """The rows in groups of equal value, from the lowest."""

    def __init__(self, values: np.ndarray) -> None:
        self.order = np.argsort(values, kind="stable")
        _, self.group, sizes = np.unique(values, return_inverse=True, return_counts=True)
        self.starts = sizes.cumsum() - sizes

    def totals(self, weights: np.ndarray) -> np.ndarray:
        return np.add.reduceat(weights[:, self.order], self.starts, axis=1)

    def centred_ranks(self, weights: np.ndarray) -> np.ndarray:
        totals = self.totals(weights)
        return (totals.cumsum(1) - totals / 2 - totals.sum(1, keepdims=True) / 2)[:, self.group]
