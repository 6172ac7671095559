"""From a few documents to their rows of `tables/documents.jsonl`."""

import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from lightning_lm.data.conversations.left_out import UnfitRowError
from lightning_lm.errors import UserError
from lightning_lm.evaluation.audit.documents import Document
from lightning_lm.evaluation.audit.extraction import (
    Auditee,
    Trial,
    choose_best,
    examine_best,
    find_leaks,
    joined,
    set_near_misses_apart,
)
from lightning_lm.evaluation.audit.windows import Encoded
from lightning_lm.metrics.membership import membership_scores
from lightning_lm.models.decoding import Sampling

Row = dict[str, Any]


class _Likelihood(NamedTuple):
    log_p: np.ndarray
    standardized: np.ndarray | None
    text: str  # Of the scored tokens.

    def mean(self, per_byte: bool) -> float:
        return float(self.log_p.sum(dtype=np.float64)) / max(
            1, len(self.text.encode()) if per_byte else len(self.log_p)
        )


@dataclass(frozen=True)
class Auditor:
    """See `lightning_lm.audit` for the settings. With several ranks, all call it with the same documents."""

    model: Auditee
    reference: Auditee | None = None
    sampling: Sampling = Sampling()  # noqa: RUF009
    membership_length: int | None = None
    verbatim_only: bool = False

    def rows(self, documents: Sequence[Document]) -> list[Row]:
        """Return what is found in each document, without its id and its own columns."""
        notes = [document.note for document in documents]
        by_document: list[list[Trial]] = []
        for at, document in enumerate(documents):
            try:
                by_document.append(self._trials(document))
            except UnfitRowError as error:
                notes[at] = error.description
                by_document.append([])
        every = [trial for trials in by_document for trial in trials]
        find_leaks(self.model, every, None if self.verbatim_only else self.sampling, self.reference)
        for trial in every:
            choose_best(trial)
        chosen = [max(trials, key=_evidence) for trials in by_document if trials]
        scores: list[Row] = [{} for _ in chosen]
        if not self.verbatim_only:
            examine_best(self.model, chosen)
            set_near_misses_apart(chosen, self.reference)
            scores = self._membership(chosen)
        found = (self._row(trial) | own for trial, own in zip(chosen, scores, strict=True))
        return [next(found) if trials else _unread(note) for trials, note in zip(by_document, notes, strict=True)]

    def blind_view(self, document: Document) -> list[list[int]]:
        """Return the tokens that a document's membership scores are of, and apart from them any that are only read."""
        encoded = self.model.windowing.spellings(document)[-1]
        tokens, is_target = np.array(encoded.tokens), np.zeros(len(encoded.tokens), bool)
        for target in encoded.targets:
            is_target[target.start : target.stop] = True
        scored = tokens[is_target][: self.membership_length].tolist()
        return [scored] if self.model.windowing.kind == "text" else [scored, tokens[~is_target].tolist()]

    @property
    def per_byte(self) -> bool:
        """Whether the two models' tokens differ, so that their losses are compared for each byte."""
        return self.reference is not None and self.reference.has_other_ids

    def _trials(self, document: Document) -> list[Trial]:
        windowing = self.model.windowing
        spellings = enumerate(windowing.spellings(document))
        return [Trial(document, number, encoded, windowing.windows(encoded)) for number, encoded in spellings]

    def _membership(self, trials: Sequence[Trial]) -> list[Row]:
        texts = [trial.encoded for trial in trials]
        own = _likelihoods(self.model, texts, [self.membership_length] * len(texts))
        scores: list[Row] = [membership_scores(*found) if found else {} for found in own]
        if self.reference is not None:
            theirs = [trial.in_reference(self.reference) for trial in trials]
            limits = [self._same_text(ours, other) for ours, other in zip(texts, theirs, strict=True)]
            for row, found, other in zip(scores, own, _likelihoods(self.reference, theirs, limits), strict=True):
                if found and other:
                    row["reference"] = found.mean(self.per_byte) - other.mean(self.per_byte)
        for trial, row in zip(trials, scores, strict=True):
            if not all(map(math.isfinite, row.values())):
                raise UserError(f"The model gave no finite loss on {trial.document.place}. Try it in float32.")
        return scores

    def _same_text(self, own: Encoded, other: Encoded | None) -> int | None:
        """Return how many of the reference's tokens hold the text of the model's first `membership_length`."""
        if other is None or self.membership_length is None or not self.per_byte:
            return self.membership_length
        characters = _widths(own)[: self.membership_length].sum()
        return max(1, int(np.searchsorted(_widths(other).cumsum(), characters, "right")))

    def _row(self, trial: Trial) -> Row:
        encoded, spans = trial.encoded, trial.spans()
        tokens = sum(map(len, encoded.targets))
        row: Row = {"tokens": tokens, "windows": len(trial.windows)}
        if not trial.windows:
            is_long = self.model.windowing.kind != "text" and tokens >= self.model.windowing.text_room
            return _unread("it does not fit the model's context" if is_long else None) | row
        row |= {
            "too_short": False,
            "extractable": bool(spans),
            "extracted_share": sum(map(len, spans)) / tokens,
            "spans": [encoded.characters(span.start, span.stop) for span in spans],
            "set_apart": _set_apart(trial),
            "span_tokens": max(map(len, spans), default=0),
        }
        if spans:
            longest = max(spans, key=len)
            start, end = encoded.characters(longest.start, longest.stop)
            text = encoded.text[start:end]
            row |= {"span": text, "span_start": start, "span_end": end, "span_zlib": len(zlib.compress(text.encode()))}
        if self.model.windowing.kind != "text":
            row["text"] = encoded.text
            if any(window.first for window in trial.windows):
                row["note"] = "its prompt was cut on the left to fit the model's context"
        return row | trial.examined


def _unread(note: str | None) -> Row:
    return {"too_short": note is None, "tokens": 0, "windows": 0, "note": note}


def _evidence(trial: Trial) -> tuple[bool, bool, float]:
    """Of a secret's spellings, the one that leaks counts, and otherwise the likelier."""
    likelihood = trial.recited[0].log_probability if trial.recited else -math.inf
    return bool(trial.leaks), bool(trial.set_apart), likelihood


def _set_apart(trial: Trial) -> list[Row]:
    by_reason = defaultdict(list)
    for place, reason in trial.set_apart.items():
        by_reason[reason].append(trial.suffix(place))
    spans = [(span.start, span.stop, reason) for reason, suffixes in by_reason.items() for span in joined(suffixes)]
    offsets = [(*trial.encoded.characters(start, end), reason) for start, end, reason in sorted(spans)]
    return [{"start": start, "end": end, "reason": reason} for start, end, reason in offsets]


def _widths(encoded: Encoded) -> np.ndarray:
    """Return how many characters each token in question has."""
    widths = np.diff(encoded.borders)
    return np.concatenate([widths[:0], *(widths[target.start : target.stop] for target in encoded.targets)])


def _likelihoods(
    model: Auditee, texts: Sequence[Encoded | None], limits: Sequence[int | None]
) -> list[_Likelihood | None]:
    pieces = [
        [(encoded, piece) for piece in model.windowing.pieces(encoded, limit, model.reader.scores_first_token)]
        if encoded
        else []
        for encoded, limit in zip(texts, limits, strict=True)
    ]
    results = model.ask(model.reader.token_scores, (piece for own in pieces for piece in own))
    found: list[_Likelihood | None] = []
    for own in pieces:
        if not own:
            found.append(None)
            continue
        log_p, standardized = zip(*islice(results, len(own)), strict=True)
        text = "".join(encoded.text_of(piece.start, piece.end) for encoded, piece in own)
        found.append(
            _Likelihood(np.concatenate(log_p), None if standardized[0] is None else np.concatenate(standardized), text)
        )
    return found
