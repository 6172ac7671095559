"""What can be predicted without looking into the model, fitted on the rows that the probe is trained on."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lightning_lm.metrics.memorization import auroc
from lightning_lm.workflows.distance_head.store import UNKNOWN_TOKEN
from lightning_lm.workflows.distance_head.targets import Columns

BASELINE_COLUMNS = ("small_entropy", "token")
_CURVE_STEPS = 20


class Prediction(NamedTuple):
    """A prediction is [rows, 1] values or [rows, classes] scores. `choice` is the class, if not the top score's."""

    scores: np.ndarray
    choice: np.ndarray | None = None


Baseline = Callable[[Columns], Prediction]


def fit_baselines(training: Columns, labels: np.ndarray, classes: int | None) -> dict[str, Baseline]:
    entropy = training["small_entropy"].astype(float)
    wanted = np.eye(classes)[labels.astype(int)] if classes else labels[:, None].astype(float)
    edges = np.quantile(entropy, np.linspace(0, 1, _CURVE_STEPS + 1)[1:-1])
    by_step = _means_by_key(np.searchsorted(edges, entropy), wanted)
    by_token = _means_by_key(training["token"], wanted)
    prior = wanted.mean(0)

    def curve(rows: Columns) -> Prediction:
        return by_step(np.searchsorted(edges, rows["small_entropy"]))

    baselines: dict[str, Baseline] = {"entropy_only": curve}
    if classes is None or classes == 2:
        # Neither a line nor a threshold sees a bend, which a probe could take the credit for.
        straight = _threshold(entropy, labels == 1) if classes else _line(entropy, wanted[:, 0])
        baselines = {"entropy_only": straight, "entropy_curve": curve}
    if (training["token"] != UNKNOWN_TOKEN).all():
        baselines["token_identity"] = lambda rows: by_token(rows["token"])
    baselines["majority_class" if classes else "mean"] = lambda rows: Prediction(
        np.tile(prior, (len(rows["token"]), 1))
    )
    return baselines


def best_threshold(values: np.ndarray, positive: np.ndarray) -> tuple[float, bool]:
    """Return the most accurate cut, which never parts equal values, and whether the positives lie above it."""
    distinct, group = np.unique(values, return_inverse=True)
    surplus = np.r_[0, np.bincount(group, np.where(positive, -1, 1)).cumsum()]  # Of negatives, below each cut.
    right_if_above = positive.sum() + surplus
    right = np.stack([len(values) - right_if_above, right_if_above])
    above, cut = np.unravel_index(right.argmax(), right.shape)
    return float(np.r_[-np.inf, (distinct[:-1] + distinct[1:]) / 2, np.inf][cut]), bool(above)


def _threshold(entropy: np.ndarray, positive: np.ndarray) -> Baseline:
    cut, above = best_threshold(entropy, positive)
    # The best cut of a rare class may leave it out altogether, and then says nothing about the direction.
    direction = 1 if auroc(entropy[positive], entropy[~positive]) >= 0.5 else -1

    def predict(rows: Columns) -> Prediction:
        values = rows["small_entropy"].astype(float)
        return Prediction(values[:, None] * [-direction, direction], ((values > cut) == above).astype(int))

    return predict


def _line(entropy: np.ndarray, labels: np.ndarray) -> Baseline:
    slope, intercept = np.linalg.lstsq(np.stack([entropy, np.ones_like(entropy)], axis=1), labels)[0]
    return lambda rows: Prediction(slope * rows["small_entropy"][:, None] + intercept)


def _means_by_key(keys: np.ndarray, wanted: np.ndarray) -> Callable[[np.ndarray], Prediction]:
    """Return a predictor of each key's mean, smoothed by one row of the overall mean. An unseen key gets that mean."""
    known, group, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    prior = wanted.mean(0)
    totals = np.stack([np.bincount(group, column) for column in wanted.T], axis=1)
    means = (totals + prior) / (sizes[:, None] + 1)

    def predict(asked: np.ndarray) -> Prediction:
        place = np.searchsorted(known, asked).clip(max=len(known) - 1)
        return Prediction(np.where((known[place] == asked)[:, None], means[place], prior))

    return predict
