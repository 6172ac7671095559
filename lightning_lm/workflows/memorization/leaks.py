"""Which validation sequences share a long run of tokens with the training set, wherever the two were cut."""

from collections.abc import Iterator, Sequence

import numpy as np

from lightning_lm.data.store import TokenStore

SHARED_RUN = 50
# These two bound the memory. The training set is read once for each batch of validation tokens.
_VALIDATION_TOKENS = 1 << 22
_STREAMED_TOKENS = 1 << 18
_BASE = 0x9E3779B97F4A7C15  # Odd, so it has an inverse modulo 2^64.


def leaked(store: TokenStore, trained: int, val: np.ndarray, start: Sequence[int] = ()) -> np.ndarray:
    """For each of `val`: whether `SHARED_RUN` of its tokens, or all if it has fewer, are in the training set.

    That is the store's first `trained` sequences, read end to end and without the `start` token, so that a run is
    also found where the edge of a block divides it.
    """
    found = np.zeros(len(val), bool)
    batches = np.cumsum(store.lengths[val]) // _VALIDATION_TOKENS
    for batch in np.unique(batches):
        places = np.flatnonzero(batches == batch)
        sequences = [_without(store[index], start) for index in val[places]]
        found[places] = _found_in(_stream(store.tokens[: store.offsets[trained]], start), sequences)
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


def _found_in(stream: Iterator[np.ndarray], sequences: list[np.ndarray]) -> np.ndarray:
    lengths = np.array([len(sequence) for sequence in sequences])
    owners = np.repeat(np.arange(len(sequences), dtype=np.int32), lengths)
    remaining = np.repeat(lengths.cumsum(), lengths) - np.arange(len(owners))
    widths = np.minimum(lengths, SHARED_RUN)[owners]
    own = _Windows(np.concatenate(sequences))
    # A table of the hashes' low bits spares most training windows the search.
    known = np.zeros(1 << (16 * len(owners)).bit_length(), bool)
    low_bits = np.uint64(len(known) - 1)
    searches = []
    for width in np.unique(widths).tolist():
        starts = np.flatnonzero((widths == width) & (remaining >= width))
        hashes, inverse = np.unique(own.hashes(width)[starts], return_inverse=True)
        known[hashes & low_bits] = True
        searches.append((width, hashes, np.zeros(len(hashes), bool), inverse, owners[starts]))

    for windows in map(_Windows, stream):
        for width, hashes, seen, _, _ in searches:
            candidates = windows.hashes(width)
            candidates = candidates[known[candidates & low_bits]]
            places = np.searchsorted(hashes, candidates) % len(hashes)
            seen[places[hashes[places] == candidates]] = True

    found = np.zeros(len(sequences), bool)
    for _, _, seen, inverse, of_window in searches:
        found[of_window[seen[inverse]]] = True
    return found


def _stream(tokens: np.ndarray, start: Sequence[int]) -> Iterator[np.ndarray]:
    """Pieces that overlap enough for every window to be whole in one of them."""
    piece = tokens[:0]
    for at in range(0, len(tokens), _STREAMED_TOKENS):
        piece = np.r_[piece[1 - SHARED_RUN :], _without(tokens[at : at + _STREAMED_TOKENS], start)]
        yield piece


def _without(tokens: np.ndarray, start: Sequence[int]) -> np.ndarray:
    return tokens[tokens != start[0]] if start else tokens
