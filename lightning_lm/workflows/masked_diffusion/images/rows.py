"""Samples of text and images as rows of tokens.

Image codes follow the text ids. Each text takes `caption_length` positions, filled with end tokens, so that a row's
shape tells nothing about it. `places` is 0 at text, and 1 + the cell's number in an image.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_lm.data.packing import collate, with_rounded_width
from lightning_lm.data.store import TokenStore


@dataclass(frozen=True)
class SampleLayout:
    text_ids: int
    cells: int
    caption_length: int
    end: int

    def text(self, tokens: Sequence[int]) -> list[int]:
        return [*tokens[: self.caption_length], *[self.end] * (self.caption_length - len(tokens))]

    @property
    def pair_places(self) -> list[int]:
        return [*range(1, self.cells + 1), *[0] * self.caption_length]


@dataclass(frozen=True)
class ImageRows:
    """A sample is a list of parts: a text's tokens, or an image's number in `codes`. `bounds` groups them into rows."""

    layout: SampleLayout
    codes: Path
    samples: Sequence[Sequence[list[int] | int]]
    bounds: np.ndarray
    names: Sequence[str] | None = None  # For `predict`: each sample's image.

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def batch(self, rows: np.ndarray) -> dict[str, Any]:
        store = TokenStore(self.codes)
        lines = [
            [self._columns(sample, store) for sample in self.samples[self.bounds[row] : self.bounds[row + 1]]]
            for row in rows
        ]
        batch = collate([[sample[0] for sample in line] for line in lines] or [[]], "right", isolate=True)
        places, filler = torch.zeros(2, *batch["input_ids"].shape, dtype=torch.long)
        for index, line in enumerate(lines):
            joined = torch.from_numpy(np.concatenate(line, axis=1))
            places[index, : joined.shape[1]], filler[index, : joined.shape[1]] = joined[1:]
        names = {"names": [self.names[row] for row in rows]} if self.names is not None else {}
        return {**batch, "places": places, "filler": filler.bool(), **names}

    def rounded_batch(self, rows: np.ndarray) -> dict[str, Any]:
        return with_rounded_width(self.batch(rows), self._widest)

    @cached_property
    def _widest(self) -> int:
        cells, caption = self.layout.cells, self.layout.caption_length
        lengths = [sum(cells if isinstance(part, int) else caption for part in sample) for sample in self.samples]
        return int(np.diff(np.r_[0, np.cumsum(lengths)][self.bounds]).max())

    def _columns(self, sample: Sequence[list[int] | int], store: TokenStore) -> np.ndarray:
        """Return [3, positions]: tokens, places, and 1 at each end token after a text's first."""
        layout, columns = self.layout, []
        for part in sample:
            if isinstance(part, int):
                columns.append(
                    [store[part] + layout.text_ids, 1 + np.arange(layout.cells), np.zeros(layout.cells, int)]
                )
            else:
                at = np.arange(layout.caption_length)
                columns.append([np.array(layout.text(part)), 0 * at, at > len(part)])
        return np.concatenate(columns, axis=1)
