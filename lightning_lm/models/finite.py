"""Refusing the weights and the outputs of a model that has diverged."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_lm.errors import UserError
from lightning_lm.models.sharding import local

# The largest weights of published models are in the thousands.
LARGEST_SOUND_WEIGHT = 1e6


class DivergedError(UserError):
    """A loss, weight or output is not finite, or has blown up. `problem` is the message without its way out."""

    def __init__(self, problem: str, way_out: str = "Use a checkpoint from before the divergence.") -> None:
        super().__init__(problem, way_out)
        self.problem = problem
        self.way_out = way_out

    def __str__(self) -> str:
        return f"{self.problem} {self.way_out}"


def largest_weight(weights: Iterable[Tensor]) -> float:
    """Return the largest absolute value in this rank's part of the tensors. A NaN counts as infinite."""
    largest = 0.0
    for tensor in map(local, weights):
        if tensor.is_floating_point() and tensor.numel():
            lowest, highest = torch.aminmax(tensor)
            size = float(torch.maximum(-lowest, highest))
            largest = math.inf if math.isnan(size) else max(largest, size)
    return largest


def require_sound_weights(weights: Iterable[Tensor], whose: str) -> None:
    """Refuse weights that must be neither measured nor written out."""
    if largest_weight(weights) > LARGEST_SOUND_WEIGHT:
        raise unsound_weights(whose)


def unsound_weights(whose: str) -> DivergedError:
    return DivergedError(
        f"The weights of {whose} have diverged: some are NaN, infinite or above {LARGEST_SOUND_WEIGHT:,.0f}."
    )


def require_finite_logits(logits: Tensor) -> None:
    """Refuse logits from which no token can be chosen. A logit of −inf only rules its own token out."""
    if not logits.amax(-1).isfinite().all():
        raise DivergedError("The model's logits are non-finite (NaN or infinity), so it has diverged.")
