"""Scores of whether a text was trained on, and tests of a set of texts against unseen controls.

The set's test departs from Maini et al. 2024, "LLM Dataset Inference", which fits a classifier on the scores of half
the texts. Ours fits nothing, so it uses every text, and counts no difference in the wrong direction as membership.
"""

import math
from collections.abc import Sequence

import numpy as np

from lightning_lm.metrics import bootstrap
from lightning_lm.metrics.intervals import binomial_interval
from lightning_lm.metrics.memorization import auroc, min_k, zlib_ratio

# Each score, with the sign that makes higher mean "trained on".
SIGNS = {"loss": -1, "zlib_ratio": -1, "min_k": 1, "min_k_plus_plus": 1, "reference": 1}
FALSE_POSITIVE_PERCENTS = (1, 5)

_PERMUTATIONS = 9_999
_LABELS_AT_ONCE = 2**20


def membership_scores(log_p: np.ndarray, standardized: np.ndarray | None, text: str | None) -> dict[str, float]:
    """Return a text's scores from its tokens' log-probabilities. With no `standardized`, only their sum is known."""
    scores = {"loss": -float(log_p.mean(dtype=np.float64))}
    if text is not None:
        scores["zlib_ratio"] = zlib_ratio(scores["loss"], text)
    if standardized is not None:
        scores |= {"min_k": min_k(log_p), "min_k_plus_plus": min_k(standardized)}
    return scores


def auroc_interval(suspects: np.ndarray, controls: np.ndarray, rng: np.random.Generator) -> tuple[float, float]:
    """Return the 95% bootstrap interval over documents."""
    is_suspect = np.arange(len(suspects) + len(controls)) < len(suspects)
    statistic = bootstrap.area_under_roc(np.r_[suspects, controls], is_suspect)
    found = bootstrap.interval(bootstrap.resample({"": statistic}, np.arange(len(is_suspect)), rng)[""])
    value = auroc(suspects, controls)
    if found is None or value in (0, 1):  # All resamples agree then. So many pairs are independent.
        return binomial_interval(value, min(len(suspects), len(controls)))
    return found


def fewest_controls(false_positive_rate: float) -> int:
    """Return how many controls it takes for one false positive to be within the rate."""
    return math.ceil(1 / false_positive_rate)


def true_positive_rate(suspects: np.ndarray, controls: np.ndarray, false_positive_rate: float) -> float:
    """Return the highest share of suspects above a threshold that at most this share of controls is above."""
    allowed = math.floor(false_positive_rate * len(controls) + 1e-9)
    return float((suspects > np.sort(controls)[-allowed - 1]).mean())


def document_p_value(score: float, sorted_controls: np.ndarray) -> float:
    """Return (1 + the controls that score at least as high) / (1 + the controls)."""
    at_least = len(sorted_controls) - int(np.searchsorted(sorted_controls, score, "left"))
    return (1 + at_least) / (1 + len(sorted_controls))


def set_p_value(suspects: Sequence[np.ndarray], controls: Sequence[np.ndarray], rng: np.random.Generator) -> float:
    """Return the one-sided p-value of the highest AUROC among several scores, each an array over the documents.

    It is the share of random divisions of all the documents that have so high an AUROC by some score, so the choice
    of the best score is paid for (Westfall and Young 1993).
    """
    from scipy.stats import rankdata

    ranks = np.stack([rankdata(np.r_[ours, theirs]) for ours, theirs in zip(suspects, controls, strict=True)], axis=1)
    is_suspect = np.arange(len(ranks)) < len(suspects[0])
    observed = (is_suspect @ ranks).max()  # An AUROC rises with the suspects' sum of ranks.
    as_high, step = 0, max(1, _LABELS_AT_ONCE // len(ranks))
    for start in range(0, _PERMUTATIONS, step):
        divisions = rng.permuted(np.tile(is_suspect, (min(step, _PERMUTATIONS - start), 1)), axis=1)
        as_high += int(((divisions @ ranks).max(1) >= observed).sum())
    return (1 + as_high) / (1 + _PERMUTATIONS)
