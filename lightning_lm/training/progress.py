"""Where a run stands, and where it will end."""

import math
from typing import NamedTuple

import lightning as L

from lightning_lm.errors import UserError
from lightning_lm.lightning_internals import progress, validation_batches
from lightning_lm.training.optimizers import Schedule


class Position(NamedTuple):
    """The epoch that is under way or has just ended (from 0), and how many of its batches are done."""

    epoch: int
    batches: int


def position(trainer: L.Trainer) -> Position:
    counters = progress(trainer)
    return Position(max(counters.epochs_started - 1, 0), counters.batches_processed)


def last_stepped_position(trainer: L.Trainer) -> Position:
    """Return the position of the last optimizer step. Gradients accumulated since then are in no checkpoint."""
    epoch, batches = position(trainer)
    if batches >= trainer.num_training_batches:
        return Position(epoch, batches)
    return Position(epoch, batches - batches % trainer.accumulate_grad_batches)


def ends_step(trainer: L.Trainer, batch_idx: int) -> bool:
    """Return whether the optimizer steps after this batch."""
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch


def total_steps(trainer: L.Trainer) -> float:
    """Return the step at which the run will end, once training has started.

    Lightning's estimate counts every epoch at today's batch size, which is wrong after a resume with another.
    """
    estimate, batches = trainer.estimated_stepping_batches, trainer.num_training_batches
    if trainer.max_epochs is None or trainer.max_epochs == -1 or batches == math.inf:
        return estimate
    counters = progress(trainer)
    per_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
    remaining = (trainer.max_epochs - counters.epochs_processed) * per_epoch
    if counters.epoch_under_way:
        done = counters.batches_processed
        remaining -= per_epoch if done >= batches else done // trainer.accumulate_grad_batches
    total = trainer.global_step + remaining
    return total if trainer.max_steps == -1 else min(total, trainer.max_steps)


def require_schedule_by_steps(schedule: Schedule) -> None:
    """Refuse, for a run that streams, a schedule that would wait for an epoch to end."""
    if schedule.name == "exponential" or schedule.drop_at_epoch is not None:
        named = (
            "schedule='exponential'" if schedule.name == "exponential" else f"drop_at_epoch={schedule.drop_at_epoch}"
        )
        raise UserError(
            f"{named} needs epochs, and with streaming=True a run has only steps. Use schedule='cosine', alone."
        )


def validates_during_fit(trainer: L.Trainer) -> bool:
    """Return whether `fit` validates. It does not where `val_dataloader` gives no batches."""
    return trainer.enable_validation and validation_batches(trainer) > 0
