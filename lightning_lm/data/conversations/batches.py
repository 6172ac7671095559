"""Examples as batches, padded or packed. A stored token that is learned is kept as its bitwise complement."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
import xxhash
from torch import Tensor

from lightning_lm.data.packing import IGNORED, collate, with_rounded_width
from lightning_lm.data.store import TokenStore
from lightning_lm.data.widths import widened
from lightning_lm.models.batching import right_padded

# At about this width, a row's attention costs as much as the rest of a block.
_WIDTH_OF_EQUAL_COSTS = 3000
# Rounded batches are packed into rows of up to this width, unless an example is longer.
_ROUNDED_ROW_WIDTH = 1024


class ExampleBatch(TypedDict):
    """For a causal model it is a `CausalBatch`, with unshifted labels. For an encoder-decoder they are the target."""

    input_ids: Tensor
    attention_mask: Tensor
    labels: Tensor
    position_ids: NotRequired[Tensor]
    segments: NotRequired[Tensor]
    needs_mask: NotRequired[bool]


def plain_tokens(sequence: np.ndarray) -> np.ndarray:
    return np.where(sequence < 0, ~sequence, sequence)


@dataclass(frozen=True)
class ExampleRows:
    """The examples of a split, whose batches are `ExampleBatch`es."""

    store: TokenStore
    order: np.ndarray
    encoder_decoder: bool
    packed: bool
    widest: int | None = None  # Some models keep a causal mask of their context's size.

    def __len__(self) -> int:
        return len(self.order)

    @property
    def lengths(self) -> np.ndarray:
        return self.store.lengths[self.order]

    @cached_property
    def content_hash(self) -> str:
        """A hash of these examples' tokens, and of which are learned."""
        hasher = xxhash.xxh3_128(self.lengths.tobytes())
        for index in self.order:
            hasher.update(self.store[index].tobytes())
        return hasher.hexdigest()

    @cached_property
    def _longest(self) -> int:
        return int(self.lengths.max())

    def batch(self, rows: np.ndarray) -> dict[str, Any]:
        sequences = [self.store[index] for index in self.order[rows]]
        if self.encoder_decoder:
            tokens, real = right_padded([sequence[sequence >= 0].tolist() for sequence in sequences] or [[0]])
            targets = [(~sequence[sequence < 0]).tolist() for sequence in sequences] or [[IGNORED]]
            return {"input_ids": tokens, "attention_mask": real.long(), "labels": right_padded(targets, IGNORED)[0]}
        return _causal_batch(_packed(sequences, self.widest) if self.packed else [[own] for own in sequences])

    def rounded_batch(self, rows: np.ndarray) -> dict[str, Any]:
        widest = max(self._longest, _ROUNDED_ROW_WIDTH) if self.packed else self._longest
        widest = min(widest, self.widest or widest)
        if self.encoder_decoder:
            fillers = {"input_ids": 0, "attention_mask": 0, "labels": IGNORED}
            return {name: widened(value, widest, fillers[name]) for name, value in self.batch(rows).items()}
        if self.packed:
            lines = _in_fewest_rows([self.store[index] for index in self.order[rows]], widest)
            return with_rounded_width(_causal_batch(lines), widest)
        return with_rounded_width(self.batch(rows), widest)


def _causal_batch(lines: list[list[np.ndarray]]) -> dict[str, Any]:
    batch = collate(lines or [[]], "right", isolate=True)
    marked = batch["input_ids"]
    return batch | {
        "input_ids": torch.where(marked < 0, ~marked, marked),
        "labels": torch.where(marked < 0, ~marked, IGNORED),
    }


def _spread(sequences: Sequence[np.ndarray], rows: int) -> tuple[int, list[list[np.ndarray]]]:
    """Return the width and the rows when each sequence, the longest first, joins the row that is shortest so far."""
    lines: list[list[np.ndarray]] = [[] for _ in range(rows)]
    filled = np.zeros(rows, np.int64)
    for sequence in sorted(sequences, key=len, reverse=True):
        lines[filled.argmin()].append(sequence)
        filled[filled.argmin()] += len(sequence)
    return int(filled.max()), lines


def _packed(sequences: Sequence[np.ndarray], widest: int | None) -> list[list[np.ndarray]]:
    """The same sequences in the number of rows that costs least. Which rows a step learns from stays random."""

    def cost(option: tuple[int, list[list[np.ndarray]]]) -> float:
        width, lines = option
        return len(lines) * width * (1 + width / _WIDTH_OF_EQUAL_COSTS)

    if not sequences:
        return []
    most = min(len(sequences), sum(map(len, sequences)) // max(map(len, sequences)) + 1)
    options = (_spread(sequences, rows) for rows in range(max(1, most - 3), len(sequences) + 1))
    fitting = (option for option in options if not widest or option[0] <= widest)
    return min(islice(fitting, 4), key=cost)[1]


def _in_fewest_rows(sequences: Sequence[np.ndarray], widest: int) -> list[list[np.ndarray]]:
    """The rows are then nearly full, so an epoch has a third of the shapes that the cheapest rows would have."""
    least = max(1, -(-sum(map(len, sequences)) // widest))
    for rows in range(least, len(sequences)):
        width, lines = _spread(sequences, rows)
        if width <= widest:
            return lines
    return [[sequence] for sequence in sequences]
