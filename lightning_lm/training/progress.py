"""Where a run stands. This is the one file that knows the inside of Lightning's loop counters.

Lightning restores its counters differently for each hook that a checkpoint was saved in: it may skip a validation,
lose the rest of an epoch, or run a batch too many. So a checkpoint's counters are rewritten before they are loaded.
"""

import math
from typing import Any, NamedTuple

import lightning as L


class Position(NamedTuple):
    """The epoch that is under way or has just ended (from 0), and how many of its batches are done."""

    epoch: int
    batches: int


def position(trainer: L.Trainer) -> Position:
    epochs: Any = trainer.fit_loop.epoch_progress.total
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    return Position(max(epochs.started - 1, 0), batches.processed)


def last_stepped_position(trainer: L.Trainer) -> Position:
    """The position of the last optimizer step. Gradients accumulated since then are in no checkpoint."""
    epoch, batches = position(trainer)
    if batches >= trainer.num_training_batches:
        return Position(epoch, batches)
    return Position(epoch, batches - batches % trainer.accumulate_grad_batches)


def ends_step(trainer: L.Trainer, batch_idx: int) -> bool:
    """Whether the optimizer steps after this batch."""
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch


def total_steps(trainer: L.Trainer) -> float:
    """The step at which the run will end, once training has started.

    Lightning's estimate counts every epoch at today's batch size, which is wrong after a resume with another.
    """
    estimate, batches = trainer.estimated_stepping_batches, trainer.num_training_batches
    if trainer.max_epochs is None or trainer.max_epochs == -1 or batches == math.inf:
        return estimate
    epochs: Any = trainer.fit_loop.epoch_progress.current
    per_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
    remaining = (trainer.max_epochs - epochs.processed) * per_epoch
    if epochs.started > epochs.processed:
        done = position(trainer).batches
        remaining -= per_epoch if done >= batches else done // trainer.accumulate_grad_batches
    total = trainer.global_step + remaining
    return total if trainer.max_steps == -1 else min(total, trainer.max_steps)


def saved_epochs(loops: dict[str, Any]) -> tuple[int, int]:
    """How many epochs a checkpoint's `loops` have trained in, and how many of them to the last batch."""
    epochs, batches = loops["fit_loop"]["epoch_progress"]["current"], loops["fit_loop"]["epoch_loop.batch_progress"]
    done, current = epochs["processed"], batches["current"]
    under_way = epochs["started"] > done and current["processed"] > 0
    exhausted = under_way and batches["is_last_batch"] and current["processed"] == current["ready"]
    return done + under_way, done + exhausted


def continue_from(loops: dict[str, Any], at: Position, epoch_complete: bool) -> None:
    """Rewrite a checkpoint's `loops` so that the next batch is the one after `at`, and nothing is skipped."""
    fit = loops["fit_loop"]
    epochs, batches = fit["epoch_progress"], fit["epoch_loop.batch_progress"]
    replayed = batches["current"]["processed"] - at.batches
    # A save at the end of a batch comes before that step's validation. Lightning redoes one that it finds half done.
    owes_validation = batches["current"]["processed"] > batches["current"]["completed"]
    next_epoch = epoch_complete and epochs["total"]["processed"] == epochs["total"]["started"]

    total_batches = batches["total"]["processed"] - replayed
    batches["total"] = _counters(total_batches, total_batches)
    batches["current"] = _counters(0, 0) if next_epoch else _counters(at.batches, at.batches)
    batches["is_last_batch"] = epoch_complete and not next_epoch
    for scope in ("total", "current"):
        epochs[scope] = _counters(at.epoch + 1, at.epoch + next_epoch)
    fit["epoch_loop.val_loop.batch_progress"] = {
        "total": _counters(int(owes_validation), 0),
        "current": _counters(0, 0),
        "is_last_batch": False,
    }


def _counters(begun: int, done: int) -> dict[str, int]:
    return {"ready": begun, "started": begun, "processed": done, "completed": done}


def align_logging_step(trainer: L.Trainer) -> None:
    """Lightning counts steps apart for logging, and after a resume that count can be one ahead."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step


def validates_during_fit(trainer: L.Trainer) -> bool:
    """False too where `val_dataloader` gives no batches."""
    if not trainer.enable_validation:
        return False
    if trainer.val_dataloaders is None:
        _in_validation_stage(trainer, trainer.fit_loop.epoch_loop.val_loop.setup_data)
    return sum(trainer.fit_loop.epoch_loop.val_loop.max_batches) > 0


def validate_now(trainer: L.Trainer) -> None:
    """Run a validation from a hook of `fit`, as the loop itself does."""
    trainer.fit_loop.epoch_loop.val_loop.restarting = False
    _in_validation_stage(trainer, trainer.fit_loop.epoch_loop.val_loop.run)


def _in_validation_stage(trainer: L.Trainer, function: Any) -> None:
    stage = trainer.state.stage
    trainer.validating = True
    try:
        function()
    finally:
        trainer.state.stage = stage
