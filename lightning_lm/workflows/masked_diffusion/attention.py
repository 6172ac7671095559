"""Who may attend to whom, defined once: for flex_attention on GPUs, and for SDPA elsewhere."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, flex_attention

# (row, head, query, key) → whether the query may see the key. It takes single indices or tensors of them.
Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_SMALLEST_FLEX_HEAD = 16


def same_segment(segments: Tensor) -> Rule:
    """Packed documents see only themselves. Padding is segment 0 and sees itself, so no query is left with no key."""
    return lambda row, head, query, key: segments[row, query] == segments[row, key]


def attention_rule(
    segments: Tensor | None, places: Tensor | None = None, isolated: Tensor | None = None
) -> Rule | None:
    """Return the rule, or None if all see all. `isolated` is [rows, 2]: whether each modality sees only itself."""
    if isolated is None or places is None:
        return None if segments is None else same_segment(segments)
    is_image = places > 0
    sees_both = ~isolated.gather(1, is_image.long())

    def by_modality(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return sees_both[row, query] | (is_image[row, query] == is_image[row, key])

    return by_modality if segments is None else and_masks(same_segment(segments), by_modality)


def dense_mask(rule: Rule, rows: int, length: int, device: torch.device) -> Tensor:
    """Return the rule as a [rows, 1, queries, keys] mask."""
    places = torch.arange(length, device=device)
    return rule(torch.arange(rows, device=device).view(-1, 1, 1, 1), places[:1], places[:, None], places)


def attention_mask(rule: Rule, rows: int, length: int, head_size: int, device: torch.device) -> Tensor | BlockMask:
    # flex_attention has no backward pass on a CPU.
    if device.type == "cuda" and head_size >= _SMALLEST_FLEX_HEAD:
        return create_block_mask(rule, rows, None, length, length, device=device)
    return dense_mask(rule, rows, length, device)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | BlockMask | None) -> Tensor:
    if isinstance(mask, BlockMask):
        flex: Any = _compiled_flex() if query.is_cuda else flex_attention
        return flex(query, key, value, block_mask=mask)
    return F.scaled_dot_product_attention(query, key, value, mask)


@cache
def _compiled_flex() -> Any:
    return torch.compile(flex_attention)
