"""The usual ways in which a turn or a row says that it is not to be learned."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

from lightning_lm.data.conversations.left_out import UnfitRowError

_WEIGHTS = ("weight", "loss_weight", "loss_scale", "sample_weight", "loss_mask", "step_loss_mask")
_SWITCHES: tuple[str, ...] = ("train", "training", "trainable", "is_trainable", "train_on", "train_on_turn", "learn")
_SWITCHES += ("loss", "compute_loss", "label", "kto_tag")
_EXCLUSIONS = ("mask", "masked", "ignore", "skip")
MARK_NAMES = (*_WEIGHTS, *_SWITCHES, *_EXCLUSIONS)
_WORDS = {"true": True, "yes": True, "false": False, "no": False}


def is_marked_unlearned(fields: Mapping[str, Any], is_row: bool = False) -> bool:
    """Return whether any of a turn's keys, or of a row's columns, says that it is not to be learned."""
    marks = {name: _value(fields[name]) for name in MARK_NAMES if fields.get(name) not in (None, "")}
    return any(_excludes(name, value, is_row) for name, value in marks.items())


def _excludes(name: str, value: Any, is_row: bool) -> bool:
    is_number = not isinstance(value, bool)
    if isinstance(value, float) and math.isnan(value):  # pandas' missing value.
        return False
    if is_row and name == "label" and is_number and value in (0, -1):
        raise UnfitRowError(
            f"the label {value:g} could be a class, or mark a bad answer",
            "Write false for an answer that is not to be learned, or rename a column of classes.",
        )
    if value not in (0, 1):
        # Such as a class, or a loss that was measured.
        if name in ("label", "loss") or (is_row and name not in _WEIGHTS):
            return False
        raise UnfitRowError(
            f"the {name} is neither yes nor no",
            "Expected 0, 1, true or false, since an answer is learned fully or not at all. Change it, or rename it.",
            reprlib.repr(value),
        )
    if name == "mask" and is_number:  # A mask of numbers multiplies the loss.
        return not value
    return bool(value) == (name in _EXCLUSIONS)


def _value(cell: Any) -> Any:
    """Return the truth value or number that a table's cell spells, or else the cell."""
    if not isinstance(cell, str):
        return cell
    if (word := cell.strip().lower()) in _WORDS:
        return _WORDS[word]
    try:
        return float(word.replace(",", "."))
    except ValueError:
        return cell
