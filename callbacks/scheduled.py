"""When a callback that puts questions to the model does so."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import lightning as L

from lightning_lm.callbacks.host import evaluation_weights, starting_model
from lightning_lm.errors import require_at_least
from lightning_lm.models.modes import evaluating, in_float32
from lightning_lm.runs.checkpoints.choice import Monitor
from lightning_lm.training.metrics_log import log_at_once
from lightning_lm.training.progress import ends_step, validates_during_fit


class ScheduledEvaluation(L.Callback):
    """Measures before training, at each validation or so many steps, at the end of `fit`, and in `validate` and `test`.

    A subclass keeps what it needs of the starting model in `_before`, as plain values.
    """

    def __init__(self, before_training: bool, every_n_steps: int | None, float32: bool) -> None:
        require_at_least(1, every_n_steps=every_n_steps)
        self.before_training = before_training
        self.every_n_steps = every_n_steps
        self.float32 = float32
        self._prepared = False
        self._before: dict[str, Any] = {}
        self._latest: tuple[int, dict[str, float]] = -1, {}  # A step of this fit, and its metrics.
        self._fitted: L.LightningModule | None = None

    def prepare(self, trainer: L.Trainer) -> None:
        """Put the questions into the model's tokens, and refuse what it cannot answer."""
        raise NotImplementedError

    def metric_groups(self) -> Collection[str]:
        """Return the parts of the metrics' names before the slash."""
        raise NotImplementedError

    def measure(self, trainer: L.Trainer, is_start: bool) -> dict[str, float]:
        """Return the metrics, the same on all ranks."""
        raise NotImplementedError

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._prepared, self._latest = False, (-1, {})
        if stage == "fit" or pl_module is not self._fitted:
            self._before, self._fitted = {}, pl_module if stage == "fit" else None

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._prepare_once(trainer)

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # Not at the start of training, when a later callback may have yet to open the run's folder.
        if self.before_training and trainer.global_step == batch_idx == 0:
            with starting_model(pl_module):
                log_at_once(trainer, self._metrics(trainer, is_start=True))

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *arguments: Any) -> None:
        step, metrics = self._latest
        for name in metrics if step != trainer.global_step else ():  # Or a checkpoint would be ranked by older weights.
            trainer.callback_metrics.pop(name, None)
        stepped = ends_step(trainer, arguments[-1])
        if self.every_n_steps and stepped and trainer.global_step % self.every_n_steps == 0:
            self._measure_outside_validation(trainer)

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if not validates_during_fit(trainer) and self._is_monitored(trainer):
            self._measure_outside_validation(trainer)

    def on_validation_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        fitting = trainer.state.fn == "fit"
        if not trainer.sanity_checking and (not (fitting and self.every_n_steps) or self._is_monitored(trainer)):
            step, metrics = self._latest
            if not fitting or step != trainer.global_step:
                metrics = self._metrics(trainer)
            # Every rank has the same values; Lightning warns unless they are reduced.
            pl_module.log_dict(metrics, sync_dist=True, reduce_fx="max")

    def on_test_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.on_validation_epoch_end(trainer, pl_module)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._measure_outside_validation(trainer)

    @contextmanager
    def arithmetic(self, trainer: L.Trainer, model: Any) -> Iterator[None]:
        with evaluating(model), in_float32(model) if self.float32 else trainer.precision_plugin.forward_context():
            yield

    def _measure_outside_validation(self, trainer: L.Trainer) -> None:
        if self._latest[0] != trainer.global_step:
            with evaluation_weights(trainer):
                log_at_once(trainer, self._metrics(trainer))

    def _is_monitored(self, trainer: L.Trainer) -> bool:
        return any(name.partition("/")[0] in self.metric_groups() for name in monitored_metrics(trainer))

    def _prepare_once(self, trainer: L.Trainer) -> None:
        if not self._prepared:
            self.prepare(trainer)
            self._prepared = True

    def _metrics(self, trainer: L.Trainer, is_start: bool = False) -> dict[str, float]:
        self._prepare_once(trainer)
        self._latest = trainer.global_step, self.measure(trainer, is_start)
        return self._latest[1]


def monitored_metrics(trainer: L.Trainer) -> Iterator[str]:
    """Lightning's savers, early stopping and schedules name their metric as `monitor`, and ours hold a `Monitor`."""
    for reader in (*trainer.callbacks, *trainer.lr_scheduler_configs):  # type: ignore[attr-defined]
        if isinstance(name := getattr(reader, "monitor", None), str):
            yield name
        yield from (value.name for value in vars(reader).values() if isinstance(value, Monitor))
