"""The sequences that a probe asks a model to recite, and a fixed sample of them from anyone's data."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch.utils.data import IterableDataset

from lightning_lm.data.store import sequence_hash
from lightning_lm.errors import UserError
from lightning_lm.randomness import numpy_rng


class ProbeSequence(NamedTuple):
    id: str
    tokens: list[int]


def sequence_id(hashed: int) -> str:
    return f"{int(hashed):016x}"


@runtime_checkable
class ProbeSource(Protocol):
    """A data module that knows its own groups of sequences."""

    def probe_groups(self, limit: int | None, longer_than: int, seed: int) -> dict[str, list[ProbeSequence]]:
        """Up to `limit` distinct sequences of each group, all longer than `longer_than` tokens."""
        ...

    def times_seen(self, ids: list[str], epoch: int, batches: int) -> list[int]:
        """How often each sequence has been trained on after so many batches of `epoch`."""
        ...


def sample_rows(
    rows: Any, limit: int | None, longer_than: int, seed: int, collate: Any = None
) -> tuple[list[ProbeSequence], int]:
    """A seeded sample of a data set's distinct sequences, and how many were passed over as too short.

    A row is a list of token ids, or a mapping with `input_ids` (and `attention_mask`, if it is padded), or something
    that `collate` turns into one.
    """
    if isinstance(rows, IterableDataset) or not (hasattr(rows, "__len__") and hasattr(rows, "__getitem__")):
        raise UserError(
            f"A fixed sample cannot be drawn from a {type(rows).__name__}: expected a data set with a length. "
            "Name the sequences to probe, as in GenerationMetrics(sequences={'trained': [[...], ...]})."
        )
    sample: dict[str, ProbeSequence] = {}
    too_short = 0
    for index in numpy_rng(seed, "probe").permutation(len(rows)):
        tokens = _tokens_of(rows[int(index)], collate)
        if len(tokens) <= longer_than:
            too_short += 1
            continue
        sequence = ProbeSequence(sequence_id(sequence_hash(tokens)), tokens)
        sample[sequence.id] = sequence
        if len(sample) == limit:
            break
    return list(sample.values()), too_short


def unpadded_rows(batch: Mapping[str, Any]) -> list[list[int]]:
    """The `input_ids` of a batch or of one row. Padding is told by the mask, since its id is often the end token's."""
    tokens = torch.atleast_2d(torch.as_tensor(batch["input_ids"]))
    masks = torch.atleast_2d(torch.as_tensor(batch.get("attention_mask", torch.ones_like(tokens))))
    return [row[mask > 0].tolist() for row, mask in zip(tokens, masks, strict=True)]


def _tokens_of(row: Any, collate: Any) -> list[int]:
    if not has_input_ids(row) and collate is not None and has_input_ids(batch := collate([row])):
        row = batch
    if has_input_ids(row):
        return [token for tokens in unpadded_rows(row) for token in tokens]
    if isinstance(row, tuple) and len(row) == 1:  # A TensorDataset of token ids.
        row = row[0]
    values = row.tolist() if isinstance(row, torch.Tensor | np.ndarray) else row
    if isinstance(values, Iterable) and all(isinstance(value, int | np.integer) for value in values):
        return [int(value) for value in values]
    found = f"the keys {sorted(row)}" if isinstance(row, Mapping) else f"a {type(row).__name__}"
    raise UserError(
        f"A row to probe has {found}: expected 'input_ids', or a list of token ids. "
        "Name the sequences to probe, as in GenerationMetrics(sequences={'trained': [[...], ...]})."
    )


def has_input_ids(row: Any) -> bool:
    return isinstance(row, Mapping) and "input_ids" in row
