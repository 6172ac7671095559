"""A pretrained model by name: its config, tokenizer and identity are at hand without loading its weights."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from lightning_lm.data.tokenizers import load_tokenizer
from lightning_lm.errors import UserError
from lightning_lm.models.loading import DType, ModelKind, Quantization, load_config, load_model, model_revision

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


@dataclass(frozen=True)
class Pretrained:
    name: str
    revision: str | None = None
    dtype: DType = "float32"
    quantization: Quantization | None = None
    trust_remote_code: bool = False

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

    def load(self, kind: ModelKind | None = None, **options: Any) -> PreTrainedModel:
        return load_model(
            self.name,
            kind=kind or self.kind,
            revision=self.revision,
            dtype=self.dtype,
            quantization=self.quantization,
            trust_remote_code=self.trust_remote_code,
            **options,
        )

    def pinned(self) -> dict[str, Any]:
        """Plain values from which `restored` finds these very weights, from any working folder."""
        name = str(Path(self.name).resolve()) if Path(self.name).is_dir() else self.name
        return {"name": name, "commit": self.commit, "dtype": self.dtype, "quantization": self.quantization}

    @classmethod
    def restored(cls, pinned: dict[str, Any], trust_remote_code: bool = False) -> Self:
        name, commit = pinned["name"], pinned["commit"]
        revision = None if Path(name).is_absolute() else commit
        model = cls(name, revision, pinned["dtype"], pinned["quantization"], trust_remote_code)
        if model.commit != commit:
            raise UserError(f"{name} holds another model than the one that this run was made with. Put that one back.")
        return model
