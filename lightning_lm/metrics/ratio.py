"""A mean over tokens or examples, kept as a sum and a count so that batches and ranks of any size weigh right."""

import torch
from torch import Tensor
from torchmetrics import Metric


class Ratio(Metric):
    """Σ total / Σ count, for one number or `size` of them. Not `MeanMetric`, which drops either NaNs or weights."""

    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self, *size: int) -> None:
        super().__init__()
        self.add_state("total", torch.zeros(size), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros(size), dist_reduce_fx="sum")

    def update(self, total: Tensor, count: Tensor) -> None:
        # Not in place: a state that was reset in inference mode could not be changed outside it.
        self.total = self.total + total.detach().float()
        self.count = self.count + count

    def compute(self) -> Tensor:
        return self.total / self.count

    def take(self) -> Tensor:
        """The result over all ranks, after which it starts again."""
        result = self.compute()
        self.reset()
        return result
