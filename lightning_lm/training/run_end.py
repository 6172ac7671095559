"""Whether a run has reached its end, and what may still be done with it then."""

from collections.abc import Mapping
from typing import Any

import lightning as L
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from lightning_lm.errors import UserError
from lightning_lm.lightning_internals import saved_epochs

_CONVERGED = (EarlyStoppingReason.PATIENCE_EXHAUSTED, EarlyStoppingReason.STOPPING_THRESHOLD)


def has_finished(trainer: L.Trainer) -> bool:
    """Return whether the run has ended by its limits or by early stopping.

    An exception or a signal never reaches the end of `fit`. A time limit or any other `should_stop` does, unfinished.
    """
    if not trainer.should_stop or 0 < trainer.max_steps <= trainer.global_step:
        return True
    return any(stopper.stopping_reason in _CONVERGED for stopper in trainer.early_stopping_callbacks)


def is_at_end(trainer: L.Trainer, checkpoint: Mapping[str, Any]) -> bool:
    """Return whether the Trainer's limits leave no step after a checkpoint. One that is beyond them is refused."""
    step, (begun, done) = checkpoint["global_step"], saved_epochs(checkpoint)
    at_end = False
    for name, reached, completed in (("max_steps", step, step), ("max_epochs", begun, done)):
        limit = getattr(trainer, name)
        if limit in (None, -1):
            continue
        if reached > limit:
            raise UserError(
                f"{name}={limit}: the checkpoint, at step {step}, is beyond that end. Expected at least {reached}. "
                "For a shorter run, start a new one: without ckpt_path, or in a folder of its own."
            )
        at_end |= completed == limit
    return at_end


def stopped_early(trainer: L.Trainer, checkpoint: Mapping[str, Any]) -> bool:
    """Return whether `EarlyStopping` ended the run at this checkpoint. Lightning would train on from it."""
    states = [checkpoint["callbacks"].get(stopper.state_key, {}) for stopper in trainer.early_stopping_callbacks]
    return (
        any(state.get("stopping_reason") == reason.value for state in states for reason in _CONVERGED)
        and checkpoint["global_step"] >= (trainer.min_steps or 0)
        and saved_epochs(checkpoint)[1] >= (trainer.min_epochs or 0)
    )
