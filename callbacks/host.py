"""What a callback needs of the module and the Trainer that it finds itself in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from operator import attrgetter
from typing import Any, Protocol, runtime_checkable

import lightning as L
from torch import nn

from lightning_lm.data.tokenizers import load_tokenizer
from lightning_lm.errors import UserError


@runtime_checkable
class AveragesWeights(Protocol):
    def averaged(self, pl_module: L.LightningModule) -> AbstractContextManager[None]: ...


@runtime_checkable
class AddsToModel(Protocol):
    def untuned(self) -> AbstractContextManager[None]: ...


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
    """The Hugging Face model at `model_attr`, which may have dots."""
    try:
        model = attrgetter(model_attr)(pl_module)
    except AttributeError:
        model = None
    if model is None or not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        children = ", ".join(repr(name) for name, _ in pl_module.named_children()) or "none"
        raise UserError(
            f"model_attr={model_attr!r}: expected a Hugging Face language model with an output head at this attribute "
            f"of {type(pl_module).__name__}, whose submodules are {children}. Set model_attr to the right one."
        )
    return getattr(model, "_orig_mod", model)  # Without `torch.compile`'s wrapper, which would recompile for us.


def find_tokenizer(trainer: L.Trainer, given: Any) -> Any:
    """The given tokenizer (or its name), else the module's, else the data module's, else None."""
    if given is not None:
        return load_tokenizer(given) if isinstance(given, str) else given
    holders = (trainer.lightning_module, getattr(trainer, "datamodule", None))
    return next((holder.tokenizer for holder in holders if getattr(holder, "tokenizer", None) is not None), None)  # type: ignore[union-attr]
