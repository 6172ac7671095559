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

from lightning_lm.data.packing import IGNORED, collate
from lightning_lm.data.store import TokenStore
from lightning_lm.models.batching import right_padded

# At about this width, a row's attention costs as much as the rest of a block.
_WIDTH_OF_EQUAL_COSTS = 3000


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

    def batch(self, rows: np.ndarray) -> dict[str, Any]:
        sequences = [self.store[index] for index in self.order[rows]]
        if self.encoder_decoder:
            tokens, real = right_padded([sequence[sequence >= 0].tolist() for sequence in sequences] or [[0]])
            targets = [(~sequence[sequence < 0]).tolist() for sequence in sequences] or [[IGNORED]]
            batch = {"input_ids": tokens, "attention_mask": real.long(), "labels": right_padded(targets, IGNORED)[0]}
        else:
            lines = _packed(sequences, self.widest) if self.packed else [[sequence] for sequence in sequences]
            batch = collate(lines or [[]], "right", isolate=True)
            marked = batch["input_ids"]
            batch |= {
                "input_ids": torch.where(marked < 0, ~marked, marked),
                "labels": torch.where(marked < 0, ~marked, IGNORED),
            }
        return batch


def _packed(sequences: Sequence[np.ndarray], widest: int | None) -> list[list[np.ndarray]]:
    """The same sequences in the number of rows that costs least. Which rows a step learns from stays random."""
    longest_first = sorted(sequences, key=len, reverse=True)

    def spread(rows: int) -> tuple[float, list[list[np.ndarray]]]:
        lines: list[list[np.ndarray]] = [[] for _ in range(rows)]
        filled = np.zeros(rows)
        for sequence in longest_first:
            lines[filled.argmin()].append(sequence)
            filled[filled.argmin()] += len(sequence)
        return rows * filled.max() * (1 + filled.max() / _WIDTH_OF_EQUAL_COSTS), lines

    if not sequences:
        return []
    most = min(len(sequences), sum(map(len, sequences)) // len(longest_first[0]) + 1)
    options = map(spread, range(max(1, most - 3), len(sequences) + 1))
    fitting = (option for option in options if not widest or all(sum(map(len, line)) <= widest for line in option[1]))
    return min(islice(fitting, 4), key=lambda option: option[0])[1]
