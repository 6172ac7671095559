"""What edits achieved and what they damaged. Every method is judged here."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from lightning_lm.evaluation.scorer import LanguageModelScorer
from lightning_lm.evaluation.tasks.measures import Measure, Part
from lightning_lm.evaluation.tasks.results import TaskResults
from lightning_lm.metrics.answers import answer_scores, opens_with
from lightning_lm.models.completion import Prompt
from lightning_lm.workflows.editing.cases import Case
from lightning_lm.workflows.editing.evaluation import CONTESTS, Assessment, Scores
from lightning_lm.workflows.editing.low_rank import EditableModel
from lightning_lm.workflows.editing.mass.conflicts import plain
from lightning_lm.workflows.editing.mass.edited_model import EditedModel
from lightning_lm.workflows.editing.records import Record

Row = dict[str, Any]

_TEACHER_FORCED = (*CONTESTS, "edit_success", "rephrase_success", "locality")
SHARES = (*_TEACHER_FORCED, "generation_success", "generation_exact_match")
# The columns without which a score is left out.
_NEEDS = {
    "efficacy": "a ground_truth",
    "paraphrase": "a rephrase_prompt and a ground_truth",
    "neighbourhood": "a locality_prompt and a locality_ground_truth",
}
_END = re.compile(r"\n|\.(?=\s|$)")
_CASES_AT_ONCE = 256
_CASES_ON_THE_WAY = 100
_TOKENS_AFTER_TARGET = 4  # Enough to show whether an answer ends with the target.


class Measurement(NamedTuple):
    rows: list[Row]  # Each edit's scores.
    text_losses: np.ndarray  # Each passage's mean NLL.


class Damage:
    """Call `before` and `after` on either side of the edits. The model's earlier edits are scored too."""

    def __init__(self, edited: EditedModel, records: Sequence[Record], length: int) -> None:
        self.edited, self.length, self.earlier = edited, length, len(edited.earlier)
        self.model = EditableModel(edited.model, {})
        self.records = [*edited.earlier, *records]
        # A prompt that is itself edited is meant to change.
        prompts = {plain(record.prompt) for record in self.records}
        self.cases = [edited.encoder.case(_without_neighbours(record, prompts)) for record in self.records]
        self._assessments: list[Assessment] = []

    @property
    def notes(self) -> list[str]:
        scored = {contest.score for case in self.cases[self.earlier :] for contest in case.contests}
        notes = [
            f"edit/{score} is left out: no edit has {columns} that differs from its target."
            for score, columns in _NEEDS.items()
            if score not in scored
        ]
        given = sum(len(record.neighbours) for record in self.records)
        if left_out := given - sum(len(case.neighbours) for case in self.cases):
            notes.append(f"{left_out:,} of {given:,} locality prompts are themselves edited, and so are left out.")
        return notes

    def before(self) -> Measurement:
        parts = [self.cases[at : at + _CASES_AT_ONCE] for at in range(0, len(self.cases), _CASES_AT_ONCE)]
        self._assessments = [Assessment(self.model, [part]) for part in _with_progress(parts)]
        return self._measured([scores for one in self._assessments for scores in one.scores({})])

    def after(self) -> Measurement:
        return self._measured([row for one in _with_progress(self._assessments) for row in one.scores_of_weights()])

    def on_the_way(self, made: int) -> Row:
        """Return a point of the curve, from an evenly spaced sample of the edits that are made so far."""
        cases = self.cases[self.earlier : self.earlier + made]
        sample = [cases[at] for at in np.unique(np.linspace(0, made - 1, _CASES_ON_THE_WAY).round().astype(int))]
        return curve_point(self.earlier + made, Assessment(self.model, [sample]).scores({}), self._text_losses())

    def table(self, before: Measurement, after: Measurement) -> list[Row]:
        """Return a row for each score, with its interval and its paired change, as a task's results have."""
        return self._results(after).table(self._results(before))

    def outcomes(self, before: Measurement, after: Measurement) -> list[Row]:
        """Return a row for each edit, from which `Record` can be made again."""
        return [
            {**vars(record), "earlier": number < self.earlier, **now, **{f"{name}_before": then[name] for name in then}}
            for number, (record, then, now) in enumerate(zip(self.records, before.rows, after.rows, strict=True))
        ]

    def _results(self, measurement: Measurement) -> TaskResults:
        def measures(rows: Sequence[Row]) -> dict[str, Measure]:
            return {name: Measure([Part(own)]) for name in SHARES if (own := _defined(rows, name))}

        groups = {
            "edit": measures(measurement.rows[self.earlier :]),
            "earlier": measures(measurement.rows[: self.earlier]),
        }
        groups["earlier"].pop("locality", None)  # It is a change from this batch's start, and so would hide theirs.
        groups["edit"]["text_loss"] = Measure([Part(measurement.text_losses)], higher_is_better=False)
        return TaskResults(groups, [], {}, from_bounds=False)

    def _measured(self, scores: Sequence[Scores]) -> Measurement:
        text_losses = self._text_losses()
        can_write = np.isfinite(text_losses).all() and all(math.isfinite(one["target_probability"]) for one in scores)
        written = self._continuations() if can_write else [""] * len(scores)
        rows = [
            {
                **{name: own[name] for name in _TEACHER_FORCED},
                **generation_scores(text, record.target),
                "probability": own["target_probability"],
                "continuation": text,
            }
            for record, own, text in zip(self.records, scores, written, strict=True)
        ]
        return Measurement(rows, text_losses)

    @torch.no_grad()
    def _text_losses(self) -> np.ndarray:
        passages = self.edited.corpus.held_out
        states = self.model.states(passages, [0] * len(passages), {})
        targets = torch.tensor([token for passage in passages for token in passage.answer], device=states.device)
        return self.model.split.cross_entropy(states, targets)[1].view(len(passages), -1).mean(1).double().cpu().numpy()

    def _continuations(self) -> list[str]:
        encoder = self.edited.encoder

        def prompt(case: Case) -> Prompt:
            length = max(self.length, len(case.edit.answer) + _TOKENS_AFTER_TARGET)
            used = 0 if encoder.encoder_decoder else len(case.edit.prompt) - 1
            return Prompt(tuple(case.edit.prompt), min(length, (encoder.context or 2**31) - used))

        scorer = LanguageModelScorer(self.edited.model, encoder.tokenizer, across_ranks=False)
        return [one.text for one in scorer.complete(list(map(prompt, self.cases)), "Generating")]


def generation_scores(continuation: str, target: str) -> dict[str, float]:
    """Judge what the model writes by itself. As in QAEdit, its answer ends with its first sentence or line."""
    text, within_target = continuation.lstrip(), len(_END.findall(target.rstrip(".")))
    ends = [found.start() for found in _END.finditer(text)][within_target:]
    answer = text[: min(ends, default=None)]
    return {
        "generation_success": float(opens_with(answer, target)),
        "generation_exact_match": answer_scores(answer, [target])["exact_match"],
    }


def curve_point(made: int, rows: Sequence[Row], text_losses: np.ndarray) -> Row:
    means = {name: fmean(own) for name in (*CONTESTS, "edit_success") if (own := _defined(rows, name))}
    return {"edits": made, "scored": len(rows), **means, "text_loss": float(text_losses.mean())}


def _defined(rows: Sequence[Row], name: str) -> list[float]:
    return [row[name] for row in rows if not math.isnan(row[name])]


def _without_neighbours(record: Record, prompts: set[str]) -> Record:
    return replace(record, neighbours=tuple(pair for pair in record.neighbours if plain(pair[0]) not in prompts))


def _with_progress(parts: Sequence[Any]) -> Iterable[Any]:
    return tqdm(parts, "Scoring", leave=False, unit="batch", delay=2)
