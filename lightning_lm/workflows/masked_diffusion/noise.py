"""Noise keyed by a row's position in the run, so that it is the same on any number of ranks and after a resume."""

import math

import numpy as np
import torch
from torch import Tensor

from lightning_lm.randomness import numpy_rng

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def stratified_over_steps(positions: Tensor, rows_per_epoch: int, rows_per_step: int, seed: int) -> Tensor:
    """A uniform number for each row. Those of one optimizer step are evenly spaced, over all its ranks and batches."""
    numbers = []
    for position in positions.tolist():
        epoch, place = divmod(position, rows_per_epoch)
        step, slot = divmod(place, rows_per_step)
        numbers.append((numpy_rng(seed, "times", epoch, step).random() + slot / rows_per_step) % 1)
    return torch.tensor(numbers, dtype=torch.float64)


def evenly_spread(positions: Tensor, draw: int, draws: int, seed: int) -> Tensor:
    """A fixed uniform number for each row of an evaluation. Any stretch of rows covers [0, 1) almost evenly."""
    return (numpy_rng(seed, "evaluation times").random() + positions.double() * _GOLDEN_RATIO + draw / draws) % 1


def token_uniforms(positions: Tensor, maskable: Tensor, *key: int | str) -> Tensor:
    """A uniform number for each maskable token, whatever the padding around it."""
    uniform, allowed = np.ones(maskable.shape), maskable.numpy()
    for row, position in enumerate(positions.tolist()):
        uniform[row, allowed[row]] = numpy_rng(*key, position).random(allowed[row].sum())
    return torch.from_numpy(uniform)
