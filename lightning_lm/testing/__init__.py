"""The checks that our workflows and callbacks pass, for yours. Each raises `AssertionError` with what went wrong."""

from lightning_lm.testing.callbacks import check_callback
from lightning_lm.testing.devices import check_device
from lightning_lm.testing.workflows import check_checkpoint, check_learns, check_ranks, check_resume, check_workflow

__all__ = [
    "check_callback",
    "check_checkpoint",
    "check_device",
    "check_learns",
    "check_ranks",
    "check_resume",
    "check_workflow",
]
