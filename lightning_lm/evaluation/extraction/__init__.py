"""Extraction: whether a model continues the start of a sequence with the rest of it."""
