"""The image tokenizer that a data module's settings ask for."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lightning_lm.data.cache import cached_folder
from lightning_lm.data.images import Size
from lightning_lm.errors import UserError, require_at_least, require_choice
from lightning_lm.files import write_json
from lightning_lm.randomness import numpy_rng
from lightning_lm.workflows.masked_diffusion.images.image_tokenizers import (
    ImageTokenizer,
    KMeansPatches,
    PixelLevels,
    PretrainedVQ,
    images_to_fit,
    plain_size,
    require_tiling,
    restore_image_tokenizer,
)
from lightning_lm.workflows.masked_diffusion.images.sources.catalog import Catalog
from lightning_lm.workflows.masked_diffusion.images.vq_models import vq_shape

_MOST_PIXEL_CODES = 2**16


@dataclass(frozen=True)
class CodeSettings:
    """See `TextImageDataModule` for the settings."""

    image_tokenizer: str
    image_size: Size
    channels: int | None
    levels: int
    patch_size: int
    codebook_size: int

    def __post_init__(self) -> None:
        sides = [self.image_size] if isinstance(self.image_size, int) else self.image_size
        if not isinstance(self.image_size, int) and (not isinstance(sides, list) or len(sides) != 2):
            raise UserError(f"image_size={self.image_size!r}: expected a square's side, or [height, width].")
        require_choice("channels", self.channels, (1, 3, None))
        require_at_least(2, levels=self.levels, codebook_size=self.codebook_size)
        require_at_least(1, image_size=min(sides), patch_size=self.patch_size)
        if self.image_tokenizer == "kmeans":
            require_tiling(self.image_size, self.patch_size, f"With patch_size={self.patch_size} a code")
        if self.image_tokenizer == "pixels":
            self._require_few_pixel_codes(self.channels or 1)

    @property
    def size(self) -> Size:
        return plain_size(self.image_size)

    def fitted(self, catalog: Catalog, images: np.ndarray) -> ImageTokenizer:
        """Return the tokenizer for these training images of the catalog."""
        name, size = self.image_tokenizer, self.size
        if not len(images):
            raise UserError(f"{catalog.source} leaves no image to train on. For text, use MaskedDiffusionDataModule.")
        is_grey = name in ("pixels", "kmeans") and not catalog.survey(size).has_colour.any()
        channels = self.channels or (1 if is_grey else 3)
        if name == "pixels":
            self._require_few_pixel_codes(channels)
            return PixelLevels(size, channels, self.levels)
        fitted_on = numpy_rng("images").permutation(images)[: images_to_fit(size, channels)].tolist()
        pixels = catalog.pixels(size, channels, fitted_on)
        if name != "kmeans":
            return PretrainedVQ.fit(name, size, channels, pixels)
        settings = self.patch_size, self.codebook_size

        def build(folder: Path) -> None:
            write_json(folder / "patches.json", KMeansPatches.fit(pixels, *settings).state())

        folder = cached_folder("patches", [[catalog.hashes[at] for at in fitted_on], size, channels, settings], build)
        return restore_image_tokenizer(json.loads((folder / "patches.json").read_bytes()))

    def unfitted(self) -> ImageTokenizer:
        """Return one with the grid and the most codes that the settings allow. Images are in colour unless they say."""
        name, channels = self.image_tokenizer, self.channels or 3
        if name == "pixels":
            return PixelLevels(self.size, channels if self.levels**channels <= _MOST_PIXEL_CODES else 1, self.levels)
        if name == "kmeans":
            return KMeansPatches(self.size, channels, self.patch_size, np.zeros((self.codebook_size, 0), np.uint8))
        side, codes = vq_shape(name)
        return PretrainedVQ(self.size, channels, name, commit="", side=side, codes=codes, patches=None)

    def ask_for(self, tokenizer: ImageTokenizer) -> bool:
        name, channels = self.image_tokenizer, self.channels or tokenizer.channels
        if name == "pixels":
            return tokenizer == PixelLevels(self.size, channels, self.levels)
        if (tokenizer.size, tokenizer.channels) != (self.size, channels):
            return False
        if name == "kmeans":
            return isinstance(tokenizer, KMeansPatches) and tokenizer.side == self.patch_size
        return isinstance(tokenizer, PretrainedVQ) and tokenizer.name in (name, str(Path(name).resolve()))

    def _require_few_pixel_codes(self, channels: int) -> None:
        if self.levels > 256 or self.levels**channels > _MOST_PIXEL_CODES:
            raise UserError(
                f"levels={self.levels} with {channels} channels: expected at most 256 in grey, and 40 in colour."
            )
