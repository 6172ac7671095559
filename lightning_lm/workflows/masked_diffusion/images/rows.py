"""Samples of text and images as rows of tokens.

Image codes follow the text ids. Each text takes `caption_length` positions, filled with end tokens, so that a row's
shape tells nothing about it. A question and its answer are one text, of which the question is fixed. `places` is 0 at
text, and 1 + the cell's number in an image.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_lm.data.packing import collate, with_rounded_width
from lightning_lm.data.store import TokenStore

IMAGE, TEXT = "i", "t"  # A sample's kind has one of these for each of its parts.
# The number of an image, a text's tokens, or the tokens of a "question" and of its "answer".
Part = int | list[int] | dict[str, list[int]]


def text_tokens(part: list[int] | dict[str, list[int]]) -> list[int]:
    return part["question"] + part["answer"] if isinstance(part, dict) else part


@dataclass(frozen=True)
class SampleLayout:
    text_ids: int
    cells: int
    caption_length: int
    end: int

    def text(self, tokens: Sequence[int]) -> list[int]:
        return [*tokens[: self.caption_length], *[self.end] * (self.caption_length - len(tokens))]

    def length(self, sample: Sequence[Part]) -> int:
        return sum(self.cells if isinstance(part, int) else self.caption_length for part in sample)

    def places(self, kind: str) -> list[int]:
        """Return the places of the positions of a sample of this kind."""
        of_image, of_text = range(1, self.cells + 1), [0] * self.caption_length
        return [place for letter in kind for place in (of_image if letter == IMAGE else of_text)]

    @property
    def pair_places(self) -> list[int]:
        return self.places(IMAGE + TEXT)


@dataclass(frozen=True)
class SampleKinds:
    """What the training samples were like, and so what a prompt may be like. By default they were pairs."""

    most_images: int = 1
    most_texts: int = 1
    short: Sequence[str] = (IMAGE + TEXT,)  # The kinds that had one part or two.

    @classmethod
    def of(cls, samples: Iterable[Sequence[Part]]) -> "SampleKinds":
        kinds = {"".join(IMAGE if isinstance(part, int) else TEXT for part in sample) for sample in samples}
        most_images, most_texts = (max(1, *(kind.count(letter) for kind in kinds)) for letter in (IMAGE, TEXT))
        return cls(most_images, most_texts, sorted(kind for kind in kinds if len(kind) <= 2))


@dataclass(frozen=True)
class ImageRows:
    """A sample is a list of parts, with each image as its number in `codes`. `bounds` groups them into rows."""

    layout: SampleLayout
    codes: Path
    samples: Sequence[Sequence[Part]]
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
        marks = torch.zeros(3, *batch["input_ids"].shape, dtype=torch.long)
        for index, line in enumerate(lines):
            joined = torch.from_numpy(np.concatenate(line, axis=1))
            marks[:, index, : joined.shape[1]] = joined[1:]
        names = {"names": [self.names[row] for row in rows]} if self.names is not None else {}
        return {**batch, "places": marks[0], "filler": marks[1].bool(), "fixed": marks[2].bool(), **names}

    def rounded_batch(self, rows: np.ndarray) -> dict[str, Any]:
        return with_rounded_width(self.batch(rows), self._widest)

    @cached_property
    def _widest(self) -> int:
        lengths = list(map(self.layout.length, self.samples))
        return int(np.diff(np.r_[0, np.cumsum(lengths)][self.bounds]).max())

    def _columns(self, sample: Sequence[Part], store: TokenStore) -> np.ndarray:
        """Return [4, positions]: tokens, places, 1 at each end token after a text's first, and 1 at what is fixed."""
        layout, columns = self.layout, []
        cells, at = np.arange(layout.cells), np.arange(layout.caption_length)
        has_question = isinstance(sample[-1], dict)
        for part in sample:
            if isinstance(part, int):
                columns.append([store[part] + layout.text_ids, 1 + cells, 0 * cells, np.full_like(cells, has_question)])
            else:
                tokens, fixed = text_tokens(part), len(part["question"]) if isinstance(part, dict) else 0
                columns.append([np.array(layout.text(tokens)), 0 * at, at > len(tokens), at < fixed])
        return np.concatenate(columns, axis=1)
