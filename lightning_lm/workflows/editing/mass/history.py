"""The edits that a model already holds, so that a later batch can keep them, and damage adds up."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from lightning_lm.console import say
from lightning_lm.errors import UserError, require_known_format
from lightning_lm.runs.folder import RunFolder, write_json_lines
from lightning_lm.workflows.editing.mass.model_cache import weights_hash
from lightning_lm.workflows.editing.records import Record, restored

FORMAT_VERSION = 1
EDITS_FILE = "edits.jsonl"
_IN_RECORD = ("loss_rise", "unedited", "weights")

# What `edit` did to each model in memory.
IN_FORCE: WeakKeyDictionary[Any, "History"] = WeakKeyDictionary()


@dataclass(frozen=True)
class History:
    records: Sequence[Record] = ()
    loss_rise: float = 0.0  # On ordinary text, summed over the calls that made the edits.
    unedited: str | None = None  # The key of the model's cache entries from before all of them.
    weights: str | None = None  # The `mark` of the weights that hold them.
    own_text: Sequence[list[int]] = ()  # The passages that the unedited model wrote, to measure the damage on.

    @staticmethod
    def mark(model: Any) -> str:
        """Return a hash of the weights that is the same whether they were loaded in float32 or in bfloat16."""
        return weights_hash(model, torch.bfloat16)

    @classmethod
    def of(cls, model: Any, folder: Path | None) -> "History":
        """Return what `edit` did to this very object, or else to the model in the folder that it was loaded from."""
        found = IN_FORCE.get(model) or (cls._read(RunFolder(folder)) if folder else cls())
        if found.records and found.weights != cls.mark(model):
            say("The weights have changed since the model's earlier edits, so those are neither kept nor scored.")
            return cls()
        return found

    def write(self, run: RunFolder, outcomes: Sequence[dict[str, Any]]) -> None:
        """Write each edit with its outcome."""
        run.update_record(
            edits={"format_version": FORMAT_VERSION, **{name: getattr(self, name) for name in _IN_RECORD}}
        )
        run.write_table("own_text", ({"input_ids": passage} for passage in self.own_text))
        write_json_lines(run.path / EDITS_FILE, outcomes)

    @classmethod
    def _read(cls, run: RunFolder) -> "History":
        if (stored := run.record_so_far().get("edits")) is None:
            return cls()
        require_known_format(run.path, stored["format_version"], FORMAT_VERSION)
        try:
            rows = map(json.loads, (run.path / EDITS_FILE).read_bytes().splitlines())
            records = [restored({field.name: row[field.name] for field in fields(Record)}) for row in rows]
            own_text = [row["input_ids"] for row in run.table("own_text")]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"The record of the earlier edits in {run.path} is missing or damaged ({error}), so they cannot be "
                "kept. Restore it, or delete run.json there to edit the model as a new one."
            ) from error
        return cls(records, own_text=own_text, **{name: stored[name] for name in _IN_RECORD})
