"""Token sequences on disk, end to end in one memory-mapped file."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

TOKEN_TYPE = np.dtype("<i4")
OFFSET_TYPE = np.dtype("<i8")


def sequence_hash(tokens: Sequence[int] | np.ndarray) -> int:
    """64 bits that depend on the tokens alone, so a sequence has the same id in every run."""
    return int.from_bytes(hashlib.blake2b(np.asarray(tokens, TOKEN_TYPE).tobytes(), digest_size=8).digest(), "little")


def write_store(folder: Path, sequences: Iterable[Sequence[int] | np.ndarray]) -> None:
    """Stream sequences into `folder`."""
    end = 0
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "offsets.bin").open("wb") as offsets:
        offsets.write(np.asarray(end, OFFSET_TYPE).tobytes())
        for sequence in sequences:
            end += len(sequence)
            tokens.write(np.asarray(sequence, TOKEN_TYPE).tobytes())
            offsets.write(np.asarray(end, OFFSET_TYPE).tobytes())


class TokenStore:
    """Reads what `write_store` wrote. Sequence i is `tokens[offsets[i]:offsets[i + 1]]`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def tokens(self) -> np.ndarray:
        if self.offsets[-1] == 0:  # An empty file cannot be mapped.
            return np.empty(0, TOKEN_TYPE)
        return np.asarray(np.memmap(self.folder / "tokens.bin", TOKEN_TYPE, mode="r"))

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.asarray(np.memmap(self.folder / "offsets.bin", OFFSET_TYPE, mode="r"))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        # A spawned loader worker maps the files again, and is not sent their contents.
        return type(self), (self.folder,)


class StoreInMemory(TokenStore):
    """A few sequences that are read like a store's, and never written."""

    def __init__(self, sequences: Iterable[Sequence[int]]) -> None:
        arrays = [np.asarray(sequence, TOKEN_TYPE) for sequence in sequences]
        self.tokens = np.concatenate(arrays)
        self.offsets = np.cumsum([0, *map(len, arrays)], dtype=OFFSET_TYPE)
