"""Folders of prepared data, named by what they were made from."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from lightning_lm.files import folder_written_aside

# Part of every key: raise it when the same inputs should give other contents.
CACHE_VERSION = 1


def cache_root() -> Path:
    """`$LIGHTNING_LM_CACHE`, or `~/.cache/lightning_lm`. It is safe to delete between runs."""
    return Path(os.environ.get("LIGHTNING_LM_CACHE") or Path.home() / ".cache" / "lightning_lm")


def digest(*parts: object) -> str:
    """A short, stable hash of values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def cached_folder(kind: str, key: object, build: Callable[[Path], None]) -> Path:
    """The folder for `key`, filled by `build` on first use. It appears whole or not at all, and one process builds."""
    target = cache_root() / kind / digest(CACHE_VERSION, key)
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            with folder_written_aside(target) as folder:
                build(folder)
    return target
