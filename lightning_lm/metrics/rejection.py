"""How much is gained by withholding the least certain answers (Malinin and Gales 2021; Vashurin et al. 2025).

A higher score means less certain. Answers of equal score count with their mean quality, so no order of rows matters.
Unlike in LM-Polygraph, the random area is exact.
"""

import math

import numpy as np


def kept_quality(scores: np.ndarray, quality: np.ndarray) -> np.ndarray:
    """Return the mean quality of the 1, 2, ... most certain answers."""
    _, group, sizes = np.unique(scores, return_inverse=True, return_counts=True)
    ordered = np.repeat(np.bincount(group, quality) / sizes, sizes)
    return ordered.cumsum() / np.arange(1, len(ordered) + 1)


def prediction_rejection_ratio(scores: np.ndarray, quality: np.ndarray, most_rejected: float = 0.5) -> float:
    """Return 1 for the oracle's order and 0 for chance. It is NaN where even the oracle would gain nothing."""
    steps = math.floor(most_rejected * len(scores))
    if steps < 2 or np.ptp(quality) == 0:
        return math.nan
    area, oracle = (kept_quality(order, quality)[-steps:].mean() for order in (scores, -quality))
    return round(float((area - quality.mean()) / (oracle - quality.mean())), 12) + 0.0  # Chance is exactly 0.
