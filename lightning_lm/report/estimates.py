"""Means over seeds, with Student's t intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from lightning_lm.report.wording import Format, number

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    """The mean of `n` independent runs, and half the width of its interval. One run has no interval."""

    mean: float
    margin: float | None
    n: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        n = len(values)
        if not all(map(math.isfinite, values)):
            return cls(sum(values) / n, None, n)
        mean = math.fsum(values) / n
        if n == 1:
            return cls(mean, None, n)
        if min(values) == max(values):
            return cls(values[0], 0.0, n)
        variance = math.fsum((value - mean) * (value - mean) for value in values) / (n - 1)
        return cls(mean, critical_t(n - 1) * math.sqrt(variance / n), n)

    def text(self, form: Format = number) -> str:
        """The mean, with its margin unless there is one run or all runs agree."""
        if not self.margin:
            return form(self.mean)
        margin = f"{self.margin:#.2g}" if form is number and self.margin < 9.95 else form(self.margin)
        return f"{form(self.mean)} ± {margin}"

    def overlaps(self, other: "Estimate") -> bool:
        if self.margin is None or other.margin is None:
            return False
        return abs(self.mean - other.mean) <= self.margin + other.margin


@cache
def critical_t(degrees: int) -> float:
    """The t that |T| stays below with probability `CONFIDENCE`."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        low, high = (angle, high) if _central_probability(angle, degrees) < CONFIDENCE else (low, angle)
    return math.sqrt(degrees) * math.tan(low)


def _central_probability(angle: float, degrees: int) -> float:
    """P(|T| < √degrees · tan(angle)), which is a finite series in cos(angle) for whole degrees of freedom."""
    odd = degrees % 2
    term, series = math.cos(angle) if odd else 1.0, 0.0
    for power in range(odd, degrees - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * series) if odd else math.sin(angle) * series
