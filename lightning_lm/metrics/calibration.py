"""Whether a stated probability is how often the thing happens."""

from typing import NamedTuple

import numpy as np


class Reliability(NamedTuple):
    """One entry for each bin that holds a prediction."""

    predicted: np.ndarray
    observed: np.ndarray
    rows: np.ndarray

    @property
    def error(self) -> float:
        """The expected calibration error."""
        return float(np.average(np.abs(self.predicted - self.observed), weights=self.rows))


def reliability(probabilities: np.ndarray, happened: np.ndarray, bins: int = 10) -> Reliability:
    """Return the calibration of the confidences, in bins of equal width."""
    return binned_means(np.minimum(probabilities * bins, bins - 1).astype(int), probabilities, happened)


def binned_means(place: np.ndarray, predicted: np.ndarray, observed: np.ndarray) -> Reliability:
    count = np.bincount(place)
    filled = count > 0
    means = (np.bincount(place, values)[filled] / count[filled] for values in (predicted, observed))
    return Reliability(next(means), next(means), count[filled])
