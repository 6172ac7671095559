"""Tensors that take long to compute from a model's weights, kept in the cache under a hash of those weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from lightning_lm.data.cache import cached_folder, digest, is_cached
from lightning_lm.errors import UserError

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


def weights_hash(model: Any, dtype: torch.dtype | None = None) -> str:
    """Return a hash of a model's weights, as they are or rounded to a type."""
    hashed = xxhash.xxh3_128()
    for name, tensor in model.state_dict().items():
        if not isinstance(tensor, Tensor) or tensor.is_quantized:
            raise UserError(f"The model's {name} is quantized by torch, so it cannot be edited. Use its plain weights.")
        if tensor.is_meta:
            raise UserError(
                f"The model's {name} is offloaded, so it cannot be edited. Load it with dtype='bfloat16', or use "
                "devices with more memory."
            )
        rounded = tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
        hashed.update(rounded.detach().flatten().cpu().view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def _fingerprint(model: Any) -> str:
    settings = {name: value for name, value in model.config.to_dict().items() if name not in _PROVENANCE}
    return digest(weights_hash(model), repr(sorted(settings.items())))
