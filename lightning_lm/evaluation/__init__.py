"""Measurements of any model, with no Trainer."""
