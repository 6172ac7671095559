"""A checkpoint's averaged weights, in a Trainer that may lack the `EMA` callback."""

from typing import Any

import lightning as L

from lightning_lm.console import say
from lightning_lm.errors import UserError
from lightning_lm.training.checkpoint_format import EMA_STATE_KEY, evaluation_weights


def keep_average(trainer: L.Trainer, checkpoint: dict[str, Any]) -> None:
    """A Trainer without the `EMA` callback would silently pass over the checkpoint's average."""
    average = checkpoint.get("callbacks", {}).get(EMA_STATE_KEY, {}).get("average")
    if not average or any(callback.state_key == EMA_STATE_KEY for callback in trainer.callbacks):  # type: ignore[attr-defined]
        return
    if trainer.state.fn == "fit":
        raise UserError(
            "The checkpoint has an EMA, which this run would drop. Add the EMA callback again (-c callbacks/ema), "
            "or start a new run (init_from takes over the weights)."
        )
    checkpoint["state_dict"] = evaluation_weights(checkpoint)
    say("Using the checkpoint's EMA weights, as its run did.")
