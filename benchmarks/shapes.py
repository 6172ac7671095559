"""Judges a run of masked_diffusion/shapes by a rule that reads the pixels, on trained pairs and on unseen ones.

python -m benchmarks.shapes runs/masked_diffusion-shapes [--grid shapes.png]
"""

import argparse
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np

import lightning_lm
from lightning_lm.data.builtin.shapes import COLOURS, RADII, SEEN, SHAPES, SIDE, UNSEEN, coverage, shape_rows
from lightning_lm.data.images import read_image, write_grid

DRAWINGS, QUESTIONS = 320, 600
TEMPERATURES = (1.0, 0.5)
LEAST_PURITY, LEAST_OVERLAP = 0.9, 0.75


@cache
def templates():
    """Every shape, at every half pixel of radius and of place."""
    names, masks = [], []
    for shape, radius in product(SHAPES, np.arange(4.5, 11.5, 0.5)):
        places = np.arange(radius - 1, SIDE - radius + 1.1, 0.5)
        masks += [coverage(shape, radius, centre).ravel() > 0.5 for centre in product(places, places)]
        names += [shape] * len(places) ** 2
    return names, np.array(masks, np.float32)


def read(image):
    """Return the colour of 90% of the lit pixels, and the shape that overlaps them best, if it does so by 75%."""
    pixels = read_image(image, SIDE, 3).reshape(-1, 3).astype(np.float32)
    lit = pixels.max(1) > 127
    if not lit.any():
        return None, None
    hues = pixels[lit] / pixels[lit].max(1, keepdims=True) * 255
    votes = np.bincount(((hues[:, None] - list(COLOURS.values())) ** 2).sum(-1).argmin(1))
    colour = list(COLOURS)[votes.argmax()] if votes.max() >= LEAST_PURITY * lit.sum() else None
    names, masks = templates()
    shared = masks @ lit
    overlaps = shared / (masks.sum(1) + lit.sum() - shared)
    return colour, names[overlaps.argmax()] if overlaps.max() >= LEAST_OVERLAP else None


def shares(images, texts):
    right = np.array(list(map(read, images)), object) == [text.split()[2:] for text in texts]
    return f"{right.all(1).mean():.1%} (colour {right[:, 0].mean():.1%}, shape {right[:, 1].mean():.1%})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--grid", type=Path)
    options = parser.parse_args()
    module = lightning_lm.load(options.run)
    for name, pairs in {"Trained pairs": SEEN, "Unseen pairs": UNSEEN}.items():
        rows = shape_rows(pairs, QUESTIONS, seed=2, ask_every=1)
        images, texts = [row["image"] for row in rows], [row["text"] for row in rows]
        answers = module.answer_about(images, [row["question"] for row in rows])
        print(f"{name}:")
        print(f"  Real images that pass the rule: {shares(images, texts)}")
        print(f"  Decoded from their codes: {shares(map(module.images.image_of, module.images.codes(images)), texts)}")
        for temperature in TEMPERATURES:
            drawn = [one.image for one in module.draw(texts[:DRAWINGS], temperature=temperature)]
            print(f"  Drawings at temperature {temperature}: {shares(drawn, texts[:DRAWINGS])}")
        print(f"  Answers: {np.mean([one == row['answer'] for one, row in zip(answers, rows, strict=True)]):.1%}")
    if options.grid:
        prompts = [f"a {size} {colour} {shape}" for shape in SHAPES for size in RADII for colour in COLOURS]
        write_grid(options.grid, [picture.image for picture in module.draw(prompts)])
