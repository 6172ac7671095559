"""The weights that a Hugging Face model gains as a denoiser: a causal one's mask, and those for image codes."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from lightning_lm.models.saving import save_model
from lightning_lm.workflows.masked_diffusion.blocks.causal import MASK_FILE
from lightning_lm.workflows.masked_diffusion.images.pretrained import CODES_FILE, NEW_EMBEDDINGS, NEW_WEIGHTS

_FILES = {MASK_FILE: ("mask_embedding",), CODES_FILE: NEW_WEIGHTS}
# An embedding starts from nothing, while every pretrained weight is only adjusted.
_EMBEDDING_RATE_FACTOR = 30


def added_weights(model: Any) -> dict[str, Tensor]:
    return {name: getattr(model, name) for names in _FILES.values() for name in names if hasattr(model, name)}


def with_own_embedding_rate(groups: list[dict[str, Any]], model: Any) -> list[dict[str, Any]]:
    """Return Adam's groups, with any added embeddings in one of their own."""
    added = [own for name, own in added_weights(model).items() if name in ("mask_embedding", *NEW_EMBEDDINGS)]
    if not added:
        return groups
    ids = set(map(id, added))
    others = [{**group, "params": [own for own in group["params"] if id(own) not in ids]} for group in groups]
    own = {"params": added, "weight_decay": 0.0, "lr": _EMBEDDING_RATE_FACTOR * groups[0]["lr"]}
    return [*(group for group in others if group["params"]), own]


def save_with_added_weights(model: Any, folder: Path) -> None:
    """Write the model as transformers knows it, and any added weights beside it."""
    if not added_weights(model):
        return save_model(model, folder)
    weights = model.state_dict()
    for file, names in _FILES.items():
        if names[0] in weights:
            save_file({name: weights.pop(name).cpu() for name in names}, folder / file)
    return save_model(model, folder, state_dict=weights)
