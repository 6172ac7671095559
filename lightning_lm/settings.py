"""Constructor arguments as plain values: what is stored with a run, and compared when it resumes."""

import enum
import os
from collections.abc import Mapping
from typing import Any

from lightning_lm.errors import UserError

# Entries of a data module's fingerprint, beside its arguments.
TRAIN_HASH, VAL_HASH, VAL_LEFT_OUT = "train (content hash)", "val (content hash)", "val (rows left out)"
TRAINING_ROWS = "training rows"  # A hash of the chosen rows themselves, from a data module that has one.
# Only of a data module that streams: what was kept out of training decides its rows, so `test` is among them.
STREAMED_TEST_HASH = "test (content hash, kept out of the stream)"


def plain(value: Any) -> Any:
    """The value in JSON's types. A Path, Enum or NumPy number would save, then fail to load with `weights_only`."""
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise UserError(f"A {type(value).__name__} cannot be stored with a run: expected a number, text, path or list.")


def differences(prefix: str, saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """A phrase for each saved setting that has another value now. Settings that are newer than the run are ignored."""
    return [
        f"{prefix}{name} was {value!r} and is now {current.get(name)!r}"
        for name, value in saved.items()
        if value != current.get(name)
    ]


def seed_or_default(seed: int | None) -> int:
    """`seed`, else the one given to Lightning's `seed_everything`, else 0."""
    if seed is not None and seed < 0:
        raise UserError(f"seed={seed}: expected a whole number of at least 0.")
    return int(os.environ.get("PL_GLOBAL_SEED", 0) if seed is None else seed)
