"""From sequences to rows, and from rows to padded tensors."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

from lightning_lm.data.spans import Spans
from lightning_lm.data.store import TokenStore
from lightning_lm.data.widths import widened

IGNORED = -100

Grouping = int | Literal["fit_max"]
PaddingSide = Literal["left", "right"]


def row_bounds(lengths: np.ndarray, grouping: Grouping, block_size: int) -> np.ndarray:
    """Row i holds the sequences from `bounds[i]` up to `bounds[i + 1]`, whole and in order."""
    if grouping != "fit_max":
        return np.r_[np.arange(0, len(lengths), grouping), len(lengths)]
    ends = np.r_[0, np.cumsum(lengths)]
    bounds = array("q", [0])
    while bounds[-1] < len(lengths):
        fitting = int(np.searchsorted(ends, ends[bounds[-1]] + block_size, side="right")) - 1
        bounds.append(max(fitting, bounds[-1] + 1))
    return np.array(bounds)


def collate(rows: Sequence[Sequence[np.ndarray]], padding_side: PaddingSide, isolate: bool) -> dict[str, Any]:
    """Pad rows of sequences into [rows, positions] tensors. A row with no sequence is all padding.

    - `input_ids`; `attention_mask`, 0 at padding; `position_ids`.
    - `segments`: positions attend only to those with the same number. Padding is 0.
    - `offsets`: each token's place in its own sequence.
    - `labels`: `input_ids`, unshifted, with `IGNORED` at padding and wherever a token has nothing before it.
    - `needs_mask`: false where plain causal attention already gives the same result.
    - `padded`: whether there is any padding, which a bidirectional model must be kept from seeing.
    """
    width = max(2, *(sum(map(len, row)) for row in rows))
    input_ids, segments, offsets, positions = np.zeros((4, len(rows), width), np.int64)
    for index, row in enumerate(rows):
        first = at = width - sum(map(len, row)) if padding_side == "left" else 0
        for number, sequence in enumerate(row, start=1):
            place = index, slice(at, at + len(sequence))
            input_ids[place] = sequence
            segments[place] = number if isolate else 1
            offsets[place] = np.arange(len(sequence))
            positions[place] = offsets[place] + (0 if isolate else at - first)
            at += len(sequence)
    arrays = {
        "input_ids": input_ids,
        "attention_mask": (segments > 0).astype(np.int64),
        "position_ids": positions,
        "segments": segments,
        "offsets": offsets,
        "labels": np.where(positions > 0, input_ids, IGNORED),
    }
    needs_mask = bool((segments > 1).any() or (padding_side == "left" and not segments.all()))
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return {**tensors, "needs_mask": needs_mask, "padded": not segments.all()}


def with_rounded_width(batch: Mapping[str, Any], widest: int | None) -> dict[str, Any]:
    """Pad a batch from `collate`, and its further [rows, positions] tensors, to one of a few widths.

    The padding goes on the right whatever the batch's own side, since there a causal model needs no mask for it.
    """
    tensors = {
        name: widened(value, widest, IGNORED if name == "labels" else 0)
        for name, value in batch.items()
        if isinstance(value, torch.Tensor)
    }
    is_wider = tensors["input_ids"].shape != batch["input_ids"].shape
    return {**batch, **tensors, "padded": batch["padded"] or is_wider}


@dataclass(frozen=True)
class PackedRows:
    """Rows over a store: `order` lists its sequences, repeats allowed, and `bounds` groups that list."""

    store: TokenStore | Spans
    order: np.ndarray
    bounds: np.ndarray
    padding_side: PaddingSide = "right"
    isolate: bool = False

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def batch(self, rows: np.ndarray) -> dict[str, Any]:
        members = [self.order[self.bounds[row] : self.bounds[row + 1]] for row in rows]
        sequences = [[self.store[index] for index in row] for row in members]
        return collate(sequences or [[]], self.padding_side, self.isolate)

    @cached_property
    def widest(self) -> int:
        """The longest row's tokens. Rows that are all of one length therefore get no padding."""
        start = len(self.store.corpus.start) if isinstance(self.store, Spans) else 0
        ends = np.r_[0, np.cumsum(self.store.lengths[self.order] + start)]
        return int(np.diff(ends[self.bounds]).max())

    def rounded_batch(self, rows: np.ndarray) -> dict[str, Any]:
        return with_rounded_width(self.batch(rows), self.widest)
