"""Numbers with their 95% intervals: Student's t over seeds, or the binomial one of a share."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_lm.metrics.intervals import binomial_interval, critical_t, metric_range
from lightning_lm.report.wording import Format, number


@dataclass(frozen=True)
class Estimate:
    """The mean of `n` independent runs, with an interval inside the metric's range if there is one.

    `margin` is half the interval's width, where the interval is the same on both sides of the mean.
    """

    mean: float
    n: int
    interval: tuple[float, float] | None = None
    margin: float | None = None

    @classmethod
    def of(cls, values: Sequence[float], metric: str = "") -> "Estimate":
        """The t interval, cut to the range of `metric`. One run has none, nor have runs that all agree."""
        n = len(values)
        if not all(map(math.isfinite, values)):
            return cls(sum(values) / n, n)
        if min(values) == max(values):
            return cls(values[0], n)
        margin = critical_t(n - 1) * statistics.stdev(map(float, values)) / math.sqrt(n)
        return cls.around(statistics.fmean(values), margin, metric_range(metric, values), n)

    @classmethod
    def around(cls, mean: float, margin: float, bounds: tuple[float, float], n: int = 1) -> "Estimate":
        """`mean` ± `margin`, cut to `bounds`."""
        interval = max(mean - margin, bounds[0]), min(mean + margin, bounds[1])
        is_whole = interval == (mean - margin, mean + margin)
        return cls(mean, n, interval, margin if is_whole else None)

    @classmethod
    def of_share(cls, share: float, trials: float, n: int = 1) -> "Estimate":
        """The binomial interval of a share of `trials`."""
        return cls(share, n, binomial_interval(share, trials) if trials > 0 and 0 <= share <= 1 else None)

    @property
    def error_bar(self) -> list[list[float]] | None:
        """The interval as matplotlib's `errorbar` takes it."""
        if self.interval is None:
            return None
        return [[max(0.0, self.mean - self.interval[0])], [max(0.0, self.interval[1] - self.mean)]]

    def text(self, form: Format = number) -> str:
        """The mean, with its margin or else the ends of its interval."""
        if self.interval is None:
            return form(self.mean)
        if self.margin is None:
            return f"{form(self.mean)} ({self.ends(form)})"
        margin = f"{self.margin:#.2g}" if form is number and self.margin < 9.95 else form(self.margin)
        return f"{form(self.mean)} ± {margin}"

    def ends(self, form: Format = number) -> str:
        return " to ".join(map(form, self.interval or ()))

    def overlaps(self, other: "Estimate") -> bool:
        if self.interval is None or other.interval is None:
            return False
        return self.interval[0] <= other.interval[1] and other.interval[0] <= self.interval[1]
