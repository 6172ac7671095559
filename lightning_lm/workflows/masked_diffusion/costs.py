"""A batch with its noise, and what each of its positions then costs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_lm.workflows.masked_diffusion.batches import DiffusionBatch, Noise, NoisyBatch
from lightning_lm.workflows.masked_diffusion.denoiser import Denoiser
from lightning_lm.workflows.masked_diffusion.images.modalities import for_each_modality
from lightning_lm.workflows.masked_diffusion.objective import Levels, Objective


class Costs(NamedTuple):
    """What each masked position costs."""

    bound: Tensor  # Its part of the bound.
    cross_entropy: Tensor
    hits: Tensor
    time: Tensor


def true_tokens(batch: Any) -> Tensor:
    """Return what the noise is laid over: the rows, or their blocks."""
    return batch["blocks"].tokens.flatten(0, 1) if "blocks" in batch else batch["input_ids"]


def image_positions(batch: DiffusionBatch) -> Tensor:
    return batch["places"] > 0 if "places" in batch else torch.zeros_like(true_tokens(batch), dtype=torch.bool)


def masked_states(denoiser: Any, batch: NoisyBatch, noise: Noise) -> Tensor:
    """Return the states of the masked positions."""
    if "blocks" in batch:
        clean = batch["input_ids"], batch["segments"], batch["position_ids"]
        return noise.select(denoiser.block_states(*clean, batch["blocks"], noise.masked))
    dropped = batch.get("dropped")
    tokens = batch["input_ids"].masked_fill(
        noise.masked | dropped.withheld if dropped else noise.masked, denoiser.mask_id
    )
    segments = batch["segments"] if batch["needs_mask"] or batch["padded"] else None
    positions = batch["position_ids"] if batch["needs_mask"] else None
    isolated = dropped.isolated if dropped and batch["isolates"] else None
    states = denoiser.states(tokens, noise.levels.masked, segments, positions, batch.get("places"), isolated)
    return noise.select(states)


def masked_costs(denoiser: Denoiser, objective: Objective, batch: NoisyBatch, noise: Noise) -> Costs:
    rows, is_image = noise.rows, noise.select(image_positions(batch))
    levels = Levels._make(values[rows] for values in noise.levels)
    states, targets = masked_states(denoiser, batch, noise), noise.select(true_tokens(batch))
    target, log_total, mask_logit, hits = denoiser.logit_summaries(states, targets, noise.text_count)
    costs = objective.costs(levels, target, log_total, mask_logit, denoiser.choices(is_image))
    return Costs(levels.weight * costs, log_total - target, hits, levels.time)


def training_costs(
    denoiser: Denoiser, objective: Objective, batch: NoisyBatch, emphasis: Tensor
) -> tuple[Tensor, Tensor]:
    """The loss, in which each position counts `emphasis` times; and [rows, positions] costs with no such weight."""
    noise = batch["noise"][0]
    if objective.parameterization == "subs":
        weights = noise.levels.weight[noise.rows]
        states, targets = masked_states(denoiser, batch, noise), noise.select(true_tokens(batch))
        loss, each = denoiser.cross_entropy(states, targets, weights * noise.select(emphasis), noise.text_count)
        each = each * weights
    else:
        each = masked_costs(denoiser, objective, batch, noise).bound
        loss = (each * noise.select(emphasis)).sum()
    prior = prior_costs(denoiser, objective, batch)
    return loss + (prior * emphasis).sum(), prior + noise.spread(each.detach())


def prior_costs(denoiser: Denoiser, objective: Objective, batch: NoisyBatch) -> Tensor:
    text, image = (objective.prior_cost(max(size, 1)) for size in denoiser.sizes)
    return batch["maskable"] * for_each_modality(image_positions(batch), text, image)
