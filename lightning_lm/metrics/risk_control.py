"""A threshold at which accepted answers are wrong at most so often: Learn then Test (Angelopoulos et al. 2021).

Thresholds are tested from strict to lenient, up to the first failure. They and the first of them come from other rows
than the test's, as the guarantee needs. An answer is accepted if its score is at most the threshold.
"""

import math
from typing import NamedTuple

import numpy as np

_GRID = 50
_QUANTILES = np.array([0.1, 0.5, 0.9])


class Rows(NamedTuple):
    scores: np.ndarray
    wrong: np.ndarray

    def counts(self, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how many rows each threshold accepts, and how many of those are wrong."""
        accepted = np.searchsorted(np.sort(self.scores), thresholds, side="right")
        return accepted, np.searchsorted(np.sort(self.scores[self.wrong]), thresholds, side="right")


def risk_p_value(accepted: np.ndarray | int, wrong: np.ndarray | int, risk: float) -> np.ndarray:
    """Return the chance of so few wrong answers if the share of them were `risk`."""
    from scipy.stats import binom

    return binom.cdf(wrong, accepted, risk)


def fewest_accepted(risk: float, confidence: float) -> int:
    """Return how many answers a threshold must accept to pass, if none of them is wrong."""
    return math.ceil(math.log(1 - confidence) / math.log(1 - risk))


def safe_threshold(planning: Rows, testing: Rows, risk: float, confidence: float) -> float | None:
    """Return the most lenient threshold that passes, which is infinite if all may be accepted, or else None."""
    shares = np.arange(1, _GRID) / _GRID
    grid = np.r_[np.unique(np.quantile(planning.scores, shares, method="lower")), np.inf]
    grid = grid[_first_to_test(grid, planning, len(testing.scores), risk, confidence) :]
    passes = risk_p_value(*testing.counts(grid), risk) <= 1 - confidence
    passed = len(grid) if passes.all() else int(passes.argmin())
    return float(grid[passed - 1]) if passed else None


def _first_to_test(grid: np.ndarray, planning: Rows, tested: int, risk: float, confidence: float) -> int:
    """Return the place of the threshold that is likeliest to pass. A stricter one may accept too few to."""
    from scipy.stats import beta, betabinom, binom

    accepted, wrong = planning.counts(grid)
    if not wrong.any():  # Nothing speaks against accepting all, which has the most rows to pass with.
        return len(grid) - 1
    # How many of the test's rows a threshold will accept is itself uncertain.
    shares = beta.ppf(_QUANTILES[:, None], accepted + 0.5, len(planning.scores) - accepted + 0.5)
    expected = np.where(np.isinf(grid), tested, np.floor(shares * tested))
    allowed = binom.ppf(1 - confidence, expected, risk) - 1  # The most wrong answers that would pass.
    chances = betabinom.cdf(allowed, np.maximum(expected, 1), wrong + 0.5, accepted - wrong + 0.5)
    return int(chances.mean(0).argmax())
