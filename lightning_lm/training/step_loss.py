"""One optimizer step's loss as a mean over all its tokens, across accumulation and ranks."""

from typing import Any

import lightning as L
import torch
from torch import Tensor

from lightning_lm.data.listed import is_filler
from lightning_lm.errors import UserError
from lightning_lm.models.sharding import local
from lightning_lm.ranks import summed_over_ranks


class StepLoss:
    """Lightning averages the means of micro-batches and of ranks, which over-weights those with few tokens."""

    def __init__(self) -> None:
        # Of the step so far, over all ranks: the summed loss, the tokens, and the summed auxiliary loss.
        self.totals = torch.zeros(3)
        self.all_finite = torch.tensor(True)

    @property
    def mean(self) -> Tensor:
        return self.totals[0] / self.totals[1].clamp(min=1)

    @property
    def auxiliary_mean(self) -> Tensor:
        return self.totals[2] / self.totals[1].clamp(min=1)

    def add(
        self,
        trainer: L.Trainer,
        loss_sum: Tensor,
        count: Tensor,
        batch_idx: int,
        auxiliary: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Return the loss to call `backward` on. The gradients are then those of the mean over the step so far.

        `auxiliary` is from `AuxiliaryLoss.take`. Its term is trained on, once for each token, and is not in `mean`.
        """
        own = [loss_sum.detach().float(), count.float(), torch.zeros_like(count, dtype=torch.float32)]
        if auxiliary is not None:
            balance, term = auxiliary
            own[2], loss_sum = balance * own[1], loss_sum + term * own[1]
        totals = summed_over_ranks(torch.stack(own))
        if batch_idx % trainer.accumulate_grad_batches:
            totals += self.totals
            gradients = [local(p.grad) for p in trainer.lightning_module.parameters() if p.grad is not None]
            if gradients:
                torch._foreach_mul_(gradients, self.totals[1] / totals[1].clamp(min=1))
        self.totals = totals
        self.all_finite = totals[0].isfinite() & self.all_finite
        # Lightning divides by the accumulation, and DDP and FSDP by the ranks.
        return loss_sum * (trainer.accumulate_grad_batches * trainer.world_size / totals[1].clamp(min=1))


def counted(batch: Any, summed: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Return a batch's sum and count, which for a filler are zeros that still reach every gradient."""
    if isinstance(summed, Tensor):
        raise UserError("summed_loss and each of summed_metrics must be a pair of a sum and its count, and not a mean.")
    total, count = summed
    if not isinstance(count, Tensor):
        count = torch.full((), count, device=total.device)  # Copying it there would wait.
    return (total * 0, count * 0) if is_filler(batch) else (total, count)
