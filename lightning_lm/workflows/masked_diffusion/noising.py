"""From a batch on the CPU to the same with its noise: which tokens may be masked, and which are in each draw."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, tensor

from lightning_lm.data.packing import IGNORED
from lightning_lm.workflows.masked_diffusion import costs
from lightning_lm.workflows.masked_diffusion import noise as keyed
from lightning_lm.workflows.masked_diffusion.batches import Noise
from lightning_lm.workflows.masked_diffusion.blocks.batches import spread_over_blocks
from lightning_lm.workflows.masked_diffusion.objective import Objective


def maskable_tokens(batch: Any, start_tokens: Sequence[int], is_anchored: bool, answers_only: bool) -> Tensor:
    """Return all but padding and what the model is given: a prompt, and a start token as a causal model has it."""
    maskable = batch["attention_mask"].bool() & ~batch.get("fixed", tensor(False))
    if answers_only:
        maskable &= batch["labels"] != IGNORED
    if is_anchored:  # Nothing predicts a text's first token.
        maskable &= batch["position_ids"] > 0
    for start in () if "framed" in batch else start_tokens:
        maskable &= (batch["position_ids"] > 0) | (batch["input_ids"] != start)
    return maskable


def drawn_noise(
    batch: Any, objective: Objective, uniform: Tensor, positions: Tensor, key: Sequence[int | str]
) -> Noise:
    """Return one draw for a batch that has `maskable`, from a uniform number and a place in the run for each row."""
    maskable = batch["maskable"]
    by_token = keyed.token_uniforms(positions, maskable.view(len(uniform), -1), *key).view_as(maskable)
    if "blocks" in batch:
        uniform = spread_over_blocks(uniform, batch["blocks"])
    levels = objective.levels(uniform, maskable.sum(1))
    return Noise.of(levels, objective.mask(levels, by_token, maskable), costs.image_positions(batch))
