"""How a row is divided into blocks, and how the row and its noised blocks are laid side by side for one pass.

It departs from BD3-LM in two ways. The clean copy is causal, so a pretrained model's states stay as they were and a
block may start anywhere. And a model that predicts the next token gets an anchor before each noised block: a copy of
the clean token before it, whose output predicts the block's first token. Shapes: K blocks in a row, N tokens in each.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_lm.workflows.masked_diffusion.attention import Rule


class Blocks(NamedTuple):
    """A row with fewer than K blocks is padded with unused ones."""

    starts: Tensor  # [rows, K]: where in its row each block begins.
    tokens: Tensor  # [rows, K, N]
    used: Tensor  # [rows, K, N]

    @classmethod
    def of(cls, rows: Sequence[Sequence[tuple[int, Sequence[int]]]], size: int) -> "Blocks":
        """Return the blocks that are listed for each row as their starts and tokens."""
        shape = len(rows), max(1, *map(len, rows))
        starts, tokens, used = (
            np.ones(shape, np.int64),
            np.zeros((*shape, size), np.int64),
            np.zeros((*shape, size), bool),
        )
        for row, listed in enumerate(rows):
            for number, (start, own) in enumerate(listed):
                starts[row, number] = start
                tokens[row, number, : len(own)] = own
                used[row, number, : len(own)] = True
        return cls(*map(torch.from_numpy, (starts, tokens, used)))


class SideBySide(NamedTuple):
    """[rows, positions] inputs: the clean row, and then each block's slots."""

    tokens: Tensor
    positions: Tensor
    rule: Rule


def divided(tokens: Tensor, scored: Tensor, positions: Tensor, size: int, window: int, end: int | None) -> Blocks:
    """Return the blocks of a batch on the CPU. A new one starts with each stretch of `scored` tokens.

    A stretch's last block is filled with the `end` token, since a short one would give away where the text ends. Only
    the `window` cuts a block short, and that depends on no token.
    """
    rows = []
    for own, is_scored, places in zip(tokens.tolist(), scored.numpy(), positions.numpy(), strict=True):
        goes_on = np.r_[False, is_scored[:-1] & is_scored[1:] & (places[1:] > 0), False]
        firsts, lasts = np.flatnonzero(is_scored & ~goes_on[:-1]), np.flatnonzero(is_scored & ~goes_on[1:])
        blocks = []
        for first, stop in zip(firsts.tolist(), (lasts + 1).tolist(), strict=True):
            for start in range(first, stop, size):
                block = own[start : min(start + size, stop)]
                missing = min(size, window - places[start]) - len(block)
                blocks.append((start, block if end is None else block + [end] * missing))
        rows.append(blocks)
    return Blocks.of(rows, size)


def slots_used(blocks: Blocks, is_anchored: bool) -> Tensor:
    """Return [rows, K, slots]: which of each block's slots hold something, its anchor's first."""
    return torch.cat([blocks.used[..., :1], blocks.used], -1) if is_anchored else blocks.used


def side_by_side(
    tokens: Tensor, segments: Tensor, positions: Tensor, blocks: Blocks, mask_id: int, is_anchored: bool
) -> SideBySide:
    """Return the inputs for clean rows and their blocks, whose `tokens` are already noised.

    A clean token sees itself and the earlier ones. A slot sees the clean tokens before its block's first slot, and its
    own block. An anchor sees no mask, so before a fully masked block its output is the causal model's own.
    """
    (rows, length), device = tokens.shape, tokens.device
    firsts, used, noised = blocks.starts - int(is_anchored), slots_used(blocks, is_anchored), blocks.tokens
    if is_anchored:
        noised = torch.cat([tokens.gather(1, firsts)[..., None], noised], -1)
    offsets = torch.arange(used.shape[-1], device=device)

    def beside(clean: Tensor, of_slots: Tensor) -> Tensor:
        return torch.cat([clean.expand(rows, length), of_slots.expand_as(used).flatten(1)], 1)

    places = torch.arange(length, device=device)
    wide = beside(tokens, noised)
    segment = beside(segments, segments.gather(1, firsts)[..., None])
    clean_seen = beside(places + 1, firsts[..., None])
    block = beside(places * 0, torch.arange(1, used.shape[1] + 1, device=device)[:, None] * used)
    is_anchor = beside(places < 0, (offsets == 0) & is_anchored)
    is_mask = wide == mask_id

    def rule(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_earlier = (key < clean_seen[row, query]) & (segment[row, key] == segment[row, query])
        is_fellow = (block[row, key] == block[row, query]) & (block[row, key] > 0)
        return is_earlier | (is_fellow & ~(is_anchor[row, query] & is_mask[row, key])) | (key == query)

    return SideBySide(wide, beside(positions, (positions.gather(1, firsts)[..., None] + offsets) * used), rule)
