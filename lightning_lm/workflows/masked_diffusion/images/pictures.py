"""What a model keeps of its images' data, and with that, images as its ids and back."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from einops import reduce
from PIL.Image import Image
from torch import Tensor

from lightning_lm.data.images import ImageLike, as_picture, read_image, upright
from lightning_lm.errors import UserError
from lightning_lm.settings import plain
from lightning_lm.workflows.masked_diffusion.images.image_tokenizers import ImageTokenizer, restore_image_tokenizer
from lightning_lm.workflows.masked_diffusion.images.rows import SampleKinds, SampleLayout

IMAGES_FORMAT_VERSION = 2


class Picture(NamedTuple):
    image: Image
    caption: str


@dataclass(frozen=True)
class ImageSetup:
    """What a model of text and images keeps of its data."""

    tokenizer: ImageTokenizer
    layout: SampleLayout
    kinds: SampleKinds

    @property
    def longest_sample(self) -> int:
        return self.kinds.most_images * self.layout.cells + self.kinds.most_texts * self.layout.caption_length

    def state(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer.state(), "layout": asdict(self.layout), "kinds": plain(asdict(self.kinds))}

    @classmethod
    def restored(cls, state: dict[str, Any] | None) -> Self | None:
        if not state:
            return None
        kinds = SampleKinds(**state.get("kinds", {}))  # Version 1 has none.
        return cls(restore_image_tokenizer(state["tokenizer"]), SampleLayout(**state["layout"]), kinds)

    def codes(self, images: Sequence[ImageLike]) -> Tensor:
        """Return the images' [n, cells] ids."""
        size, channels = self.tokenizer.size, self.tokenizer.channels
        pixels = np.stack([read_image(image, size, channels, _named(image, "The image")) for image in images])
        return torch.from_numpy(self.tokenizer.encode(pixels)).long() + self.layout.text_ids

    def repainted(self, image: ImageLike, mask: ImageLike) -> Tensor:
        """Return for each cell whether the mask is white anywhere in it."""
        shapes = [upright(one, _named(one, what)).size for one, what in ((image, "The image"), (mask, "The mask"))]
        if not math.isclose(*(width / height for width, height in shapes), rel_tol=0.02):
            raise UserError(
                f"The mask is {shapes[1][0]}×{shapes[1][1]}: expected the image's shape, {shapes[0][0]}×{shapes[0][1]}."
            )
        # At its own resolution, so that a thin stroke is not averaged away.
        (rows, columns), (width, height) = self.tokenizer.grid, shapes[1]
        side = max(1, min(height // rows, width // columns))
        white = read_image(mask, (rows * side, columns * side), 1, behind="black") > 127
        cells = reduce(white, "(h a) (w b) 1 -> (h w)", "max", h=rows, w=columns)
        if not cells.any():
            raise UserError(
                "The mask has nothing white in the part that the model sees: expected white where to repaint."
            )
        return torch.from_numpy(cells)

    def image_of(self, ids: Tensor) -> Image:
        return as_picture(self.tokenizer.decode((ids[None] - self.layout.text_ids).cpu().numpy())[0])


def _named(image: ImageLike, what: str) -> str:
    return f"{what} {image}" if hasattr(image, "__fspath__") or isinstance(image, str) else what
