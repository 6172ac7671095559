"""The documents against unseen controls: does the model know them better, and could their text alone explain that?"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lightning_lm.errors import UserError
from lightning_lm.evaluation.audit.documents import KIND_NAMES, Document, DocumentSet
from lightning_lm.metrics import membership
from lightning_lm.metrics.blind import blind_baseline
from lightning_lm.metrics.membership import FALSE_POSITIVE_PERCENTS, SIGNS
from lightning_lm.metrics.memorization import auroc
from lightning_lm.randomness import numpy_rng

# With fewer documents in either set, no classifier can be checked, so the sets are not compared as wholes.
FEWEST_COMPARED = 5
_MOST_BLIND = 5_000  # Of each set.
_NAMED = 5


def named(documents: DocumentSet, places: np.ndarray) -> str:
    """Return the ids of the first few documents at these places."""
    return ", ".join(repr(documents.documents[place].id) for place in places[:_NAMED]) + ", ..." * (
        len(places) > _NAMED
    )


def in_both(documents: DocumentSet, others: DocumentSet) -> np.ndarray:
    return np.isin(documents.hashes, others.hashes) & (documents.hashes != 0)


def is_repeat(documents: DocumentSet) -> np.ndarray:
    """Return whether each document has the content of an earlier one."""
    repeats = documents.hashes != 0
    repeats[np.unique(documents.hashes, return_index=True)[1]] = False
    return repeats


def check_sets(data: DocumentSet, control: DocumentSet) -> list[str]:
    """Refuse sets that cannot be compared, and return what the user must know about the others."""
    if data.kind != control.kind:
        raise UserError(
            f"{data.name} has {KIND_NAMES[data.kind]}, and {control.name} has {KIND_NAMES[control.kind]}: expected "
            "controls of the same kind as the documents."
        )
    notes = []
    for own, other in ((data, control), (control, data)):
        shared = in_both(own, other)
        if (shared | (own.hashes == 0)).all():
            raise UserError(
                f"Every document of {own.name} is also in {other.name}, so nothing is left to compare. Controls must "
                "be other documents, which the model cannot have seen."
            )
        if len(repeats := np.flatnonzero(is_repeat(own) & ~shared)):
            notes.append(
                f"Repeats count once in the comparison. {own.name} has {len(repeats):,}: {named(own, repeats)}."
            )
    if len(shared := np.flatnonzero(in_both(data, control))):
        notes.append(
            f"Documents in both sets are left out of the comparison. {data.name} has {len(shared):,}: "
            f"{named(data, shared)}."
        )
    return notes


class Scores:
    """One set's membership scores, with higher meaning "trained on", and the places of the documents that count."""

    def __init__(self, documents: DocumentSet, others: DocumentSet, rows: Iterable[Mapping[str, Any]]) -> None:
        self.documents = documents.documents
        values = array("d", (sign * row.get(name, np.nan) for row in rows for name, sign in SIGNS.items()))
        table = np.reshape(values, (-1, len(SIGNS)))
        is_given = np.asarray(~np.isnan(table).all(0))
        counts = ~np.isnan(table[:, is_given]).any(1) & is_given.any()
        self.places = np.flatnonzero(counts & ~in_both(documents, others) & ~is_repeat(documents))
        self.by_name = {name: table[self.places, at] for at, name in enumerate(SIGNS) if is_given[at]}

    def sample(self, rng: np.random.Generator) -> Iterator[Document]:
        return (self.documents[place] for place in np.sort(rng.permutation(self.places)[:_MOST_BLIND]))


@dataclass(frozen=True)
class Comparison:
    suspects: Scores
    controls: Scores

    @cached_property
    def names(self) -> list[str]:
        return [name for name in self.suspects.by_name if name in self.controls.by_name]

    @cached_property
    def ranked_by(self) -> str:
        """The score of each document's p-value. It is fixed in advance, since the best of several would be lucky."""
        return "reference" if "reference" in self.names else "loss"

    def p_value(self, row: Mapping[str, Any]) -> float | None:
        if row.get(self.ranked_by) is None or not len(self._sorted_controls):
            return None
        return membership.document_p_value(SIGNS[self.ranked_by] * row[self.ranked_by], self._sorted_controls)

    def metrics(self, tokens_of: Callable[[Document], list[list[int]]]) -> dict[str, float]:
        """Return the `membership/` metrics. `tokens_of` gives what the blind classifier sees of a document."""
        sizes = len(self.suspects.places), len(self.controls.places)
        metrics: dict[str, float] = {"documents": sizes[0], "controls": sizes[1]}
        if min(sizes) >= FEWEST_COMPARED:
            metrics |= self._by_score() | self._blind(tokens_of)
            ours, theirs = ([own.by_name[name] for name in self.names] for own in (self.suspects, self.controls))
            metrics["p_value"] = membership.set_p_value(ours, theirs, numpy_rng("audit", "divisions"))
        return {f"membership/{name}": value for name, value in metrics.items()}

    @cached_property
    def _sorted_controls(self) -> np.ndarray:
        return np.sort(self.controls.by_name.get(self.ranked_by, []))

    def _by_score(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name in self.names:
            suspects, controls = self.suspects.by_name[name], self.controls.by_name[name]
            low, high = membership.auroc_interval(suspects, controls, numpy_rng("audit", "resamples"))
            metrics |= {
                f"{name}/auroc": auroc(suspects, controls),
                f"{name}/auroc_low": low,
                f"{name}/auroc_high": high,
            }
            for percent in FALSE_POSITIVE_PERCENTS:
                if len(controls) >= membership.fewest_controls(percent / 100):
                    rate = membership.true_positive_rate(suspects, controls, percent / 100)
                    metrics[f"{name}/tpr_at_{percent}_percent"] = rate
        return metrics

    def _blind(self, tokens_of: Callable[[Document], list[list[int]]]) -> dict[str, float]:
        rng = numpy_rng("audit", "blind")
        suspects, controls = (map(tokens_of, own.sample(rng)) for own in (self.suspects, self.controls))
        blind = blind_baseline(suspects, controls, rng)
        return {
            "blind/auroc": blind.auroc,
            "blind/auroc_low": blind.low,
            "blind/auroc_high": blind.high,
            "blind/separates": float(blind.separates),
            "blind/length_auroc": blind.length_auroc,
        }
