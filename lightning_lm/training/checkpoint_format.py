"""What a workflow adds to Lightning's checkpoint, and the checks on it when it is loaded."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from torch import Tensor

from lightning_lm.errors import UserError, require_known_format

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


def shape_differences(saved: Mapping[str, Tensor], current: Mapping[str, Tensor]) -> list[str]:
    """A phrase for the first weight that is missing, left over or of another shape."""
    for name in {**saved, **current}:
        shapes = [tuple(weights[name].shape) if name in weights else "absent" for weights in (saved, current)]
        if shapes[0] != shapes[1]:
            return [f"{name} was {shapes[0]} and is now {shapes[1]}"]
    return []
