"""What a workflow adds to Lightning's checkpoint, and the checks on it when it is loaded."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from torch import Tensor

from lightning_lm.errors import UserError, require_known_format
from lightning_lm.runs.migrations import migrated_fingerprint

CHECKPOINT_FORMAT_VERSION = 2
RECORD_KEY = "lightning_lm"
OPTIMIZER_KEYS = ("optimizer_states", "lr_schedulers")
# The key of the `EMA` callback's state, in which "average" maps parameter names to their averages.
EMA_STATE_KEY = "EMA"
EMA_FORMAT_VERSION = 1
# A weights-only checkpoint has no callback's state. Its `state_dict` holds the average, so that any module loads the
# weights that were validated, and under this key "training_weights" has the values that the average replaces.
WEIGHTS_ONLY_EMA_KEY = "lightning_lm_ema"


@dataclass(frozen=True)
class CheckpointRecord:
    """The record that a workflow adds to a checkpoint, so that it needs nothing else from its run folder.

    `build_model` gets it as `saved`. Its `architecture` is what the module's `architecture()` returned, and `omitted`
    names the frozen pretrained weights that the checkpoint leaves out.
    """

    module: str  # The module's class, as `runs.registry` names it.
    architecture: dict[str, Any]  # What the workflow needs to rebuild its model.
    tokenizer: dict[str, bytes]  # Its files.
    tokenizer_fingerprint: str
    revisions: dict[str, str]  # Of each pretrained model that was loaded.
    omitted: list[str]  # Frozen pretrained weights, which `state_dict` leaves out.
    data: dict[str, Any]  # The data module's fingerprint.
    position: dict[str, int]
    commits: dict[str, str] = field(default_factory=dict)  # What each revision on the hub stood for. See `hub.py`.

    def write(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[RECORD_KEY] = {"format_version": CHECKPOINT_FORMAT_VERSION, **asdict(self)}

    @classmethod
    def read(cls, checkpoint: Mapping[str, Any]) -> Self:
        if RECORD_KEY not in checkpoint:
            raise UserError(
                "This checkpoint was not written by a lightning_lm workflow. Name one that was, or load your module "
                "yourself and give it to a function such as lightning_lm.evaluate."
            )
        entries = dict(checkpoint[RECORD_KEY])
        require_known_format("This checkpoint", entries.pop("format_version"), CHECKPOINT_FORMAT_VERSION)
        return cls(**{**entries, "data": migrated_fingerprint(entries["data"])})


def has_average(checkpoint: Mapping[str, Any]) -> bool:
    """Return whether the checkpoint has an EMA beside its training weights, in either layout."""
    return WEIGHTS_ONLY_EMA_KEY in checkpoint or bool(_average_in_callback(checkpoint))


def evaluation_weights(checkpoint: Mapping[str, Any], ema: bool = True) -> dict[str, Tensor]:
    """Return the checkpoint's weights: averaged if it has an average and `ema` is set, or else as they were trained."""
    if ema:
        return {**checkpoint["state_dict"], **_average_in_callback(checkpoint)}
    beside = checkpoint.get(WEIGHTS_ONLY_EMA_KEY, {})
    require_known_format("The checkpoint's EMA", beside.get("format_version", 0), EMA_FORMAT_VERSION)
    return {**checkpoint["state_dict"], **beside.get("training_weights", {})}


def with_one_set_of_weights(checkpoint: Mapping[str, Any], ema: bool) -> dict[str, Any]:
    """Return the checkpoint with its `evaluation_weights` as `state_dict`, and no others."""
    kept = {key: value for key, value in checkpoint.items() if key != WEIGHTS_ONLY_EMA_KEY}
    if "callbacks" in kept:
        kept["callbacks"] = {key: state for key, state in kept["callbacks"].items() if key != EMA_STATE_KEY}
    return {**kept, "state_dict": evaluation_weights(checkpoint, ema)}


def without_optimizer(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in checkpoint.items() if key not in OPTIMIZER_KEYS}


def _average_in_callback(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    return checkpoint.get("callbacks", {}).get(EMA_STATE_KEY, {}).get("average", {})


def shape_differences(saved: Mapping[str, Tensor], current: Mapping[str, Tensor]) -> list[str]:
    """A phrase for the first weight that is missing, left over or of another shape."""
    for name in {**saved, **current}:
        shapes = [tuple(weights[name].shape) if name in weights else "absent" for weights in (saved, current)]
        if shapes[0] != shapes[1]:
            return [f"{name} was {shapes[0]} and is now {shapes[1]}"]
    return []
