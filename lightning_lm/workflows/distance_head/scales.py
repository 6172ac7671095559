"""What a new probe takes from the training rows: the scales of its inputs and outputs, its prior, and class weights."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lightning_lm.randomness import numpy_rng
from lightning_lm.workflows.distance_head.probes import CONTROL, Probes
from lightning_lm.workflows.distance_head.rows import TokenRows
from lightning_lm.workflows.distance_head.targets import Target

_STANDARDIZED_ON = 2**24  # Input numbers, of a seeded sample of the training rows.


def class_weights(asked: Literal["balanced"] | list[float], training: TokenRows, target: Target) -> Tensor:
    """Return each class's weight, scaled to a mean of 1 over the rows."""
    shares = _class_shares(training, target)
    weights = 1 / shares if asked == "balanced" else torch.tensor(asked)
    return weights / (weights * shares).sum()


def fit_scales(probes: Probes, training: TokenRows, target: Target, weights: Tensor | None, seed: int) -> None:
    width = len(probes.probes[CONTROL].mean)  # type: ignore[arg-type]
    sample = numpy_rng(seed, "standardize").permutation(len(training))[: max(4096, _STANDARDIZED_ON // width)]
    probes.standardize(map(training.batch, np.array_split(np.sort(sample), -(-len(sample) // 256))))
    if probes.prior:
        columns = training.take(np.arange(len(training)), "small_entropy", "token")
        probes.prior.fit(columns["small_entropy"], columns["token"], training.extras["label"])
    if target.classes:
        probes.offset.copy_((_class_shares(training, target) * (1 if weights is None else weights)).log())
    elif not probes.corrects_logits:
        probes.offset.fill_(training.extras["label"].mean(dtype=float))
        probes.scale.fill_(training.extras["label"].std(dtype=float))


def _class_shares(training: TokenRows, target: Target) -> Tensor:
    sizes = np.bincount(training.extras["label"].astype(int), minlength=target.classes or 0)
    return torch.tensor(np.maximum(sizes, 0.5) / sizes.sum(), dtype=torch.float32)
