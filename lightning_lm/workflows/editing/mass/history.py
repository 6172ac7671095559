"""The edits that a model already holds, so that a later batch can keep them, and damage adds up."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

from lightning_lm.errors import UserError, require_known_format
from lightning_lm.runs.folder import RunFolder, write_json_lines
from lightning_lm.workflows.editing.records import Record, restored

FORMAT_VERSION = 1
EDITS_FILE = "edits.jsonl"


@dataclass(frozen=True)
class History:
    records: Sequence[Record] = ()
    loss_rise: float = 0.0  # On ordinary text, summed over the calls that made the edits.
    unedited: str | None = (
        None  # The hash of the weights before all of them, under which the cache has their statistics.
    )

    @classmethod
    def of(cls, model: Any, folder: Path | None) -> Self:
        """Return what `edit` did to this very object, or else to the model in the folder that it was loaded from."""
        if model in IN_FORCE:
            return IN_FORCE[model]
        stored = RunFolder(folder).record_so_far().get("edits") if folder else None
        if folder is None or stored is None:
            return cls()
        require_known_format(folder, stored["format_version"], FORMAT_VERSION)
        try:
            rows = map(json.loads, (folder / EDITS_FILE).read_bytes().splitlines())
            records = [restored({field.name: row[field.name] for field in fields(Record)}) for row in rows]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{folder / EDITS_FILE} is missing or damaged ({error}), so the model's earlier edits cannot be kept. "
                "Restore it, or delete run.json beside it to edit the model as a new one."
            ) from error
        return cls(records, stored["loss_rise"], stored["unedited"])

    def write(self, run: RunFolder, outcomes: Sequence[dict[str, Any]]) -> None:
        """Write each edit with its outcome."""
        stored = {"format_version": FORMAT_VERSION, "loss_rise": self.loss_rise, "unedited": self.unedited}
        run.update_record(edits=stored)
        write_json_lines(run.path / EDITS_FILE, outcomes)


IN_FORCE: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
