"""Every use of Lightning's private names and of its loops' internals, but for those of its command line.

Lightning may change them in any release, which is why `setup.cfg` allows only one minor version. Each function says why
the public interface does not serve, and has a test in `tests/test_lightning_internals.py`.
"""

import inspect
import signal
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy

_OWES_VALIDATION = "lightning_lm_owes_validation"  # Among the fit loop's state, which ignores keys that it lacks.


@contextmanager
def replaced(owner: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Give one object another method for a while, where Lightning has no hook."""
    earlier = vars(owner).get(name)
    setattr(owner, name, method)
    try:
        yield
    finally:
        if earlier is None:
            delattr(owner, name)
        else:
            setattr(owner, name, earlier)


# The loops' counters.


class Progress(NamedTuple):
    """How far `fit` has come. The batches are those of the latest epoch."""

    epochs_started: int
    epochs_processed: int
    epoch_under_way: bool
    batches_fetched: int
    batches_processed: int


def progress(trainer: L.Trainer) -> Progress:
    """Return the counters. The Trainer shows no count of batches, nor whether `current_epoch` has begun."""
    epochs: Any = trainer.fit_loop.epoch_progress
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    under_way = epochs.current.started > epochs.current.processed
    return Progress(epochs.total.started, epochs.current.processed, under_way, batches.ready, batches.processed)


def saved_epochs(checkpoint: Mapping[str, Any]) -> tuple[int, int]:
    """Return how many epochs a checkpoint has trained in, and how many of them to the last batch.

    Its public "epoch" is the same for a save in the middle of an epoch and for one after the last batch.
    """
    fit = checkpoint["loops"]["fit_loop"]
    epochs, batches = fit["epoch_progress"]["current"], fit["epoch_loop.batch_progress"]
    done, current = epochs["processed"], batches["current"]
    under_way = epochs["started"] > done and current["processed"] > 0
    exhausted = under_way and batches["is_last_batch"] and current["processed"] == current["ready"]
    return done + under_way, done + exhausted


def continue_from(checkpoint: dict[str, Any], epoch: int, batches_done: int, epoch_complete: bool) -> None:
    """Rewrite a checkpoint's counters, so that the run goes on after `batches_done` batches of `epoch`.

    Lightning restores them differently for each hook that the checkpoint was saved in: it may skip a validation, lose
    the rest of an epoch, or run a batch too many. The loader must then begin at `Progress.batches_fetched`.
    """
    fit = checkpoint["loops"]["fit_loop"]
    epochs, batches = fit["epoch_progress"], fit["epoch_loop.batch_progress"]
    replayed = batches["current"]["processed"] - batches_done
    # A save at the end of a batch comes before that step's validation. Lightning redoes one that it finds half done.
    unvalidated = batches["current"]["processed"] > batches["current"]["completed"] or owes_validation(checkpoint)
    next_epoch = epoch_complete and epochs["total"]["processed"] == epochs["total"]["started"]

    total_batches = batches["total"]["processed"] - replayed
    batches["total"] = _counters(total_batches, total_batches)
    batches["current"] = _counters(0, 0) if next_epoch else _counters(batches_done, batches_done)
    batches["is_last_batch"] = epoch_complete and not next_epoch
    for scope in ("total", "current"):
        epochs[scope] = _counters(epoch + 1, epoch + next_epoch)
    fit["epoch_loop.val_loop.batch_progress"] = _validation_progress(unvalidated)


def owe_validation(checkpoint: dict[str, Any]) -> None:
    """Make a run that resumes from a checkpoint begin with its step's validation, from the first batch."""
    fit = checkpoint["loops"]["fit_loop"]
    fit[_OWES_VALIDATION] = True
    fit["epoch_loop.val_loop.batch_progress"] = _validation_progress(half_done=True)


def owes_validation(checkpoint: Mapping[str, Any]) -> bool:
    return _OWES_VALIDATION in checkpoint.get("loops", {}).get("fit_loop", {})


def _validation_progress(half_done: bool) -> dict[str, Any]:
    return {"total": _counters(int(half_done), 0), "current": _counters(0, 0), "is_last_batch": False}


def _counters(begun: int, done: int) -> dict[str, int]:
    return {"ready": begun, "started": begun, "processed": done, "completed": done}


def align_logging_step(trainer: L.Trainer) -> None:
    """Make loggers get `global_step`. Lightning counts steps apart for them, and after a resume can be one ahead."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step


# The loops' data and validation.


def training_loader(trainer: L.Trainer) -> Any:
    """Return the training loader, or None if there is none. Outside `fit`, `Trainer.train_dataloader` may be unset."""
    if trainer.train_dataloader is not None:
        return trainer.train_dataloader
    source = trainer.fit_loop._data_source
    return source.dataloader() if source.is_defined() else None


def validation_batches(trainer: L.Trainer) -> float:
    """Return the batches of a validation in `fit`. `Trainer.num_val_batches` is empty until its loaders are made."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    if trainer.val_dataloaders is None:
        with _validating(trainer):
            loop.setup_data()
    return sum(loop.max_batches)


def validate_now(trainer: L.Trainer) -> None:
    """Run a validation from a hook of `fit`, as the loop does. `Trainer.validate` would tear the run down."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    loop.restarting = False
    with _validating(trainer):
        loop.run()


def around_validations(
    trainer: L.Trainer, context: Callable[[], AbstractContextManager[None]]
) -> AbstractContextManager[None]:
    """Run each validation of `fit` in a context. No hook comes before all others, or can catch what they raise."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    run = loop.run

    def run_in_context() -> Any:
        loop.batch_progress.total.reset_on_restart()  # Or one that was owed would count as half done ever after.
        loop.setup_data()
        with context():
            return run()

    return replaced(loop, "run", run_in_context)


def ending_despite_limits(trainer: L.Trainer) -> AbstractContextManager[None]:
    """Let a run that resumes at its last step validate and end. Lightning would call none of the training's hooks."""
    loop = trainer.fit_loop
    run = loop.run

    def run_or_end() -> None:
        loop.setup_data()
        if not loop.skip:
            run()
            return
        loop.reset()
        loop.on_run_start()
        if progress(trainer).epoch_under_way:
            validate_now(trainer)
            loop.epoch_loop._batches_that_stepped += 1
            loop.on_advance_end()
        loop.restarting = False
        loop.on_run_end()

    return replaced(loop, "run", run_or_end)


@contextmanager
def _validating(trainer: L.Trainer) -> Iterator[None]:
    stage = trainer.state.stage
    trainer.validating = True
    try:
        yield
    finally:
        trainer.state.stage = stage


# Modules.


def attached_trainer(module: L.LightningModule) -> L.Trainer | None:
    """Return the module's Trainer, or None. The public `trainer` raises an error when there is none."""
    return module._trainer


class TrainerCall(NamedTuple):
    module: L.LightningModule
    ckpt_path: str | None


def call_under_way() -> TrainerCall | None:
    """Return the innermost `fit`, `validate`, `test` or `predict` that the caller is inside of, if there is one.

    Lightning sets up the data and builds the model before it sets `Trainer.ckpt_path`, and tells no hook of the path.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is L.Trainer._run.__code__:
            return TrainerCall(frame.f_locals["self"].lightning_module, frame.f_locals["ckpt_path"])
    return None


def set_logged_hyperparameters(module: L.LightningModule, values: dict[str, Any]) -> None:
    """Choose what loggers get. `save_hyperparameters` cannot keep a value for checkpoints and yet from loggers."""
    module._hparams_initial = values  # type: ignore[assignment]


# Checkpoint callbacks.


def last_saved_step(saver: ModelCheckpoint) -> int:
    """Return the step of the callback's latest save. A weights-only save calls no hook that would tell of it."""
    return saver._last_global_step_saved


class FindsLastCheckpoint:
    """Lets a `ModelCheckpoint` say what `ckpt_path="last"` means. Lightning looks only for files named `last*.ckpt`."""

    def last_checkpoints(self, trainer: L.Trainer) -> set[str]:
        """Return the paths of which Lightning takes the newest. It asks before it calls any hook."""
        raise NotImplementedError

    def _find_last_checkpoints(self, trainer: L.Trainer) -> set[str]:
        return self.last_checkpoints(trainer)


# Signals.


def handling_signals(
    trainer: L.Trainer, numbers: Iterable[int], handler: Callable[[int, Any], None]
) -> AbstractContextManager[None]:
    """Have the Trainer set this handler in place of its own, which no option turns off.

    Its own stop in the middle of a step, exit with status 0, and under SLURM announce that they requeue the job.
    """
    connector = trainer._signal_connector
    return replaced(connector, "register_signal_handlers", lambda: handle_signals(trainer, numbers, handler))


def handle_signals(trainer: L.Trainer, numbers: Iterable[int], handler: Callable[[int, Any], None]) -> None:
    """Set a handler now. The Trainer puts the earlier one back when its stage ends."""
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            trainer._signal_connector._original_handlers.setdefault(number, signal.signal(number, handler))


# Clusters and strategies.


def cluster_environment(trainer: L.Trainer) -> ClusterEnvironment:
    """Return the cluster that Lightning has detected. A strategy for one device does not show it."""
    return trainer._accelerator_connector.cluster_environment


def set_data_parallel_size(strategy: ModelParallelStrategy, ranks: int) -> None:
    """Shard over this many ranks. The constructor runs before their number is known, and "auto" counts the nodes."""
    strategy._data_parallel_size = ranks
