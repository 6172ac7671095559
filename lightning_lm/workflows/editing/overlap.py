"""The prompts that an editor is trained on, none of which may judge it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lightning_lm.data.choosing import text_hash, text_hashes
from lightning_lm.data.disk_list import DiskList
from lightning_lm.workflows.editing.records import Record, stored


class TrainedPrompts:
    def __init__(self, train: Sequence[Record]) -> None:
        self._edited = text_hashes(text for record in train for text in (record.prompt, *record.rephrasings))
        kept = text_hashes(prompt for record in train for prompt, _ in record.neighbours)
        self._all = np.union1d(self._edited, kept)

    def __contains__(self, prompt: str) -> bool:
        hashed = text_hash(prompt)
        place = np.searchsorted(self._all, hashed)
        return bool(place < len(self._all) and self._all[place] == hashed)

    def has_edits(self, records: Sequence[Record]) -> np.ndarray:
        """Return, for each record, whether training edits its prompt."""
        return np.isin(text_hashes(record.prompt for record in records), self._edited)

    def removed_from(self, records: Sequence[Record]) -> tuple[DiskList[Record], dict[str, tuple[int, int]]]:
        """Return the records without trained rephrasings and locality prompts, and for each kind (removed, all)."""

        def unseen(record: Record) -> Record:
            rephrasings = tuple(prompt for prompt in record.rephrasings if prompt not in self)
            neighbours = tuple(pair for pair in record.neighbours + record.held_out_neighbours if pair[0] not in self)
            return replace(record, rephrasings=rephrasings, neighbours=neighbours, held_out_neighbours=())

        kept = stored(map(unseen, records))
        before, after = _prompt_counts(records), _prompt_counts(kept)
        return kept, {kind: (total - after[kind], total) for kind, total in before.items()}


def _prompt_counts(records: Sequence[Record]) -> dict[str, int]:
    counts = {"rephrasings": 0, "locality prompts": 0}
    for record in records:
        counts["rephrasings"] += len(record.rephrasings)
        counts["locality prompts"] += len(record.neighbours) + len(record.held_out_neighbours)
    return counts
