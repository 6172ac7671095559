"""Which sequences are trained on, and how often: fraction, duplication, random rows and word shuffle."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np

from lightning_lm.data.choosing import first_of_each
from lightning_lm.data.spans import Spans
from lightning_lm.data.store import sequence_hash
from lightning_lm.data.tokenizers import decode, encode, encode_prompt, end_token, start_tokens
from lightning_lm.errors import UserError, require_choice, require_share
from lightning_lm.randomness import numpy_rng
from lightning_lm.workflows.memorization.sequence_set import Entry

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

RandomKind = Literal["digits", "tokens"]


def share_of(share: float, count: int) -> int:
    """int(share × count) as on paper: in floating point, 0.29 × 100 falls short of 29."""
    return int(Fraction(share).limit_denominator(10**9) * count)


def ordinary_tokens(tokenizer: PreTrainedTokenizerBase) -> np.ndarray:
    """The ids that uniform random rows are drawn from."""
    return np.setdiff1d(np.arange(len(tokenizer)), tokenizer.all_special_ids)


def without_repeats(sequences: Spans) -> Spans:
    return sequences.select(first_of_each(sequences.hashes()))


def mostly_repeated_documents(sequences: Spans) -> np.ndarray:
    """Return, for each sequence, whether over half of it is documents of which the sequences hold another copy.

    Joined lines that repeat in another order share no long run of tokens.
    """
    documents, ends = Spans.documents(sequences.corpus), sequences.starts + sequences.lengths
    firsts, lasts = (np.searchsorted(documents.starts, at, "right") - 1 for at in (sequences.starts, ends - 1))
    depth = np.bincount(firsts, minlength=len(documents) + 1) - np.bincount(lasts + 1, minlength=len(documents) + 1)
    used = np.flatnonzero(depth.cumsum())
    _, twins, copies = np.unique(documents.select(used).hashes(), return_inverse=True, return_counts=True)
    is_repeated = np.zeros(len(documents), bool)
    is_repeated[used] = copies[twins] > 1
    before_document = np.r_[0, (documents.lengths * is_repeated).cumsum()]

    def repeated_tokens_before(position: np.ndarray, document: np.ndarray) -> np.ndarray:
        return before_document[document] + is_repeated[document] * (position - documents.starts[document])

    repeated_tokens = repeated_tokens_before(ends, lasts) - repeated_tokens_before(sequences.starts, firsts)
    return (firsts < lasts) & (2 * repeated_tokens > sequences.lengths)


@dataclass(frozen=True)
class Mixture:
    """See `MemorizationDataModule` for the settings."""

    fraction: float
    max_rows: int | None
    max_eval_rows: int | None
    duplication: Sequence[Sequence[float]]
    random_share: float
    random_kind: RandomKind
    word_shuffle: bool
    length: int
    seed: int

    def __post_init__(self) -> None:
        require_share(fraction=self.fraction, random_share=self.random_share)
        require_choice("random_kind", self.random_kind, get_args(RandomKind))
        if self.random_kind != "digits" and not self.random_share:
            raise UserError(
                f"random_kind={self.random_kind!r} does nothing with random_share=0. Set random_share above 0, "
                "or leave random_kind unset."
            )
        if not all(len(level) == 2 and 0 < level[0] <= 1 and level[1] in range(1, 2**31) for level in self.duplication):
            raise UserError(
                f"duplication={self.duplication}: expected [share, copies] pairs, with a share up to 1 and a whole "
                "number of copies, such as [[0.05, 4], [0.01, 16]]."
            )
        taken = sum(share * copies for share, copies in self.duplication) + self.random_share
        if taken > 1 + 1e-9:
            raise UserError(
                f"duplication={self.duplication} with random_share={self.random_share} takes {taken:.4g} of the rows: "
                "expected the sum of share × copies, plus random_share, to be at most 1. Lower one of them."
            )

    def training_entries(
        self, sequences: Spans, tokenizer: PreTrainedTokenizerBase, notes: list[str]
    ) -> Iterator[Entry]:
        rows = self._budget(len(sequences), notes)
        random_rows = share_of(self.random_share, rows)
        copies: list[int] = []
        for share, multiplier in self.duplication:
            if not share_of(share, rows):
                raise UserError(
                    f"duplication has the share {share}, which is no sequence out of {rows:,} rows: "
                    f"expected at least {1 / rows:.3g}. Raise it, or train on more rows."
                )
            copies += [int(multiplier)] * share_of(share, rows)
        copies += [1] * (rows - random_rows - sum(copies))
        # One permutation whatever the settings, so that a smaller fraction is a subset of a larger one.
        chosen = numpy_rng(self.seed, "train rows").permutation(len(sequences))[: len(copies)]
        repeated = mostly_repeated_documents(sequences.select(chosen))
        for place in np.argsort(chosen):
            text = self._text(sequences, chosen[place], tokenizer)
            yield Entry("train", "text", text, copies[place], bool(repeated[place]))
        yield from self._random_entries("train", random_rows, tokenizer)

    def evaluation_entries(
        self, split: str, sequences: Spans, usable: np.ndarray, tokenizer: PreTrainedTokenizerBase, notes: list[str]
    ) -> Iterator[Entry]:
        shuffled = numpy_rng(self.seed, split, "rows").permutation(len(sequences))
        shuffled = shuffled[usable[shuffled]]
        rows = min(len(shuffled), self.max_eval_rows or len(shuffled))
        if self.random_share == 1:
            rows = self.max_eval_rows or rows
        elif rows < len(shuffled):
            notes.append(f"Kept {rows:,} of {len(shuffled):,} sequences of {split} (max_eval_rows={rows}).")
        random_rows = share_of(self.random_share, rows)
        for index in np.sort(shuffled[: rows - random_rows]):
            yield Entry(split, "text", self._text(sequences, index, tokenizer))
        yield from self._random_entries(split, random_rows, tokenizer)

    def _budget(self, available: int, notes: list[str]) -> int:
        if self.random_share == 1 and self.max_rows:  # No text is needed, so the source sets no limit.
            if self.fraction < 1:
                notes.append(f"max_rows={self.max_rows} overrides fraction={self.fraction}: every row is random.")
            return self.max_rows
        rows = share_of(self.fraction, available)
        if not rows:
            raise UserError(
                f"fraction={self.fraction} leaves no row of the {available:,} sequences in train: "
                f"expected at least {1 / available:.3g}. Raise it, or give more text."
            )
        kept = min(rows, self.max_rows or rows)
        if kept < available:
            cause = f"max_rows={kept}" if kept < rows else f"fraction={self.fraction}"
            notes.append(f"Kept {kept:,} of {available:,} sequences of train ({cause}).")
        if kept < rows and self.fraction < 1:
            notes.append(
                f"max_rows={kept} overrides fraction={self.fraction}, which would keep {rows:,}. "
                "Set max_rows to null for the fraction to decide."
            )
        return kept

    def _text(self, sequences: Spans, index: int, tokenizer: PreTrainedTokenizerBase) -> np.ndarray | list[int]:
        tokens = sequences[index]
        if not self.word_shuffle:
            return tokens
        start = sequences.corpus.start
        end = [int(tokens[-1])] if tokens[-1] == end_token(tokenizer) else []
        words = decode(tokenizer, tokens[~np.isin(tokens, tokenizer.all_special_ids)]).split()
        numpy_rng(self.seed, "words", sequence_hash(tokens)).shuffle(words)
        shuffled = start + encode(tokenizer, [" ".join(words)])[0][: self.length - len(start) - len(end)] + end
        return shuffled if len(shuffled) >= 2 else tokens

    def _random_entries(self, split: str, count: int, tokenizer: PreTrainedTokenizerBase) -> Iterator[Entry]:
        if not count:
            return
        rng, start, alphabet = (
            numpy_rng(self.seed, split, "random"),
            start_tokens(tokenizer),
            ordinary_tokens(tokenizer),
        )
        room = self.length - len(start)
        if self.random_kind == "digits":
            encode_prompt(tokenizer, "0123456789", what="A row of random digits")
        for _ in range(count):
            tokens = rng.choice(alphabet, room).tolist() if self.random_kind == "tokens" else []
            digits = 4 * room
            while len(tokens) < room:  # A token may hold several digits.
                tokens = encode(tokenizer, ["".join(map(str, rng.integers(10, size=digits)))])[0]
                digits *= 2
            yield Entry(split, "random", start + tokens[:room])
