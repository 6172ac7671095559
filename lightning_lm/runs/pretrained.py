"""A pretrained model by name: its config, tokenizer and identity are at hand without loading its weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from lightning_lm.data.tokenizers import load_tokenizer
from lightning_lm.errors import UserError
from lightning_lm.hub import model_commit
from lightning_lm.models.identity import model_revision, what_differs
from lightning_lm.models.loading import (
    DType,
    ModelKind,
    Quantization,
    dropout_settings,
    load_config,
    load_model,
)
from lightning_lm.models.tuning import exports
from lightning_lm.models.tuning.methods import MERGEABLE
from lightning_lm.runs.checkpoints.record import CheckpointRecord

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


@dataclass(frozen=True)
class Pretrained:
    """A pretrained model by name, whose config, tokenizer and identity are at hand without loading its weights.

    Args:
        name: A hub name, a model's folder, or the export of a tuning, which stands for the tuned model.
        revision: The branch, tag or commit.
        dtype: The type of the weights.
        quantization: Load the weights in "8bit" or "4bit".
        trust_remote_code: Let a hub model run its own code.
        given_as: The name that the user gave, before a run pinned the model. Leave it unset.
    """

    name: str
    revision: str | None = None
    dtype: DType = "float32"
    quantization: Quantization | None = None
    trust_remote_code: bool = False
    given_as: str | None = None  # What the user called it, before it was pinned.

    @cached_property
    def _base_of_export(self) -> Self | None:
        if not exports.is_export(self.name):
            return None
        pinned = exports.read_description(Path(self.name))["base"]
        if pinned["quantization"] not in (None, self.quantization):
            raise UserError(f"{self.name} was tuned on quantized weights. Set quantization={pinned['quantization']!r}.")
        try:
            base = self.restored(pinned, self.trust_remote_code)
        except UserError as error:
            raise UserError(
                f"The export {self.name} needs its base model, {pinned['name']}, as it was when it was tuned. Put that "
                "back, or export the run again with --pretrained DIR."
            ) from error
        return replace(base, dtype=self.dtype, quantization=self.quantization)

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The model's Hugging Face config."""
        if self._base_of_export:
            return self._base_of_export.config
        return load_config(self.name, self.revision, self.trust_remote_code)

    @cached_property
    def loaded_revision(self) -> str | None:
        """The commit at which a hub model's weights and tokenizer are loaded, whatever happens upstream meanwhile."""
        return model_commit(self.name, self.revision)

    @property
    def kind(self) -> ModelKind:
        return "seq2seq" if self.config.is_encoder_decoder else "causal"

    @cached_property
    def commit(self) -> str:
        """The hub's commit, or a hash of a folder's weights and config."""
        _ = self.config  # Reports an unknown name.
        return model_revision(self.name, self.loaded_revision)

    @property
    def label(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """Return the model's tokenizer."""
        _ = self.config  # An unknown name is reported as a model's.
        return load_tokenizer(self.name, self.loaded_revision, self.trust_remote_code)

    def load(
        self,
        kind: ModelKind | None = None,
        dropout: float | None = None,
        config_overrides: Mapping[str, Any] | None = None,
        for_evaluation: bool = False,
        **options: Any,
    ) -> PreTrainedModel:
        """Return the model with its weights. A module calls `load_pretrained` instead, which records its identity.

        Args:
            kind: The kind of language model. By default "seq2seq" for an encoder-decoder, and otherwise "causal".
            dropout: Every dropout rate. By default as the config says.
            config_overrides: Settings to change in the config.
            for_evaluation: Also load an export whose tuning cannot be merged, which can only be measured.
            options: Other arguments of `load_model`, such as `device_map`.
        """
        if self._base_of_export:
            if not for_evaluation:
                self.require_whole()
            base = self._base_of_export.load(kind, dropout, config_overrides, **options)
            return exports.tuned_model(base, self.tokenizer(), Path(self.name))
        return load_model(
            self.name,
            kind=kind or self.kind,
            revision=self.loaded_revision,
            dtype=self.dtype,
            quantization=self.quantization,
            trust_remote_code=self.trust_remote_code,
            config_overrides={**dropout_settings(self.config, dropout), **(config_overrides or {})},
            **options,
        )

    def require_whole(self) -> None:
        """Refuse an export that does not load as a plain model of its config."""
        if self._base_of_export and (self.quantization or exports.method_of(Path(self.name)).method not in MERGEABLE):
            raise UserError(
                f"{self.name} holds a tuning that cannot be merged into its base model, so it can only be measured. "
                "To train it further, name its run as init_from."
            )

    def pinned(self) -> dict[str, Any]:
        """Plain values from which `restored` finds these very weights, from any working folder."""
        name = str(Path(self.name).resolve()) if Path(self.name).is_dir() else self.name
        precision = {"dtype": self.dtype, "quantization": self.quantization}
        return {"name": name, "commit": self.commit, "given_as": self.given_as or self.label, **precision}

    def as_in(self, pinned: dict[str, Any]) -> Self:
        """The weights that a run was made with. Under another name than the run gave, they must be the same."""
        if self.label == pinned["given_as"]:
            found = self.restored(pinned, self.trust_remote_code)
            return replace(found, dtype=self.dtype, quantization=self.quantization, given_as=self.label)
        self.require_same(pinned["commit"], pinned["given_as"])
        return self

    def require_same(self, commit: str, known_as: str) -> None:
        """Refuse this model unless it is the one that a run recorded, in whatever folder it is now."""
        if part := what_differs(commit, self.commit):
            raise UserError(
                f"The run was made for another base model: {self.label} differs in its {part} from {known_as} as it "
                "was then. Name that model or put it back, or train again."
            )

    def as_in_checkpoint(self, checkpoint: Mapping[str, Any]) -> Self:
        """For a workflow whose architecture has these weights `pinned` as its "base"."""
        return self.as_in(CheckpointRecord.read(checkpoint).architecture["base"])

    @classmethod
    def restored(cls, pinned: dict[str, Any], trust_remote_code: bool = False, argument: str = "pretrained") -> Self:
        """Return the pinned model. `argument` is where the user can name its folder if it has moved."""
        name, commit = pinned["name"], pinned["commit"]
        revision = None if Path(name).is_absolute() else commit
        if revision is None and not Path(name).is_dir():
            if not Path(pinned["given_as"]).is_dir():
                raise moved_model(name, argument)
            name = pinned["given_as"]  # The run has moved, with its model beside it.
        model = cls(name, revision, pinned["dtype"], pinned["quantization"], trust_remote_code)
        if part := what_differs(commit, model.commit):
            raise UserError(
                f"{name} holds another model than the one that this run was made with: it differs in its {part}. "
                f"Put that one back, or give its folder as {argument}."
            )
        return model


def moved_model(name: str, argument: str) -> UserError:
    """Return the error for a run's local model that is no longer in its folder."""
    part = "model" if argument == "pretrained" else "data"
    return UserError(
        f"The run's model is no longer in {name}. If it has moved, name its new folder: --{part}.{argument} DIR for "
        f"fit, validate, test and predict, --{argument.replace('_', '-')} DIR for other commands, or "
        f"load(RUN, {argument}=DIR)."
    )
