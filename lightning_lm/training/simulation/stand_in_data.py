"""Makes a data module serve its widest batch in place of its data."""

from typing import Any

import lightning as L
from torch.utils.data import DataLoader

from lightning_lm.data.datamodule import BaseDataModule
from lightning_lm.training.simulation.steps import STEPS

# A subclass with its own of these may make other batches than the `widest_batch` that it inherits.
_DECIDE_BATCHES = ("prepare", "train_dataloader")


def serve_widest_batch(data: L.LightningDataModule) -> list[str]:
    """Change this very data module, and return the list that gets the notes on its batch once it is set up."""
    if isinstance(data, BaseDataModule):
        data.num_workers = 0
    changed: Any = data
    # Where there is a `prepare_data`, Lightning waits for the other ranks in a group that cannot be faked.
    prepare_data, changed.prepare_data = data.prepare_data, None
    if not _offers_widest_batch(type(data)):
        prepare_data()
        return [
            f"{type(data).__name__} has no widest_batch of its own, so the steps took the first batches of its real "
            "data. A wider batch needs more."
        ]
    notes: list[str] = []

    def setup(stage: str) -> None:
        batch, assumption = changed.widest_batch()
        notes.append(assumption)
        batches: Any = [batch] * STEPS
        changed.train_dataloader = lambda: DataLoader(batches, batch_size=None, collate_fn=lambda same: same)

    changed.setup = setup
    changed.train_dataloader = lambda: None
    changed.teardown = lambda stage: None
    changed.fingerprint = dict
    return notes


def _offers_widest_batch(kind: type) -> bool:
    for ancestor in kind.__mro__:
        if "widest_batch" in vars(ancestor):
            return True
        if any(name in vars(ancestor) for name in _DECIDE_BATCHES):
            return False
    return False
