"""Judges a run of masked_diffusion/digits: its captions of unseen digits, and its drawings by another classifier.

python -m benchmarks.digits runs/masked_diffusion-digits [--grid digits.png]
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.svm import SVC

from lightning_lm import MaskedDiffusionModule, RunFolder, TextImageDataModule
from lightning_lm.data.images import write_grid

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
EACH = 30

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--grid", type=Path)
    options = parser.parse_args()
    module = MaskedDiffusionModule.from_run(options.run)
    data = TextImageDataModule(**{**RunFolder(options.run).config()["data"]["init_args"], "seed": module.seed})
    data.setup()
    images, references = zip(*data.captioned_images(10_000), strict=True)
    right = [caption in own for caption, own in zip(module.caption(images), references, strict=True)]
    print(f"Captioned right: {np.mean(right):.1%} of {len(right)} unseen digits")

    digits = load_digits()
    pictures = [picture.image for picture in module.draw(NAMES * EACH)]
    drawn = np.stack([np.asarray(picture) for picture in pictures])
    judged = SVC(gamma=0.001).fit(digits.data, digits.target).predict(drawn.reshape(len(drawn), -1) * (16 / 255))
    codes = module.images.tokenizer.encode(drawn[..., None])
    real = module.images.tokenizer.encode((digits.images[..., None] * (255 / 16)).round())
    print(
        f"Recognized by an SVM: {np.mean(judged == np.arange(len(drawn)) % 10):.1%} of {len(drawn)} drawings, of which "
        f"{len(np.unique(codes, axis=0))} differ and {(codes[:, None] == real).all(-1).any(1).sum()} copy a real digit"
    )
    if options.grid:
        write_grid(options.grid, pictures[:40])
