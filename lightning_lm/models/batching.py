"""Sequences of unequal lengths as batches for a model."""

from collections.abc import Sequence

import torch
from torch import Tensor


def length_batches(lengths: Sequence[int], tokens: int, row_cost: int = 0, least_fill: float = 0.8) -> list[list[int]]:
    """Indices in batches of about equal length, the longest first.

    A batch has up to `tokens` once padded, where each row also counts `row_cost`.
    """
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        longest = lengths[batches[-1][0]] if batches else 0
        if (
            batches
            and lengths[index] >= least_fill * longest
            and (longest + row_cost) * (len(batches[-1]) + 1) <= tokens
        ):
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


def right_padded(sequences: Sequence[Sequence[int]], filler: int = 0) -> tuple[Tensor, Tensor]:
    """[rows, positions] tokens, and where they are real."""
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    real = torch.arange(int(lengths.max())) < lengths[:, None]
    tokens = torch.full(real.shape, filler)
    tokens[real] = torch.tensor([token for sequence in sequences for token in sequence], dtype=torch.long)
    return tokens, real
