"""The 95% intervals of a mean and of a share, and the range that a metric's interval must stay in."""

import math
import re
from collections.abc import Sequence

CONFIDENCE = 0.95
NORMAL_QUANTILE = 1.96

_TAIL = (1 - CONFIDENCE) / 2
# The first pattern that matches whole words of a metric's name, after its group, gives its range.
_RANGES = {
    r"step|epoch|edits|questions|standard_error|locality_kl": (0.0, math.inf),
    r"auroc|tpr|p_value": (0.0, 1.0),
    r"prr|saving|log|log10|min_k|kernel_distance|drawdown|deferral_area|memorized_bits|bits_per_parameter": (
        -math.inf,
        math.inf,
    ),
    r"spearman|change": (-1.0, 1.0),
    r"r2": (-math.inf, 1.0),
    r"cider": (0.0, 10.0),
    r"accuracy|acc|f1|rouge|stopped|exact_match|share|success|locality|unchanged|probability|extraction_within|average_precision"
    r"|bleu|jaccard|meteor|mauve|empty|distinct_images|calibration_error|efficacy|paraphrase|neighbourhood": (0.0, 1.0),
}


def critical_t(degrees: int) -> float:
    """Return the value that Student's |t| stays below with probability `CONFIDENCE`."""
    from scipy.special import stdtrit  # This is `scipy.stats.t.ppf`, at a quarter of the time to import.

    return float(stdtrit(degrees, 1 - _TAIL))


def binomial_interval(share: float, trials: float) -> tuple[float, float]:
    """Clopper and Pearson's exact interval, which lies in [0, 1] and is not empty for 0 of n or n of n."""
    from scipy.special import betaincinv

    hits, misses = share * trials, (1 - share) * trials
    low = betaincinv(hits, misses + 1, _TAIL) if hits else 0.0
    high = betaincinv(hits + 1, misses, 1 - _TAIL) if misses else 1.0
    return float(low), float(high)


def wilson_interval(hits: int, trials: int) -> tuple[float, float]:
    """Wilson's score interval of a share."""
    z2 = NORMAL_QUANTILE**2
    centre = (hits + z2 / 2) / (trials + z2)
    margin = NORMAL_QUANTILE * math.sqrt(hits * (trials - hits) / trials + z2 / 4) / (trials + z2)
    return centre - margin if hits else 0.0, centre + margin if hits < trials else 1.0


def paired_share_interval(gained: int, lost: int, trials: int) -> tuple[float, float]:
    """Tango's (1998) score interval of the difference of two shares of the same trials.

    Unlike a bootstrap's, it is not too narrow when few answers have changed, nor empty when none has.
    """

    def is_plausible(difference: float) -> bool:
        linear = (2 * trials - gained + lost) * difference - gained - lost
        discriminant = linear**2 + 8 * trials * lost * difference * (1 - difference)
        share_lost = (math.sqrt(max(discriminant, 0)) - linear) / (4 * trials)  # The likeliest, given the difference.
        variance = trials * (2 * share_lost + difference * (1 - difference))
        return (gained - lost - trials * difference) ** 2 <= NORMAL_QUANTILE**2 * variance

    def end(outside: float) -> float:
        inside = (gained - lost) / trials
        for _ in range(50):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if is_plausible(middle) else (inside, middle)
        return inside

    return end(-1.0), end(1.0)


def mcnemar_p(gained: int, lost: int) -> float:
    """McNemar's exact two-sided p-value: the chance of so uneven a split, if each change were a coin's toss."""
    from scipy.special import bdtr

    return min(1.0, 2 * float(bdtr(min(gained, lost), gained + lost, 0.5))) if gained + lost else 1.0


def unanimous_standard_error(trials: float) -> float:
    """The standard error of trials that all came out alike: 1.96 of them reach as far as the exact interval does."""
    return binomial_interval(0, trials)[1] / NORMAL_QUANTILE


def metric_range(metric: str, values: Sequence[float] = ()) -> tuple[float, float]:
    """The least and greatest value that a metric can have. An end that one of `values` passes does not hold."""
    low, high = _range_by_name(metric)
    if any(value < low for value in values):
        low = -math.inf
    if any(value > high for value in values):
        high = math.inf
    return low, high


def _range_by_name(metric: str) -> tuple[float, float]:
    group, _, name = metric.rpartition("/")
    if not metric or name.startswith("r2_margin"):
        return -math.inf, math.inf
    if name.startswith("auroc_margin"):
        return -1.0, 1.0
    for words, bounds in _RANGES.items():
        if re.search(rf"(^|_)({words})(_|$)", name):
            return bounds
    # MMLU's other metrics are its subjects' accuracies. What is left are losses, counts, sizes and times.
    return (0.0, 1.0) if group == "mmlu" else (0.0, math.inf)
