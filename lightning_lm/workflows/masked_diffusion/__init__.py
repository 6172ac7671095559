"""Absorbing-state discrete diffusion: a model that learns to fill in masked tokens."""
