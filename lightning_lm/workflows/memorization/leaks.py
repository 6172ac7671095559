"""Which validation sequences share a long run of tokens with the training set, wherever the two were cut."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from lightning_lm.data.store import TokenStore

SHARED_RUN = 50
_STREAMED_TOKENS = 1 << 16
_BASE = 0x9E3779B97F4A7C15  # Odd, so it has an inverse modulo 2^64.


def leaked(store: TokenStore, trained: int, val: np.ndarray, start: Sequence[int] = ()) -> np.ndarray:
    """For each of `val`: whether `SHARED_RUN` of its tokens, or all if it has fewer, are in the training set.

    That is the store's first `trained` sequences, read end to end and without the `start` token, so that a run is
    also found where the edge of a block divides it.
    """
    found, widths = np.zeros(len(val), bool), set()
    if not len(val):
        return found
    # The validation windows' hashes are sorted on disk, so that the training set is read once, in little memory.
    hashes, count = _zeros_on_disk(store.folder, int(store.lengths[val].sum()), np.uint64), 0
    # A table of their low bits spares most training windows the search.
    known = _zeros_on_disk(store.folder, 1 << (8 * len(hashes)).bit_length(), bool)
    low_bits = np.uint64(len(known) - 1)
    for width, own, _ in _windows_of(store, val, start):
        widths.add(width)
        hashes[count : count + len(own)], known[own & low_bits] = own, True
        count += len(own)
    hashes = hashes[:count]
    hashes.sort()

    seen = _zeros_on_disk(store.folder, count, bool)
    for windows in map(_Windows, _stream(store.tokens[: store.offsets[trained]], start)):
        for width in widths:
            candidates = windows.hashes(width)
            candidates = candidates[known[candidates & low_bits]]
            places = np.searchsorted(hashes, candidates) % count
            seen[places[hashes[places] == candidates]] = True

    for _, own, owners in _windows_of(store, val, start):
        found[owners[seen[np.searchsorted(hashes, own)]]] = True
    return found


class _Windows:
    """Polynomial hashes of a text's windows, of any width, from one cumulative sum."""

    def __init__(self, tokens: np.ndarray) -> None:
        powers, self.inverses = (
            np.full(len(tokens), base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64))
        )
        self.sums = np.r_[np.zeros(1, np.uint64), ((tokens.astype(np.uint64) + 1) * powers).cumsum()]

    def hashes(self, width: int) -> np.ndarray:
        differences = self.sums[width:] - self.sums[:-width]
        return differences * self.inverses[: len(differences)]


def _windows_of(
    store: TokenStore, val: np.ndarray, start: Sequence[int]
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """A few sequences and one width at a time: the width, the windows' hashes, and their sequences' places in `val`."""
    batches = np.cumsum(store.lengths[val]) // _STREAMED_TOKENS
    for places in np.split(np.arange(len(val)), np.flatnonzero(np.diff(batches)) + 1):
        sequences = [_without(store[index], start) for index in val[places]]
        lengths = np.array([len(sequence) for sequence in sequences])
        owners, widths = np.repeat(places, lengths), np.repeat(np.minimum(lengths, SHARED_RUN), lengths)
        remaining = np.repeat(lengths.cumsum(), lengths) - np.arange(len(owners))
        windows = _Windows(np.concatenate(sequences))
        for width in np.unique(widths).tolist():
            starts = np.flatnonzero((widths == width) & (remaining >= width))
            yield width, windows.hashes(width)[starts], owners[starts]


def _zeros_on_disk(folder: Path, count: int, kind: type) -> np.ndarray:
    with tempfile.TemporaryFile(dir=folder) as file:
        return np.asarray(np.memmap(file, kind, "w+", shape=max(count, 1)))


def _stream(tokens: np.ndarray, start: Sequence[int]) -> Iterator[np.ndarray]:
    """Pieces that overlap enough for every window to be whole in one of them."""
    piece = tokens[:0]
    for at in range(0, len(tokens), _STREAMED_TOKENS):
        piece = np.r_[piece[1 - SHARED_RUN :], _without(tokens[at : at + _STREAMED_TOKENS], start)]
        yield piece


def _without(tokens: np.ndarray, start: Sequence[int]) -> np.ndarray:
    return tokens[tokens != start[0]] if start else tokens
