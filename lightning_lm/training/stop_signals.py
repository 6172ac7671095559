"""Stopping for SIGTERM, Ctrl-C or SLURM's SIGUSR1: soon, on all ranks together, and where the run resumes exactly."""

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import lightning as L
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_lm.console import say
from lightning_lm.data.datamodule import BaseDataModule
from lightning_lm.lightning_internals import (
    around_validations,
    cluster_environment,
    ending_despite_limits,
    handle_signals,
    handling_signals,
    owe_validation,
    owes_validation,
    validation_batches,
)
from lightning_lm.models.sharding import local, reshard
from lightning_lm.ranks import at_stopping_points, gathered
from lightning_lm.training.held_logs import HeldLogs
from lightning_lm.training.module import BaseModule
from lightning_lm.training.progress import last_stepped_position, position
from lightning_lm.training.worker_signals import workers_outlasting


class _ValidationAbandoned(BaseException):
    """Unwinds a validation, so that whatever it has changed for a while is put back before the save."""


@dataclass
class _Validation:
    """A validation that is under way, and what the run was like before it."""

    callback_states: dict[str, Any]
    weight_norms: list[float]
    shared_batches: float  # How many batches every rank has.
    can_be_abandoned: bool
    batches: int = 0


class StopSignals:
    """Notes a signal, and acts on it between two steps, between two batches of a validation, or at a stopping point.

    A validation that is abandoned is marked as owed in the checkpoint, and the resumed run begins with it.

    Args:
        trainer: A Trainer that is setting up. Call `close` when its stage is over.
        save: Saves the current step. All ranks call it, and it returns only once the checkpoint is on disk.
        evaluation_weights: Swaps in the weights that a validation uses, and swaps them out again.
    """

    def __init__(
        self,
        trainer: L.Trainer,
        save: Callable[[], None],
        evaluation_weights: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.resumed_before_validation = False
        self._trainer = trainer
        self._save = save
        self._evaluation_weights = evaluation_weights
        self._number: int | None = None
        self._has_work_to_save = trainer.state.fn == "fit"
        self._validation: _Validation | None = None
        self._abandoned: _Validation | None = None
        self._validated_step: int | None = None
        self._logs = HeldLogs(trainer.loggers, holding=lambda: self._number is not None)
        self._changes = ExitStack()
        self._changes.callback(self._logs.release)
        self._changes.enter_context(handling_signals(trainer, self._numbers(), self._on_signal))
        if self._has_work_to_save:
            self._changes.enter_context(around_validations(trainer, self._validating))
            self._changes.enter_context(workers_outlasting(trainer, self._numbers()))
            self._changes.enter_context(at_stopping_points(self._stop_in_evaluation))

    def close(self) -> None:
        self._changes.close()

    # What the checkpoint callback passes on from its hooks.

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.resumed_before_validation = owes_validation(checkpoint)
        if self.resumed_before_validation:
            self._changes.enter_context(ending_despite_limits(self._trainer))

    def on_train_start(self) -> None:
        handle_signals(self._trainer, self._numbers(), self._on_signal)  # A library may have set its own since.

    def on_validation_batch_start(self) -> None:
        validation = self._validation
        if validation is None:
            return
        if validation.batches == 0 and validation.can_be_abandoned and not self._trainer.sanity_checking:
            # Someone else's callback may have swapped other weights in, which only the validation's end undoes.
            validation.can_be_abandoned = _weight_norms(self._trainer) == validation.weight_norms
        validation.batches += 1
        if validation.batches <= validation.shared_batches:
            self._stop_in_evaluation()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._abandoned is not None:
            checkpoint["callbacks"].update(self._abandoned.callback_states)
            if _is_between_steps(self._trainer):  # Otherwise the batches before the validation are done again.
                owe_validation(checkpoint)

    def on_train_end(self) -> None:
        self.stop_if_asked()
        self._has_work_to_save = False

    def stop_if_asked(self) -> None:
        """Save and exit if any rank has had a signal. All ranks call this together, between two steps."""
        if self._is_asked():
            self._save_and_exit()

    # Signals.

    def _numbers(self) -> set[int]:
        numbers: set[int] = {signal.SIGTERM}
        if self._trainer.state.fn == "fit":
            numbers.add(signal.SIGINT)
        cluster = cluster_environment(self._trainer)
        if isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue and cluster.requeue_signal:
            numbers.add(cluster.requeue_signal)
        return numbers

    def _on_signal(self, number: int, frame: Any) -> None:
        if self._number == number == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        self._number = number
        if not self._has_work_to_save:
            if launcher := self._trainer.strategy.launcher:
                launcher.kill(number)
            raise SystemExit(128 + number)

    def _is_asked(self) -> bool:
        return self._trainer.strategy.reduce_boolean_decision(self._number is not None, all=False)

    def _save_and_exit(self) -> NoReturn:
        step = self._trainer.global_step
        if step == 0:
            say("\nStopped by a signal before the first step, so there is nothing to save.")
        else:
            self._save()
            say(f"\nStopped by a signal, and saved step {step}. Resume from the last checkpoint.")
        raise SystemExit(128 + (self._number or signal.SIGTERM))

    # Validations.

    @contextmanager
    def _validating(self) -> Iterator[None]:
        trainer = self._trainer
        batches = gathered(validation_batches(trainer))
        # A loader with no length may end on one rank first, which would leave the others waiting for its answer.
        shared = 0 if len(batches) > 1 and float("inf") in batches else min(batches)
        try:
            with ExitStack() as weights:
                if trainer.sanity_checking:
                    self._validation = _Validation({}, [], shared, can_be_abandoned=True)
                else:
                    states = _callback_states(trainer)
                    weights.enter_context(self._evaluation_weights())
                    self._validation = _Validation(states, _weight_norms(trainer), shared, self._would_be_repeated())
                yield
        except _ValidationAbandoned:
            self._abandoned = self._validation
        finally:
            self._validation = None
        if self._abandoned is not None:
            reshard(trainer.lightning_module)
            self._save_and_exit()
        if not trainer.sanity_checking:
            self._validated_step = trainer.global_step

    def _would_be_repeated(self) -> bool:
        """Return whether a run that resumes from here comes to this validation again, and to no other twice."""
        trainer = self._trainer
        if trainer.should_stop:  # No checkpoint records that.
            return False
        if _is_between_steps(trainer):
            return True
        data = getattr(trainer, "datamodule", None)
        repeats_batches = isinstance(trainer.lightning_module, BaseModule) and isinstance(data, BaseDataModule)
        return repeats_batches and self._validated_step != trainer.global_step

    def _stop_in_evaluation(self) -> None:
        if self._validation is None:
            if self._trainer.global_step == 0:  # The starting model is being measured.
                self.stop_if_asked()
        elif self._is_asked() and self._trainer.strategy.reduce_boolean_decision(self._validation.can_be_abandoned):
            raise _ValidationAbandoned


def _is_between_steps(trainer: L.Trainer) -> bool:
    return position(trainer) == last_stepped_position(trainer)


def _callback_states(trainer: L.Trainer) -> dict[str, Any]:
    """Return the callbacks' states in new lists and dicts. Tensors are not copied: they may be a whole model."""
    states = {callback.state_key: callback.state_dict() for callback in trainer.callbacks}  # type: ignore[attr-defined]
    return {key: apply_to_collection(state, Tensor, Tensor.detach) for key, state in states.items() if state}


def _weight_norms(trainer: L.Trainer) -> list[float]:
    module = trainer.lightning_module
    reshard(module)
    return [float(torch.linalg.vector_norm(local(p))) for p in module.parameters() if p.requires_grad]
