"""The types of a diffusion batch, before and after its noise is drawn. Tensors are [rows, positions]."""

from typing import NamedTuple, NotRequired

from torch import Tensor

from lightning_lm.data.packed_batch import SegmentedBatch
from lightning_lm.workflows.masked_diffusion.images.modalities import Dropped
from lightning_lm.workflows.masked_diffusion.objective import Levels


class Noise(NamedTuple):
    levels: Levels
    masked: Tensor


class DiffusionBatch(SegmentedBatch):
    """A batch as the data module gives it."""

    fixed: NotRequired[Tensor]  # A prompt's tokens, which are never masked.
    filler: NotRequired[Tensor]  # End tokens that fill a short row.
    places: NotRequired[Tensor]  # 0 at text, and 1 + the cell's number in an image.
    names: NotRequired[list[str]]  # In `predict`, each row's image.


class NoisyBatch(DiffusionBatch):
    """A batch as the losses take it."""

    maskable: Tensor
    counted: Tensor  # The maskable positions that count as tokens.
    noise: list[Noise]  # One for each draw.
    dropped: NotRequired[Dropped]  # In training with images, what each row withholds, gives or isolates.
    isolates: NotRequired[bool]  # Whether any row has a modality that sees only itself.
