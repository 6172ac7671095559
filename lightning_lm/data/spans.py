"""From documents to sequences: holding out, joining and cutting. Only offsets are handled, never the tokens."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

from lightning_lm.data.choosing import held_out
from lightning_lm.data.corpus import Corpus
from lightning_lm.data.overlap import Passages, equal_rows, overlapping
from lightning_lm.errors import UserError

Overlong = Literal["split", "cut", "drop"]

# Joined text is held out in passages of at least this many blocks, so that both sides still read as prose.
BLOCKS_PER_PASSAGE = 8


@dataclass(frozen=True)
class Spans(Passages):
    """Stretches of a corpus's tokens, each read with the corpus's start token in front."""

    corpus: Corpus

    @classmethod
    def documents(cls, corpus: Corpus) -> Self:
        return cls(corpus.store.tokens, corpus.store.offsets[:-1], corpus.store.lengths, corpus)

    def __getitem__(self, index: int) -> np.ndarray:
        tokens = self.tokens[self.starts[index] : self.starts[index] + self.lengths[index]]
        return np.concatenate([self.corpus.start, tokens]).astype(tokens.dtype) if self.corpus.start else tokens

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned loader worker maps the corpus again, and is not sent its tokens.
        return _spans_of, (self.corpus, self.starts, self.lengths)

    def joined(self) -> Self:
        """Neighbouring spans merged into one."""
        opens = np.flatnonzero(np.r_[True, self.starts[1:] != (self.starts + self.lengths)[:-1]])
        return replace(self, starts=self.starts[opens], lengths=np.add.reduceat(self.lengths, opens))


def _spans_of(corpus: Corpus, starts: np.ndarray, lengths: np.ndarray) -> Spans:
    return Spans(corpus.store.tokens, starts, lengths, corpus)


@dataclass(frozen=True)
class Cutter:
    """How documents become sequences of at most `length` tokens. Each method adds what it drops to `notes`."""

    length: int
    join: bool
    overlong: Overlong
    notes: list[str]
    counts: Counter[str] = field(default_factory=Counter)  # The same as numbers, for a stream to add up.

    def splits(self, corpora: dict[str, Corpus], val_share: float, seed: int) -> dict[str, Spans]:
        """Each split's documents. That share of "train" is held out, and is "val" unless there is one."""
        documents = {split: Spans.documents(corpus) for split, corpus in corpora.items()}
        if val_share:
            documents["train"], share = self.hold_out(corpora["train"], val_share, seed)
            documents.setdefault("val", share)
        return documents

    def overlaps(self, held_out: Spans, trained: Spans, as_wholes: bool = False) -> np.ndarray:
        """Return, for each held-out sequence, whether it overlaps the documents `trained`."""
        if held_out.corpus is not trained.corpus:  # Another source is compared with all of train.
            trained = Spans.documents(trained.corpus)
        rows = replace(self, notes=[]).cut_to_any(trained, "train")
        return equal_rows(held_out, rows) if as_wholes else overlapping(held_out, rows, trained, excerpts=self.join)

    def hold_out(self, corpus: Corpus, share: float, seed: int) -> tuple[Spans, Spans]:
        """The documents of `corpus` as (kept, held out)."""
        units = self._passages(corpus, share) if self.join else Spans.documents(corpus)
        unit, way_out = "passage" if self.join else "document", " Or read a text file with documents='lines'."
        validates = held_out(len(units), share, seed, unit, way_out)
        return units.select(~validates), units.select(validates)

    def cut(self, documents: Spans, split: str) -> Spans:
        sequences = self.cut_to_any(documents, split)
        if not len(sequences):
            way_out = "set join=False" if self.join else "set join=True or overlong='split'"
            raise UserError(
                f"No sequence of up to {self.length} tokens is left of {split}. {self.notes[-1]} "
                f"Give more text, change block_size, or {way_out}."
            )
        return sequences

    def cut_to_any(self, documents: Spans, split: str) -> Spans:
        """Return the sequences, of which there may be none."""
        room = self.length - len(documents.corpus.start)
        if self.join:
            blocks = documents.joined().split(room)
            whole = blocks.lengths == room
            self._note(blocks.lengths[~whole].sum(), f"tokens of {split} that do not fill a block were dropped")
            return blocks.select(whole)

        long = documents.lengths > room
        fate = {"split": "split", "cut": "cut short", "drop": "dropped"}[self.overlong]
        self._note(long.sum(), f"documents of {split} are longer than {self.length} tokens and were {fate}")
        if self.overlong == "split":
            sequences = documents.split(room)
        elif self.overlong == "cut":
            sequences = replace(documents, lengths=np.minimum(documents.lengths, room))
        else:
            sequences = documents.select(~long)
        predicts = sequences.lengths + len(documents.corpus.start) >= 2
        self._note((~predicts).sum(), f"sequences of {split} have under two tokens and were dropped")
        return sequences.select(predicts)

    def _passages(self, corpus: Corpus, share: float) -> Spans:
        """Runs of whole documents, or plain stretches of tokens if the documents are too few to take `share` of."""
        offsets = corpus.store.offsets
        size = self.length * int(np.clip(offsets[-1] * share // self.length, 2, BLOCKS_PER_PASSAGE))
        bounds = np.unique(np.r_[offsets[np.searchsorted(offsets, np.arange(0, offsets[-1], size))], offsets[-1]])
        passages = _spans_of(corpus, bounds[:-1], np.diff(bounds))
        if len(passages) * share >= 1 or passages.lengths.max() < 2 * size:
            return passages
        self.notes.append("train has too few documents to hold out whole ones, so passages of them are held out.")
        return passages.split(size)

    def _note(self, count: int | np.integer, what: str) -> None:
        if count:
            self.notes.append(f"{count:,} {what}.")
            self.counts[what] += int(count)
