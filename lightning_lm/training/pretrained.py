"""A pretrained model by name: its config, tokenizer and identity are at hand without loading its weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from lightning_lm.data.tokenizers import load_tokenizer
from lightning_lm.errors import UserError
from lightning_lm.models.loading import (
    DType,
    ModelKind,
    Quantization,
    dropout_settings,
    load_config,
    load_model,
    model_revision,
)
from lightning_lm.training.checkpoint_format import CheckpointRecord

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


@dataclass(frozen=True)
class Pretrained:
    name: str
    revision: str | None = None
    dtype: DType = "float32"
    quantization: Quantization | None = None
    trust_remote_code: bool = False
    given_as: str | None = None  # What the user called it, before it was pinned.

    @cached_property
    def config(self) -> PreTrainedConfig:
        return load_config(self.name, self.revision, self.trust_remote_code)

    @property
    def kind(self) -> ModelKind:
        return "seq2seq" if self.config.is_encoder_decoder else "causal"

    @cached_property
    def commit(self) -> str:
        """The hub's commit, or a hash of a folder's weights."""
        _ = self.config  # Fetches what the commit is read from, and reports an unknown name.
        return model_revision(self.name, self.revision)

    @property
    def label(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def tokenizer(self) -> PreTrainedTokenizerBase:
        _ = self.config  # An unknown name is reported as a model's.
        return load_tokenizer(self.name, self.revision, self.trust_remote_code)

    def load(
        self,
        kind: ModelKind | None = None,
        dropout: float | None = None,
        config_overrides: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> PreTrainedModel:
        """`dropout` sets every rate in the config. `options` are those of `load_model`."""
        return load_model(
            self.name,
            kind=kind or self.kind,
            revision=self.revision,
            dtype=self.dtype,
            quantization=self.quantization,
            trust_remote_code=self.trust_remote_code,
            config_overrides={**dropout_settings(self.config, dropout), **(config_overrides or {})},
            **options,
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
        if self.commit != pinned["commit"]:
            raise UserError(
                f"The run was made for another base model: {pinned['given_as']} ({pinned['commit'][:8]}), and not "
                f"{self.label} ({self.commit[:8]}). Name that one, or train again."
            )
        return self

    def as_in_checkpoint(self, checkpoint: Mapping[str, Any]) -> Self:
        """For a workflow whose architecture has these weights `pinned` as its "base"."""
        return self.as_in(CheckpointRecord.read(checkpoint).architecture["base"])

    @classmethod
    def restored(cls, pinned: dict[str, Any], trust_remote_code: bool = False) -> Self:
        name, commit = pinned["name"], pinned["commit"]
        revision = None if Path(name).is_absolute() else commit
        if revision is None and not Path(name).is_dir() and Path(pinned["given_as"]).is_dir():
            name = pinned["given_as"]  # The run has moved, with its model beside it.
        model = cls(name, revision, pinned["dtype"], pinned["quantization"], trust_remote_code)
        if model.commit != commit:
            raise UserError(f"{name} holds another model than the one that this run was made with. Put that one back.")
        return model
