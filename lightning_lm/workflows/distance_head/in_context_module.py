"""The in-context test on a store's labelled tokens, beside the probe's baselines."""

from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from lightning_lm.errors import UserError, require_at_least
from lightning_lm.models.sharding import is_sharded
from lightning_lm.randomness import numpy_rng
from lightning_lm.runs.checkpoints.record import CheckpointRecord
from lightning_lm.training.module import BaseModule
from lightning_lm.workflows.distance_head import evaluation, labelled, report, tables
from lightning_lm.workflows.distance_head.baselines import Prediction
from lightning_lm.workflows.distance_head.batches import TokenBatch
from lightning_lm.workflows.distance_head.datamodule import DistanceHeadDataModule
from lightning_lm.workflows.distance_head.in_context import InContextTest
from lightning_lm.workflows.distance_head.lm_head import load_split
from lightning_lm.workflows.distance_head.probes import CONTROL
from lightning_lm.workflows.distance_head.rows import TokenRows


class InContextTestModule(BaseModule):
    """A module that runs the in-context test on a distance head's data, in `validate` and `test`.

    It trains nothing. `auroc` is that of the least entropy over the hints.

    Args:
        target: The labels that tell epistemic tokens from aleatoric ones, as in `DistanceHeadModule`.
        band: The range of the small model's entropy in which tokens are kept, as in `DistanceHeadModule`.
        epistemic_below: A token is epistemic if the large model's entropy is below this, as in `DistanceHeadModule`.
        aleatoric_within: With "gap", a token is aleatoric if the two models' entropies are this near.
        top_k: How many hints to try for each token.
        continuation_length: The most tokens of a hint's continuation.
        separator: The text between the two copies of the prefix. By default the end token.
    """

    report_sections = report.SECTIONS

    HOLDS_TEXT = frozenset({"separator"})

    def __init__(
        self,
        target: Literal["gap", "gapless"] = "gap",
        band: tuple[float, float | None] | None = None,
        epistemic_below: float | None = None,
        aleatoric_within: float = 0.1,
        top_k: int = 10,
        continuation_length: int = 100,
        separator: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.target = labelled.target_of(self.hparams)
        if not self.target.is_epistemic:
            raise UserError(f"target={target!r}: the in-context test needs 'gap' or 'gapless'.")
        require_at_least(2, top_k=top_k)
        require_at_least(1, continuation_length=continuation_length)
        self._collected = labelled.Collected()

    def require_fits(self, data: DistanceHeadDataModule) -> None:
        if self.trainer.state.fn not in ("validate", "test"):
            raise UserError(
                "The in-context test trains nothing and labels no new text. Run it with `validate` or `test`."
            )

    def build_model(self, saved: CheckpointRecord | None) -> nn.Module:
        data = labelled.require_token_data(self)
        self.require_fits(data)
        self.revisions = {model.label: model.commit for model in data.models.values()}
        small = load_split(data.models["small"], torch.device("cpu"))
        options = (self.hparams[name] for name in ("top_k", "continuation_length", "separator"))
        self.in_context = InContextTest(small, self.tokenizer, *options)
        return small.model

    def configure_model(self) -> None:
        super().configure_model()
        if is_sharded(self):
            raise UserError("The in-context test generates unequally on each rank, which FSDP2 cannot serve. Use DDP.")
        self.data.select(self.target, ("context",), unlabelled=False)

    def validation_step(self, batch: TokenBatch, batch_idx: int) -> None:
        rows = self.data.rows["test" if self.trainer.testing else "val"]
        places = zip(batch["place"].tolist(), batch["context"].tolist(), strict=True)
        scores = [self.in_context.scores(self._prefix(rows, *place)) for place in places]
        self._collected.add(batch, {"scores": torch.tensor(scores, device=self.device)})

    def _prefix(self, rows: TokenRows, place: int, context: int) -> list[int]:
        """Return the tokens that the small model had read when the token was labelled."""
        if context < 1:
            raise UserError("An imported store does not hold whole prefixes. Give the in-context test the text itself.")
        tokens = rows.table.take(rows.rows[place] + np.arange(1 - context, 1), "token")["token"].tolist()
        start = self.in_context.start
        return tokens[len(start) :] if tokens[: len(start)] == start else tokens

    def evaluation_metrics(self, split: str) -> dict[str, Any]:
        rows, fitted = self.data.rows[split], labelled.training_baselines(self.data.rows["train"], self.target)
        metrics: dict[str, float] = {}
        for name, found in labelled.results_by_set(rows, self._collected.take()).items():
            columns = rows.take(found["place"], *evaluation.EVALUATION_COLUMNS)
            labels = rows.extras["label"][found["place"]]
            least, information = (
                Prediction(found["scores"][:, :1] * [1, -1]),
                Prediction(found["scores"][:, 1:] * [-1, 1]),
            )
            baselines = {key: predict(columns) for key, predict in fitted.items()}
            baselines[CONTROL] = Prediction(numpy_rng(self.seed, CONTROL).permutation(least.scores))
            values = evaluation.measure(least, baselines, {"mutual_information": information}, labels, columns)
            if not metrics:
                curves = {"min_entropy": least, "mutual_information": information, **baselines}
                labelled.log_series(self, split, list(tables.roc_series(curves, labels)))
            # The scores rank tokens and set no threshold, so they have no accuracy.
            metrics |= {f"{name}/{key}": value for key, value in values.items() if not key.startswith("accuracy")}
        return metrics
