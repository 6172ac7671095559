"""8-bit images, [n, height, width, channels], as codes on a grid, [n, cells] row by row, and back."""

import base64
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from einops import rearrange
from PIL.Image import Image

from lightning_lm.data.cache import digest
from lightning_lm.data.images import Size, as_picture, height_and_width
from lightning_lm.errors import UserError
from lightning_lm.workflows.masked_diffusion.images.vq_models import VQNetwork, load_vq

_MOST_FITTED_NUMBERS = 2**25
_DECODED_AT_ONCE = 64


@dataclass(frozen=True)
class ImageTokenizer:
    size: Size  # As `plain_size` gives it.
    channels: int

    @property
    def shape(self) -> tuple[int, int]:
        return height_and_width(self.size)

    @property
    def codebook_size(self) -> int:
        raise NotImplementedError

    @property
    def grid(self) -> tuple[int, int]:
        raise NotImplementedError

    def encode(self, images: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def decode(self, codes: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    @property
    def cells(self) -> int:
        return self.grid[0] * self.grid[1]

    def state(self) -> dict[str, Any]:
        """Plain values for `restore_image_tokenizer`."""
        own = {name: getattr(self, name) for name in self.__dataclass_fields__}
        packed = {name: base64.b64encode(v.tobytes()).decode() for name, v in own.items() if isinstance(v, np.ndarray)}
        return {"kind": type(self).__name__, **own, **packed}

    @cached_property
    def fingerprint(self) -> str:
        return digest({name: value for name, value in self.state().items() if name != "name"})


@dataclass(frozen=True)
class PixelLevels(ImageTokenizer):
    """A code for each pixel, with each channel rounded to one of `levels` values."""

    levels: int

    @property
    def codebook_size(self) -> int:
        return self.levels**self.channels

    @property
    def grid(self) -> tuple[int, int]:
        return self.shape

    def encode(self, images: np.ndarray) -> np.ndarray:
        steps = np.rint(images * ((self.levels - 1) / 255)).astype(int)
        return (steps @ self.levels ** np.arange(self.channels)).reshape(len(images), -1)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        steps = codes[..., None] // self.levels ** np.arange(self.channels) % self.levels
        return np.rint(steps * (255 / (self.levels - 1))).astype(np.uint8).reshape(-1, *self.shape, self.channels)


@dataclass(frozen=True)
class KMeansPatches(ImageTokenizer):
    """A code for each square patch: the nearest of `patches`, [codes, side × side × channels]."""

    side: int
    patches: np.ndarray = field(repr=False)

    @classmethod
    def fit(cls, images: Iterable[np.ndarray], side: int, codes: int) -> "KMeansPatches":
        from sklearn.cluster import MiniBatchKMeans

        sample = np.stack(list(images))
        distinct, copies = np.unique(_cut(sample, side), axis=0, return_counts=True)
        if len(distinct) > codes:
            found = MiniBatchKMeans(codes, batch_size=4096, n_init=1, random_state=0)
            distinct = found.fit(distinct.astype(np.float32), sample_weight=copies).cluster_centers_
        return cls(
            plain_size(sample.shape[1:3]),
            sample.shape[3],
            side,
            np.unique(np.rint(distinct).clip(0, 255).astype(np.uint8), axis=0),
        )

    @property
    def codebook_size(self) -> int:
        return len(self.patches)

    @property
    def grid(self) -> tuple[int, int]:
        return self.shape[0] // self.side, self.shape[1] // self.side

    def encode(self, images: np.ndarray) -> np.ndarray:
        # Whole numbers in float64 give the same code on every machine.
        patches = self.patches.astype(float)
        lengths = (patches**2).sum(1)
        return np.stack([(lengths - _cut(image[None], self.side) @ (2 * patches.T)).argmin(1) for image in images])

    def decode(self, codes: np.ndarray) -> np.ndarray:
        return _joined(self.patches[codes], self.grid[0], self.channels)


@dataclass(frozen=True)
class PretrainedVQ(ImageTokenizer):
    """diffusers' `VQModel`, or Chameleon's. transformers has no decoder for that one, so `patches` stand in."""

    name: str
    commit: str
    side: int
    codes: int
    patches: np.ndarray | None = field(repr=False)

    @classmethod
    def fit(cls, name: str, size: Size, channels: int, images: Iterable[np.ndarray]) -> "PretrainedVQ":
        """`images` are read only for a model with no decoder."""
        network = load_vq(name)
        require_tiling(size, network.side, f"Each code of {name}")
        if channels != network.channels:
            raise UserError(f"{name} needs channels={network.channels}. Set that.")
        settings = size, network.channels, network.name, network.commit, network.side, network.codes
        if network.decode is not None:
            return cls(*settings, None)
        encoder, copies = cls(*settings, None), np.zeros(network.codes)
        totals = np.zeros((network.codes, network.side**2 * network.channels))
        for image in images:
            codes = encoder.encode(image[None])[0]
            np.add.at(totals, codes, _cut(image[None], network.side))
            np.add.at(copies, codes, 1)
        return cls(
            *settings, np.where(copies[:, None] > 0, totals / copies.clip(min=1)[:, None], 128).round().astype(np.uint8)
        )

    @property
    def codebook_size(self) -> int:
        return self.codes

    @property
    def grid(self) -> tuple[int, int]:
        return self.shape[0] // self.side, self.shape[1] // self.side

    @property
    def _network(self) -> VQNetwork:
        return load_vq(self.name, self.commit)

    def encode(self, images: np.ndarray) -> np.ndarray:
        scaled = rearrange(torch.tensor(images), "n h w c -> n c h w") / 127.5 - 1
        return self._network.run(self._network.encode, scaled).reshape(len(images), self.cells).numpy()

    def decode(self, codes: np.ndarray) -> np.ndarray:
        if self.patches is not None:
            return _joined(self.patches[codes], self.grid[0], self.channels)
        scaled = self._network.run(self._network.decode, torch.tensor(codes).long().reshape(-1, *self.grid))
        return rearrange(((scaled + 1) * 127.5).round().clamp(0, 255), "n c h w -> n h w c").to(torch.uint8).numpy()


@dataclass(frozen=True)
class DecodedImages(Sequence[Image]):
    """The images of these `numbers` in a store of codes. Each is decoded when it is asked for."""

    tokenizer: ImageTokenizer
    codes: Any
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        codes = np.stack([self.codes[number] for number in np.atleast_1d(self.numbers[index]).tolist()])
        images = list(map(as_picture, self.tokenizer.decode(codes)))
        return images if isinstance(index, slice) else images[0]

    def __iter__(self) -> Iterator[Image]:
        for at in range(0, len(self), _DECODED_AT_ONCE):
            yield from self[at : at + _DECODED_AT_ONCE]


def restore_image_tokenizer(state: dict[str, Any]) -> ImageTokenizer:
    kinds = {kind.__name__: kind for kind in (PixelLevels, KMeansPatches, PretrainedVQ)}
    own = {name: value for name, value in state.items() if name != "kind"}
    if own.get("patches") is not None:
        own["patches"] = np.frombuffer(base64.b64decode(own["patches"]), np.uint8).reshape(
            -1, own["side"] ** 2 * own["channels"]
        )
    return kinds[state["kind"]](**own)


def plain_size(size: Size) -> Size:
    """Return a square's side, and otherwise a list of the height and the width."""
    height, width = height_and_width(size)
    return height if height == width else [height, width]


def require_tiling(size: Size, side: int, code: str) -> None:
    height, width = height_and_width(size)
    if height % side or width % side:
        nearest = plain_size([max(1, round(length / side)) * side for length in (height, width)])
        raise UserError(
            f"{code} covers {side} × {side} pixels, which cannot tile image_size={size}. Give a size that {side} "
            f"divides, such as {nearest}."
        )


def images_to_fit(size: Size, channels: int) -> int:
    return max(256, _MOST_FITTED_NUMBERS // (math.prod(height_and_width(size)) * channels * 8))


def _cut(images: np.ndarray, side: int) -> np.ndarray:
    return rearrange(images, "n (h a) (w b) c -> (n h w) (a b c)", a=side, b=side)


def _joined(patches: np.ndarray, rows: int, channels: int) -> np.ndarray:
    side = round((patches.shape[-1] / channels) ** 0.5)
    return rearrange(patches, "n (h w) (a b c) -> n (h a) (w b) c", h=rows, a=side, c=channels)
