"""What training adds for rows of text and images: loss weights, and a modality dropped, isolated or given.

After Swerdlow et al. (2025), "Unified Multimodal Discrete Diffusion". Tensors with a last dimension of 2 hold the
text's entry and then the images'.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_lm.errors import UserError, require_at_least, require_share
from lightning_lm.metrics.ratio import Ratio
from lightning_lm.randomness import numpy_rng


def for_each_modality(is_image: Tensor, text: float, image: float) -> Tensor:
    """Return each position's value in float32, since under "bf16-true" the default type has three digits."""
    return torch.full_like(is_image, text, dtype=torch.float32).masked_fill(is_image, image)


class Dropped(NamedTuple):
    withheld: Tensor  # [rows, positions]: masked in the input whatever the noise, and in no loss.
    given: Tensor  # [rows, positions]: never masked.
    isolated: Tensor  # [rows, 2]: whether that modality sees only itself.

    @property
    def untouched(self) -> Tensor:
        return ~(self.withheld.any(1) | self.given.any(1) | self.isolated.any(1))


@dataclass(frozen=True)
class Modalities:
    """See `MaskedDiffusionModule` for the settings."""

    text_weight: float
    image_weight: float
    modality_dropout: float
    modality_isolation: float
    text_given: float = 0.0
    image_given: float = 0.0

    def __post_init__(self) -> None:
        require_at_least(0, text_weight=self.text_weight, image_weight=self.image_weight)
        require_share(modality_dropout=self.modality_dropout, modality_isolation=self.modality_isolation)
        require_share(text_given=self.text_given, image_given=self.image_given)
        if self.modality_dropout + self.text_given + self.image_given > 1 + 1e-9:
            raise UserError(
                "modality_dropout, text_given and image_given are shares of the same rows. Lower their sum to 1."
            )

    def weights(self, is_image: Tensor) -> Tensor:
        return for_each_modality(is_image, self.text_weight, self.image_weight)

    def drop(self, is_image: Tensor, real: Tensor, positions: Tensor, seed: int) -> Dropped:
        """Draw each row's fate from its position in the run. A row of one modality has none to spare."""
        draws = torch.from_numpy(np.stack([numpy_rng(seed, "modalities", at).random(4) for at in positions.tolist()]))
        has_both = (is_image & real).any(1, keepdim=True) & (~is_image & real).any(1, keepdim=True)
        withheld = has_both & (draws[:, :1] < self.modality_dropout) & (is_image == (draws[:, 1:2] < 0.5)) & real
        # From the other end of the same draw, so that a row has one fate.
        rest = 1 - draws[:, :1]
        given = torch.where(
            is_image, (rest > self.text_given) & (rest <= self.text_given + self.image_given), rest <= self.text_given
        )
        return Dropped(withheld, has_both & given & real, has_both & (draws[:, 2:] < self.modality_isolation))


class ModalityLosses(Ratio):
    """Each modality's part of the bound for one of its own tokens, with no weight on it."""

    def __init__(self) -> None:
        super().__init__(2)

    def add(self, costs: Tensor, counted: Tensor, is_image: Tensor) -> None:
        """Add a batch, of which all three are [rows, positions]."""
        kinds = torch.stack([~is_image, is_image])
        self.update((costs * kinds).sum((1, 2)), (counted & kinds).sum((1, 2)))

    def take_named(self, split: str) -> dict[str, float]:
        losses = zip(("text", "image"), self.take().tolist(), strict=True)
        return {f"{split}/{name}_loss": loss for name, loss in losses if not math.isnan(loss)}
