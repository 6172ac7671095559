"""What a callback needs of the module and the Trainer that it finds itself in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from operator import attrgetter
from typing import Any, Protocol, runtime_checkable

import lightning as L
from torch import nn

from lightning_lm.capabilities import AddsToModel
from lightning_lm.data.tokenizers import load_tokenizer
from lightning_lm.errors import UserError
from lightning_lm.models.plain import as_language_model, lacks_head


@runtime_checkable
class AveragesWeights(Protocol):
    def averaged(self, pl_module: L.LightningModule) -> AbstractContextManager[None]: ...


def starting_model(pl_module: L.LightningModule) -> AbstractContextManager[None]:
    """Before training, without what the module has added: an untrained prompt is noise that training removes."""
    return pl_module.untuned() if isinstance(pl_module, AddsToModel) else nullcontext()


@contextmanager
def evaluation_weights(trainer: L.Trainer) -> Iterator[None]:
    """The weights that validation would use, for a callback that evaluates at another time."""
    with ExitStack() as stack:
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, AveragesWeights):
                stack.enter_context(callback.averaged(trainer.lightning_module))
        yield


def language_model(pl_module: L.LightningModule, model_attr: str) -> nn.Module:
    """Return the model at `model_attr`, which may have dots: a Hugging Face one, or any that returns logits.

    A module with no `model` is taken as the model itself, if it has a `forward`.
    """
    try:
        model = attrgetter(model_attr)(pl_module)
    except AttributeError:
        is_the_model = model_attr == "model" and type(pl_module).forward is not L.LightningModule.forward
        model = pl_module if is_the_model else None
    if not isinstance(model, nn.Module) or lacks_head(model):
        children = ", ".join(repr(name) for name, _ in pl_module.named_children()) or "none"
        raise UserError(
            f"model_attr={model_attr!r}: expected a language model with an output head at this attribute of "
            f"{type(pl_module).__name__}, whose submodules are {children}. Set model_attr to the right one."
        )
    return as_language_model(model, f"model_attr={model_attr!r}")


def find_tokenizer(trainer: L.Trainer, given: Any) -> Any:
    """The given tokenizer (or its name), else the module's, else the data module's, else None."""
    if given is not None:
        return load_tokenizer(given) if isinstance(given, str) else given
    holders = (trainer.lightning_module, getattr(trainer, "datamodule", None))
    return next((holder.tokenizer for holder in holders if getattr(holder, "tokenizer", None) is not None), None)  # type: ignore[union-attr]


def required_tokenizer(trainer: L.Trainer, given: Any, callback: str) -> Any:
    if (tokenizer := find_tokenizer(trainer, given)) is None:
        raise UserError(f"{callback} needs a tokenizer, and the module has none as `tokenizer`. Give it one.")
    return tokenizer
