"""Training batches in a few widths, so that kernels are not planned or compiled anew at each step.

The sizes are multiples of 8, four to each doubling: 8, 16, ..., 64, 80, 96, 112, 128, 160 and so on. Every power of two
is one, so rounding never crosses such a limit as a sliding window, or the length at which a model rescales positions.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch.nn import functional as F

_SMALLEST_STEP = 8
_SIZES_PER_DOUBLING = 4


def gains_from_few_shapes(device: torch.device, compiled: bool = False) -> bool:
    """Return whether padding pays. A CPU's eager kernels plan nothing."""
    return compiled or device.type != "cpu"


def rounded_width(width: int, widest: int | None = None) -> int:
    """Return the next size, or `widest` if that is less. It adds under 8 positions, or under a quarter."""
    power_of_two = 1 << (width.bit_length() - 1)
    step = max(_SMALLEST_STEP, power_of_two // _SIZES_PER_DOUBLING)
    size = -(-width // step) * step
    return size if widest is None else max(width, min(size, widest))


def widened(tokens: torch.Tensor, widest: int | None, filler: int = 0) -> torch.Tensor:
    """Return a [rows, positions] tensor that is padded on the right to the next size."""
    return F.pad(tokens, (0, rounded_width(tokens.shape[1], widest) - tokens.shape[1]), value=filler)


@runtime_checkable
class RoundsWidths(Protocol):
    """Rows whose batches vary in width, and whose loss does not depend on padding."""

    def __len__(self) -> int: ...

    def batch(self, rows: np.ndarray) -> Mapping[str, Any]: ...

    def rounded_batch(self, rows: np.ndarray) -> Mapping[str, Any]:
        """Return the batch of these rows in one of a few shapes, none of which is wider than the model can read."""


@dataclass(frozen=True)
class RoundedRows:
    """The loader's batches are rounded. The single rows that a callback looks at stay as they are."""

    rows: RoundsWidths

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, rows: np.ndarray) -> Mapping[str, Any]:
        return self.rows.batch(rows)

    def batch_at(self, rows: np.ndarray, run_positions: np.ndarray) -> Mapping[str, Any]:
        return self.rows.rounded_batch(rows)
