"""From the rows that an audit found to its tables and its summary."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from lightning_lm.evaluation.audit.auditor import Auditor, Row
from lightning_lm.evaluation.audit.comparison import Comparison, Scores, in_both, named
from lightning_lm.evaluation.audit.documents import Document, DocumentSet
from lightning_lm.evaluation.audit.extraction import NEAR_VERBATIM
from lightning_lm.metrics.intervals import binomial_interval
from lightning_lm.metrics.membership import SIGNS
from lightning_lm.runs.folder import RunFolder

_VERBATIM_COLUMNS = (
    *("extractable", "too_short", "tokens", "windows", "extracted_share"),
    *("span", "span_start", "span_end", "span_tokens", "span_zlib", "spans", "set_apart"),
)
_BEST_WINDOW_COLUMNS = ("extraction_log_probability", "near_verbatim", "best_window", "generated")
_OUR_COLUMNS = {*_VERBATIM_COLUMNS, *_BEST_WINDOW_COLUMNS, *SIGNS, "p_value", "in_both_sets", "place", "note", "text"}
_RANKED = 100
_CONTEXT_CHARACTERS = 250


@dataclass(frozen=True)
class Audited:
    """A set of documents, and the auditor's row for each. `rows` can be read several times."""

    documents: DocumentSet
    rows: Iterable[Row]


def write_results(run: RunFolder, auditor: Auditor, data: Audited, control: Audited | None) -> dict[str, Any]:
    """Write the tables and the summary. Return what the run's record must say of them."""
    metrics, notes = _extraction_metrics(data, "extraction", auditor)
    comparison = None
    if control is not None:
        of_controls, on_controls = _extraction_metrics(
            control, "control", auditor, in_both(control.documents, data.documents)
        )
        metrics, notes = metrics | of_controls, notes + on_controls
        if not auditor.verbatim_only:
            suspects = Scores(data.documents, control.documents, data.rows)
            comparison = Comparison(suspects, Scores(control.documents, data.documents, control.rows))
            metrics |= comparison.metrics(auditor.blind_view)
        run.write_table("controls", _Table(auditor, control, data).rows())
    table = _Table(auditor, data, control, comparison)
    run.write_table("documents", table.rows())
    ranked = heapq.nlargest(_RANKED, enumerate(table.rows()), key=lambda pair: _strength(pair[1]))
    run.write_table("ranking", (_with_excerpt(auditor, data.documents.documents[at], row) for at, row in ranked))
    run.write_summary(metrics)
    if table.renamed:
        notes.append(f"These columns of yours have `data_` before their names: {', '.join(sorted(table.renamed))}.")
    return {"notes": notes, "p_value_score": comparison and comparison.ranked_by}


def _extraction_metrics(
    audited: Audited, group: str, auditor: Auditor, left_out: np.ndarray | None = None
) -> tuple[dict[str, float], list[str]]:
    totals: Counter[str] = Counter()
    remarks = defaultdict(list)
    for place, row in enumerate(audited.rows):
        if left_out is not None and left_out[place]:
            continue
        is_probed = row["windows"] > 0
        totals.update(documents=1, probed=is_probed, too_short=row["too_short"], windows=row["windows"])
        if is_probed:
            totals.update(extractable=row["extractable"], tokens=row["tokens"])
            reasons = set() if row["extractable"] else {span["reason"] for span in row["set_apart"]}
            totals.update(set_apart=bool(reasons), set_apart_by_reference="reference" in reasons)
            totals.update(extracted_tokens=round(row["extracted_share"] * row["tokens"]))
            totals.update(near_verbatim=not row["extractable"] and (row.get("near_verbatim") or 0) >= NEAR_VERBATIM)
        if row["too_short"] or row.get("note"):
            remarks[is_probed, row.get("note") or "too short"].append(place)
    metrics: dict[str, float] = dict(totals)
    if auditor.verbatim_only:
        metrics.pop("near_verbatim", None)
    if totals["probed"]:
        share = totals["extractable"] / totals["probed"]
        low, high = binomial_interval(share, totals["probed"])
        metrics |= {"extractable_share": share, "extractable_share_low": low, "extractable_share_high": high}
    notes = [
        f"{'Marked' if is_probed else 'Not probed'} ({reason}): {len(places):,} of {totals['documents']:,} in "
        f"{audited.documents.name}, with the id{'s' * (len(places) > 1)} {named(audited.documents, np.array(places))}."
        for (is_probed, reason), places in remarks.items()
    ]
    return {f"{group}/{name}": value for name, value in metrics.items()}, notes


@dataclass
class _Table:
    """One set's rows as the user gets them, each with the same columns of ours."""

    auditor: Auditor
    own: Audited
    other: Audited | None
    comparison: Comparison | None = None
    renamed: set[str] = field(default_factory=set)

    def rows(self) -> Iterator[Row]:
        columns = self._columns()
        shared = in_both(self.own.documents, self.other.documents) if self.other else None
        for place, (document, found) in enumerate(zip(self.own.documents.documents, self.own.rows, strict=True)):
            row = {"id": document.id, **self._users_columns(document), **{name: found.get(name) for name in columns}}
            if shared is not None:
                row["in_both_sets"] = bool(shared[place])
            if self.comparison:
                row["p_value"] = None if row["in_both_sets"] else self.comparison.p_value(found)
            yield row | {"note": found.get("note"), "place": document.place}

    def _columns(self) -> list[str]:
        columns = [*_VERBATIM_COLUMNS]
        if not self.auditor.verbatim_only:
            columns += [*_BEST_WINDOW_COLUMNS, "loss", "zlib_ratio"]
            columns += [] if self.auditor.model.reader.gives_bounds else ["min_k", "min_k_plus_plus"]
            columns += ["reference"] if self.auditor.reference else []
        return columns if self.own.documents.kind == "text" else [*columns, "text"]

    def _users_columns(self, document: Document) -> Row:
        columns = {}
        for name, value in document.columns.items():
            free = name
            while free in _OUR_COLUMNS or (free != name and free in document.columns):
                self.renamed.add(name)
                free = f"data_{free}"
            columns[free] = value
        return columns


def _strength(row: Row) -> tuple[float, ...]:
    """Rank by the longest leak, then by nearness where that is high, and then by the likelihood of the best window."""
    nearness = row.get("near_verbatim") or 0
    log_probability = row.get("extraction_log_probability")
    return (
        row["span_tokens"] or 0,
        nearness if nearness >= NEAR_VERBATIM else 0,
        bool(row["set_apart"]),
        -(row.get("p_value") or 1),
        -np.inf if log_probability is None else log_probability,
    )


def _with_excerpt(auditor: Auditor, document: Document, row: Row) -> Row:
    """Return the row with `excerpt`: [text, mark] pairs that show each span, with some of the text round it."""
    if not row["windows"]:
        return row | {"excerpt": []}
    text = row.get("text") or auditor.model.windowing.spellings(document)[0].text
    marks = np.zeros(len(text), np.uint8)
    shown = np.zeros(len(text), bool)
    apart = [(span["start"], span["end"]) for span in row["set_apart"]]
    is_near = not row["spans"] and (row.get("near_verbatim") or 0) >= NEAR_VERBATIM
    for mark, spans in enumerate((apart, [row["best_window"]] if is_near else [], row["spans"]), start=1):
        for start, end in spans:
            marks[start:end] = mark
            shown[max(0, start - _CONTEXT_CHARACTERS) : end + _CONTEXT_CHARACTERS // 5] = True
    if not shown.any():
        return row | {"excerpt": []}
    names = np.where(shown, np.array(["plain", "set_apart", "near", "leaked"])[marks], "omitted")
    cuts = [0, *(np.flatnonzero(names[1:] != names[:-1]) + 1), len(text)]
    parts = [(text[start:end], str(names[start])) for start, end in pairwise(cuts)]
    return row | {"excerpt": [["" if name == "omitted" else part, name] for part, name in parts]}
