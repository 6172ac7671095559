"""What an evaluation leaves in the run folder for the page: a few thousand points at most, however large the set."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lightning_lm.randomness import numpy_rng
from lightning_lm.workflows.distance_head.baselines import Prediction
from lightning_lm.workflows.distance_head.evaluation import calibration
from lightning_lm.workflows.distance_head.saving import DEFERRED_SHARES
from lightning_lm.workflows.distance_head.targets import Columns, Target

_MOST_POINTS = 1500
_ROC_POINTS = 200


def series(plot: str, name: str, x: Any, y: Any, **more: Any) -> dict[str, Any]:
    x, y = (np.asarray(values, float).round(5).tolist() for values in (x, y))
    return {"plot": plot, "name": name, "x": x, "y": y, **more}


def entropy_series(columns: Columns, target: Target) -> dict[str, Any]:
    shown = _sample(len(columns["small_entropy"]))
    return series(
        "entropies",
        target.target,
        columns["small_entropy"][shown],
        columns["large_entropy"][shown],
        band=[end if np.isfinite(end) else None for end in target.entropy_band],
        epistemic_below=target.epistemic_limit,
        aleatoric_within=target.aleatoric_within,
    )


def roc_series(predictions: Mapping[str, Prediction], labels: np.ndarray) -> Iterator[dict[str, Any]]:
    """Yield each prediction's ROC curve, for the last class against the rest."""
    from sklearn.metrics import roc_curve

    for name, prediction in predictions.items():
        positive = labels == prediction.scores.shape[1] - 1
        if 0 < positive.sum() < len(positive) and np.isfinite(prediction.scores).all():
            false, true, _ = roc_curve(positive, prediction.scores[:, -1])
            kept = np.unique(np.searchsorted(false + true, np.linspace(0, 2, _ROC_POINTS)).clip(max=len(true) - 1))
            yield series("roc", name, false[kept], true[kept])


def probe_series(probe: Prediction, labels: np.ndarray, target: Target) -> Iterator[dict[str, Any]]:
    reliability = calibration(probe, labels)
    yield series("calibration", "probe", reliability.predicted, reliability.observed)
    if target.classes:
        cells = labels.astype(int) * target.classes + probe.scores.argmax(1)
        counts = np.bincount(cells, minlength=target.classes**2).reshape(target.classes, -1)
        yield {"plot": "confusion", "name": "probe", "classes": target.class_names, "counts": counts.tolist()}
    else:
        shown = _sample(len(labels))
        yield series("predicted", "probe", labels[shown], probe.scores[shown, 0])


def deferral_series(curves: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
    return [series("deferral", name, DEFERRED_SHARES, curve) for name, curve in curves.items()]


def _sample(rows: int) -> np.ndarray:
    return numpy_rng("points").permutation(rows)[:_MOST_POINTS]
