"""The causal model of a memorization run: from a shape, a budget, a config or pretrained weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, get_args

from lightning_lm.errors import UserError, require_at_least, require_choice, require_share
from lightning_lm.models.loading import (
    DType,
    Quantization,
    dropout_settings,
    load_config,
    model_from_config,
)
from lightning_lm.models.shapes import BudgetCounts, gpt_config, width_for_budget

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

_SHAPE = ("layers", "width", "heads", "parameter_budget", "embedding_width", "context")
_HEAD_SIZE = 32


@dataclass(frozen=True)
class Architecture:
    """See `MemorizationModule` for the settings."""

    layers: int | None
    width: int | None
    heads: int | None
    parameter_budget: float | None
    budget_counts: BudgetCounts
    embedding_width: int | None
    context: int | None
    tied: bool | None
    dropout: float | None
    config: str | None
    config_overrides: dict[str, Any] | None
    pretrained: str | None
    revision: str | None
    dtype: DType
    quantization: Quantization | None

    def __post_init__(self) -> None:
        require_at_least(1, **{name: getattr(self, name) for name in _SHAPE})
        require_share(dropout=self.dropout)
        require_choice("budget_counts", self.budget_counts, get_args(BudgetCounts))
        require_choice("dtype", self.dtype, get_args(DType))
        excluded = {
            "pretrained": (*_SHAPE, "config", "tied"),
            "config": _SHAPE,
            "parameter_budget": ("width", "embedding_width"),
        }
        for name, others in excluded.items():
            for other in others:
                if getattr(self, name) is not None and getattr(self, other) is not None:
                    raise UserError(
                        f"{name}={getattr(self, name)!r} already decides {other}={getattr(self, other)!r}. "
                        "Set one of them to null."
                    )
        if self.config_overrides and not (self.config or self.pretrained):
            raise UserError("config_overrides changes a config, and none is named. Set config or pretrained.")
        if self.quantization and not self.pretrained:
            raise UserError("quantization is for pretrained weights, and none are named. Set pretrained.")

    def build(self, tokenizer: PreTrainedTokenizerBase, block_size: int, trust_remote_code: bool) -> PreTrainedModel:
        """A model with random weights."""
        if self.config is not None:
            config = load_config(self.config, self.revision, trust_remote_code, self.config_overrides)
            config.update(
                dropout_settings(config, self.dropout)
                | ({} if self.tied is None else {"tie_word_embeddings": self.tied})
            )
        else:
            config = self._gpt(len(tokenizer), self.context or block_size)
        special = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
        config.update({"vocab_size": len(tokenizer), **special})
        return model_from_config(config, dtype=self.dtype, trust_remote_code=trust_remote_code)

    def _gpt(self, vocab_size: int, positions: int) -> PreTrainedConfig:
        layers, tied, width = self.layers or 2, self.tied is not False, self.width or 64
        if self.parameter_budget is not None:
            rows = vocab_size * (1 if tied else 2) + positions if self.budget_counts == "total" else 0
            width = width_for_budget(self.parameter_budget, layers, self.heads or 1, rows)
        heads = self.heads or (1 if width % _HEAD_SIZE or self.parameter_budget else width // _HEAD_SIZE)
        return gpt_config(layers, width, heads, positions, self.embedding_width, tied, self.dropout or 0.0)
