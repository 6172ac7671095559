"""From the probes' predictions on a split to its metrics and the page's series."""

import zlib
from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np

from lightning_lm.data.cache import digest
from lightning_lm.workflows.distance_head import evaluation, labelled, prior, saving, tables
from lightning_lm.workflows.distance_head.baselines import Baseline, Prediction
from lightning_lm.workflows.distance_head.probes import CONTROL
from lightning_lm.workflows.distance_head.rows import TokenRows
from lightning_lm.workflows.distance_head.targets import Target

_PASSAGE_TOKENS = 200


class ProbeResults:
    def __init__(self, rows: Mapping[str, TokenRows], target: Target, headline: str) -> None:
        self.rows, self.target, self.headline = dict(rows), target, headline

    @cached_property
    def baselines(self) -> dict[str, Baseline]:
        return labelled.training_baselines(self.rows["train"], self.target)

    @cached_property
    def training_fingerprint(self) -> str:
        """Return a hash of the rows and labels that the baselines are fitted on."""
        training = self.rows["train"]
        identity = {**training.table.stores[0].manifest["identity"], "layers": None, "top_k": None}  # They move no row.
        return digest(identity, zlib.crc32(training.rows.tobytes()), asdict(self.target))

    def summarize(self, split: str, results: Mapping[str, np.ndarray]) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """Return the split's metrics, and the series to plot for its first set."""
        rows = self.rows[split]
        metrics: dict[str, float] = {}
        series: list[dict[str, Any]] = []
        first = next(iter(rows.sets))
        for name, found in labelled.results_by_set(rows, results).items():
            columns, labels = (
                rows.take(found["place"], *evaluation.EVALUATION_COLUMNS),
                rows.extras["label"][found["place"]],
            )
            probes = {key.removeprefix("probe/"): Prediction(found[key]) for key in found if key.startswith("probe/")}
            probe = probes[self.headline]
            controls = {key: probes.pop(key) for key in (prior.NAME, CONTROL) if key in probes}
            scores = probe.scores @ self.target.class_scores if self.target.classes else probe.scores[:, 0]
            if name.endswith("/all"):
                priority = self.target.worth_deferring(scores, columns["small_entropy"])
                group = name.removesuffix("/all")
                metrics |= {f"{group}/{key}": value for key, value in saving.measure(priority, columns).items()}
                if group == first:
                    curves = saving.deferral_curves(priority, columns)
                    series += [tables.entropy_series(columns, self.target), *tables.deferral_series(curves)]
                continue
            baselines = {key: predict(columns) for key, predict in self.baselines.items()} | controls
            by_layer = {f"layer_{key.removeprefix('layer_')}": probes[key] for key in probes} if len(probes) > 1 else {}
            values = evaluation.measure(probe, baselines, by_layer, labels, columns)
            values |= {key: float(found[key].mean(dtype=float)) for key in found if key.startswith("loss")}
            if self.target.classes:
                values["calibration_error"] = evaluation.calibration(probe, labels).error
                values["mse"] = float(np.mean((scores - self.target.class_scores[labels.astype(int)]) ** 2))
            metrics |= {f"{name}/{key}": value for key, value in values.items()}
            if name == first:
                series += tables.probe_series(probe, labels, self.target)
                series += tables.roc_series({"probe": probe, **baselines}, labels) if self.target.classes else ()
        return metrics, series

    def passage(self, split: str) -> tuple[TokenRows, np.ndarray]:
        """Return unbroken text from the start of the longest of the split's first few documents."""
        rows = self.rows[split]
        first = rows.rows[rows.sets[next(iter(rows.sets))]]
        documents, starts = np.unique(rows.table.take(first[:2000], "document")["document"], return_index=True)
        stretches = []
        for document, row in zip(documents[:20], first[starts], strict=False):
            near = np.arange(max(row - _PASSAGE_TOKENS // 2, 0), min(row + _PASSAGE_TOKENS, len(rows.table.stores[0])))
            stretches.append(near[rows.table.take(near, "document")["document"] == document][:_PASSAGE_TOKENS])
        longest = max(stretches, key=len)
        return TokenRows(rows.table, longest, rows.columns), np.arange(len(longest))
