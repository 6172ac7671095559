"""Every allocation of tensor memory in order, and what the tensors that are alive at its peak are for."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, UntypedStorage

WEIGHTS = "weights"
GRADIENTS = "gradients"
OPTIMIZER = "optimizer state"
AVERAGE = "EMA"
COMMUNICATION = "gathered weights and communication"
ACTIVATIONS = "activations and temporaries"
# A tensor that serves as two of these counts as the first.
PARTS = (WEIGHTS, GRADIENTS, OPTIMIZER, AVERAGE, COMMUNICATION, ACTIVATIONS)


@dataclass
class _Block:
    """The memory that a tensor shares with its views."""

    size: int = 0
    part: str = ACTIVATIONS


class MemoryLog:
    """Follows the tensors that it is shown until they are freed. Each takes a multiple of `granularity` bytes.

    What a tensor is for often shows only later, as when it becomes a gradient, so the peak is divided at the end.
    """

    def __init__(self, granularity: int = 1) -> None:
        self._granularity = granularity
        self._alive: dict[int, _Block] = {}
        self._changes: list[tuple[_Block, int]] = []
        self._total = self._peak = self._changes_to_peak = 0

    def follow(self, tensor: Tensor) -> None:
        self._updated(tensor.untyped_storage())

    def label(self, tensors: Iterable[Tensor], part: str) -> None:
        for tensor in tensors:
            self._label(tensor.untyped_storage(), part)

    def forget_peak(self) -> None:
        self._peak, self._changes_to_peak = self._total, len(self._changes)

    def peak_by_part(self) -> dict[str, int]:
        sizes: Counter[str] = Counter()
        for block, change in self._changes[: self._changes_to_peak]:
            sizes[block.part] += change
        return {part: sizes[part] for part in PARTS}

    @contextmanager
    def following_resizes(self) -> Iterator[None]:
        """FSDP2 frees and refills a gathered weight by resizing its storage, which no dispatch mode sees."""
        resize = UntypedStorage.resize_

        def followed(storage: UntypedStorage, size: int) -> Any:
            resized = resize(storage, size)
            self._label(storage, COMMUNICATION)
            return resized

        with patch.object(torch.UntypedStorage, "resize_", followed):
            yield

    def _label(self, storage: UntypedStorage, part: str) -> None:
        block = self._updated(storage)
        block.part = min(block.part, part, key=PARTS.index)

    def _updated(self, storage: UntypedStorage) -> _Block:
        key = id(storage)
        if key not in self._alive:
            self._alive[key] = _Block()
            weakref.finalize(storage, self._freed, key)
        self._resize(self._alive[key], -(-storage.nbytes() // self._granularity) * self._granularity)
        return self._alive[key]

    def _freed(self, key: int) -> None:
        self._resize(self._alive.pop(key), 0)

    def _resize(self, block: _Block, size: int) -> None:
        if change := size - block.size:
            block.size = size
            self._changes.append((block, change))
            self._total += change
        if self._total > self._peak:
            self.forget_peak()
