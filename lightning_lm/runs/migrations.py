"""What earlier releases stored, in today's terms. A stored file is migrated as it is read, and never rewritten."""

from collections.abc import Mapping
from typing import Any

from lightning_lm.data.datamodule import TRAIN_HASH

# `builtin:facts` of 0.1.0 lacked the held-out locality prompts, and gave the same training rows.
_SAME_TRAINING_DATA = {"0c3fad43ab31e53110d296ea": "3b6b3a63921eb11e70f8e81c"}


def migrated_fingerprint(fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fingerprint that today's data module gives for a stored run's data."""
    migrated = dict(fingerprint)
    if migrated.get(TRAIN_HASH) in _SAME_TRAINING_DATA:
        migrated[TRAIN_HASH] = _SAME_TRAINING_DATA[migrated[TRAIN_HASH]]
    return migrated
