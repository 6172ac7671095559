"""Which sequences `GenerationMetrics` probes, in whatever project it finds itself."""

from collections.abc import Mapping
from typing import Any

import lightning as L

from lightning_lm.capabilities import ProbeSource
from lightning_lm.console import say
from lightning_lm.data.datamodule import BaseDataModule
from lightning_lm.errors import UserError
from lightning_lm.evaluation.extraction.sequences import (
    ProbeSequence,
    Prompter,
    first_distinct,
    shuffled_rows,
    without_overlaps,
)
from lightning_lm.lightning_internals import training_loader
from lightning_lm.training.evaluation_checks import require_same_training_rows

Groups = dict[str, list[ProbeSequence]]


def probed_groups(
    trainer: L.Trainer, given: Mapping[str, Any] | None, limit: int | None, prompter: Prompter, seed: int
) -> Groups:
    """Return a fixed sample of each given group, or else of the data module's groups or of the training set."""
    if given:
        return _given_groups(given, limit, prompter, seed)
    data = getattr(trainer, "datamodule", None)
    if isinstance(data, BaseDataModule) and data.streaming:
        raise UserError(
            "GenerationMetrics probes trained rows, and with streaming=True a row may not have been seen yet. "
            "Give it sequences={'name': rows}, or leave it out."
        )
    if trainer.state.fn != "fit":
        require_same_training_rows(getattr(trainer.lightning_module, "trained_on", {}), data)
    if isinstance(data, ProbeSource):
        return data.probe_groups(limit, prompter, seed)
    loaders = {"trained": _training_loader(trainer)}
    if isinstance(data, BaseDataModule) and "val" in data.rows:  # Only ours are known to hold no training row.
        loaders["held_out"] = data.val_dataloader()
    groups = {}
    for name, loader in loaders.items():
        rows = shuffled_rows(getattr(loader, "dataset", loader), prompter, seed, getattr(loader, "collate_fn", None))
        if sample := first_distinct(rows, limit, name):
            groups[name] = sample
    return groups if "trained" in groups else {}


def _given_groups(given: Mapping[str, Any], limit: int | None, prompter: Prompter, seed: int) -> Groups:
    trained = {name: rows for name, rows in given.items() if not name.startswith("held_out")}
    groups = {name: first_distinct(shuffled_rows(rows, prompter, seed), limit, name) for name, rows in trained.items()}
    for name in sorted(given.keys() - trained.keys()):
        candidates = first_distinct(shuffled_rows(given[name], prompter, seed), None, name)
        clean = without_overlaps(candidates, trained.values(), prompter)
        if candidates and not clean:
            raise UserError(
                f"All {len(candidates):,} sequences of the group {name!r} overlap those of {' and '.join(trained)}, so "
                "nothing is held out. Give GenerationMetrics other sequences for it."
            )
        if overlaps := len(candidates) - len(clean):
            say(f"Left out {overlaps:,} of {len(candidates):,} sequences of {name}, which overlap the other groups.")
        groups[name] = clean[:limit]
    return {name: groups[name] for name in given if groups[name]}


def _training_loader(trainer: L.Trainer) -> Any:
    loader = training_loader(trainer)
    if loader is None:
        raise UserError("GenerationMetrics has no training set to probe. Give it sequences={'name': rows}.")
    return loader
