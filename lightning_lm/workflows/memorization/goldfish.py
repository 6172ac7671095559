"""The goldfish loss's mask: Hans et al. 2024, "Be like a Goldfish, Don't Memorize!".

The paper multiplies the context's ids to hash them. That ignores their order, and is 0 wherever one id is, so the
hash here is a polynomial one.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

_PRIME = 2**31 - 1  # Products of two residues stay within int64.
_BASE = 1_103_515_245


def goldfish_dropped(input_ids: Tensor, offsets: Tensor, k: int, context: int) -> Tensor:
    """True for one token in `k`, by the `context` tokens before it, so a passage loses the same ones in every copy.

    `offsets` has each token's place in its own sequence. One with too few tokens before it is always kept.
    """
    width = input_ids.shape[1]
    padded = F.pad(input_ids + 1, (context, 0))
    hashed = torch.zeros_like(input_ids)
    for start in range(context):
        hashed = (hashed + padded[:, start : start + width]) * _BASE % _PRIME
    return (hashed * k < _PRIME) & (offsets >= context)
