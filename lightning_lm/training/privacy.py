"""What a logger may be given: numbers always, and the user's texts and images only on request."""

from typing import Any, Protocol, runtime_checkable

import lightning as L

# For `wandb.init`. The console may show data, and W&B's metadata has the command line with every option's value.
PRIVATE_WANDB_SETTINGS = {"console": "off", "x_disable_meta": True}


@runtime_checkable
class RequestsTexts(Protocol):
    """The `LogTexts` callback."""

    sends_texts_to_loggers: bool


def loggers_for_texts(trainer: L.Trainer) -> list[Any]:
    """Return the Trainer's loggers if the user has asked to send them texts and images, and otherwise none."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    if any(isinstance(callback, RequestsTexts) and callback.sends_texts_to_loggers for callback in callbacks):
        return list(trainer.loggers)
    return []
