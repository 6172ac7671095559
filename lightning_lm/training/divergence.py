"""When a run counts as diverged, and which of its weights were the last sound ones.

Weights usually blow up some steps before anything is NaN. A step's loss judges the weights that it was computed with.
"""

from collections.abc import Mapping
from typing import Any

import lightning as L
import torch
from torch import Tensor

from lightning_lm.errors import require_known_format
from lightning_lm.models.finite import LARGEST_SOUND_WEIGHT, DivergedError, largest_weight, unsound_weights

_FORMAT_VERSION = 1
# A loss has blown up beyond this multiple of the first step's, and of a uniform guess's.
_BLOWN_UP_FACTOR = 3
# Weights are in doubt once the largest is so many times what it used to be.
_LEAP_FACTOR = 100
# A run recovers from a shorter spike.
_MOST_BLOWN_UP_STEPS = 10
# A blown-up loss is recovering if it has fallen by this factor, and those steps are then counted anew.
_RECOVERY_FACTOR = 10
# In a checkpoint: `LossWatch.state_dict`, so that a run which is resumed while it blows up is not taken for sound.
LOSS_WATCH_KEY = "lightning_lm_loss_watch"
REMEDY = "a lower learning_rate, more warmup_steps or a gradient_clip_val"


class LossWatch:
    """Follows the loss of each optimizer step on its device, and waits for that only when it is asked."""

    def __init__(
        self, step: int = 0, chance_loss: float = 0.0, largest_weight: float = 0.0, device: torch.device | None = None
    ) -> None:
        self._chance_loss = chance_loss
        self._limit: Tensor | None = None
        self._sound_step = torch.full((), step - 1, device=device)
        self._blown_up_steps = torch.full((), 0, device=device)
        self._peak_loss = torch.zeros((), device=device)
        self._usual_weight = max(1.0, largest_weight)
        self._weights_have_leapt = False

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": _FORMAT_VERSION,
            "limit": None if self._limit is None else float(self._limit),
            "sound_step": self.sound_step,
            "usual_weight": self._usual_weight,
            "weights_have_leapt": self._weights_have_leapt,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        require_known_format("The checkpoint's record of its losses", state["format_version"], _FORMAT_VERSION)
        if state["limit"] is not None:
            self._limit = torch.tensor(state["limit"], device=self._sound_step.device)
            self._sound_step.fill_(state["sound_step"])
            self._usual_weight, self._weights_have_leapt = state["usual_weight"], state["weights_have_leapt"]

    @property
    def sound_step(self) -> int:
        """The number of steps behind the latest weights that gave an ordinary loss."""
        return int(self._sound_step)

    def observe(self, loss: Tensor, step: int) -> None:
        """Take in the loss that the weights gave after `step` steps."""
        if self._limit is None:
            self._limit = _BLOWN_UP_FACTOR * loss.nan_to_num(0, 0, 0).clamp(min=self._chance_loss)
        is_sound = loss <= self._limit
        if not self._weights_have_leapt:
            self._sound_step = torch.where(is_sound, step, self._sound_step)
        recovers = is_sound | (loss * _RECOVERY_FACTOR < self._peak_loss)
        self._peak_loss = torch.where(recovers, loss, torch.maximum(self._peak_loss, loss))
        self._blown_up_steps = torch.where(recovers, 0, self._blown_up_steps + 1)

    def observe_weights(self, largest: float) -> None:
        """Take in the largest weight at a save. Behind a frozen norm, huge weights still give an ordinary loss."""
        self._weights_have_leapt = largest > _LEAP_FACTOR * self._usual_weight
        if not self._weights_have_leapt:  # It follows slow growth, and not a blow-up that is spread over a few saves.
            self._usual_weight = max(self._usual_weight, min(largest, 2 * self._usual_weight))

    def is_ordinary(self, loss: Tensor) -> bool:
        return bool(loss.isfinite() and (self._limit is None or loss <= self._limit))

    def require_no_blow_up(self, step: int) -> None:
        if self._limit is not None and self._blown_up_steps >= _MOST_BLOWN_UP_STEPS:
            raise diverged(
                f"The loss has been above {float(self._limit):.3g} for {int(self._blown_up_steps)} steps",
                step,
                self.sound_step,
            )


def last_sound_step(trainer: L.Trainer) -> int | None:
    """Return the `sound_step` of the module that is being fitted, or None if it keeps no `loss_watch`."""
    watch = getattr(trainer.lightning_module, "loss_watch", None)
    if isinstance(watch, LossWatch) and trainer.state.fn == "fit":
        return watch.sound_step
    return None


def require_sound_module(trainer: L.Trainer) -> None:
    """Refuse the weights of a module that keeps no watch of its own. All ranks call together, and all raise."""
    if last_sound_step(trainer) is not None:
        return
    largest = largest_weight(weights for weights in trainer.lightning_module.parameters() if weights.requires_grad)
    if not trainer.strategy.reduce_boolean_decision(largest <= LARGEST_SOUND_WEIGHT):
        problem = unsound_weights(f"step {trainer.global_step}").problem
        raise DivergedError(problem, f"Nothing more is saved. Resume from an earlier checkpoint with {REMEDY}.")


def diverged(problem: str, step: int, sound_step: int) -> DivergedError:
    """Return the error that stops a run. `Checkpointer` replaces its way out with one that names a checkpoint."""
    way_out = f"Start again with {REMEDY}."
    if sound_step > 0:
        way_out = f"Resume from a checkpoint of step {sound_step} or earlier, and from no later one, with {REMEDY}."
    return DivergedError(f"{problem} by step {step}, so the run has diverged, and saves nothing more.", way_out)


def require_finite_results(trainer: L.Trainer, metrics: Mapping[str, Any]) -> None:
    """Refuse an evaluation whose loss or perplexity is not finite. Its other figures would mean nothing either."""
    for name, value in metrics.items():
        if name.rpartition("/")[2] not in ("loss", "perplexity"):
            continue
        if torch.as_tensor(value).float().isfinite().all():
            continue
        problem = f"Non-finite {name} (NaN or infinity)"
        sound_step = last_sound_step(trainer)
        if sound_step is None:
            raise DivergedError(f"{problem}, so these weights have diverged, and no figure is given.")
        raise diverged(problem, trainer.global_step, sound_step)
