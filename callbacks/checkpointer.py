"""Saves that a kill cannot spoil, at moments from which a run resumes exactly."""

import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy

from lightning_lm.callbacks.host import evaluation_weights
from lightning_lm.console import say
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.files import partial_path
from lightning_lm.lightning_internals import FindsLastCheckpoint
from lightning_lm.models.finite import DivergedError
from lightning_lm.models.sharding import reshard
from lightning_lm.ranks import gathered
from lightning_lm.runs.checkpoints.choice import Mode, Monitor, best_checkpoint, last_checkpoint
from lightning_lm.runs.checkpoints.files import read_outline
from lightning_lm.runs.checkpoints.inventory import footprint
from lightning_lm.runs.checkpoints.plugin import SafeCheckpointIO
from lightning_lm.runs.checkpoints.record import EMA_STATE_KEY, RECORD_KEY
from lightning_lm.runs.checkpoints.size import checkpoint_bytes, require_room
from lightning_lm.runs.checkpoints.writing import BackgroundSave
from lightning_lm.training.averaged_weights import choose_weights
from lightning_lm.training.checkpoint_hooks import CheckpointHooks
from lightning_lm.training.divergence import REMEDY, last_sound_step, require_sound_module
from lightning_lm.training.progress import total_steps, validates_during_fit
from lightning_lm.training.stop_signals import StopSignals
from lightning_lm.training.strategy import FSDP2Strategy


class _UnfinishedSave(NamedTuple):
    step: int
    path: Path
    writing: BackgroundSave


class Checkpointer(FindsLastCheckpoint, ModelCheckpoint):
    """A callback that saves checkpoints from which a run resumes exactly, and which a kill cannot spoil.

    It writes `step-<n>.ckpt` as asked, at the end of training, and before stopping for SIGTERM or Ctrl-C.

    A step is saved once its logging and validation are over, and again only if a later validation of the same
    weights makes it the best. A signal alone cuts a validation short, and the resumed run does it again.
    Nothing is deleted: that is `CheckpointPruner`'s job. After a divergence, the checkpoints that were saved since the
    last sound weights are renamed, so that the run no longer means them.

    It is a `ModelCheckpoint` because Lightning looks for `ckpt_path="best"` and `"last"` in no other callback.

    Args:
        every_n_steps: Save at every multiple of this many optimizer steps.
        every_n_epochs: Save after every so many epochs.
        count: Save this many in all, spread evenly over the run.
        monitor: Also save whenever this validation metric is the best so far. The run then means its best checkpoint.
        mode: Whether a lower or a higher `monitor` is better.
        dirpath: The folder to save in. By default `checkpoints` in the Trainer's `default_root_dir`.
        background: Train on while a checkpoint is written, from a copy of the state in the CPU's memory. By default
            only under FSDP2, where each rank copies just its share.
    """

    def __init__(
        self,
        every_n_steps: int | None = None,
        every_n_epochs: int | None = None,
        count: int | None = None,
        monitor: str | None = None,
        mode: Mode = "min",
        dirpath: str | Path | None = None,
        background: bool | None = None,
    ) -> None:
        require_at_least(1, every_n_steps=every_n_steps, every_n_epochs=every_n_epochs, count=count)
        # With save_top_k=0, the base class saves nothing.
        super().__init__(save_top_k=0, every_n_train_steps=0, every_n_epochs=every_n_epochs or 0)
        self.every_n_steps = every_n_steps
        self.count = count
        self.dirpath = dirpath
        self.background = background
        self.finished_saves = 0
        self._unfinished: _UnfinishedSave | None = None
        self._monitor = Monitor(monitor, mode) if monitor else None
        self._best: float | None = None
        self._wanted_step = self._saved_step = 0
        self._best_is_unsaved = False
        self._saved_before_validation = False  # The latest save owes a validation that has been done since.
        self._spread_steps: set[int] = set()
        self._own: dict[int, Path] = {}  # The checkpoints of this `fit`, and of those that it continues, by step.
        self._signals: StopSignals  # From `setup` to the end of the stage.

    @property
    def monitors(self) -> bool:
        return self._monitor is not None

    @property
    def path_being_saved(self) -> Path | None:
        return self._unfinished.path if self._unfinished else None

    @property
    def state_key(self) -> str:
        return type(self).__qualname__

    @property
    def best_model_path(self) -> Any:
        """The checkpoint that `ckpt_path="best"` loads: the best by `monitor`, or else the newest."""
        if self.dirpath is None:
            return _BestOnceSetUp(self)
        return str(best_checkpoint(self.dirpath) or "")

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        """Lightning sets it, but the folder knows better."""

    def last_checkpoints(self, trainer: L.Trainer) -> set[str]:
        if newest := last_checkpoint(self._folder(trainer)):
            return {str(newest)}
        saves_last = any(getattr(saver, "save_last", None) for saver in trainer.checkpoint_callbacks)
        if trainer.state.fn != "fit" and not saves_last:
            raise _nothing_saved("last", self._folder(trainer))
        return set()

    def _folder(self, trainer: L.Trainer) -> Path:
        return Path(self.dirpath or Path(trainer.default_root_dir) / "checkpoints")

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self.dirpath = self.dirpath or self._folder(trainer)
        self._own = {}
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = SafeCheckpointIO()
        if isinstance(trainer.strategy.checkpoint_io, SafeCheckpointIO):
            trainer.strategy.checkpoint_io.resumes = stage == "fit"
        if self.background and not _can_save_in_background(trainer):
            raise _no_background(trainer)
        save = partial(self._save_before_stopping, trainer)
        self._signals = StopSignals(trainer, save, partial(evaluation_weights, trainer))

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if hasattr(self, "_signals"):
            self._signals.close()
            del self._signals

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.ckpt_path is None:
            self._refuse_to_fork_history(trainer, trainer.global_step)
        elif self._path(trainer.global_step).exists():
            saved = _by_step(self._folder(trainer))
            # `ckpt_path` is a later one than was loaded, if that turned out to be damaged.
            if any(path.exists() and path.samefile(trainer.ckpt_path) for path in saved.values()):
                self._own = {step: path for step, path in saved.items() if step <= trainer.global_step}
        self._require_room(trainer)
        if isinstance(trainer.strategy, FSDP2Strategy) and self._saves_in_background(trainer):
            trainer.strategy.prepare_background_saves()
        self._wanted_step, self._saved_step, self._saved_before_validation = 0, trainer.global_step, False
        if self._monitor and not validates_during_fit(trainer):
            raise UserError(f"monitor={self._monitor.name!r} needs a validation, and this run has none. Unset it.")
        if self.count:
            total = total_steps(trainer)
            if not 0 < total < float("inf"):
                raise UserError(f"count={self.count} needs a run with an end. Set max_steps, or use every_n_steps.")
            self._spread_steps = {-(-int(total) * part // self.count) for part in range(1, self.count + 1)}
        self._signals.on_train_start()

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._best_is_unsaved:  # Even in the middle of an accumulation: the next step would replace these weights.
            self._save(trainer, training_goes_on=True)
        if batch_idx % trainer.accumulate_grad_batches:
            return
        step = trainer.global_step
        on_interval = self.every_n_steps is not None and step % self.every_n_steps == 0
        if on_interval or step == self._wanted_step or step in self._spread_steps:
            self._save(trainer, training_goes_on=True)
        elif self._unfinished and trainer.strategy.reduce_boolean_decision(self._unfinished.writing.is_done()):
            self._finish_save()
        self._signals.stop_if_asked()

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        # A pruner keeps `last_model_path`, so it is the newest checkpoint whose weights have given a sound loss.
        if self._own and self.last_model_path != str(self._own[max(self._own)]):
            sound = [step for step in self._own if step not in self._in_doubt(trainer)]
            self.last_model_path = str(self._own[max(sound)]) if sound else ""

    def on_validation_batch_start(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        self._signals.on_validation_batch_start()

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._signals.resumed_before_validation:
            self._signals.resumed_before_validation, self._saved_before_validation = False, True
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
        self._signals.on_train_end()
        if self._own:
            self.last_model_path = str(self._own[max(self._own)])

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        unfinished, self._unfinished = self._unfinished, None
        # The saving threads need no help from the ranks' main ones, which may be anywhere by now.
        if unfinished and not isinstance(exception, KeyboardInterrupt):
            if failure := unfinished.writing.wait():
                say(f"Warning: {failure}")
            else:
                self._own[unfinished.step] = unfinished.path
        if isinstance(exception, DivergedError) and last_sound_step(trainer) is not None and trainer.is_global_zero:
            exception.way_out = self._set_diverged_aside(trainer)
        self.teardown(trainer, pl_module, str(trainer.state.fn))  # After an exception, Lightning does not call it.

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._monitor:
            self._monitor.stamp(checkpoint)
        if hasattr(self, "_signals"):  # A script may save after `fit`.
            self._signals.on_save_checkpoint(checkpoint)

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":  # Here, before any other callback has begun to rewrite the run's files.
            self._refuse_to_fork_history(trainer, checkpoint["global_step"])
            self._signals.on_load_checkpoint(checkpoint)
        elif RECORD_KEY not in checkpoint and choose_weights(trainer, checkpoint):  # A workflow has seen to it itself.
            trainer.strategy.load_model_state_dict(checkpoint, strict=pl_module.strict_loading)

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self._monitor.name, "best": self._best} if self._monitor else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._monitor and self._monitor.name == state_dict["monitor"]:
            self._best = state_dict["best"]

    def _saves_in_background(self, trainer: L.Trainer) -> bool:
        return _is_fsdp2(trainer) if self.background is None else self.background

    def _save(self, trainer: L.Trainer, training_goes_on: bool = False) -> None:
        """Save this step if it is due. Unless `training_goes_on`, every save is on the disk when this returns."""
        again = trainer.global_step == self._saved_step
        is_due = not again or self._best_is_unsaved or self._saved_before_validation
        if is_due or not training_goes_on:
            self._finish_save()
        if not is_due or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        require_sound_module(trainer)
        path = self._path(trainer.global_step)
        if trainer.is_global_zero and not again and path.exists():  # Damaged, or the run would have resumed from it.
            with suppress(OSError):  # Then the save fails too, and says so on every rank.
                _set_aside(path, "damaged")
        writing = BackgroundSave() if training_goes_on and self._saves_in_background(trainer) else None
        failure = None
        try:
            trainer.save_checkpoint(path, weights_only=False, storage_options=writing)
        except DivergedError:  # Every rank raises it, before anything is written.
            raise
        except UserError as error:
            failure = error
            trainer.strategy.barrier()  # Under DDP only rank 0 writes, and the others wait at the save's barrier.
        _raise_on_all_ranks(failure)
        self._saved_step, self._best_is_unsaved, self._saved_before_validation = trainer.global_step, False, False
        if writing:
            self._unfinished = _UnfinishedSave(trainer.global_step, path, writing)
        else:
            self._record(trainer.global_step, path)

    def _finish_save(self) -> None:
        """Wait for the save in the background, if there is one. All ranks call this together."""
        if self._unfinished is None:
            return
        step, path, writing = self._unfinished
        failure = writing.wait()
        self._unfinished = None
        _raise_on_all_ranks(failure)
        self._record(step, path)

    def _record(self, step: int, path: Path) -> None:
        self._own[step] = path
        self.finished_saves += 1

    def _require_room(self, trainer: L.Trainer) -> None:
        module, folder = trainer.lightning_module, self._folder(trainer)
        reshard(module)
        omitted = module.omitted_weights() if isinstance(module, CheckpointHooks) else []
        ema = any(callback.state_key == EMA_STATE_KEY for callback in trainer.callbacks)  # type: ignore[attr-defined]
        failure = None
        if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            try:
                require_room(folder, checkpoint_bytes(module, trainer.optimizers, ema, omitted), _left_by_kills(folder))
            except UserError as error:
                failure = error
        _raise_on_all_ranks(failure)

    def _path(self, step: int) -> Path:
        return Path(str(self.dirpath)) / f"step-{step:06d}.ckpt"

    def _in_doubt(self, trainer: L.Trainer) -> list[int]:
        """Return the steps of this run's checkpoints that are later than its last sound weights."""
        sound_step = last_sound_step(trainer)
        return [step for step in self._own if sound_step is not None and step > sound_step]

    def _set_diverged_aside(self, trainer: L.Trainer) -> str:
        """Rename the checkpoints that are in doubt, and return the advice for going on."""
        paths = [self._own.pop(step) for step in self._in_doubt(trainer)]
        renamed = [_set_aside(path, "diverged").name for path in paths if path.exists()]
        advice = f"No checkpoint is from before the divergence. Start again with {REMEDY}."
        if sound := last_checkpoint(self._folder(trainer)):
            advice = f"The last checkpoint from before the divergence is {sound}. Resume from it with {REMEDY}."
        if renamed:
            advice += f" The {len(renamed)} saved since the last sound weights now end in .diverged."
        return advice

    def _save_before_stopping(self, trainer: L.Trainer) -> None:
        """The process exits next, so the checkpoint must be on disk when this returns."""
        self._save(trainer)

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


class _BestOnceSetUp(os.PathLike[str]):
    """The best checkpoint's path, for a Trainer that asks before it has told the callback its folder."""

    def __init__(self, checkpointer: Checkpointer) -> None:
        self._checkpointer = checkpointer
        self._path = ""

    def __fspath__(self) -> str:
        folder = self._checkpointer.dirpath
        if folder is not None and not self._path:
            self._path = self._checkpointer.best_model_path
            if not self._path:
                raise _nothing_saved("best", folder)
        return self._path

    __str__ = __fspath__


def _is_fsdp2(trainer: L.Trainer) -> bool:
    return isinstance(trainer.strategy, FSDP2Strategy)


def _can_save_in_background(trainer: L.Trainer) -> bool:
    if isinstance(trainer.strategy, ModelParallelStrategy | FSDPStrategy):
        return _is_fsdp2(trainer)
    return isinstance(trainer.strategy.checkpoint_io, SafeCheckpointIO)


def _no_background(trainer: L.Trainer) -> UserError:
    return UserError(
        f"background=True: this Trainer's {type(trainer.strategy).__name__} or its checkpoint plugin writes "
        "checkpoints in its own way. Unset background."
    )


def _raise_on_all_ranks(failure: BaseException | None) -> None:
    if problems := [text for text in gathered(failure and (str(failure) or repr(failure))) if text]:
        raise failure or UserError(problems[0])


def _left_by_kills(folder: Path) -> int:
    """Return the bytes of interrupted saves, which are replaced as the run saves those steps again."""
    return sum(footprint(path).size for path in folder.glob(partial_path(Path("step-*.ckpt")).name))


def _by_step(folder: Path) -> dict[int, Path]:
    matches = [(re.fullmatch(r"step-(\d+)\.ckpt", path.name), path) for path in folder.iterdir()]
    return {int(match[1]): path for match, path in matches if match}


def _nothing_saved(ckpt_path: str, folder: str | Path) -> UserError:
    return UserError(
        f"ckpt_path={ckpt_path!r}: {folder} holds no complete checkpoint. Give the Trainer the run's default_root_dir, "
        "or name a checkpoint."
    )


def _set_aside(path: Path, reason: str) -> Path:
    """Give a checkpoint a name under which nothing loads, prunes or replaces it."""
    earlier = len(list(path.parent.glob(f"{path.name}.{reason}*")))
    return path.rename(path.with_name(f"{path.name}.{reason}{earlier or ''}"))
