"""From documents to sequences: holding out, joining and cutting. Only offsets are handled, never the tokens."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from lightning_lm.data.choosing import held_out
from lightning_lm.data.corpus import Corpus
from lightning_lm.errors import UserError

Overlong = Literal["split", "cut", "drop"]

# Joined text is held out in passages of at least this many blocks, so that both sides still read as prose.
BLOCKS_PER_PASSAGE = 8


@dataclass(frozen=True)
class Spans:
    """Stretches of a corpus's tokens, each read with the corpus's start token in front."""

    corpus: Corpus
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def documents(cls, corpus: Corpus) -> Self:
        return cls(corpus, corpus.store.offsets[:-1], corpus.store.lengths)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> np.ndarray:
        tokens = self.corpus.store.tokens[self.starts[index] : self.starts[index] + self.lengths[index]]
        return np.concatenate([self.corpus.start, tokens]).astype(tokens.dtype) if self.corpus.start else tokens

    def select(self, which: np.ndarray) -> Self:
        return replace(self, starts=self.starts[which], lengths=self.lengths[which])

    def joined(self) -> Self:
        """Neighbouring spans merged into one."""
        opens = np.flatnonzero(np.r_[True, self.starts[1:] != (self.starts + self.lengths)[:-1]])
        return replace(self, starts=self.starts[opens], lengths=np.add.reduceat(self.lengths, opens))

    def split(self, size: int) -> Self:
        """Each span in pieces of `size` tokens; its last piece may be shorter."""
        pieces = -(-self.lengths // size)
        inside = (np.arange(pieces.sum()) - np.repeat(pieces.cumsum() - pieces, pieces)) * size
        lengths = np.minimum(np.repeat(self.lengths, pieces) - inside, size)
        return replace(self, starts=np.repeat(self.starts, pieces) + inside, lengths=lengths)


@dataclass(frozen=True)
class Cutter:
    """How documents become sequences of at most `length` tokens. Each method adds what it drops to `notes`."""

    length: int
    join: bool
    overlong: Overlong
    notes: list[str]

    def splits(self, corpora: dict[str, Corpus], val_share: float, seed: int) -> dict[str, Spans]:
        """Each split's documents. Without a "val", that share of "train" becomes it."""
        documents = {split: Spans.documents(corpus) for split, corpus in corpora.items()}
        if "val" not in documents and val_share:
            documents["train"], documents["val"] = self.hold_out(corpora["train"], val_share, seed)
        return documents

    def hold_out(self, corpus: Corpus, share: float, seed: int) -> tuple[Spans, Spans]:
        """The documents of `corpus` as (kept, held out)."""
        units = self._passages(corpus, share) if self.join else Spans.documents(corpus)
        unit, way_out = "passage" if self.join else "document", " Or read a text file with documents='lines'."
        validates = held_out(len(units), share, seed, unit, way_out)
        return units.select(~validates), units.select(validates)

    def cut(self, documents: Spans, split: str) -> Spans:
        sequences = self._cut(documents, split)
        if not len(sequences):
            way_out = "set join=False" if self.join else "set join=True or overlong='split'"
            raise UserError(
                f"No sequence of up to {self.length} tokens is left of {split}. {self.notes[-1]} "
                f"Give more text, change block_size, or {way_out}."
            )
        return sequences

    def _cut(self, documents: Spans, split: str) -> Spans:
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
        passages = Spans(corpus, bounds[:-1], np.diff(bounds))
        if len(passages) * share >= 1 or passages.lengths.max() < 2 * size:
            return passages
        self.notes.append("train has too few documents to hold out whole ones, so passages of them are held out.")
        return passages.split(size)

    def _note(self, count: int | np.integer, what: str) -> None:
        if count:
            self.notes.append(f"{count:,} {what}.")
