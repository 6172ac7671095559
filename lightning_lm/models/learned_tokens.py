"""Which positions of a batch have a loss, found on the CPU: indexing by a mask on a GPU would wait for it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_KEY = "learned_tokens"


class LearnedTokens(NamedTuple):
    """The N tokens that a batch's loss covers."""

    positions: Tensor  # [N]: the positions that predict them, counted through all rows.
    targets: Tensor  # [N]
    labels: Tensor  # The batch's labels when they were chosen.

    def states(self, states: Tensor) -> Tensor:
        """Return the [N, width] states that predict them, out of [rows, positions, width]."""
        return states.flatten(0, 1).index_select(0, self.positions)

    @property
    def number(self) -> Tensor:
        """N, on the device."""
        return self.positions.new_full((), len(self.positions))


# From a batch, what each of its [rows, positions] predicts: a token, or a negative number for none.
Targets = Callable[[Any], Tensor]


def next_tokens(labels: Tensor) -> Tensor:
    """Return what each position of a causal model predicts, given unshifted labels."""
    return F.pad(labels[:, 1:], (0, 1), value=-1)


def with_learned_tokens(batch: Mapping[str, Any], targets: Targets) -> Mapping[str, Any]:
    """Return a batch that is on the CPU with its `LearnedTokens`, if it has labels."""
    if "labels" not in batch:
        return batch
    return {**batch, _KEY: _chosen(batch, targets)}


def learned_tokens(batch: Mapping[str, Any], targets: Targets) -> LearnedTokens:
    """Return the tokens that `with_learned_tokens` chose. For a batch that came another way, choose them now."""
    if _KEY not in batch:
        return _chosen(batch, targets)
    learned = batch[_KEY]
    torch._assert_async(  # The only check that does not wait for the device.
        (learned.labels == batch["labels"]).all(),
        "The batch's labels changed after on_before_batch_transfer. Change them there, before calling super().",
    )
    return learned


def _chosen(batch: Mapping[str, Any], targets: Targets) -> LearnedTokens:
    predicted = targets(batch).flatten()
    positions = (predicted >= 0).nonzero()[:, 0]
    return LearnedTokens(positions, predicted[positions], batch["labels"].clone())
