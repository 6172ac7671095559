"""From what a user gives as MODEL to its language model, or the scorer that answers tasks with it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_lm.capabilities import AnswersTasks, Edits, HasLanguageModel
from lightning_lm.data.tokenizers import load_tokenizer
from lightning_lm.errors import UserError
from lightning_lm.evaluation.scorer import Scorer, language_model_scorer
from lightning_lm.models.loading import DType, Quantization
from lightning_lm.models.plain import as_language_model
from lightning_lm.models.tuning.exports import whole_model_kind
from lightning_lm.ranks import rank_and_size
from lightning_lm.runs.exported_class import recorded_class
from lightning_lm.runs.lookup import find_checkpoint, may_be_export, names_a_run
from lightning_lm.runs.pretrained import Pretrained

Model = str | Path | nn.Module


class _Named(NamedTuple):
    model: Any
    tokenizer: Any


@dataclass(frozen=True)
class ModelSource:
    """The arguments of `evaluate` of the same names. `changes` replace a run's, as for a base model that has moved."""

    model: Model
    tokenizer: Any = None
    max_length: int | None = None
    dtype: DType | None = None
    revision: str | None = None
    quantization: Quantization | None = None
    ema: bool = True
    trust_remote_code: bool = False
    changes: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        if isinstance(self.model, nn.Module):
            return getattr(self.model, "name_or_path", "") or type(self.model).__name__
        return f"{self.model}@{self.revision}" if self.revision else str(self.model)

    def beside(self, model: Model) -> "ModelSource":
        """Return the source of a model to compare with. One in memory that has no tokenizer shares this one's."""
        needs_tokenizer = not isinstance(model, str | Path) and not hasattr(model, "tokenizer")
        tokenizer = self.tokenizer if needs_tokenizer else None
        return ModelSource(model, tokenizer, self.max_length, ema=self.ema, trust_remote_code=self.trust_remote_code)

    def require_no_editor(self, holder: Any) -> None:
        if isinstance(holder, Edits) and holder is not self.model:
            raise UserError(
                f"{self.name} is an editor, whose model is unedited. Name a folder that `lightning-lm edit {self.name} "
                "--edits FILE --to DIR` wrote, or give that command `--tasks …`."
            )

    def open(self) -> tuple[Scorer, dict[str, Any]]:
        """Return the scorer, and what identifies the model."""
        holder, identity = self.load()
        self.require_no_editor(holder)
        if isinstance(holder, AnswersTasks):
            return holder.task_scorer(self.max_length), identity
        return language_model_scorer(*self.language_model(holder), self.max_length), identity

    def load(self) -> tuple[Any, dict[str, Any]]:
        """Return the module or model, on a GPU if there is one and it is given by name, and what identifies it."""
        if isinstance(self.model, nn.Module) or _is_of_workflow(str(self.model)):
            if self.revision or self.dtype or self.quantization:
                raise UserError(
                    f"revision, dtype and quantization are for a Hugging Face model. {self.name} has its own."
                )
            return self._load_module()
        if self.changes:
            raise UserError(f"{', '.join(self.changes)} is for a run or an export, and {self.name} is neither.")
        named = Pretrained(
            str(self.model), self.revision, self.dtype or "float32", self.quantization, self.trust_remote_code
        )
        tokenizer = self._given_tokenizer() or named.tokenizer()
        model = named.load(device_map=_device_map())
        return _Named(model, tokenizer), {named.name: named.commit}

    def language_model(self, holder: Any) -> tuple[Any, Any]:
        """Return the causal or encoder-decoder model in what `load` gave, and its tokenizer."""
        if isinstance(holder, _Named):
            return holder
        if isinstance(holder, HasLanguageModel):
            model = holder.language_model()
        elif not isinstance(holder, AnswersTasks) and (
            holder is self.model or hasattr(getattr(holder, "model", None), "config")
        ):
            model = holder if hasattr(holder, "config") else getattr(holder, "model", holder)
        else:
            raise UserError(
                f"{self.name} is of {type(holder).__name__}, which is no causal or encoder-decoder language model. A "
                "module of your own needs the method of lightning_lm.capabilities.HasLanguageModel."
            )
        tokenizer = self._given_tokenizer() or getattr(holder, "tokenizer", None)
        if tokenizer is None:
            raise UserError(f"This {type(holder).__name__} has no `tokenizer`. Give one as tokenizer=.")
        return as_language_model(model, self.name), tokenizer

    def _load_module(self) -> tuple[Any, dict[str, Any]]:
        module: Any = self.model
        identity = {}
        if not isinstance(module, nn.Module):
            from lightning_lm.api.load import load

            if names_a_run(str(module)):
                module = find_checkpoint(module, self.ema)
                identity = {self.name: module.name}
            module = load(module, self.ema, self.trust_remote_code, **self.changes)
            module = module.cuda() if torch.cuda.is_available() else module
        return module, identity | getattr(module, "revisions", {})

    def _given_tokenizer(self) -> Any:
        return load_tokenizer(self.tokenizer) if isinstance(self.tokenizer, str | Path) else self.tokenizer


def _device_map() -> Any:
    """One process spreads a model over all its GPUs. Each of several ranks holds it whole on its own."""
    if not torch.cuda.is_available():
        return None
    return "auto" if rank_and_size()[1] == 1 else {"": torch.cuda.current_device()}


def _is_of_workflow(name: str) -> bool:
    """Return whether a name is that of a run, or of an export that transformers alone would not open rightly."""
    if not may_be_export(name):
        return names_a_run(name)
    if whole_model_kind(Path(name)) == "causal":
        from lightning_lm.workflows.masked_diffusion import exports

        return exports.is_export(Path(name))
    from lightning_lm.api.load import class_of_export

    if (Path(name) / "config.json").is_file():  # An encoder-decoder is claimed by none.
        return class_of_export(name) is not None
    return bool(recorded_class(Path(name)) or class_of_export(name))
