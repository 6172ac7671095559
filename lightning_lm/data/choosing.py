"""Choices among rows, made on arrays of numbers, so that the rows themselves can stay on disk."""

import hashlib
from collections.abc import Iterable

import numpy as np

from lightning_lm.errors import UserError
from lightning_lm.randomness import numpy_rng


def text_hash(text: str) -> int:
    """63 bits that stand for a text."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest(), "little") >> 1


def text_hashes(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(text_hash, texts), np.int64)


def text_ranks(texts: Iterable[str]) -> np.ndarray:
    """Each text's place among the different ones, in sorted order."""
    # NumPy's usual type would pad every text to the longest, and its StringDType compares only up to a NUL.
    return np.unique(np.fromiter(texts, object), return_inverse=True)[1]


def first_of_each(keys: np.ndarray) -> np.ndarray:
    """The places, in order, at which a key comes for the first time."""
    return np.sort(np.unique(keys, return_index=True)[1])


def held_out(units: int, val_share: float, seed: int, unit: str, way_out: str = "") -> np.ndarray:
    """For each of so many units of `train`, whether it validates. At least one does, and at least one does not."""
    count = max(1, round(val_share * units))
    if count >= units:
        raise UserError(
            f"val_share={val_share} leaves nothing to train on: train has {units} {unit}(s). "
            f"Give more, or a val source, or lower val_share.{way_out}"
        )
    chosen = np.zeros(units, bool)
    chosen[numpy_rng(seed, "hold out").permutation(units)[:count]] = True
    return chosen
