"""The numbers of one set of rows: the probe's, each baseline's, and the margin between them."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from lightning_lm.metrics import bootstrap
from lightning_lm.metrics.bootstrap import Statistic
from lightning_lm.metrics.calibration import Reliability, binned_means, reliability
from lightning_lm.randomness import numpy_rng
from lightning_lm.workflows.distance_head.baselines import Prediction
from lightning_lm.workflows.distance_head.targets import Columns

EVALUATION_COLUMNS = ("small_entropy", "large_entropy", "token", "document", "small_nll", "large_nll")
# With fewer, resampling them says too little about other documents.
LEAST_DOCUMENTS = 5


def measure(
    probe: Prediction,
    baselines: Mapping[str, Prediction],
    others: Mapping[str, Prediction],
    labels: np.ndarray,
    columns: Columns,
) -> dict[str, float]:
    """Return the metrics of the probe and the baselines, without those that are undefined on these rows.

    `others` are reported beside the probe, but are no baseline.
    """
    classifies = probe.scores.shape[1] > 1
    headline = "auroc" if classifies else "r2"
    statistics = _statistics(probe, labels)
    resampled = dict(statistics)
    for name, prediction in {**baselines, **others}.items():
        theirs = _statistics(prediction, labels)
        statistics |= {f"{metric}_{name}": statistic for metric, statistic in theirs.items()}
        resampled[f"{headline}_{name}"] = theirs[headline]
    values = {name: bootstrap.value_of(statistic, len(labels)) for name, statistic in statistics.items()}
    rivals = [f"{headline}_{name}" for name in baselines]
    values[f"{headline}_margin"] = values[headline] - max(values[name] for name in rivals)
    values |= {"rows": len(labels), "documents": len(np.unique(columns["document"]))}

    if values["documents"] >= LEAST_DOCUMENTS:
        replicates = bootstrap.resample(resampled, columns["document"], numpy_rng("bootstrap"))
        best = np.max([replicates[name] for name in rivals], axis=0)
        replicates[f"{headline}_margin"] = replicates[headline] - best
        for name, found in replicates.items():
            if ends := bootstrap.interval(found):
                values[f"{name}_low"], values[f"{name}_high"] = ends
    if not classifies:
        errors = (probe.scores[:, 0] - labels) ** 2
        for limit in (1, 2, 3):
            if (below := columns["large_entropy"] < limit).any():
                values[f"mse_below_{limit}"] = errors[below].mean(dtype=float)
    return {name: float(value) for name, value in values.items() if math.isfinite(value)}


def calibration(probe: Prediction, labels: np.ndarray) -> Reliability:
    """Return the reliability curve.

    It is of the second class if there are two, of the chosen class if there are more, and of values by their deciles.
    """
    scores = probe.scores
    if scores.shape[1] == 1:
        edges = np.quantile(scores[:, 0], np.linspace(0, 1, 11)[1:-1])
        return binned_means(np.searchsorted(edges, scores[:, 0]), scores[:, 0], labels)
    if scores.shape[1] == 2:
        return reliability(scores[:, 1], labels == 1)
    return reliability(scores.max(1), scores.argmax(1) == labels)


def _statistics(prediction: Prediction, labels: np.ndarray) -> dict[str, Statistic]:
    scores = prediction.scores
    if scores.shape[1] == 1:
        return {
            "r2": bootstrap.r_squared(scores[:, 0], labels),
            "mse": bootstrap.mean((scores[:, 0] - labels) ** 2),
            "spearman": bootstrap.spearman(scores[:, 0], labels),
        }
    # With more than two classes: each one that occurs against the rest, averaged.
    kinds = [1] if scores.shape[1] == 2 else np.unique(labels).astype(int).tolist()

    def averaged(make: Callable[[np.ndarray, np.ndarray], Statistic]) -> Statistic:
        parts = [make(scores[:, kind], labels == kind) for kind in kinds]
        return lambda weights: np.mean([part(weights) for part in parts], axis=0)

    return {
        "auroc": averaged(bootstrap.area_under_roc),
        "average_precision": averaged(bootstrap.average_precision),
        "accuracy": bootstrap.mean((scores.argmax(1) if prediction.choice is None else prediction.choice) == labels),
    }
