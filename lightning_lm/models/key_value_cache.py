"""transformers' key-value cache, handed from one pass to the next, and with room to grow."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer


def cache_argument(output: Any) -> dict[str, Any]:
    """Return the keyword argument that hands an output's cache to the next pass. It is empty if there is no `cache`."""
    cache = output.get("cache")
    if cache is None:
        return {}
    return {"cache": cache}


def copied_for(argument: dict[str, Any], rows: int) -> dict[str, Any]:
    """Return the cache argument of one row, copied for `rows` that go on from it. The original can be used again."""
    copies = copy.deepcopy(argument)
    for cache in copies.values():
        cache.reorder_cache(torch.zeros(rows, dtype=torch.long))
    return copies


class _RoomyLayer(DynamicLayer):
    """Writes new positions in place. The stock layer copies all earlier ones for each."""

    def __init__(self, layer: DynamicLayer, room: int) -> None:
        vars(self).update(vars(layer))
        filled: Any = (layer.keys, layer.values)
        self._buffers = [old.new_empty(*old.shape[:2], old.shape[2] + room, old.shape[3]) for old in filled]
        for buffer, old in zip(self._buffers, filled, strict=True):
            buffer[:, :, : old.shape[2]] = old
        # Lets go of the originals now, or all layers would hold their prompts twice.
        self.keys, self.values = (buffer[:, :, : filled[0].shape[2]] for buffer in self._buffers)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        keys, values = self._buffers
        keys[:, :, start:end], values[:, :, start:end] = key_states, value_states
        self.keys, self.values = keys[:, :, :end], values[:, :, :end]
        return self.keys, self.values


class _ReadOnlyLayer(DynamicLayer):
    """Shows some rows of a layer's first positions before the new ones, and stores nothing."""

    def __init__(self, layer: DynamicLayer, rows: Tensor, length: int) -> None:
        vars(self).update(vars(layer))
        filled: Any = (layer.keys, layer.values)
        self.keys, self.values = (old[:, :, :length] for old in filled)
        self._rows = rows

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        pairs: Any = ((self.keys, key_states), (self.values, value_states))
        keys, values = (torch.cat([old[self._rows.to(old.device)], new], 2) for old, new in pairs)
        return keys, values


def read_only(cache: Any, rows: Tensor, length: int) -> Any:
    """Return a cache of some rows and the first positions of a plain one, which a pass leaves as it is."""
    view = copy.copy(cache)
    view.layers = [_ReadOnlyLayer(layer, rows, length) for layer in cache.layers]
    return view


def reserve(cache: Any, positions: int) -> None:
    """Make room for so many more positions in each plain, filled layer of a cache."""
    for index, layer in enumerate(getattr(cache, "layers", ())):
        if type(layer) in (DynamicLayer, _RoomyLayer) and layer.get_seq_length():
            cache.layers[index] = _RoomyLayer(layer, positions)
