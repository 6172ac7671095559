"""Metrics as pure functions."""

from lightning_lm.metrics.memorization import auroc, exposure, extraction_within, min_k, zlib_ratio
from lightning_lm.metrics.overlap import text_overlap
from lightning_lm.metrics.words import split_words

__all__ = ["auroc", "exposure", "extraction_within", "min_k", "split_words", "text_overlap", "zlib_ratio"]
