"""Coloured shapes with captions and questions. The data is model-written: this program draws and words all of it.

Each shape has a colour with which it never appears in `shapes`. `unseen_shapes` has just those pairs.
"""

from functools import cache
from itertools import product
from typing import Any

import numpy as np

SIDE = 24
COLOURS = {
    "red": (255, 0, 0),
    "green": (0, 255, 0),
    "blue": (0, 0, 255),
    "yellow": (255, 255, 0),
    "white": (255, 255, 255),
}
SHAPES = ("circle", "square", "triangle", "cross")
RADII = {"small": (5.5, 7.0), "large": (8.5, 10.0)}
UNSEEN = (("red", "circle"), ("green", "square"), ("blue", "triangle"), ("yellow", "cross"))
SEEN = tuple(pair for pair in product(COLOURS, SHAPES) if pair not in UNSEEN)
QUESTIONS = ("what colour is it?", "what shape is it?", "what size is it?")

_SAMPLES_PER_PIXEL = 4  # Along each side, for smooth edges.
# Unlike a PNG's, these bytes depend on no compressor, and a run knows its data by them.
_PPM_HEADER = f"P6 {SIDE} {SIDE} 255\n".encode()


def coverage(shape: str, radius: float, centre: tuple[float, float]) -> np.ndarray:
    """Return the share of each pixel that a shape covers. `centre` is its row and column."""
    along = (np.arange(SIDE * _SAMPLES_PER_PIXEL) + 0.5) / _SAMPLES_PER_PIXEL
    y, x = (along[:, None] - centre[0]) / radius, np.abs(along[None] - centre[1]) / radius
    if shape == "circle":
        inside = x**2 + y**2 <= 1
    elif shape == "square":
        inside = (x <= 1) & (np.abs(y) <= 1)
    elif shape == "triangle":
        inside = (y <= 1) & (2 * x <= y + 1)
    else:
        inside = ((x <= 1) & (np.abs(y) <= 1 / 3)) | ((x <= 1 / 3) & (np.abs(y) <= 1))
    return inside.reshape(SIDE, _SAMPLES_PER_PIXEL, SIDE, _SAMPLES_PER_PIXEL).mean((1, 3))


def shape_rows(pairs: tuple[tuple[str, str], ...], count: int, seed: int, ask_every: int) -> list[dict[str, Any]]:
    """Return images of these pairs of colour and shape. Each has a caption, and every so many a question."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        colour, shape = pairs[rng.integers(len(pairs))]
        size = list(RADII)[rng.integers(len(RADII))]
        radius = rng.uniform(*RADII[size])
        row, column = rng.uniform(radius, SIDE - radius, 2)
        pixels = (coverage(shape, radius, (row, column))[..., None] * COLOURS[colour]).round().astype(np.uint8)
        rows.append({"image": _PPM_HEADER + pixels.tobytes(), "text": f"a {size} {colour} {shape}"})
        if number % ask_every == 0:
            asked = rng.integers(len(QUESTIONS))
            rows[-1] |= {"question": QUESTIONS[asked], "answer": (colour, shape, size)[asked]}
    return rows


@cache
def shapes() -> list[dict[str, Any]]:
    return shape_rows(SEEN, 12_000, seed=0, ask_every=3)


@cache
def unseen_shapes() -> list[dict[str, Any]]:
    return shape_rows(UNSEEN, 200, seed=1, ask_every=1)
