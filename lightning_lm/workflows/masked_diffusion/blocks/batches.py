"""A batch's blocks with their noise. Each block counts as a row, in which exactly k of n tokens are masked."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_lm.workflows.masked_diffusion.batches import NoisyBatch
from lightning_lm.workflows.masked_diffusion.blocks.layout import Blocks, divided, slots_used

_SILVER_RATIO = math.sqrt(2) - 1  # Rows are spread by the golden one.


def in_blocks(batch: NoisyBatch, denoiser: Any, window: int, end: int | None, training: bool) -> NoisyBatch:
    """Return the batch with the blocks of its `counted` tokens. Of filler, only what ends the last block is kept."""
    scored, tokens = batch["counted"], batch["input_ids"]
    if "filler" in batch:
        scored = scored | (batch["filler"] & F.pad((scored & (tokens != end))[:, :-1], (1, 0)))
    blocks = divided(tokens, scored, batch["position_ids"], denoiser.size, window, end)
    found: NoisyBatch = {**batch, "blocks": blocks, "maskable": blocks.used.flatten(0, 1)}
    if "filler" in batch:  # No block reads it, but a model may choose its rotary table by the highest position.
        found["position_ids"] = batch["position_ids"].masked_fill(batch["filler"] & ~scored, 0)
    if training:  # For counting the pass's FLOPs, and for a mixture of experts, which balances all its tokens.
        slots = slots_used(blocks, denoiser.is_anchored).flatten(1)
        found["attention_mask"] = torch.cat([batch["attention_mask"], slots], 1)
    return found


def first_prompt(batch: NoisyBatch) -> list[int]:
    """Return the tokens before the first row's first block."""
    first = int(batch["blocks"].starts[0, 0]) if batch["blocks"].used[0].any() else 0
    return batch["input_ids"][0, :first][batch["segments"][0, :first] > 0].tolist()


def spread_over_blocks(uniform: Tensor, blocks: Blocks) -> Tensor:
    """Return a uniform number for each block, from one for each row. Those of any row cover [0, 1) almost evenly."""
    return (uniform[:, None] + torch.arange(blocks.starts.shape[1]) * _SILVER_RATIO).flatten() % 1
