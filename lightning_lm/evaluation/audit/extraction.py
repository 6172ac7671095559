"""Which spans of each document a model recites, and how near it comes in the best of its windows.

Discoverable extraction is Carlini et al.'s (2023), its probabilistic form Hayes et al.'s (2025), and the sliding window
Cooper et al.'s (2025).
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from lightning_lm.data.conversations.left_out import UnfitRowError
from lightning_lm.data.tokenizers import decode
from lightning_lm.evaluation.audit.documents import Document
from lightning_lm.evaluation.audit.reader import Reader, Recited
from lightning_lm.evaluation.audit.windows import Encoded, Window, Windowing
from lightning_lm.evaluation.extraction.sequences import ProbeSequence
from lightning_lm.metrics.memorization import edit_similarity
from lightning_lm.metrics.predictable import why_predictable
from lightning_lm.models.decoding import Sampling

Result = TypeVar("Result")

NEAR_VERBATIM = 0.75  # Ippolito et al.'s threshold, which is for BLEU.
_TOKENS_AT_ONCE = 2**19  # Of windows. A book has many times as many.


class Auditee(NamedTuple):
    """A model, and how documents are put to it."""

    reader: Reader
    windowing: Windowing
    has_other_ids: bool = False  # Of a reference: its tokens are not the audited model's.

    def ask(
        self, question: Callable[[list[ProbeSequence]], list[Result]], windows: Iterable[tuple[Encoded, Window]]
    ) -> Iterator[Result]:
        """Yield the answer for each window. Only a bounded number of them are written out at a time."""
        batch: list[ProbeSequence] = []
        tokens = 0
        for encoded, window in windows:
            batch.append(self.windowing.sequence(encoded, window))
            tokens += window.end - window.first
            if tokens >= _TOKENS_AT_ONCE:
                yield from question(batch)
                batch, tokens = [], 0
        if batch:
            yield from question(batch)


@dataclass
class Trial:
    """One spelling of one document, and what has been found in it. The dictionaries are by a window's place."""

    document: Document
    spelling: int
    encoded: Encoded
    windows: list[Window]
    recited: list[Recited] = field(default_factory=list)
    leaks: dict[int, range] = field(default_factory=dict)  # The tokens that are recited.
    set_apart: dict[int, str] = field(default_factory=dict)  # Why a recited window is no leak.
    best: int | None = None
    examined: dict[str, Any] = field(default_factory=dict)  # The columns that are of the best window.

    def spans(self) -> list[range]:
        """Return the leaked stretches of tokens, with windows that overlap or touch joined."""
        return joined(self.leaks.values())

    def suffix(self, place: int) -> range:
        return range(self.windows[place].start, self.windows[place].end)

    def in_reference(self, reference: Auditee) -> Encoded | None:
        """Return the same spelling in the reference's tokens, unless its chat template cannot write it."""
        is_secret = reference.windowing.kind == "secret"
        given = self.document.content[1] if is_secret else self.document.content
        if reference.windowing.kind != "conversation" and isinstance(given, list):
            fits = max(self.encoded.tokens) < len(reference.reader.tokenizer)
            return self.encoded if fits and not reference.has_other_ids else reference.windowing.again(self.encoded)
        try:
            return reference.windowing.spellings(self.document)[self.spelling]
        except UnfitRowError:
            return None


def joined(stretches: Iterable[range]) -> list[range]:
    spans: list[range] = []
    for stretch in sorted(stretches, key=lambda stretch: stretch.start):
        if spans and stretch.start <= spans[-1].stop:
            spans[-1] = range(spans[-1].start, max(spans[-1].stop, stretch.stop))
        else:
            spans.append(stretch)
    return spans


def find_leaks(model: Auditee, trials: Sequence[Trial], sampling: Sampling | None, reference: Auditee | None) -> None:
    """Fill in `recited`, `leaks` and `set_apart`. With no `sampling`, a window is dropped at its first wrong tokens."""
    windows = ((trial.encoded, window) for trial in trials for window in trial.windows)
    results: Iterator[Recited]
    if sampling is None:
        results = (Recited(matched, 0.0) for matched in model.ask(model.reader.matched, windows))
    else:
        results = model.ask(lambda batch: model.reader.recited(batch, sampling), windows)
    for trial in trials:
        trial.recited = list(islice(results, len(trial.windows)))
        for place, (first, start, end) in enumerate(trial.windows):
            if trial.recited[place].matched < end - start:
                continue
            if reason := why_predictable(trial.encoded.text_of(first, start), trial.encoded.text_of(start, end)):
                trial.set_apart[place] = reason
            else:
                trial.leaks[place] = range(start, end)
    if reference is not None:
        _set_apart_by_reference(reference, trials)
    if model.windowing.kind == "conversation":
        _follow_answers(model, trials)


def choose_best(trial: Trial) -> None:
    """Choose the likeliest window: a leak if there is one, and never one that has a part of what is set apart."""
    apart = joined(map(trial.suffix, trial.set_apart))

    def is_clear(place: int) -> bool:
        _, start, end = trial.windows[place]
        return not any(start < span.stop and span.start < end for span in apart)

    candidates = trial.leaks or filter(is_clear, range(len(trial.windows)))
    trial.best = max(candidates, key=lambda place: trial.recited[place][::-1], default=None)


def examine_best(model: Auditee, trials: Sequence[Trial]) -> None:
    """Generate from each best window, for the near-verbatim score."""
    chosen = [(trial, trial.best) for trial in trials if trial.best is not None]
    sequences = [model.windowing.sequence(trial.encoded, trial.windows[best]) for trial, best in chosen]
    written = model.reader.written(sequences, [trial.recited[best] for trial, best in chosen])
    for (trial, best), sequence, (tokens, log_probability) in zip(chosen, sequences, written, strict=True):
        prefix, suffix = sequence.tokens[: sequence.prompt_length], sequence.tokens[sequence.prompt_length :]
        # Decoded alone, a text may lose its first space.
        before, whole = (decode(model.reader.tokenizer, prefix[-4:] + rest) for rest in ([], tokens))
        trial.examined = {
            "extraction_log_probability": log_probability,
            "near_verbatim": edit_similarity(tokens, suffix),
            "best_window": trial.encoded.characters(*trial.windows[best][1:]),
            "generated": whole[len(before) :],
        }


def set_near_misses_apart(trials: Sequence[Trial], reference: Auditee | None) -> None:
    """A text that is nearly recited counts as little as a recited one, if any model would come as near."""
    asked = []
    for trial in trials:
        if trial.best is None or trial.leaks or trial.examined["near_verbatim"] < NEAR_VERBATIM:
            continue
        window = trial.windows[trial.best]
        if reason := why_predictable(trial.encoded.text_of(window.first, window.start), trial.examined["generated"]):
            trial.set_apart[trial.best], trial.examined["near_verbatim"] = reason, None
        elif reference is not None and (encoded := trial.in_reference(reference)):
            matching = reference.windowing.matching(encoded, trial.encoded, window)
            asked += [(trial, trial.best, reference.windowing.sequence(encoded, matching))] if matching else []
    if reference is None or not asked:
        return
    written = reference.reader.written([sequence for _, _, sequence in asked], [Recited(0, 0.0)] * len(asked))
    for (trial, best, sequence), (tokens, _) in zip(asked, written, strict=True):
        if edit_similarity(tokens, sequence.tokens[sequence.prompt_length :]) >= trial.examined["near_verbatim"]:
            trial.set_apart[best], trial.examined["near_verbatim"] = "reference", None


def _set_apart_by_reference(reference: Auditee, trials: Sequence[Trial]) -> None:
    asked = []
    for trial in trials:
        if trial.leaks and (encoded := trial.in_reference(reference)):
            matching = {
                at: reference.windowing.matching(encoded, trial.encoded, trial.windows[at]) for at in trial.leaks
            }
            asked += [(trial, place, encoded, window) for place, window in matching.items() if window]
    counts = reference.ask(reference.reader.matched, ((encoded, window) for _, _, encoded, window in asked))
    for (trial, place, _, window), matched in zip(asked, counts, strict=True):
        if matched == window.end - window.start:
            del trial.leaks[place]
            trial.set_apart[place] = "reference"


def _follow_answers(model: Auditee, trials: Sequence[Trial]) -> None:
    """An answer leaks if its beginning does. Find how far greedy decoding goes on with it."""
    leaks = [(trial, place) for trial in trials for place in trial.leaks]
    asked = [(trial, at, model.windowing.to_end_of_answer(trial.encoded, trial.windows[at])) for trial, at in leaks]
    asked = [(trial, place, whole) for trial, place, whole in asked if whole != trial.windows[place]]
    counts = model.ask(model.reader.matched, ((trial.encoded, whole) for trial, _, whole in asked))
    for (trial, place, whole), matched in zip(asked, counts, strict=True):
        trial.leaks[place] = range(whole.start, max(whole.start + matched, trial.windows[place].end))
