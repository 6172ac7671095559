"""A batch of sequences as one row with no padding, in which a shared beginning, such as a system prompt, stands once.

Attention runs on each sequence by itself, so its cost does not grow with the row. The loss and the gradients are those
of the padded batch. The row's length differs at every step, which is free only for a CPU's eager kernels.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_lm.models.experts import expert_counts
from lightning_lm.models.modes import evaluating
from lightning_lm.models.sharding import is_sharded
from lightning_lm.models.split_model import SplitModel, same_up_to_rounding


class Unpadded(NamedTuple):
    inputs: dict[str, Any]  # The arguments of a causal model's forward pass.
    places: Tensor  # For each of the batch's positions, counted through all rows: where it is in the one row.
    lengths: list[int]  # Of the sequences.


def unpadded(batch: Mapping[str, Any]) -> Unpadded:
    """Return the one row for a batch from `data.packing.collate` whose sequences are isolated."""
    is_real = batch["segments"].flatten() > 0
    tokens, positions = (batch[name].flatten()[is_real] for name in ("input_ids", "position_ids"))
    # Two tokens share a place if they are equal and follow the same place.
    place_of: dict[tuple[int, int], int] = {}
    places: list[int] = []
    firsts: list[int] = []
    place = -1
    for index, (token, position) in enumerate(zip(tokens.tolist(), positions.tolist(), strict=True)):
        place = place_of.setdefault((place if position else -1, token), len(place_of))
        places.append(place)
        if place == len(firsts):
            firsts.append(index)
    spread, kept = torch.tensor(places), torch.tensor(firsts)
    lengths = (positions == 0).cumsum(0).bincount()[1:].tolist()
    inputs = {"input_ids": tokens[None, kept], "position_ids": positions[None, kept], "use_cache": False}
    inputs["attention_mask"] = _SequenceMask.of(spread, kept, lengths)
    return Unpadded(inputs, torch.zeros_like(is_real, dtype=torch.long).masked_scatter(is_real, spread), lengths)


def reads_unpadded(model: SplitModel) -> bool:
    """Return whether a causal model on a CPU gives the same states for the one row as for each sequence alone.

    Its blocks must not be compiled or recomputed.
    """
    network = model.model
    has_experts = expert_counts(network.config.get_text_config())[0]  # Their balance counts every sequence's tokens.
    if has_experts or is_sharded(network):
        return False
    rows = torch.tensor([[3, 1, 4, 1, 5], [3, 1, 9, 2, 6], [7, 1, 4, 8, 2]])
    row = unpadded({"input_ids": rows, "segments": torch.ones_like(rows), "position_ids": torch.arange(5).repeat(3, 1)})
    with evaluating(network):
        try:
            found = model.states(**row.inputs)[0][0, row.places]
        except (TypeError, ValueError, RuntimeError, IndexError):  # It has an attention of its own.
            return False
        return same_up_to_rounding(found, model.states(input_ids=rows, use_cache=False)[0].flatten(0, 1), model)


class _SequenceMask(Tensor):
    """Goes through a model in the place of a 4-D mask, and takes over each call of SDPA that it is given to."""

    spread: Tensor  # The place of each token of the sequences, laid end to end.
    kept: Tensor  # For each place, the first of those tokens that has it.
    lengths: list[int]

    @classmethod
    def of(cls, spread: Tensor, kept: Tensor, lengths: list[int]) -> "_SequenceMask":
        mask = torch.tensor(torch.nan).expand(1, 1, len(kept), len(kept)).as_subclass(cls)
        mask.spread, mask.kept, mask.lengths = spread, kept, lengths
        return mask

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention:
            return _attention_by_sequence(*args, **kwargs)
        if function.__name__ in ("__get__", "size", "dim"):
            return super().__torch_function__(function, types, args, kwargs)
        return NotImplemented


def _attention_by_sequence(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: _SequenceMask, **options: Any
) -> Tensor:
    """Attend causally within each sequence. The tensors are [1, heads, places, size]."""

    def by_sequence(tensor: Tensor) -> list[Tensor]:
        spread = tensor[0].transpose(0, 1).index_select(0, attn_mask.spread)
        return [part.transpose(0, 1)[None] for part in spread.split(attn_mask.lengths)]

    options["is_causal"] = True
    sequences = zip(by_sequence(query), by_sequence(key), by_sequence(value), strict=True)
    outputs = [F.scaled_dot_product_attention(*own, **options)[0].transpose(0, 1) for own in sequences]
    return torch.cat(outputs).index_select(0, attn_mask.kept).transpose(0, 1)[None]
