"""Rows of zeros in a store's shape, which stand in for it in an estimate."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_lm.models.loading import model_from_config
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.workflows.distance_head.rows import TokenRows
from lightning_lm.workflows.distance_head.store import Store, TokenTable

_ROWS = 2
_BYTES_OF_QUANTIZED = {"8bit": 1, "4bit": 0.5}


class MadeUpStore(Store):
    """A store with no files."""

    def __init__(self, widths: Mapping[str, int], top_k: int | None, block_size: int) -> None:
        self.folder = Path()
        shape: dict[str, Any] = {"widths": dict(widths), "top_k": top_k, "block_size": block_size}
        self.manifest = {"identity": {}, "shard_rows": [_ROWS], **shape}

    def gather(self, part: str, shard: int, rows: np.ndarray, columns: Sequence[str]) -> dict[str, np.ndarray]:
        records = np.zeros(len(rows), self.parts[part])
        return {column: records[column] for column in columns}

    def labelled_rows(self) -> TokenRows:
        """Return training rows with every column, since the probe has yet to choose its own."""
        columns = tuple(name for kind in self.parts.values() for name in kind.names or ())
        extras: dict[str, np.ndarray] = {"label": np.zeros(_ROWS, np.float32), "shuffled_place": np.arange(_ROWS)}
        return TokenRows(TokenTable([self]), np.arange(_ROWS), columns, extras)


def weight_bytes(model: Pretrained) -> float:
    """Return about how much memory a model's weights take, without loading them."""
    with torch.device("meta"):
        outline = model_from_config(model.config, trust_remote_code=model.trust_remote_code)
    each = _BYTES_OF_QUANTIZED[model.quantization] if model.quantization else getattr(torch, model.dtype).itemsize
    return outline.num_parameters() * each
