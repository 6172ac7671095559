"""The network's passes in one evaluation. With a sharded model, a rank that is done idles until all are."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_lm.models.memory_budget import MemoryBudget
from lightning_lm.models.modes import device_of
from lightning_lm.models.scoring import rows_per_pass
from lightning_lm.workflows.masked_diffusion.blocks.layout import Blocks

Item = TypeVar("Item")
Result = TypeVar("Result")


class Passes:
    """Use it inside `call_gathered`. Each method that reads is the denoiser's of the same name."""

    def __init__(self, denoiser: Any) -> None:
        self.denoiser, self.device = denoiser, device_of(denoiser.model)
        self.budget = MemoryBudget(denoiser.model)

    def states(self, tokens: Tensor, levels: Tensor) -> Tensor:
        self.budget.from_each_rank(True)
        return self.denoiser.states(tokens.to(self.device), levels)

    def read(self, tokens: Tensor, positions: Tensor, allowed: Tensor, cache: Any) -> Tensor:
        self.budget.from_each_rank(True)
        return self.denoiser.read(tokens, positions, allowed, cache)

    def block_states(
        self, tokens: Tensor, segments: Tensor, positions: Tensor, blocks: Blocks, masked: Tensor
    ) -> Tensor:
        self.budget.from_each_rank(True)
        clean = (part.to(self.device) for part in (tokens, segments, positions))
        moved = Blocks._make(part.to(self.device) for part in blocks)
        return self.denoiser.block_states(*clean, moved, masked.to(self.device))

    def finish(self) -> None:
        while any(self.budget.from_each_rank(False)):
            self.denoiser.states(torch.full((1, 2), self.denoiser.mask_id, device=self.device), torch.zeros(1))

    def map(
        self, function: Callable[[Sequence[Item]], Iterable[Result]], items: Sequence[Item], width: int
    ) -> list[Result]:
        size = rows_per_pass(self.denoiser.model, width)
        batches = (items[at : at + size] for at in range(0, len(items), size))
        return [result for batch in batches for result in self.budget.map_alone(function, batch, width)]

    # Of the states and true tokens of some masks' positions, in order.

    def summaries_of(self, states: Tensor, targets: Tensor, masks: Sequence[Tensor]) -> Iterable[Tensor]:
        """Return each mask's `logit_summaries`."""
        summaries = self.denoiser.logit_summaries(states, targets, len(targets))
        return summaries.cpu().split([int(masked.sum()) for masked in masks], dim=1)

    def surest_of(self, states: Tensor, targets: Tensor, masks: Sequence[Tensor]) -> Iterable[int | None]:
        """Return the place in each mask of the token that the model is surest of, or None if that one is wrong."""
        best = [logits.log_softmax(-1).max(-1) for logits in self.denoiser.logit_chunks(states)]
        counts = [int(masked.sum()) for masked in masks]
        confidences = torch.cat([own.values for own in best]).cpu().split(counts)
        hits = (torch.cat([own.indices for own in best]) == targets).cpu().split(counts)
        places = []
        for masked, confidence, hit in zip(masks, confidences, hits, strict=True):
            chosen = int(confidence.argmax())
            places.append(int(masked.nonzero()[chosen]) if hit[chosen] else None)
        return places
