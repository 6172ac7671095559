"""The token ids in someone else's data loader."""

from collections.abc import Iterator, Mapping
from typing import Any

import lightning as L
import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from lightning_lm.data.sampler import Batches
from lightning_lm.errors import UserError
from lightning_lm.evaluation.extraction.sequences import has_input_ids, unpadded_rows
from lightning_lm.training.progress import validates_during_fit


def real_loader(trainer: L.Trainer) -> Any:
    validates = trainer.state.fn != "fit" or validates_during_fit(trainer)
    loaders = trainer.val_dataloaders if validates else trainer.train_dataloader
    if isinstance(loaders, Mapping):
        return next(iter(loaders.values()))
    return loaders[0] if isinstance(loaders, list | tuple) and not isinstance(loaders[0], Mapping) else loaders


def rows_in_order(loader: Any) -> Iterator[list[int]]:
    """Read by index, since iterating a loader gives each rank other rows and may move or shuffle it."""
    batches: Any
    if isinstance(loader, Batches):
        batches = (loader.rows.batch(np.array([index])) for index in range(len(loader.rows)))
    elif isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        rows = (loader.dataset[index] for index in range(len(loader.dataset)))  # type: ignore[arg-type]
        collate = loader.collate_fn if loader.batch_sampler is not None else lambda rows: loader.collate_fn(rows[0])
        # The row itself where it has the ids: a collator may mask some of them.
        batches = (row if has_input_ids(row) else collate([row]) for row in rows)
    elif isinstance(loader, list | tuple):
        batches = loader
    else:
        raise UserError("SampleQuality cannot read real text from a stream without using it up. Give it real_texts.")
    for batch in batches:
        if not has_input_ids(batch):
            raise UserError("SampleQuality found no 'input_ids' in the data's batches. Give it real_texts=[...].")
        yield from unpadded_rows(batch)
