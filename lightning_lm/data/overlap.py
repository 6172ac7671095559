"""Which held-out rows overlap the training set, and which training rows overlap each other.

A row overlaps a text if it equals one of its rows, or shares `SHARED_RUN` consecutive tokens with it. Where rows are
cut anywhere, or are to be recited, so does a shorter one that stands whole in the text. That is looked for down to
`SHORTEST_EXCERPT` tokens, below which a match is more often a common phrase than a copy.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lightning_lm.data.cache import cache_root
from lightning_lm.data.store import TOKEN_TYPE, sequence_hash
from lightning_lm.files import reserve_space

SHARED_RUN = 50
SHORTEST_EXCERPT = 20

_STREAMED_TOKENS = 1 << 16
_BASE = 0x9E3779B97F4A7C15  # Odd, so it has an inverse modulo 2^64.


@dataclass(frozen=True)
class Passages:
    """Stretches of one array of tokens, which may be mapped from disk."""

    tokens: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, sequences: Iterable[Sequence[int] | np.ndarray]) -> Self:
        arrays = [np.asarray(sequence, TOKEN_TYPE) for sequence in sequences]
        lengths = np.array([len(array) for array in arrays], np.int64)
        return cls(np.concatenate([np.empty(0, TOKEN_TYPE), *arrays]), lengths.cumsum() - lengths, lengths)

    def __len__(self) -> int:
        return len(self.starts)

    def select(self, which: np.ndarray) -> Self:
        return replace(self, starts=self.starts[which], lengths=self.lengths[which])

    def split(self, size: int) -> Self:
        """Return each passage in pieces of `size` tokens. Its last piece may be shorter."""
        pieces = -(-self.lengths // size)
        inside = _counting_up_to(pieces) * size
        lengths = np.minimum(np.repeat(self.lengths, pieces) - inside, size)
        return replace(self, starts=np.repeat(self.starts, pieces) + inside, lengths=lengths)

    def hashes(self) -> np.ndarray:
        """Return a hash of each whole passage."""
        bounds = zip(self.starts, self.starts + self.lengths, strict=True)
        return np.fromiter((sequence_hash(self.tokens[start:end]) for start, end in bounds), np.uint64, len(self))

    def batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the places of a few passages at a time, with their tokens end to end."""
        numbers = np.cumsum(self.lengths) // _STREAMED_TOKENS
        for places in np.split(np.arange(len(self)), np.flatnonzero(np.diff(numbers)) + 1):
            lengths = self.lengths[places]
            yield places, self.tokens[np.repeat(self.starts[places], lengths) + _counting_up_to(lengths)]


def overlapping(
    held_out: Passages, trained: Passages, trained_text: Passages | None = None, excerpts: bool = False
) -> np.ndarray:
    """Return, for each held-out row, whether it overlaps the training rows.

    Args:
        held_out: The rows in question.
        trained: The training rows.
        trained_text: The text that those were cut from. With it, a run is also found where a cut divides it.
        excerpts: Also find the rows that are shorter than a run and stand whole in the text.
    """
    shortest = SHORTEST_EXCERPT if excerpts else SHARED_RUN
    overlaps = _most_occurrences(held_out, trained if trained_text is None else trained_text, shortest) > 0
    short = held_out.lengths < shortest  # A longer row that equals another has been found already.
    overlaps[short] = equal_rows(held_out.select(short), trained)
    return overlaps


def equal_rows(held_out: Passages, trained: Passages) -> np.ndarray:
    """Return, for each held-out row, whether a training row has the same tokens."""
    as_long = trained.select(np.isin(trained.lengths, held_out.lengths))
    return np.isin(held_out.hashes(), as_long.hashes())


def overlapping_each_other(rows: Passages) -> np.ndarray:
    """Return, for each row, whether one of its runs occurs a second time among the rows."""
    return _most_occurrences(rows, rows, SHORTEST_EXCERPT) > 1


class HeldOutRows:
    """Held-out rows, for a training text that comes a little at a time. Here it is the training rows that give way."""

    def __init__(self, rows: Passages, excerpts: bool = False) -> None:
        long = rows.lengths >= (SHORTEST_EXCERPT if excerpts else SHARED_RUN)
        self._runs = _RunTable(rows.select(long)) if long.any() else None
        self._short_lengths = np.unique(rows.lengths[~long])
        self._short_hashes = np.unique(rows.select(~long).hashes())

    def overlapped_by(self, rows: Passages) -> np.ndarray:
        """Return, for each training row, whether it equals a held-out one or has a token of a run that they share.

        Runs are looked for in all of `rows.tokens`, so one is also found where a cut divides it.
        """
        overlaps = np.isin(rows.lengths, self._short_lengths)
        overlaps[overlaps] = np.isin(rows.select(overlaps).hashes(), self._short_hashes)
        if self._runs is None:
            return overlaps
        edges = np.zeros(len(rows.tokens) + 1, np.int32)  # Its running sum is the number of runs over each token.
        for first in range(0, len(rows.tokens), _STREAMED_TOKENS):
            text = _Windows(rows.tokens[first : first + _STREAMED_TOKENS + SHARED_RUN - 1])
            for width, starts in self._runs.found_in(text):
                edges[first + starts] += 1
                edges[first + starts + width] -= 1
        shared_before = np.r_[0, (edges.cumsum() > 0).cumsum()]
        return overlaps | (shared_before[rows.starts + rows.lengths] > shared_before[rows.starts])


def _most_occurrences(rows: Passages, text: Passages, shortest: int) -> np.ndarray:
    """Return how often each row's most frequent run occurs in the text, up to 2. A short row is its own run."""
    most = np.zeros(len(rows), np.uint8)
    places = np.flatnonzero(rows.lengths >= shortest)
    if not len(places):
        return most
    rows = rows.select(places)
    runs = _RunTable(rows)
    earlier = text.tokens[:0]
    for _, tokens in text.split(_STREAMED_TOKENS).batches():
        piece = np.r_[earlier, tokens]
        runs.count_in(_Windows(piece), counted_up_to=len(earlier))
        earlier = piece[1 - SHARED_RUN :]  # So that every run is whole in one piece.
    for windows, width, starts, owners in _runs_of(rows):
        np.maximum.at(most, places[owners], runs.counts_of(windows.hashes(starts, width)))
    return most


class _Windows:
    """Polynomial hashes of a text's windows, of any width, from one cumulative sum."""

    def __init__(self, tokens: np.ndarray) -> None:
        self.length = len(tokens)
        powers = np.full(self.length, _BASE, np.uint64).cumprod()
        self._inverses = np.full(self.length, pow(_BASE, -1, 2**64), np.uint64).cumprod()
        self._sums = np.r_[np.zeros(1, np.uint64), ((tokens.astype(np.uint64) + 1) * powers).cumsum()]

    def hashes(self, starts: np.ndarray, width: int) -> np.ndarray:
        return (self._sums[starts + width] - self._sums[starts]) * self._inverses[starts]


class _RunTable:
    """The sorted hashes of some rows' runs. They lie on disk, so that a text is searched in little memory."""

    def __init__(self, rows: Passages) -> None:
        self._widths = np.unique(np.minimum(rows.lengths, SHARED_RUN)).tolist()
        total = int(np.maximum(rows.lengths - SHARED_RUN + 1, 1).sum())
        self._hashes, self._counts = _zeros_on_disk(total, np.uint64), _zeros_on_disk(total, np.uint8)
        # A table of how the runs open spares most of a text's windows the search.
        self._opening_bits = (8 * total).bit_length()
        self._openings = _zeros_on_disk(1 << self._opening_bits, bool)
        filled = 0
        for windows, width, starts, _ in _runs_of(rows):
            self._hashes[filled : filled + len(starts)] = windows.hashes(starts, width)
            self._openings[self._opening_slots(windows, starts)] = True
            filled += len(starts)
        self._hashes.sort()

    def count_in(self, text: _Windows, counted_up_to: int) -> None:
        """Count the runs in a text, but for those that end within its first `counted_up_to` tokens."""
        starts = np.arange(text.length - self._widths[0] + 1)
        starts = starts[self._openings[self._opening_slots(text, starts)]]
        for width in self._widths:
            ends = starts + width
            fitting = starts[(ends > counted_up_to) & (ends <= text.length)]
            hashes, copies = np.unique(text.hashes(fitting, width), return_counts=True)
            places = np.searchsorted(self._hashes, hashes) % len(self._hashes)
            found = self._hashes[places] == hashes
            self._counts[places[found]] = np.minimum(self._counts[places[found]] + copies[found], 2)

    def found_in(self, text: _Windows) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each width, with the places in a text at which a run of that width starts."""
        starts = np.arange(text.length - self._widths[0] + 1)
        starts = starts[self._openings[self._opening_slots(text, starts)]]
        for width in self._widths:
            fitting = starts[starts + width <= text.length]
            hashes = text.hashes(fitting, width)
            yield width, fitting[self._hashes[np.searchsorted(self._hashes, hashes) % len(self._hashes)] == hashes]

    def counts_of(self, hashes: np.ndarray) -> np.ndarray:
        return self._counts[np.searchsorted(self._hashes, hashes)]

    def _opening_slots(self, text: _Windows, starts: np.ndarray) -> np.ndarray:
        mixed = text.hashes(starts, self._widths[0]) * np.uint64(_BASE)
        return mixed >> np.uint64(64 - self._opening_bits)


def _runs_of(rows: Passages) -> Iterator[tuple[_Windows, int, np.ndarray, np.ndarray]]:
    """Yield, for a few rows and one width at a time: their text, the width, where its runs start, and their rows."""
    for places, tokens in rows.batches():
        lengths, windows = rows.lengths[places], _Windows(tokens)
        owners, widths = np.repeat(places, lengths), np.repeat(np.minimum(lengths, SHARED_RUN), lengths)
        fits = np.repeat(lengths, lengths) - _counting_up_to(lengths) >= widths
        for width in np.unique(widths).tolist():
            starts = np.flatnonzero(fits & (widths == width))
            yield windows, width, starts, owners[starts]


def _counting_up_to(counts: np.ndarray) -> np.ndarray:
    """Return 0, 1, ... below each of the counts in turn: [0, 1, 0, 1, 2] for [2, 3]."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


def _zeros_on_disk(count: int, kind: type) -> np.ndarray:
    cache_root().mkdir(parents=True, exist_ok=True)  # The system's temporary folder may be in memory.
    with tempfile.TemporaryFile(dir=cache_root()) as file:
        reserve_space(file, count * np.dtype(kind).itemsize)
        return np.asarray(np.memmap(file, kind, "w+", shape=count))
