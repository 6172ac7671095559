"""Finding and replacing the tensors in a checkpoint's nested dictionaries and lists."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor

from lightning_lm.models.sharding import local

Place = tuple[Any, ...]  # The keys and positions that lead to a value.


def found_in(tree: Any, matches: Callable[[Any], bool]) -> Iterator[Any]:
    if matches(tree):
        yield tree
    elif isinstance(tree, dict | list | tuple):
        for value in tree.values() if isinstance(tree, dict) else tree:
            yield from found_in(value, matches)


def tensors_in(tree: Any) -> Iterator[Tensor]:
    return found_in(tree, lambda value: isinstance(value, Tensor))


def replaced(tree: Any, matches: Callable[[Any], bool], replace: Callable[[Any, Place], Any], place: Place = ()) -> Any:
    """Return a copy of the tree with `replace(value, place)` for each value that matches."""
    if matches(tree):
        return replace(tree, place)
    if isinstance(tree, dict):
        return {key: replaced(value, matches, replace, (*place, key)) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(replaced(value, matches, replace, (*place, number)) for number, value in enumerate(tree))
    return tree


def memory_of(tensor: Tensor) -> Hashable:
    """Return a key that tied tensors share. An address would not do, since all empty shards have the same."""
    part = local(tensor)
    if part.is_sparse:
        return id(tensor)
    return part.untyped_storage(), part.storage_offset(), part.stride(), tensor.shape, tensor.dtype
