"""What a workflow adds to Lightning's checkpoint, and the checks on it when it is loaded."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import lightning as L
from torch import Tensor

from lightning_lm.data.datamodule import BaseDataModule
from lightning_lm.errors import UserError, require_known_format
from lightning_lm.training.progress import Position, continue_from, last_stepped_position

CHECKPOINT_FORMAT_VERSION = 1
RECORD_KEY = "lightning_lm"
# The key of the `EMA` callback's state, in which "average" maps parameter names to their averages.
EMA_STATE_KEY = "EMA"


@dataclass(frozen=True)
class CheckpointRecord:
    """With this, a checkpoint needs nothing else from its run folder."""

    module: str  # The workflow's class name.
    architecture: dict[str, Any]  # What the workflow needs to rebuild its model.
    tokenizer: dict[str, bytes]  # Its files.
    tokenizer_fingerprint: str
    revisions: dict[str, str]  # Of each pretrained model that was loaded.
    omitted: list[str]  # Frozen pretrained weights, which `state_dict` leaves out.
    data: dict[str, Any]  # The data module's fingerprint.
    position: dict[str, int]

    def write(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[RECORD_KEY] = {"format_version": CHECKPOINT_FORMAT_VERSION, **asdict(self)}

    @classmethod
    def read(cls, checkpoint: Mapping[str, Any]) -> Self:
        if RECORD_KEY not in checkpoint:
            raise UserError("This checkpoint was not written by a lightning_lm workflow. Name one that was.")
        entries = dict(checkpoint[RECORD_KEY])
        require_known_format("This checkpoint", entries.pop("format_version"), CHECKPOINT_FORMAT_VERSION)
        return cls(**entries)


def evaluation_weights(checkpoint: Mapping[str, Any], ema: bool = True) -> dict[str, Tensor]:
    """The checkpoint's weights, averaged where it has an average."""
    average = checkpoint.get("callbacks", {}).get(EMA_STATE_KEY, {}).get("average", {}) if ema else {}
    return {**checkpoint["state_dict"], **average}


def data_position(trainer: L.Trainer, data: BaseDataModule) -> dict[str, int]:
    """The position in rows, which keeps its meaning when the batch size or the number of ranks changes."""
    if "train" not in data.rows or trainer.train_dataloader is None:
        return {}
    epoch, batches = last_stepped_position(trainer)
    complete = batches >= trainer.num_training_batches
    return {"epoch": epoch, "rows": data.rows_seen(epoch, batches), "epoch_complete": complete}


def restore_position(trainer: L.Trainer, data: BaseDataModule, checkpoint: dict[str, Any]) -> None:
    """Make the Trainer and the data module go on with the first row that the checkpoint has not seen."""
    saved = CheckpointRecord.read(checkpoint).position
    if not saved:
        return
    if saved["epoch_complete"]:
        batches = -(-saved["rows"] // data.rows_per_batch)
    else:
        # If a step is larger now, the first one is partial: `resumed_at` keeps out the rows that were seen.
        accumulation = trainer.accumulate_grad_batches
        batches = saved["rows"] // (data.rows_per_batch * accumulation) * accumulation
    data.resumed_at = (saved["epoch"], saved["rows"])
    continue_from(checkpoint["loops"], Position(saved["epoch"], batches), bool(saved["epoch_complete"]))


def shape_differences(saved: Mapping[str, Tensor], current: Mapping[str, Tensor]) -> list[str]:
    """A phrase for the first weight that is missing, left over or of another shape."""
    for name in {**saved, **current}:
        shapes = [tuple(weights[name].shape) if name in weights else "absent" for weights in (saved, current)]
        if shapes[0] != shapes[1]:
            return [f"{name} was {shapes[0]} and is now {shapes[1]}"]
    return []
