"""A pretrained image encoder's features, over which drawings are compared with real images.

As in Stein et al. (2023), an image is scaled to the encoder's square by bicubic interpolation, and is not cropped.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from lightning_lm.errors import UserError
from lightning_lm.hub import model_commit
from lightning_lm.models.loading import load_config
from lightning_lm.models.memory_budget import MemoryBudget

_IMAGES_AT_ONCE = 16
_PATCH_SIDE = 16  # About, for the memory budget.


class ImageEncoder:
    def __init__(self, name: str) -> None:
        from transformers import AutoImageProcessor, AutoModel

        config, revision = load_config(name), model_commit(name) or "main"
        self.label = Path(name).resolve().name if Path(name).is_dir() else name.rpartition("/")[2]
        try:
            self._processor = AutoImageProcessor.from_pretrained(name, revision=revision)
        except (OSError, ValueError) as error:
            raise UserError(
                f"encoder={name!r} is a {config.model_type} model with no image processor: expected one like "
                "'facebook/dinov2-small'."
            ) from error
        model, loading = AutoModel.from_pretrained(
            name, revision=revision, dtype=torch.float32, output_loading_info=True
        )
        # A classifier's checkpoint has no pooler, and transformers would make a random one.
        self._has_pooler = not any("pooler" in key for key in loading["missing_keys"])
        if missing := sorted(key for key in loading["missing_keys"] if "pooler" not in key):
            raise UserError(f"encoder={name!r} lacks the weights {missing[0]}, so its features would be random.")
        self._model = model.eval()
        is_cropped = getattr(self._processor, "do_center_crop", False)
        size = self._processor.crop_size if is_cropped else self._processor.size
        self._side = size.get("height") or size.get("shortest_edge")

    @torch.no_grad()
    def __call__(self, pictures: Sequence[Image.Image], device: torch.device) -> Tensor:
        """Return [pictures, features] on the CPU. All ranks call this together."""
        budget, features = MemoryBudget(self._model.to(device)), []

        def encode(batch: Sequence[Image.Image]) -> list[Tensor]:
            scaled = [one.convert("RGB").resize((self._side, self._side), Image.Resampling.BICUBIC) for one in batch]
            pixels = self._processor(scaled, do_resize=False, do_center_crop=False, return_tensors="pt")
            return list(self._pooled(pixels["pixel_values"].to(device)).flatten(1).cpu())

        try:
            with torch.autocast(device.type, enabled=False):
                for at in range(0, len(pictures), _IMAGES_AT_ONCE):
                    features += budget.map(
                        encode, pictures[at : at + _IMAGES_AT_ONCE], (self._side // _PATCH_SIDE) ** 2 + 1
                    )
        finally:
            self._model.cpu()
        return torch.stack(features)

    def _pooled(self, pixels: Tensor) -> Tensor:
        model: Any = self._model
        output = getattr(model, "get_image_features", model)(pixel_values=pixels)
        if self._has_pooler and getattr(output, "pooler_output", None) is not None:
            return output.pooler_output
        return output.last_hidden_state[:, 0]
