"""One optimizer step's loss as a mean over all its tokens, across accumulation and ranks."""

import lightning as L
import torch
from torch import Tensor

from lightning_lm.models.sharding import local
from lightning_lm.ranks import summed_over_ranks


class StepLoss:
    """Lightning averages the means of micro-batches and of ranks, which over-weights those with few tokens."""

    def __init__(self) -> None:
        self.totals = torch.zeros(2)  # Summed loss and token count of the step so far, over all ranks.
        self.all_finite = torch.tensor(True)

    @property
    def mean(self) -> Tensor:
        return self.totals[0] / self.totals[1].clamp(min=1)

    def add(self, trainer: L.Trainer, loss_sum: Tensor, count: Tensor, batch_idx: int) -> Tensor:
        """Return the loss to call `backward` on. The gradients are then those of the mean over the step so far."""
        totals = summed_over_ranks(torch.stack([loss_sum.detach().float(), count.float()]))
        if batch_idx % trainer.accumulate_grad_batches:
            totals += self.totals
            gradients = [local(p.grad) for p in trainer.lightning_module.parameters() if p.grad is not None]
            if gradients:
                torch._foreach_mul_(gradients, self.totals[1] / totals[1].clamp(min=1))
        self.totals = totals
        self.all_finite = totals[0].isfinite() & self.all_finite
        # Lightning divides by the accumulation, and DDP and FSDP by the ranks.
        return loss_sum * (trainer.accumulate_grad_batches * trainer.world_size / totals[1].clamp(min=1))
