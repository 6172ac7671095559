"""What a deferred tensor holds in place of memory: the writes that fill it, and how they are replayed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lightning_lm.torch_internals import tree_leaves, tree_map_only

aten = torch.ops.aten
_OVERWRITES = (aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_)
# A tensor whose replay would write more than this many times its own size is computed once, and kept.
_MOST_REPLAY = 32


@dataclass(frozen=True)
class Layout:
    """Where a tensor's elements lie in its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def over(self, storage: UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.stride)

    def on_meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")

    def covers(self, size: int) -> bool:
        """Return whether these are all of a storage's `size` bytes."""
        return math.prod(self.shape) * self.dtype.itemsize == size and 0 not in self.stride


@dataclass(eq=False)
class Held:
    """A real tensor that a write reads, such as a part of a mapped file."""

    tensor: Tensor

    @property
    def layout(self) -> Layout:
        return Layout.of(self.tensor)

    def read(self, shared: bool = False) -> Tensor:
        return self.tensor

    def read_rows(self, rows: slice) -> Tensor:
        return self.tensor[rows]


@dataclass(frozen=True)
class Snapshot:
    """A deferred tensor as it was at one moment. `settled` is memory that the writes start from."""

    layout: Layout
    size: int
    settled: UntypedStorage | None
    writes: tuple[Write, ...]

    @property
    def work(self) -> int:
        """Return the bytes that a replay writes."""
        return max(self.size, sum(write.work for write in self.writes))

    def replay(self) -> UntypedStorage:
        storage = UntypedStorage(self.size, device="cpu") if self.settled is None else self.settled.clone()
        for write in self.writes:
            write.run(storage)
        return storage

    def read(self, shared: bool = False) -> Tensor:
        """Return the value. With `shared`, a settled tensor gives its own memory, for writing to."""
        return self.layout.over(self.settled if shared and self.settled is not None else self.replay())

    def read_rows(self, rows: slice) -> Tensor:
        if len(self.writes) == 1 and (source := self.writes[0].copied_into(self.layout)) is not None:
            return source.read_rows(rows).to(self.layout.dtype)
        return self.read()[rows]


@dataclass(frozen=True)
class Write:
    """`operator(target, *args)` if it works `in_place`, and otherwise `target.copy_(operator(*args))`.

    Tensors among the arguments have been replaced by a `Held` or a `Snapshot`.
    """

    target: Layout
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    in_place: bool
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    random_state: list[Tensor] = field(default_factory=list)

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in getattr(self.operator, "tags", ())

    @property
    def overwrites(self) -> bool:
        return not self.in_place or self.operator.overloadpacket in _OVERWRITES

    @property
    def work(self) -> int:
        sources = [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Snapshot)]
        return math.prod(self.target.shape) * self.target.dtype.itemsize + sum(source.work for source in sources)

    def copied_into(self, layout: Layout) -> Held | Snapshot | None:
        """Return the tensor that this write copies, element for element, into `layout`, if that is what it does."""
        if self.operator is not aten.copy_.default or self.target != layout:
            return None
        source = self.args[0]
        return source if isinstance(source, Held | Snapshot) and source.layout.shape == layout.shape else None

    def run(self, storage: UntypedStorage) -> None:
        args, kwargs = tree_map_only((Held, Snapshot), lambda source: source.read(), (self.args, self.kwargs))
        target = self.target.over(storage)
        with self._as_recorded():
            if self.in_place:
                self.operator(target, *args, **kwargs)
            else:
                target.copy_(self.operator(*args, **kwargs))

    @contextmanager
    def _as_recorded(self) -> Iterator[None]:
        """The first run of a random write moves the generator on, as the real one would. Later ones repeat it."""
        generator = self.kwargs.get("generator") or torch.default_generator
        state, dtype, is_repeat = generator.get_state(), torch.get_default_dtype(), bool(self.random_state)
        if is_repeat:
            generator.set_state(self.random_state[0])
        elif self.is_random:
            self.random_state.append(state)
        torch.set_default_dtype(self.default_dtype)
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                yield
        finally:
            torch.set_default_dtype(dtype)
            if is_repeat:
                generator.set_state(state)


class Contents:
    """The value of one deferred storage of `size` bytes."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._settled: UntypedStorage | None = None
        self._writes: tuple[Write, ...] = ()

    def snapshot(self, layout: Layout) -> Snapshot:
        return Snapshot(layout, self.size, self._settled, self._writes)

    def add(self, write: Write) -> None:
        if write.is_random:
            write.run(UntypedStorage(self.size, device="cpu"))
        if write.overwrites and write.target.covers(self.size):
            self._settled, self._writes = None, ()
        self._writes += (write,)
        if self.snapshot(write.target).work > _MOST_REPLAY * self.size:
            self.settle()

    def settle(self) -> None:
        """Give it real memory of its own, which no earlier snapshot shares."""
        self._settled, self._writes = self.snapshot(Layout(torch.uint8, (), (), 0)).replay(), ()
