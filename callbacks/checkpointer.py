"""Saves that a kill cannot spoil, at moments from which a run resumes exactly."""

import signal
import threading
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_lm.console import say
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.training.checkpoint_choice import Mode, Monitor, last_checkpoint
from lightning_lm.training.checkpoint_files import SafeCheckpointIO, read_outline
from lightning_lm.training.progress import validates_during_fit

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Checkpointer(Checkpoint):
    """Writes `step-<n>.ckpt` as asked, at the end of training, and before stopping for SIGTERM or Ctrl-C.

    A step is saved once its logging and validation are over. Nothing is ever overwritten or deleted: that is
    `CheckpointPruner`'s job.

    Args:
        every_n_steps: Save at every multiple of this many optimizer steps.
        every_n_epochs: Save after every so many epochs.
        count: Save this many in all, spread evenly over the run.
        monitor: Also save whenever this validation metric is the best so far. The run then means its best checkpoint.
        mode: Whether lower or higher is better.
        dirpath: By default `checkpoints` in the Trainer's `default_root_dir`.
    """

    def __init__(
        self,
        every_n_steps: int | None = None,
        every_n_epochs: int | None = None,
        count: int | None = None,
        monitor: str | None = None,
        mode: Mode = "min",
        dirpath: str | Path | None = None,
    ) -> None:
        require_at_least(1, every_n_steps=every_n_steps, every_n_epochs=every_n_epochs, count=count)
        self.every_n_steps = every_n_steps
        self.every_n_epochs = every_n_epochs
        self.count = count
        self.dirpath = dirpath
        self._monitor = Monitor(monitor, mode) if monitor else None
        self._best: float | None = None
        self._wanted_step = self._saved_step = 0
        self._spread_steps: set[int] = set()
        self._signal: int | None = None
        self._previous_handlers: dict[int, Any] = {}

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self.dirpath = self.dirpath or Path(trainer.default_root_dir) / "checkpoints"
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = SafeCheckpointIO()

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.ckpt_path is None:
            self._refuse_to_fork_history(trainer, trainer.global_step)
        self._wanted_step = self._saved_step = trainer.global_step
        if self._monitor and not validates_during_fit(trainer):
            raise UserError(f"monitor={self._monitor.name!r} needs a validation, and this run has none. Unset it.")
        if self.count:
            total = trainer.estimated_stepping_batches
            if not 0 < total < float("inf"):
                raise UserError(f"count={self.count} needs a run with an end. Set max_steps, or use every_n_steps.")
            self._spread_steps = {-(-int(total) * part // self.count) for part in range(1, self.count + 1)}
        self._signal = None
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {number: signal.signal(number, self._ask_to_stop) for number in _STOP_SIGNALS}

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx % trainer.accumulate_grad_batches:
            return
        step = trainer.global_step
        stopping = trainer.strategy.reduce_boolean_decision(self._signal is not None, all=False)
        on_interval = self.every_n_steps is not None and step % self.every_n_steps == 0
        if stopping or on_interval or step == self._wanted_step or step in self._spread_steps:
            self._save(trainer)
        if stopping:
            say(f"\nStopped by a signal, and saved step {step}. Resume from the last checkpoint.")
            raise SystemExit(128 + (self._signal or signal.SIGTERM))

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._monitor is None or trainer.sanity_checking or trainer.state.fn != "fit":
            return
        value = self._monitor.observe(trainer)
        better = min if self._monitor.mode == "min" else max
        if value is not None and (self._best is None or better(value, self._best) != self._best):
            self._best, self._wanted_step = value, trainer.global_step

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self.every_n_epochs and (trainer.current_epoch + 1) % self.every_n_epochs == 0:
            self._wanted_step = trainer.global_step

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._save(trainer)
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        self._previous_handlers = {}

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._monitor:
            self._monitor.stamp(checkpoint)

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":  # Here, before any other callback has begun to rewrite the run's files.
            self._refuse_to_fork_history(trainer, checkpoint["global_step"])

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self._monitor.name, "best": self._best} if self._monitor else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._monitor and self._monitor.name == state_dict["monitor"]:
            self._best = state_dict["best"]

    def _save(self, trainer: L.Trainer) -> None:
        if trainer.global_step == self._saved_step or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        path = Path(str(self.dirpath)) / f"step-{trainer.global_step:06d}.ckpt"
        if trainer.is_global_zero and path.exists():  # It is damaged, or the run would have resumed from it.
            earlier = len(list(path.parent.glob(f"{path.name}.damaged*")))
            path.rename(path.with_name(f"{path.name}.damaged{earlier or ''}"))
        trainer.save_checkpoint(path, weights_only=False)
        self._saved_step = trainer.global_step

    def _ask_to_stop(self, number: int, frame: Any) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        self._signal = number

    def _refuse_to_fork_history(self, trainer: L.Trainer, step: int) -> None:
        folder = Path(str(self.dirpath))
        newer = None
        if trainer.is_global_zero:
            ours = sorted(folder.glob("step-*.ckpt"))
            resumed = trainer.ckpt_path is not None and ours and ours[-1].samefile(trainer.ckpt_path)
            newest = last_checkpoint(folder) if ours and not resumed else None
            if newest and read_outline(newest)["global_step"] > step:
                newer = newest
        if newer := trainer.strategy.broadcast(newer):
            raise UserError(
                f"{newer} is later than step {step}, where this run starts. To go on with that run, pass "
                "ckpt_path=lightning_lm.last_checkpoint(folder). To start another, give it a folder of its own."
            )
