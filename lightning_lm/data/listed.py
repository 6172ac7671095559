"""Rows that are a plain list of examples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

Example = TypeVar("Example")

# In a batch that a rank gets only to keep step with the others. `BaseModule` counts nothing of it.
_IS_FILLER = "is_filler"


def is_filler(batch: Any) -> bool:
    return isinstance(batch, Mapping) and _IS_FILLER in batch


@dataclass(frozen=True)
class CollatedRows(Generic[Example]):
    """The `Rows` of a split whose examples are a list.

    Args:
        examples: The split's examples.
        collate: The function that makes a batch, a dict, of one or more of them.
    """

    examples: Sequence[Example]
    collate: Callable[[list[Example]], Mapping[str, Any]]

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, rows: np.ndarray) -> Mapping[str, Any]:
        if not len(rows):
            return {**self.collate([self.examples[0]]), _IS_FILLER: True}
        return self.collate([self.examples[row] for row in rows])
