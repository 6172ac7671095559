"""The rows that the loaders serve."""

from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch

from lightning_lm.workflows.distance_head.batches import TokenBatch
from lightning_lm.workflows.distance_head.store import TokenTable


@dataclass(frozen=True)
class TokenRows:
    """Serves the sorted `rows` of `table`. A batch has their `columns`, their `extras`, and their `place` in `rows`.

    `sets` names the places that are measured together, such as "val" and "val_natural".
    """

    table: TokenTable
    rows: np.ndarray
    columns: tuple[str, ...] = ("final",)
    extras: dict[str, np.ndarray] = field(default_factory=dict)
    sets: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, places: np.ndarray, *columns: str) -> dict[str, np.ndarray]:
        return self.table.take(self.rows[places], *columns)

    def batch(self, rows: np.ndarray) -> TokenBatch:
        places = rows if len(rows) else np.zeros(1, int)
        arrays = self.take(places, *self.columns) | {name: values[places] for name, values in self.extras.items()}
        if "shuffled_place" in arrays:  # The control learns each row's target from another row.
            others = arrays.pop("shuffled_place")
            tops = [column for column in self.columns if column.startswith("top_")]
            borrowed = {"label": self.extras["label"][others], **(self.take(others, *tops) if tops else {})}
            arrays |= {f"shuffled_{name}": values for name, values in borrowed.items()}
        arrays |= {"place": places, "real": np.full(len(places), len(rows) > 0)}
        return cast(TokenBatch, {name: torch.from_numpy(values) for name, values in arrays.items()})
