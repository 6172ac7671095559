"""Does withholding by the probe's score beat withholding by what is free? From scored rows that have `correct`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_lm.metrics import bootstrap
from lightning_lm.metrics.intervals import binomial_interval, paired_share_interval
from lightning_lm.metrics.rejection import kept_quality, prediction_rejection_ratio
from lightning_lm.randomness import numpy_rng
from lightning_lm.workflows.distance_head.decisions.answers import BASELINES, POOLINGS

Row = Mapping[str, Any]

DEFAULT_POOLING = "probe_mean"
SET_ASIDE = 4  # One row in so many chooses, and is then in no figure and no test.
_CURVE_POINTS = 100
_MOST_REJECTED = {"prr": 0.5, "prr_full": 1.0}


def column(rows: Sequence[Row], name: str) -> np.ndarray:
    return np.array([row[name] for row in rows], float)


def set_aside(rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """Return a seeded quarter of the rows, and the rest."""
    is_aside = numpy_rng("set aside").permutation(len(rows)) < len(rows) // SET_ASIDE
    return tuple([row for row, own in zip(rows, is_aside, strict=True) if own == side] for side in (True, False))  # type: ignore[return-value]


def best_score(rows: Sequence[Row], names: Sequence[str] = tuple(POOLINGS)) -> str:
    """Return the score that orders these rows best, over all shares of them."""
    ratios = [prediction_rejection_ratio(column(rows, name), column(rows, "correct"), 1.0) for name in names]
    return DEFAULT_POOLING if math.isnan(ratios[0]) else names[int(np.argmax(ratios))]


def selective_metrics(rows: Sequence[Row], pooling: str) -> dict[str, float]:
    """Return the accuracy, each score's prediction-rejection ratio, and the probe's margin over the best baseline."""
    quality = column(rows, "correct")
    metrics = {
        "count": len(rows),
        **_with_interval("accuracy", quality.mean(), binomial_interval(quality.mean(), len(rows))),
    }
    scores = np.stack([column(rows, name) for name in (pooling, *BASELINES)])
    samples = numpy_rng("bootstrap").integers(len(rows), size=(bootstrap.REPLICATES, len(rows)))
    for metric, most in _MOST_REJECTED.items():
        whole, *resampled = (_ratios(scores[:, at], quality[at], most) for at in (slice(None), *samples))
        for place, suffix in enumerate(["", *(f"_{name}" for name in (*BASELINES, "margin"))]):
            ends = bootstrap.interval(np.array(resampled)[:, place])
            metrics |= _with_interval(metric + suffix, whole[place], ends)
    if "large_correct" in rows[0]:
        change = column(rows, "large_correct") - quality
        ends = paired_share_interval(int((change > 0).sum()), int((change < 0).sum()), len(rows))
        metrics["large_accuracy"] = quality.mean() + change.mean()
        metrics |= _with_interval("large_change", change.mean(), ends)
    if "accepted" in rows[0]:
        accepted = column(rows, "accepted") > 0
        metrics["accepted_share"] = accepted.mean()
        if accepted.any():
            wrong = 1 - quality[accepted].mean()
            metrics |= _with_interval("wrong_share", wrong, binomial_interval(wrong, accepted.sum()))
    return {f"answers/{name}": float(value) for name, value in metrics.items() if math.isfinite(value)}


def coverage_curves(rows: Sequence[Row], pooling: str) -> Iterator[dict[str, Any]]:
    """Yield the share of wrong answers among those that are given, against the share that is given."""
    quality = column(rows, "correct")
    orders = {"probe": column(rows, pooling), **{name: column(rows, name) for name in BASELINES[:-1]}}
    kept = np.unique(np.linspace(0, len(rows), _CURVE_POINTS + 1)[2:].round().clip(min=1).astype(int))
    for name, order in (orders | {"chance": 0 * quality, "oracle": -quality}).items():
        yield {
            "name": name,
            "x": (kept / len(rows)).tolist(),
            "y": (1 - kept_quality(order, quality)[kept - 1]).tolist(),
        }


def _ratios(scores: np.ndarray, quality: np.ndarray, most_rejected: float) -> list[float]:
    """Return the probe's ratio, the baselines', and the margin. Chance is a baseline too."""
    probe, *others = (prediction_rejection_ratio(own, quality, most_rejected) for own in scores)
    return [probe, *others, probe - max(*others, 0.0)]


def _with_interval(name: str, value: float, ends: tuple[float, float] | None) -> dict[str, float]:
    return {name: value} | ({f"{name}_low": ends[0], f"{name}_high": ends[1]} if ends else {})
