"""The bound on a continuation's log-likelihood after a clean context, as a weighted sum over ways to mask it.

For SUBS with no time it is the mean log-likelihood over all orders of unmasking (Nie et al. 2025). Otherwise it is the
`Objective`'s own bound over the continuation's positions, with its sum or integral over time and its end terms.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_lm.workflows.masked_diffusion.objective import Levels, Objective

DRAWS = 128
# The points of the integral over time, where every mask is tried at each. With fewer, the draws are used.
_FEWEST_TIMES, _MOST_TIMES = 16, 32


class Maskings(NamedTuple):
    """[count, length] masks, and for each its level of noise and its weight in the sum."""

    masked: Tensor
    levels: Levels


def maskings(objective: Objective, length: int, seed: int, draws: int = DRAWS) -> Maskings:
    """Return every mask if that takes about `draws` passes or fewer, and otherwise that many seeded draws."""
    objective = objective.for_evaluation()
    times = draws // (2**length - 1)
    if objective.ignores_time and times:
        return _every_count(length)
    if not objective.ignores_time and times >= (objective.steps or _FEWEST_TIMES):
        return _at_every_time(_times(objective, min(times, _MOST_TIMES)), length)
    return _drawn(objective, length, seed, draws)


def lower_bound(objective: Objective, ways: Maskings, summaries: Tensor, real_tokens: int) -> float:
    """Return the bound from the `Denoiser.logit_summaries` of all masked positions, in the order of the masks."""
    objective = objective.for_evaluation()
    rows = ways.masked.nonzero()[:, 0]
    levels = Levels._make(values[rows] for values in ways.levels)
    target, log_total, mask_logit, _ = summaries.double()
    costs = objective.costs(levels, target, log_total, mask_logit, real_tokens)
    return -float((levels.weight * costs).sum()) - ways.masked.shape[1] * objective.prior_cost(real_tokens)


def _every_mask(length: int) -> Tensor:
    return (torch.arange(1, 2**length)[:, None] >> torch.arange(length)) % 2 == 1


def _every_count(length: int) -> Maskings:
    masked = _every_mask(length)
    counts = masked.sum(1)
    weight = torch.tensor([1 / (count * math.comb(length, count)) for count in counts.tolist()], dtype=torch.float64)
    share = counts.double() / length
    return Maskings(masked, Levels(share, share, share, weight, torch.zeros_like(counts, dtype=torch.bool)))


def _times(objective: Objective, points: int) -> Levels:
    """Return levels whose weighted sum is the sum or the integral over time, with the reconstruction at t = 0."""
    schedule, (first, last) = objective.schedule, objective.schedule.ends
    if objective.steps:
        steps = schedule.masked(torch.linspace(0, 1, objective.steps + 1, dtype=torch.float64))
        masked, masked_next, revealed = steps[1:], steps[:-1], steps.diff()
    else:
        # Gauss-Legendre in an angle, which crowds the points at both ends, where the costs have logarithms.
        nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(points))
        angle = (nodes + 1) * math.pi / 4
        masked = masked_next = first + (last - first) * angle.sin() ** 2
        revealed = weights * (last - first) * (2 * angle).sin() * math.pi / 4
    reconstructs = torch.zeros_like(masked, dtype=torch.bool)
    levels = Levels(schedule.time(masked), masked, masked_next, revealed / masked, reconstructs)
    if not first:
        return levels
    at_start = (0.0, first, first, 1.0, True)
    return Levels._make(torch.cat([own, own.new_tensor([one])]) for own, one in zip(levels, at_start, strict=True))


def _at_every_time(times: Levels, length: int) -> Maskings:
    masks = _every_mask(length)
    levels = Levels._make(values.repeat_interleave(len(masks)) for values in times)
    masked = masks.repeat(len(times.masked), 1)
    counts = masked.sum(1)
    chance = levels.masked**counts * (1 - levels.masked) ** (length - counts)
    return Maskings(masked, levels._replace(weight=levels.weight * chance))


def _drawn(objective: Objective, length: int, seed: int, draws: int) -> Maskings:
    rng = np.random.default_rng(seed)
    uniform = torch.from_numpy((np.arange(draws) + rng.random()) / draws)
    levels = objective.levels(uniform, torch.full((draws,), length))
    if objective.ignores_time:
        counts = (levels.masked * length).round().long()
    else:  # One token is always masked, and the weight makes up for it. Otherwise the noise would grow as 1 / m.
        counts = 1 + torch.from_numpy(rng.binomial(length - 1, levels.masked.numpy()))
    # Each draw masks the next tokens of a random ring, so that an unlikely token is masked as often as the others.
    rings = np.stack([rng.permutation(length) for _ in range(math.ceil(draws / length))])
    places = torch.from_numpy(rings.repeat(length, axis=0)[:draws])
    masked = (places - (counts.cumsum(0) - counts)[:, None]) % length < counts[:, None]
    return Maskings(masked, levels._replace(weight=levels.weight * levels.masked * length / counts / draws))
