"""Do drawings lie nearer to training images than held-out images do? After Meehan et al. (2020).

As in Carlini et al. (2023), the distance to the nearest training image is divided by the mean distance to the next
nearest. A plain, typical drawing is near to many training images, and only a copy is near to just one.
"""

import hashlib
import tempfile
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from lightning_lm.data.cache import cache_root

NEIGHBOURS = 10
NEAR_SHARE = 0.05  # Of held-out images, the share that counts as near.
_LONGEST_SIDE = 32
_ROWS_AT_ONCE = 2048


class Nearest(NamedTuple):
    numbers: np.ndarray  # Of the nearest training image.
    ratios: np.ndarray  # From 0 for an exact copy, to 1 where the next ones are as near.


class Copying(NamedTuple):
    share: float  # Of the drawings, the share that lies nearer than nearly all held-out images.
    expected: float  # The same for further real images.
    p_value: float


class TrainingImages:
    """Small copies of the distinct training images, on disk. The first one sets the size and the colours."""

    def __init__(self, images: Sequence[Image.Image]) -> None:
        self.images, first = images, images[0]
        scale = min(1.0, _LONGEST_SIDE / max(first.size))
        self._size = max(1, round(first.width * scale)), max(1, round(first.height * scale))
        self._mode = "L" if first.mode == "L" else "RGB"
        numbers: dict[bytes, int] = {}
        cache_root().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_root()) as file:
            for number, pixels in enumerate(map(self._small, images)):
                if numbers.setdefault(hashlib.sha256(pixels).digest()[:12], number) == number:
                    file.write(pixels)
            file.flush()
            self._pixels = np.memmap(file, np.uint8, "r").reshape(len(numbers), -1)
        self._numbers = np.fromiter(numbers.values(), int)

    def __len__(self) -> int:
        return len(self._numbers)

    def nearest(self, pictures: Iterable[Image.Image]) -> Nearest:
        """Search all of them, by the Euclidean distance of the pixels. Whole numbers in float64 make it exact."""
        queries = torch.tensor(np.stack([np.frombuffer(self._small(one), np.uint8) for one in pictures])).double()
        best, places = queries.new_empty(len(queries), 0), torch.empty(len(queries), 0, dtype=torch.long)
        for at in range(0, len(self), _ROWS_AT_ONCE):
            rows = torch.tensor(self._pixels[at : at + _ROWS_AT_ONCE]).double()
            distances = torch.cat([best, torch.cdist(queries, rows)], 1)
            candidates = torch.cat([places, torch.arange(at, at + len(rows)).expand(len(queries), -1)], 1)
            best, kept = distances.topk(min(1 + NEIGHBOURS, distances.shape[1]), largest=False)
            places = candidates.gather(1, kept)
        return Nearest(self._numbers[places[:, 0].numpy()], (best[:, 0] / best[:, 1:].mean(1)).numpy())

    def _small(self, picture: Image.Image) -> bytes:
        return picture.convert(self._mode).resize(self._size, Image.Resampling.BOX).tobytes()


def copying(drawn: np.ndarray, held_out: np.ndarray) -> Copying:
    """Count the drawings whose ratio is below the k-th lowest of n held-out ones.

    If both are alike, that count is beta-binomial with k and n + 1 − k, whatever their distribution. Ties lower it.
    """
    from scipy.stats import betabinom

    rank = max(1, int(NEAR_SHARE * (len(held_out) + 1)))
    count = int((drawn < np.sort(held_out)[rank - 1]).sum())
    p_value = betabinom.sf(count - 1, len(drawn), rank, len(held_out) + 1 - rank)
    return Copying(count / len(drawn), rank / (len(held_out) + 1), float(np.clip(p_value, 0, 1)))
