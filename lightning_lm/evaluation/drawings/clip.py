"""The CLIP score (Hessel et al. 2021), through torchmetrics: 100 × the mean cosine of the embeddings, at least 0."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from lightning_lm.errors import UserError
from lightning_lm.hub import model_commit
from lightning_lm.models.identity import model_revision
from lightning_lm.models.loading import load_config
from lightning_lm.models.memory_budget import MemoryBudget

_PAIRS_AT_ONCE = 32


class _Embeddings(nn.Module):
    """transformers' feature methods return an output object, where torchmetrics expects the embedding itself."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.config = model, model.config

    def get_image_features(self, *inputs: Any) -> Tensor:
        return self.model.get_image_features(*inputs).pooler_output

    def get_text_features(self, *inputs: Any) -> Tensor:
        return self.model.get_text_features(*inputs).pooler_output


class ClipScore:
    def __init__(self, name: str) -> None:
        from torchmetrics.multimodal import CLIPScore
        from transformers import CLIPModel, CLIPProcessor

        if (config := load_config(name)).model_type != "clip":
            raise UserError(
                f"clip={name!r} is a {config.model_type} model: expected one like 'openai/clip-vit-base-patch32'."
            )
        revision = model_commit(name) or "main"
        model = CLIPModel.from_pretrained(name, revision=revision, dtype=torch.float32)
        processor = CLIPProcessor.from_pretrained(name, revision=revision)

        def process(**inputs: Any) -> Any:
            # Cut by the tokenizer, a long text keeps its end token, which is where CLIP reads it.
            cut = {"truncation": True, "max_length": config.text_config.max_position_embeddings}
            return processor(**inputs, **(cut if "text" in inputs else {"input_data_format": "channels_first"}))

        self._patches = (config.vision_config.image_size // config.vision_config.patch_size) ** 2
        self.revision = model_revision(name, revision)
        parts: Any = _Embeddings(model), process
        self._metric = CLIPScore(lambda: parts, sync_on_compute=False).eval()  # Every rank scores the same pairs.

    @torch.no_grad()
    def __call__(self, pictures: Sequence[Image.Image], texts: Sequence[str], device: torch.device) -> float:
        self._metric.to(device).reset()
        budget, pairs = MemoryBudget(self._metric), list(zip(pictures, texts, strict=True))

        def add(batch: Sequence[tuple[Image.Image, str]]) -> list[None]:
            arrays = [np.array(picture.convert("RGB")) for picture, _ in batch]
            images = [torch.from_numpy(array).permute(2, 0, 1).to(device) for array in arrays]
            self._metric.update(images, [text for _, text in batch])
            return [None] * len(batch)

        try:
            with torch.autocast(device.type, enabled=False):
                for start in range(0, len(pairs), _PAIRS_AT_ONCE):
                    budget.map(add, pairs[start : start + _PAIRS_AT_ONCE], self._patches)
            return float(self._metric.compute())
        finally:
            self._metric.cpu()
