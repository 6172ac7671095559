"""Which labelled rows a split keeps. Each split is balanced by itself, so that none makes up for another."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from lightning_lm.errors import UserError, require_at_least, require_choice
from lightning_lm.randomness import numpy_rng
from lightning_lm.workflows.distance_head.store import UNKNOWN_TOKEN
from lightning_lm.workflows.distance_head.targets import TARGET_COLUMNS, Columns, Target

Balance = Literal["none", "class", "token"]
SELECTION_COLUMNS = (*TARGET_COLUMNS, "token")


@dataclass(frozen=True)
class Selected:
    """`natural` and `chosen` are sorted places in `labels`, before and after balancing. `stages` count what is left."""

    labels: np.ndarray
    natural: np.ndarray
    chosen: np.ndarray
    stages: list[str]


@dataclass(frozen=True)
class Selection:
    balance: Balance
    balance_entropy: float | None
    thin_high_entropy: bool
    seed: int

    def __post_init__(self) -> None:
        require_choice("balance", self.balance, get_args(Balance))
        require_at_least(1e-6, balance_entropy=self.balance_entropy)
        if self.balance_entropy and self.balance == "none":
            raise UserError("balance_entropy refines a balance. Set balance to 'class' or 'token' too.")

    def require_fits(self, target: Target) -> None:
        if self.balance != "none" and not target.classes:
            raise UserError(
                f"balance={self.balance!r} needs classes, and target={target.target!r} has none. Set the module's "
                "bins, or balance to 'none'."
            )

    def select(self, columns: Columns, target: Target, name: str, limit: int | None) -> Selected:
        rng, labels = numpy_rng(self.seed, "selection", name), target.labels(columns)
        stages = [f"{len(labels):,} tokens"]

        def counted(rows: np.ndarray, stage: str) -> np.ndarray:
            stages.append(f"{len(rows):,} {stage}")
            return rows

        rows = np.flatnonzero(~np.isnan(labels))
        if target.band or target.is_epistemic:
            counted(np.flatnonzero(target.in_band(columns)), "in the band")
        if target.target == "gap":
            counted(rows, "outside the gap")
        if self.thin_high_entropy and name == "train":
            kept = rng.random(len(rows)) * np.maximum(columns["large_entropy"][rows], 1) ** 3 < 1
            rows = counted(rows[kept], "after thinning")
        natural = chosen = rng.permutation(rows)
        together = 1
        if self.balance != "none" and target.classes:
            together = target.classes
            chosen = counted(_balanced(natural, labels, self._strata(columns, natural), together, rng), "balanced")
        if limit is not None and len(chosen) > limit:
            chosen = counted(chosen[: limit - limit % together], "sampled")
        if target.classes:
            sizes = np.bincount(labels[chosen].astype(int), minlength=target.classes)
            stages[-1] += f" ({', '.join(f'{n:,} {kind}' for n, kind in zip(sizes, target.class_names, strict=True))})"
        if len(chosen) == 0 or np.ptp(labels[chosen]) == 0:
            left = "nothing" if len(chosen) == 0 else "one class" if target.classes else "one value"
            raise UserError(
                f"The selection leaves {left} of {name}: {' → '.join(stages)}. Give more text, widen the band, "
                "balance less, or choose another target."
            )
        return Selected(labels, np.sort(natural[:limit]), np.sort(chosen), stages)

    def _strata(self, columns: Columns, rows: np.ndarray) -> np.ndarray:
        keys = np.zeros((len(rows), 2), int)
        if self.balance == "token":
            keys[:, 0] = columns["token"][rows]
            if (keys[:, 0] == UNKNOWN_TOKEN).any():
                raise UserError("balance='token' needs the tokens. Import the shards again, with their prompts.")
        if self.balance_entropy:
            keys[:, 1] = columns["small_entropy"][rows] // self.balance_entropy
        return np.unique(keys, axis=0, return_inverse=True)[1].ravel()


def _balanced(
    shuffled: np.ndarray, labels: np.ndarray, strata: np.ndarray, classes: int, rng: np.random.Generator
) -> np.ndarray:
    """Return equally many rows of each class in each stratum. Each successive `classes` rows hold every class once."""
    if not len(shuffled):
        return shuffled
    cell = strata * classes + labels[shuffled].astype(int)
    sizes = np.bincount(cell, minlength=(strata.max() + 1) * classes)
    by_cell, starts = np.argsort(cell, kind="stable"), (sizes.cumsum() - sizes).reshape(-1, classes)
    quota = sizes.reshape(-1, classes).min(1)
    stratum = np.repeat(np.arange(len(quota)), quota)
    rank = np.arange(quota.sum()) - (quota.cumsum() - quota)[stratum]
    sets = by_cell[starts[stratum] + rank[:, None]]
    return shuffled[rng.permutation(sets)].ravel()
