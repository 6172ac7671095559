"""What a probe predicts, made from the store's columns. Hs and Hl are the small and the large model's entropies."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

import numpy as np

from lightning_lm.errors import UserError, require_at_least, require_choice

TargetName = Literal[
    "jsd",
    "log_jsd",
    "small_entropy",
    "large_entropy",
    "log_large_entropy",
    "large_distribution",
    "gap",
    "gapless",
    "loss_saved",
]
Binning = Literal["equal", "quantile"]
Columns = Mapping[str, np.ndarray]

_OF_DISTRIBUTIONS = ("small_entropy", "large_entropy", "jsd")
TARGET_COLUMNS = (*_OF_DISTRIBUTIONS, "small_nll", "large_nll")
_LEAST_JSD = 1e-7  # Below this, a float32 divergence is rounding noise, and may be 0.
_RANGES = {
    "jsd": (0.0, math.log(2)),
    "log_jsd": (-7.0, math.log(math.log(2))),
    "loss_saved": (-2.0, 2.0),
    "small_entropy": (0.0, 10.0),
    "large_entropy": (0.0, 10.0),
    "log_large_entropy": (math.log(0.05), math.log(10)),
}


@dataclass(frozen=True)
class Target:
    """What a probe predicts. The fields are the module's arguments, but for the bins' `edges`, which `fitted` finds."""

    target: TargetName
    bins: int | None = None
    binning: Binning = "equal"
    bin_range: tuple[float, float] | None = None
    band: tuple[float, float | None] | None = None
    epistemic_below: float | None = None
    aleatoric_within: float = 0.1
    edges: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        require_choice("target", self.target, get_args(TargetName))
        require_choice("binning", self.binning, get_args(Binning))
        require_at_least(2, bins=self.bins)
        require_at_least(0, epistemic_below=self.epistemic_below, aleatoric_within=self.aleatoric_within)
        if self.bins and self.target not in _RANGES:
            raise UserError(f"bins={self.bins} does not go with target={self.target!r}. Set bins to null.")
        if not self.bins and (self.bin_range or self.binning != "equal"):
            raise UserError("bin_range and binning need a number of bins. Set bins, or leave them out.")
        for name, bounds in (("bin_range", self.bin_range), ("band", self.band and self.entropy_band)):
            if bounds and not bounds[0] < bounds[1]:
                raise UserError(f"{name}={list(bounds)}: expected a lower end, then a higher one.")

    @property
    def is_epistemic(self) -> bool:
        return self.target in ("gap", "gapless")

    @property
    def classes(self) -> int | None:
        return 2 if self.is_epistemic else self.bins

    @property
    def entropy_band(self) -> tuple[float, float]:
        low, high = self.band or (2.0 if self.is_epistemic else -math.inf, None)
        return low, math.inf if high is None else high

    @property
    def epistemic_limit(self) -> float:
        return (0.5 if self.target == "gapless" else 0.2) if self.epistemic_below is None else self.epistemic_below

    @property
    def class_names(self) -> list[str]:
        if self.is_epistemic:
            return ["aleatoric", "epistemic"]
        assert self.edges
        return [f"below {self.edges[0]:.4g}", *(f"from {edge:.4g}" for edge in self.edges)]

    @property
    def class_scores(self) -> np.ndarray:
        """Return each class's score. A row's score is their mean under its prediction.

        With two classes, that is the second one's probability.
        """
        return np.linspace(0, 1, self.classes or 0)

    def in_band(self, columns: Columns) -> np.ndarray:
        low, high = self.entropy_band
        return ~((columns["small_entropy"] < low) | (columns["small_entropy"] >= high))  # NaN stays, to be refused.

    def fitted(self, training: Columns) -> Self:
        if not self.bins or self.edges:
            return self
        if self.binning == "equal":
            edges = np.linspace(*(self.bin_range or _RANGES[self.target]), self.bins + 1)
        else:
            values = self._values(training)[self.in_band(training)]
            values = values[~np.isnan(values)]
            edges = np.quantile(values if len(values) else [0], np.linspace(0, 1, self.bins + 1))
        return replace(self, edges=tuple(edges[1:-1].tolist()))

    def labels(self, columns: Columns) -> np.ndarray:
        """Return each row's value or class, and NaN for a row that has none."""
        small, large, values = columns["small_entropy"], columns["large_entropy"], self._values(columns)
        if self.target == "gap":
            aleatoric = np.where(np.abs(large - small) <= self.aleatoric_within, 0, np.nan)
            values = np.where(large < self.epistemic_limit, 1, aleatoric)
        elif self.target == "gapless":
            values = large < self.epistemic_limit
        elif self.edges:
            values = np.where(np.isnan(values), np.nan, np.searchsorted(self.edges, values, side="right"))
        return np.where(self.in_band(columns), values, np.nan).astype(np.float32)

    def worth_deferring(self, scores: np.ndarray, small_entropy: np.ndarray) -> np.ndarray:
        """Return each token's priority for deferral, which is highest where the large model should know better."""
        if self.target not in ("large_entropy", "log_large_entropy", "large_distribution"):
            return scores
        if self.bins:
            return -scores
        return small_entropy - (np.exp(scores) if self.target == "log_large_entropy" else scores)

    def _values(self, columns: Columns) -> np.ndarray:
        if broken := int((~np.isfinite(sum(columns[name] for name in _OF_DISTRIBUTIONS))).sum()):
            raise UserError(
                f"The target is not finite for {broken:,} tokens: a model gave NaN or infinite logits there. "
                "Make the store again with dtype float32 or bfloat16."
            )
        if self.target == "loss_saved":
            return _loss_saved(columns)
        if self.target == "log_jsd":
            return np.log(np.maximum(columns["jsd"], _LEAST_JSD))
        if self.target == "log_large_entropy":
            return np.log(columns["large_entropy"].clip(0.05, 10))
        return columns[self.target if self.target in _OF_DISTRIBUTIONS else "large_entropy"]


def _loss_saved(columns: Columns) -> np.ndarray:
    """The gain on the true next token. It is noisy, but orders tokens far better than the smooth KL or JSD do."""
    saved = columns["small_nll"] - columns["large_nll"]
    if np.isnan(saved).all():
        raise UserError("target='loss_saved' needs the tokens. Import the shards again, with their prompts.")
    return saved
