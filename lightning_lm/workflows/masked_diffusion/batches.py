"""The types of a diffusion batch, before and after its noise is drawn. Tensors are [rows, positions]."""

from typing import NamedTuple, NotRequired

import torch
from torch import Tensor

from lightning_lm.data.packed_batch import SegmentedBatch
from lightning_lm.workflows.masked_diffusion.blocks.layout import Blocks
from lightning_lm.workflows.masked_diffusion.images.modalities import Dropped
from lightning_lm.workflows.masked_diffusion.objective import Levels


class Noise(NamedTuple):
    """One draw of noise. Its positions are listed on the CPU, since indexing by a mask would wait for a GPU."""

    levels: Levels
    masked: Tensor
    positions: Tensor  # [N]: the masked ones, counted through all rows: those of text, and then those of images.
    text_count: int  # How many of them are text.

    @classmethod
    def of(cls, levels: Levels, masked: Tensor, is_image: Tensor) -> "Noise":
        text, image = ((masked & own).flatten().nonzero()[:, 0] for own in (~is_image, is_image))
        levels = Levels._make(x.float() if x.is_floating_point() else x for x in levels)  # Some devices lack float64.
        return cls(levels, masked, torch.cat([text, image]), len(text))

    @property
    def rows(self) -> Tensor:
        """The row of each masked position."""
        return self.positions // self.masked.shape[1]

    def select(self, values: Tensor) -> Tensor:
        """Return the masked positions' [N, ...] values, out of [rows, positions, ...]."""
        return values.flatten(0, 1).index_select(0, self.positions)

    def spread(self, values: Tensor) -> Tensor:
        """Return [N] values in their places, with 0 at every other position."""
        return values.new_zeros(self.masked.numel()).index_copy(0, self.positions, values).view_as(self.masked)


class DiffusionBatch(SegmentedBatch):
    """A batch as the data module gives it."""

    fixed: NotRequired[Tensor]  # A prompt's tokens, which are never masked.
    framed: NotRequired[bool]  # The rows are MDLM's, whose start token is masked and counted like any other.
    filler: NotRequired[Tensor]  # End tokens that fill a short row.
    places: NotRequired[Tensor]  # 0 at text, and 1 + the cell's number in an image.
    names: NotRequired[list[str]]  # In `predict`, each row's image.


class NoisyBatch(DiffusionBatch):
    """A batch as the losses take it."""

    maskable: Tensor
    counted: Tensor  # The maskable positions that count as tokens.
    noise: list[Noise]  # One for each draw.
    blocks: NotRequired[Blocks]  # With these, `maskable` and the noise have a row for each block.
    dropped: NotRequired[Dropped]  # In training with images, what each row withholds, gives or isolates.
    isolates: NotRequired[bool]  # Whether any row has a modality that sees only itself.
