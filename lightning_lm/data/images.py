"""Images as people have them, as arrays of one size; and arrays as PNG files."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from lightning_lm.errors import UserError

# A file, its bytes, a Pillow image, or 8-bit values in [height, width] or [height, width, channels].
# Or a tensor as torchvision makes it: [channels, height, width], of 8-bit values or of floats from 0 to 1.
ImageLike = Any
IMAGE_MARK = "<image>"  # Where an image stands in a text.
# The side of a square, or a height and a width.
Size = int | Sequence[int]


def height_and_width(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def read_image(
    image: ImageLike, size: Size, channels: int, place: str = "The image", behind: str = "white"
) -> np.ndarray:
    """Return [height, width, channels] 8-bit values: upright, cropped to fit, with `behind` where it is clear."""
    height, width = height_and_width(size)
    picture = upright(image, place)
    if picture.mode in ("F", "LAB"):  # Pillow would clip the first, whose scale is unknown, and garble the second.
        raise UserError(f"{place} has pixels of Pillow's mode {picture.mode}. Save it as grey or RGB, in 8 or 16 bits.")
    if picture.mode.startswith("I"):  # Pillow's conversion would clip 16 bits, and not scale them.
        picture = _from_16_bits(np.asarray(picture), place)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, behind), picture.convert("RGBA"))
    fitted = ImageOps.fit(picture.convert("L" if channels == 1 else "RGB"), (width, height), Image.Resampling.BICUBIC)
    return np.array(fitted).reshape(height, width, channels)


def _from_16_bits(values: np.ndarray, place: str) -> Image.Image:
    """A scanner's 12 or 14 bits are stored as 16, with nothing to say which value is white."""
    if values.min() < 0 or values.max() >= 2**16 or 0 < values.max() < 2**14:
        raise UserError(
            f"{place} has values from {values.min():,} to {values.max():,}, so its scale is unknown: a 16-bit image "
            "is read with 65,535 as white, which would make a 12-bit scan black. Scale it to 16 bits, or save it in 8."
        )
    return Image.fromarray((values / 257).round().astype(np.uint8))


def upright(image: ImageLike, place: str) -> Image.Image:
    try:
        if isinstance(image, torch.Tensor):
            return as_picture(_tensor_pixels(image))
        if isinstance(image, list | np.ndarray):
            return as_picture(np.asarray(image))
        if isinstance(image, Image.Image):
            return ImageOps.exif_transpose(image)
        with Image.open(io.BytesIO(image) if isinstance(image, bytes) else image) as opened:
            if math.prod(opened.size) > (Image.MAX_IMAGE_PIXELS or math.inf):  # Up to twice the limit it only warns.
                raise Image.DecompressionBombError
            return ImageOps.exif_transpose(opened)
    except Image.DecompressionBombError as error:
        raise UserError(f"{place} is beyond Pillow's limit of {Image.MAX_IMAGE_PIXELS:,} pixels. Shrink it.") from error
    except (OSError, ValueError, TypeError, SyntaxError, AttributeError) as error:
        raise UserError(f"{place} cannot be read as an image ({error}). Replace it, or leave it out.") from error


def _tensor_pixels(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.ndim == 3 and len(tensor) in (1, 3, 4):
        tensor = tensor.permute(1, 2, 0)
    if not tensor.is_floating_point():
        return tensor.numpy()
    if not ((tensor >= 0) & (tensor <= 1)).all():
        raise ValueError("expected floats from 0 to 1")
    return (tensor.float() * 255).round().to(torch.uint8).numpy()


def as_picture(pixels: np.ndarray) -> Image.Image:
    pixels = pixels * np.uint8(255) if pixels.dtype == bool else pixels
    if pixels.dtype.kind not in "iu" or pixels.min() < 0 or pixels.max() > 255:
        raise ValueError("expected whole numbers from 0 to 255")
    return Image.fromarray((pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).astype(np.uint8))


def png_bytes(picture: Image.Image) -> bytes:
    picture.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write_grid(file: Path, pictures: Sequence[Image.Image], columns: int = 10, least_side: int = 64) -> None:
    """Small pictures are enlarged by a whole factor."""
    factor = -(-least_side // pictures[0].width)
    width, height = pictures[0].width * factor, pictures[0].height * factor
    columns = min(columns, len(pictures))
    grid = Image.new("RGB", (columns * (width + 2) + 2, -(-len(pictures) // columns) * (height + 2) + 2), "white")
    for index, picture in enumerate(pictures):
        corner = 2 + index % columns * (width + 2), 2 + index // columns * (height + 2)
        grid.paste(picture.resize((width, height), Image.Resampling.NEAREST), corner)
    file.parent.mkdir(parents=True, exist_ok=True)
    grid.save(file)
