"""Tensors that take long to compute from a model's weights, kept in the cache under a hash of those weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from lightning_lm.data.cache import cached_folder, digest, is_cached

_FILE = "tensor.safetensors"
# Saving or loading a model rewrites these, and no output depends on them.
_PROVENANCE = ("_name_or_path", "transformers_version", "architectures", "dtype")


class ModelCache:
    """Make it before any edit. `unedited` is the hash from before a model's earlier edits, whose entries serve too."""

    def __init__(self, model: Any, unedited: str | None = None) -> None:
        self._current = _fingerprint(model)
        self.unedited = unedited or self._current

    def tensor(self, kind: str, key: object, compute: Callable[[], Tensor]) -> Tensor:
        def build(folder: Path) -> None:
            safetensors.torch.save_file({kind: compute().contiguous()}, folder / _FILE)

        is_earlier = self.unedited != self._current and is_cached(kind, (self.unedited, key))
        folder = cached_folder(kind, (self.unedited if is_earlier else self._current, key), build)
        return safetensors.torch.load_file(folder / _FILE)[kind]


def _fingerprint(model: Any) -> str:
    hashed = xxhash.xxh3_128()
    for tensor in model.state_dict().values():
        hashed.update(tensor.detach().flatten().cpu().view(torch.uint8).numpy())
    settings = {name: value for name, value in model.config.to_dict().items() if name not in _PROVENANCE}
    return digest(hashed.hexdigest(), repr(sorted(settings.items())))
