"""The kernel distance (Bińkowski et al. 2018) and the Fréchet distance (Heusel et al. 2017), through torchmetrics.

Both papers use Inception's features. These take any encoder's, as [images, features], so they are not KID and FID.
"""

import warnings

import torch
from torch import Tensor, nn

_LARGEST_SUBSET, _SUBSETS = 1000, 100


class _Features(nn.Identity):
    """Stands for the encoder, which has already run."""

    def __init__(self, features: Tensor) -> None:
        super().__init__()
        self.num_features = features.shape[1]


def kernel_distance(real: Tensor, drawn: Tensor) -> float:
    """Return the unbiased squared MMD under the cubic kernel. For two samples of one source it is 0 on average."""
    from torchmetrics.image.kid import KernelInceptionDistance

    size = min(len(real), len(drawn), _LARGEST_SUBSET)
    subsets = 1 if size == len(real) == len(drawn) else _SUBSETS
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.filterwarnings("ignore", "Metric `Kernel Inception Distance` will save")
        torch.default_generator.manual_seed(0)
        metric = KernelInceptionDistance(_Features(real), subsets, size, sync_on_compute=False)
        metric.update(real.double(), real=True)
        metric.update(drawn.double(), real=False)
        return float(metric.compute()[0])


def frechet_distance(real: Tensor, drawn: Tensor) -> float | None:
    """Return None for too few images: a covariance needs more of them than there are features."""
    from torchmetrics.image.fid import FrechetInceptionDistance

    if min(len(real), len(drawn)) <= real.shape[1]:
        return None
    metric = FrechetInceptionDistance(_Features(real), sync_on_compute=False)
    metric.update(real.double(), real=True)
    metric.update(drawn.double(), real=False)
    return float(metric.compute())
