"""A list that keeps its values on disk, for rows that are more than tokens."""

import hashlib
import json
import mmap
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from lightning_lm.data.cache import cache_root

T = TypeVar("T")


class DiskList(Sequence[T]):
    """Values as JSON in a nameless file, which goes when the list does. Each takes 16 bytes of memory.

    It is filled first and read afterwards. `restore` makes a value of what JSON gives back, such as a tuple of a list.
    """

    def __init__(self, values: Iterable[Any] = (), restore: Callable[[Any], T] | None = None) -> None:
        self._restore = restore
        self._starts, self._ends = array("q"), array("q")
        self._content: mmap.mmap | bytes | None = None
        # The system's temporary folder may be in memory.
        cache_root().mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=cache_root())  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.extend(values)

    def extend(self, values: Iterable[Any]) -> None:
        for value in values:
            self._starts.append(self._ends[-1] if self._ends else 0)
            self._ends.append(self._starts[-1] + self._file.write(json.dumps(value, default=str).encode()))

    def select(self, places: np.ndarray) -> Self:
        """The values at these places, or where this mask is true, in the same file."""
        chosen = object.__new__(type(self))
        chosen._restore, chosen._content = self._restore, self._mapped()
        chosen._starts, chosen._ends = (
            array("q", np.asarray(bounds)[places].tobytes()) for bounds in (self._starts, self._ends)
        )
        return chosen

    def content_hash(self) -> str:
        hashed = hashlib.sha256()
        for at in range(len(self)):
            hashed.update(self._bytes(at) + b"\n")
        return hashed.hexdigest()

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        value = json.loads(self._bytes(index))
        return self._restore(value) if self._restore else value

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    def __getstate__(self) -> dict[str, Any]:
        # A spawned loader worker cannot open a file with no name, and is sent its contents.
        return {**vars(self), "_content": self._mapped()[:], "_file": None}

    def _bytes(self, index: int) -> bytes:
        return self._mapped()[self._starts[index] : self._ends[index]]

    def _mapped(self) -> mmap.mmap | bytes:
        if self._content is None:
            with self._file as file:
                file.flush()
                self._content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b""
        return self._content
