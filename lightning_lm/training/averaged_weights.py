"""Which of a checkpoint's two sets of weights is loaded, the training weights or their EMA, and saying so."""

from collections.abc import Mapping
from typing import Any

import lightning as L

from lightning_lm.console import say
from lightning_lm.errors import UserError
from lightning_lm.runs.checkpoints.record import EMA_STATE_KEY, evaluation_weights, has_average


def weights_notice(checkpoint: Mapping[str, Any], ema: bool = True, source: object = None) -> str:
    """Return the sentence that says which of a checkpoint's weights are used."""
    origin = f"{source or 'the checkpoint'} (step {checkpoint.get('global_step', 0)})"
    if not has_average(checkpoint):
        return f"Using the training weights of {origin}."
    if ema:
        return f"Using the EMA weights of {origin}."
    return f"Using the training weights of {origin}, and not their average."


def choose_weights(trainer: L.Trainer | None, checkpoint: dict[str, Any]) -> bool:
    """Put the average in `state_dict` for anything but a resume, and return whether there was one to put there.

    An `EMA` callback sees to its own Trainer.
    """
    if trainer is not None and any(callback.state_key == EMA_STATE_KEY for callback in trainer.callbacks):  # type: ignore[attr-defined]
        return False
    if trainer is None or trainer.state.fn != "fit":
        checkpoint["state_dict"] = evaluation_weights(checkpoint)
        say(weights_notice(checkpoint, source=trainer and trainer.ckpt_path))
        return has_average(checkpoint)
    if has_average(checkpoint) and "callbacks" in checkpoint:
        raise UserError(
            "The checkpoint has an EMA, which this run would drop. Add the EMA callback again (-c callbacks/ema), "
            "or start a new run (init_from takes over the weights)."
        )
    return False
