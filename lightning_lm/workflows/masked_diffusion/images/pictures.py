"""Drawing, captioning and inpainting: each is a pair's template, with other positions left to fill in."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from einops import reduce
from PIL.Image import Image
from torch import Tensor

from lightning_lm.data import tokenizers
from lightning_lm.data.images import ImageLike, as_picture, read_image, upright
from lightning_lm.errors import UserError
from lightning_lm.workflows.masked_diffusion import prompts
from lightning_lm.workflows.masked_diffusion.images.image_tokenizers import ImageTokenizer, restore_image_tokenizer
from lightning_lm.workflows.masked_diffusion.images.rows import SampleLayout


class Picture(NamedTuple):
    image: Image
    caption: str


@dataclass(frozen=True)
class ImageSetup:
    """What a model of text and images keeps of its data."""

    tokenizer: ImageTokenizer
    layout: SampleLayout

    def state(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer.state(), "layout": asdict(self.layout)}

    @classmethod
    def restored(cls, state: dict[str, Any] | None) -> Self | None:
        return state and cls(restore_image_tokenizer(state["tokenizer"]), SampleLayout(**state["layout"]))  # type: ignore[return-value]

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
        rows = self.tokenizer.grid[0]
        white = read_image(mask, rows * max(1, min(shapes[1]) // rows), 1, behind="black") > 127
        cells = reduce(white, "(h a) (w b) 1 -> (h w)", "max", h=rows, w=rows)
        if not cells.any():
            raise UserError("The mask has nothing white in its middle square: expected white where to repaint.")
        return torch.from_numpy(cells)

    def caption_template(self, text_tokenizer: Any, prompt: str, mask_id: int) -> list[int]:
        """Return a caption's tokens, all masked if there is no prompt. Each [MASK] in one is a token to fill in."""
        length = self.layout.caption_length
        if not prompt.strip():
            return [mask_id] * length
        tokens = prompts.tokens_with_masks(text_tokenizer, prompt.strip(), mask_id)
        if len(tokens) > length:
            raise UserError(
                f"The prompt {prompt!r} has {len(tokens)} tokens, and this model's captions have at most {length}. "
                "Shorten it, or use the words and the letter case that it was trained on."
            )
        return self.layout.text(tokens)

    def caption_of(self, text_tokenizer: Any, row: Tensor) -> str:
        tokens, end = row[self.layout.cells :].tolist(), self.layout.end
        return tokenizers.decode(text_tokenizer, tokens[: tokens.index(end)] if end in tokens else tokens).strip()

    def pictures(self, text_tokenizer: Any, rows: Tensor) -> list[Picture]:
        images = self.tokenizer.decode((rows[:, : self.layout.cells] - self.layout.text_ids).cpu().numpy())
        return [
            Picture(as_picture(image), self.caption_of(text_tokenizer, row))
            for image, row in zip(images, rows, strict=True)
        ]


def _named(image: ImageLike, what: str) -> str:
    return f"{what} {image}" if hasattr(image, "__fspath__") or isinstance(image, str) else what
