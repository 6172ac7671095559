"""Metrics as pure functions."""

from typing import TYPE_CHECKING

from lightning_lm.lazy import lazy_exports
from lightning_lm.metrics.cider import cider_d
from lightning_lm.metrics.memorization import auroc, exposure, extraction_within, min_k, zlib_ratio
from lightning_lm.metrics.overlap import text_overlap
from lightning_lm.metrics.words import split_words

if TYPE_CHECKING:
    from lightning_lm.metrics.divergence import jensen_shannon

__all__ = [
    "auroc",
    "cider_d",
    "exposure",
    "extraction_within",
    "jensen_shannon",
    "min_k",
    "split_words",
    "text_overlap",
    "zlib_ratio",
]
# The report reads the ledger from this package, and must not wait for torch.
__getattr__, __dir__ = lazy_exports(__name__, {"jensen_shannon": "divergence"})
