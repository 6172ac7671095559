"""Saves that a kill cannot spoil, at moments from which a run resumes exactly."""

import signal
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_lm.console import say
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.training.checkpoint_choice import Mode, Monitor, last_checkpoint
from lightning_lm.training.checkpoint_files import SafeCheckpointIO, read_outline
from lightning_lm.training.progress import total_steps, validates_during_fit
from lightning_lm.training.ranks import gathered


class Checkpointer(Checkpoint):
    """Writes `step-<n>.ckpt` as asked, at the end of training, and before stopping for SIGTERM or Ctrl-C.

    A step is saved once its logging and validation are over, and again only if a later validation of the same
    weights makes it the best. Nothing is deleted: that is `CheckpointPruner`'s job.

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
        self._best_is_unsaved = False
        self._spread_steps: set[int] = set()
        self._signal: int | None = None
        self._previous_handlers: dict[int, Any] = {}

    @property
    def monitors(self) -> bool:
        return self._monitor is not None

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
            total = total_steps(trainer)
            if not 0 < total < float("inf"):
                raise UserError(f"count={self.count} needs a run with an end. Set max_steps, or use every_n_steps.")
            self._spread_steps = {-(-int(total) * part // self.count) for part in range(1, self.count + 1)}
        self._signal = None
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {n: signal.signal(n, self._ask_to_stop) for n in _stop_signals(trainer)}

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._best_is_unsaved:  # Even in the middle of an accumulation: the next step would replace these weights.
            self._save(trainer)
        if batch_idx % trainer.accumulate_grad_batches:
            return
        step = trainer.global_step
        on_interval = self.every_n_steps is not None and step % self.every_n_steps == 0
        if on_interval or step == self._wanted_step or step in self._spread_steps:
            self._save(trainer)
        self._stop_if_asked(trainer)

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._monitor is None or trainer.sanity_checking or trainer.state.fn != "fit":
            return
        value = self._monitor.observe(trainer)
        better = min if self._monitor.mode == "min" else max
        if value is not None and (self._best is None or better(value, self._best) != self._best):
            self._best, self._best_is_unsaved = value, True

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self.every_n_epochs and (trainer.current_epoch + 1) % self.every_n_epochs == 0:
            self._wanted_step = trainer.global_step

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._save(trainer)
        self._stop_if_asked(trainer)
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
        again = trainer.global_step == self._saved_step
        if (again and not self._best_is_unsaved) or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        path = Path(str(self.dirpath)) / f"step-{trainer.global_step:06d}.ckpt"
        if trainer.is_global_zero and not again and path.exists():  # Damaged, or the run would have resumed from it.
            earlier = len(list(path.parent.glob(f"{path.name}.damaged*")))
            with suppress(OSError):  # Then the save fails too, and says so on every rank.
                path.rename(path.with_name(f"{path.name}.damaged{earlier or ''}"))
        failure = None
        try:
            trainer.save_checkpoint(path, weights_only=False)
        except UserError as error:
            failure = error
            trainer.strategy.barrier()  # Under DDP only rank 0 writes, and the others wait at the save's barrier.
        if problems := [text for text in gathered(failure and str(failure)) if text]:
            raise failure or UserError(problems[0])
        self._saved_step, self._best_is_unsaved = trainer.global_step, False

    def _stop_if_asked(self, trainer: L.Trainer) -> None:
        if trainer.strategy.reduce_boolean_decision(self._signal is not None, all=False):
            self._save(trainer)
            say(f"\nStopped by a signal, and saved step {trainer.global_step}. Resume from the last checkpoint.")
            raise SystemExit(128 + (self._signal or signal.SIGTERM))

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


def _stop_signals(trainer: L.Trainer) -> list[int]:
    """On SLURM's requeue signal, Lightning would save in the middle of a step, and outside the checkpoints' folder."""
    cluster = trainer._accelerator_connector.cluster_environment
    requeue = cluster.requeue_signal if isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue else None
    return [*{signal.SIGTERM, signal.SIGINT, requeue or signal.SIGTERM}]
