"""Checkpoints on disk: their formats, which one a folder means, and pruning."""
