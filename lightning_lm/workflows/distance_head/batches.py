"""The batches of the probe and of the in-context test."""

from collections.abc import Mapping
from typing import Required, TypedDict, cast

from torch import Tensor


class TokenBatch(TypedDict, total=False):
    """A batch of stored tokens, one in each row. It has those of the store's columns that the module has selected.

    The states are among them, under names that depend on the run's layers, such as "final" and "layer_3".
    """

    place: Required[Tensor]  # Each row's place among the split's rows.
    real: Required[Tensor]  # False for the one row of padding that a rank with no rows gets.
    label: Tensor  # A value or a class, and NaN for a token outside the selection.
    top_tokens: Tensor  # [rows, top_k]: the large model's likeliest tokens.
    top_log_p: Tensor  # [rows, top_k]: their log-probabilities.
    context: Tensor  # How many tokens the small model had read.
    # In training, the control probe learns each row's target from another row.
    shuffled_label: Tensor
    shuffled_top_tokens: Tensor
    shuffled_top_log_p: Tensor


class TextBatch(TypedDict):
    """A batch of documents for `predict`, with their numbers."""

    texts: list[str]
    run_positions: Tensor


# What a probe reads, by the name of the store's column. New text gives these too, with no labels.
ProbeInputs = Mapping[str, Tensor]


def probe_inputs_of(batch: TokenBatch) -> ProbeInputs:
    """Return the batch by column, since a `TypedDict` cannot declare the names of the layers."""
    return cast(ProbeInputs, batch)
