"""Folders of prepared data, named by what they were made from."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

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
            with tempfile.TemporaryDirectory(dir=target.parent, prefix="building-") as scratch:
                folder = Path(scratch) / target.name
                folder.mkdir()
                build(folder)
                folder.rename(target)
    return target
