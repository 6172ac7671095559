"""What the probe and the in-context test share: a target, the rows that it selects, and baselines beside a score."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np
from torch import Tensor

from lightning_lm.errors import UserError
from lightning_lm.ranks import gathered
from lightning_lm.training.metrics_log import log_table
from lightning_lm.workflows.distance_head.baselines import BASELINE_COLUMNS, Baseline, fit_baselines
from lightning_lm.workflows.distance_head.batches import TokenBatch
from lightning_lm.workflows.distance_head.datamodule import DistanceHeadDataModule
from lightning_lm.workflows.distance_head.rows import TokenRows
from lightning_lm.workflows.distance_head.targets import Target


def target_of(hparams: Mapping[str, Any]) -> Target:
    return Target(**{field.name: hparams[field.name] for field in fields(Target) if field.name in hparams})


def require_token_data(module: Any) -> DistanceHeadDataModule:
    if not isinstance(module.data, DistanceHeadDataModule):
        raise UserError(f"{type(module).__name__} needs a DistanceHeadDataModule as the Trainer's datamodule.")
    return module.data


def training_baselines(training: TokenRows, target: Target) -> dict[str, Baseline]:
    columns = training.take(np.arange(len(training)), *BASELINE_COLUMNS)
    return fit_baselines(columns, training.extras["label"], target.classes)


class Collected:
    """Collects the per-row results of an evaluation's batches."""

    def __init__(self) -> None:
        self._batches: list[dict[str, np.ndarray]] = []

    def add(self, batch: TokenBatch, results: Mapping[str, Tensor]) -> None:
        real = batch["real"]
        self._batches.append({k: v[real].cpu().numpy() for k, v in {"place": batch["place"], **results}.items()})

    def take(self) -> dict[str, np.ndarray]:
        """Return the results of all ranks in the order of their places, and forget them."""
        batches = [batch for batches in gathered(self._batches) for batch in batches]
        self._batches = []
        joined = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        order = np.argsort(joined["place"])
        return {name: values[order] for name, values in joined.items()}


def results_by_set(rows: TokenRows, results: Mapping[str, np.ndarray]) -> dict[str, dict[str, np.ndarray]]:
    """Return each set's results, without the sets that a Trainer's limit on batches left unseen."""
    inside = {name: np.isin(results["place"], places) for name, places in rows.sets.items()}
    return {name: {k: v[mask] for k, v in results.items()} for name, mask in inside.items() if mask.any()}


def log_series(module: Any, split: str, series: list[dict[str, Any]]) -> None:
    log_table(module.trainer, f"{split}_probe", series, large=True)
