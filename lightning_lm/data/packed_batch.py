"""The type of a batch of packed sequences, as a module receives it."""

from typing import TypedDict

from torch import Tensor


class SegmentedBatch(TypedDict):
    """Rows of token sequences, as `packing.collate` describes them. Tensors are [rows, positions]."""

    input_ids: Tensor
    attention_mask: Tensor
    position_ids: Tensor
    segments: Tensor
    needs_mask: bool
    padded: bool
    run_positions: Tensor  # [real rows]: each row's place in the run, which the loader adds.


class CausalBatch(SegmentedBatch):
    """A batch for a causal model."""

    labels: Tensor
    offsets: Tensor
