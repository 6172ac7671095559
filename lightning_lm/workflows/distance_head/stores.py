"""From a data module's arguments to its stores: every check that can be made before a model is loaded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lightning_lm.data.cache import cache_root, digest
from lightning_lm.data.tokenizers import tokenizer_fingerprint
from lightning_lm.errors import UserError
from lightning_lm.models.identity import identity_parts
from lightning_lm.models.loading import model_from_config, transformer_blocks
from lightning_lm.models.towers import of_text
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.workflows.distance_head.model_pass import PassPlan
from lightning_lm.workflows.distance_head.store import MANIFEST, Store
from lightning_lm.workflows.distance_head.windows import FINAL, layer_column

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LONGEST_DEFAULT_WINDOW = 1024


def is_store(source: object) -> bool:
    return isinstance(source, str) and (Path(source) / MANIFEST).is_file()


def shared_tokenizer(models: Mapping[str, Pretrained]) -> PreTrainedTokenizerBase:
    tokenizer = models["small"].tokenizer()
    for role, model in models.items():
        if role != "small" and tokenizer_fingerprint(other := model.tokenizer()) != tokenizer_fingerprint(tokenizer):
            raise UserError(
                f"The models have different tokenizers: small_model={models['small'].label!r} has {len(tokenizer):,} "
                f"tokens and {role}_model={model.label!r} has {len(other):,}, or they cut text differently. "
                "Their predictions cannot be compared. Name models of one family."
            )
    return tokenizer


def models_identity(models: Mapping[str, Pretrained], tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    parts = {
        f"{role}_model ({part})": value
        for role, model in models.items()
        for part, value in identity_parts(model.commit).items()
    }
    return {**parts, "tokenizer (content hash)": tokenizer_fingerprint(tokenizer)}


def _as_recorded(identity: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the identity without the models' configs if the folder has a store of 0.1.0, which recorded none."""
    if not is_store(str(folder)):
        return identity
    recorded = Store(folder).manifest["identity"]
    return {name: value for name, value in identity.items() if name in recorded or not name.endswith("(config)")}


def shortest_context(models: Mapping[str, Pretrained]) -> int | None:
    contexts = [getattr(model.config.get_text_config(), "max_position_embeddings", None) for model in models.values()]
    return min(filter(None, contexts), default=None)


def window_size(models: Mapping[str, Pretrained], block_size: int | None) -> int:
    context = shortest_context(models) or block_size or _LONGEST_DEFAULT_WINDOW
    if block_size and block_size > context:
        raise UserError(f"block_size={block_size} is beyond a model's context: expected at most {context}.")
    return block_size or min(context, _LONGEST_DEFAULT_WINDOW)


def state_widths(model: Pretrained, layers: Sequence[int | str]) -> dict[str, int]:
    """Return the width of each column of states, without loading the model's weights."""
    with torch.device("meta"):
        outline = model_from_config(model.config, trust_remote_code=model.trust_remote_code)
    depth, width = len(of_text(outline, transformer_blocks(outline))), model.config.get_text_config().hidden_size
    if wrong := [layer for layer in layers if layer != FINAL and layer not in range(depth + 1)]:
        raise UserError(f"layers has {wrong[0]!r}: expected 0 to {depth} for {model.label}, or 'final'.")
    widths = {layer_column(layer): width for layer in sorted({*layers} - {FINAL})}
    return {**widths, FINAL: outline.get_output_embeddings().weight.shape[1]}


@dataclass(frozen=True)
class StoreMaker:
    models: Mapping[str, Pretrained]
    tokenizer: PreTrainedTokenizerBase
    widths: dict[str, int]
    block_size: int
    top_k: int | None
    folder: Path | None

    @property
    def root(self) -> Path:
        return self.folder or cache_root() / "distance_head"

    def create(self, name: str, plan: PassPlan, data: dict[str, Any]) -> Store:
        """Return the store for a source. `data` is what decides the source's tokens."""
        identity = models_identity(self.models, self.tokenizer) | data
        identity |= {"layers": list(self.widths), "top_k": self.top_k, "block_size": self.block_size}
        identity["precision"] = [model.quantization or model.dtype for model in self.models.values()]
        if plan.corpus.template_hash:
            identity["chat template (content hash)"] = plan.corpus.template_hash
        if self.folder:
            identity = _as_recorded(identity, self.folder / name)
        return Store.create(
            self.root / (name if self.folder else digest(identity)),
            identity=identity,
            models={role: model.pinned() for role, model in self.models.items()},
            widths=self.widths,
            top_k=self.top_k,
            block_size=self.block_size,
            shard_rows=plan.shard_rows,
        )

    def open(self, folder: str) -> Store:
        """Open a finished store that is given as a source."""
        store = Store(Path(folder))
        store.require_made_from(_as_recorded(models_identity(self.models, self.tokenizer), store.folder))
        held = store.manifest["widths"]
        if lacking := [name for name in self.widths if name not in held and (name != FINAL or "logits" not in held)]:
            raise UserError(f"The store {folder} has no {lacking[0]}: it holds {', '.join(held)}. Change layers.")
        if self.top_k and self.top_k != (kept := store.manifest["top_k"]):
            way_out = f"Set top_k to {kept}" if kept else "Make it again with top_k"
            raise UserError(f"top_k={self.top_k}, and the store {folder} has {kept or 'no'} top tokens. {way_out}.")
        return store
