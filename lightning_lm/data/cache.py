"""Folders of prepared data, named by what they were made from, and checked against their checksums at each use."""

import hashlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

import xxhash
from filelock import FileLock

from lightning_lm.files import folder_written_aside, remove, write_json

# Part of every key: raise it when the same inputs should give other contents.
CACHE_VERSION = 1
CHECKSUMS_FORMAT_VERSION = 1


def cache_root() -> Path:
    """`$LIGHTNING_LM_CACHE`, or `~/.cache/lightning_lm`. It is safe to delete between runs."""
    return Path(os.environ.get("LIGHTNING_LM_CACHE") or Path.home() / ".cache" / "lightning_lm")


def digest(*parts: object) -> str:
    """A short, stable hash of bytes, and of values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=bytes.hex).encode()).hexdigest()[:24]


def cached_folder(kind: str, key: object, build: Callable[[Path], None]) -> Path:
    """The folder for `key`, which `build` fills on first use and again if it is damaged. One process builds."""
    target = _entry(kind, key)
    # With no lock, so that ranks read a large entry side by side, and the disk is read once.
    if find_damage(target) is None:
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if (damage := find_damage(target)) is None:  # Another process has built it meanwhile.
            return target
        if target.exists():
            announce_rebuild(target, damage)
        remove(target)
        with folder_written_aside(target) as folder:
            build(folder)
            write_checksums(target, folder)
    return target


def is_cached(kind: str, key: object) -> bool:
    """Return whether `cached_folder` would find the folder whole, and so build nothing."""
    return find_damage(_entry(kind, key)) is None


def checksums_file(target: Path) -> Path:
    """The record of a file's or folder's checksums. It lies beside it, so a copy of a folder holds only its data."""
    return target.with_name(f"{target.name}.checksums")


def write_checksums(target: Path, written: Path) -> None:
    """Record the file or folder `written` before it is renamed to `target`, so that `target` never lacks its record."""
    files = [written] if written.is_file() else sorted(path for path in written.rglob("*") if path.is_file())
    checksums = {file.relative_to(written).as_posix(): _checksum(file) for file in files}
    write_json(checksums_file(target), {"format_version": CHECKSUMS_FORMAT_VERSION, "xxh3_128": checksums})


def find_damage(target: Path) -> str | None:
    """Return how a file or folder differs from what was written, or None if it is whole. Every byte is read."""
    try:
        record = json.loads(checksums_file(target).read_bytes())
        checksums = dict(record["xxh3_128"])
    except (OSError, ValueError, KeyError, TypeError):
        return "it has no readable checksums"
    for name, checksum in checksums.items():
        file = target / name
        try:
            if _checksum(file) != checksum:
                return f"{file.name} has changed since it was written"
        except OSError as error:
            return f"{file.name}: {error.strerror}"
    return None


def announce_rebuild(entry: Path, damage: str) -> None:
    """Whichever rank rebuilds says so, on stderr, since some commands write their results to stdout."""
    print(f"Rebuilding the cache entry {entry} ({damage}).", file=sys.stderr, flush=True)


def _entry(kind: str, key: object) -> Path:
    return cache_root() / kind / digest(CACHE_VERSION, key)


def _checksum(file: Path) -> str:
    # XXH3 is faster than a disk, and it guards against accidents only.
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
