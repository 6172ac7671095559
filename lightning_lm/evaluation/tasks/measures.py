"""A task's metric as a function of its questions, with intervals, and its paired difference between two models."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightning_lm.metrics import bootstrap
from lightning_lm.metrics.intervals import mcnemar_p, paired_share_interval, wilson_interval
from lightning_lm.randomness import numpy_rng

Interval = tuple[float, float] | None

# Corpus-level scores such as BLEU go through every text again for each resample.
_REPLICATES_OF_TEXTS = 100


class Part(NamedTuple):
    """One task's items, one for each question. Without an `aggregate` they are numbers, and the metric their mean."""

    items: Sequence[Any] | np.ndarray
    aggregate: Callable[[list[Any]], float] | None = None
    weight: float = 1.0

    def value(self, chosen: np.ndarray | None = None) -> float:
        if self.aggregate is None:
            return float(np.mean(self.items if chosen is None else np.asarray(self.items)[chosen]))
        try:
            return float(self.aggregate(list(self.items) if chosen is None else [self.items[at] for at in chosen]))
        except OverflowError:  # The perplexity of an untrained model.
            return math.inf


class Difference(NamedTuple):
    """For right-or-wrong answers it also has the counts of changed ones, and McNemar's exact p-value."""

    value: float
    interval: Interval
    gained: int | None = None
    lost: int | None = None
    p_value: float | None = None


@dataclass(frozen=True)
class Measure:
    """The weighted mean of its parts: one for a task, and several for a group of tasks."""

    parts: Sequence[Part]
    higher_is_better: bool | None = True
    chance: float | None = None

    @property
    def questions(self) -> int:
        return sum(len(part.items) for part in self.parts)

    @property
    def value(self) -> float:
        return self._weighted([part.value() for part in self.parts])

    @property
    def marks(self) -> np.ndarray | None:
        """Which questions are right, if the metric is simply their share."""
        per_question = {part.weight / len(part.items) for part in self.parts}
        if len(per_question) > 1 or any(part.aggregate for part in self.parts):
            return None
        items = np.concatenate([part.items for part in self.parts])
        return items == 1 if np.isin(items, (0, 1)).all() else None

    def interval(self) -> Interval:
        """Return Wilson's 95% interval for a share, and otherwise the bootstrap's over questions."""
        if (marks := self.marks) is not None:
            return wilson_interval(int(marks.sum()), len(marks))
        return _interval(self._replicates())

    def minus(self, other: "Measure") -> Difference:
        """Return the difference from another model's measure of the same questions."""
        difference, mine, theirs = self.value - other.value, self.marks, other.marks
        if mine is None or theirs is None:
            return Difference(difference, _interval(self._replicates() - other._replicates()))
        gained, lost = int((mine & ~theirs).sum()), int((theirs & ~mine).sum())
        return Difference(
            difference, paired_share_interval(gained, lost, len(mine)), gained, lost, mcnemar_p(gained, lost)
        )

    def _replicates(self) -> np.ndarray:
        """The draws depend on the parts' sizes alone, so two models' replicates are paired."""
        rng = numpy_rng("questions")
        has_texts = any(part.aggregate and _holds_text(part.items[0]) for part in self.parts)
        parts = [part if part.aggregate else part._replace(items=np.asarray(part.items, float)) for part in self.parts]
        return np.array(
            [
                self._weighted([part.value(rng.integers(len(part.items), size=len(part.items))) for part in parts])
                for _ in range(_REPLICATES_OF_TEXTS if has_texts else bootstrap.REPLICATES)
            ]
        )

    def _weighted(self, values: Sequence[float]) -> float:
        return float(np.average(values, weights=[part.weight for part in self.parts]))


def _holds_text(item: Any) -> bool:
    return any(map(_holds_text, item)) if isinstance(item, list | tuple) else isinstance(item, str)


def _interval(replicates: np.ndarray) -> Interval:
    """Resamples that all agree, as those of one question do, say nothing about the spread."""
    return None if np.ptp(replicates) == 0 else bootstrap.interval(replicates)
