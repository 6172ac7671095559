"""Writes that a kill or a full disk cannot leave half done."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from lightning_lm.errors import DiskFullError, UserError, lack_of_room

PARTIAL_SUFFIX = ".partial"
_OWN_MARK = ".lightning-lm"  # With it, a half-written file never takes the name of one of the user's.


def partial_path(target: Path) -> Path:
    """Where `target` is written before it gets its name: beside it, so that the rename stays on one file system."""
    return target.with_name(target.name + _OWN_MARK + PARTIAL_SUFFIX)


def finished_name(name: str) -> str:
    """Return the name that a half-written file was to get. Release 0.1.0 wrote them without the mark."""
    return name.removesuffix(PARTIAL_SUFFIX).removesuffix(_OWN_MARK)


def remove(path: Path) -> None:
    """Delete a file, link or folder if it is there. A link's target is left alone."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def reserve_space(file: IO[bytes], size: int) -> None:
    """Claim a file's blocks before it is mapped. A write to a map on a full disk ends the process with no message."""
    if size and hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)


@contextmanager
def naming_full_disk(target: object) -> Iterator[None]:
    """Raise a `DiskFullError` in place of whatever a library raises when it finds no room."""
    try:
        yield
    except Exception as error:
        reason = lack_of_room(error)
        if reason is None or isinstance(error, DiskFullError):
            raise
        raise DiskFullError(target, reason) from error


@contextmanager
def written_aside(target: Path) -> Iterator[Path]:
    """Yield a path to write a file at. It replaces `target` once it is whole, and is deleted on an error."""
    partial = partial_path(target)
    try:
        with naming_full_disk(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            sync(partial)
            partial.replace(target)
            sync(target.parent)
    finally:
        if os.path.lexists(partial):
            remove(partial)


def write_text(target: Path, text: str) -> None:
    """Replace a UTF-8 text file in one step."""
    with written_aside(target) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_json(target: Path, content: object) -> None:
    write_text(target, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def require_free_folder(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{str(target)!r} exists and is never overwritten: expected a new or empty folder.")


@contextmanager
def folder_written_aside(target: Path) -> Iterator[Path]:
    """Yield a folder to fill. It becomes `target`, which must be new or empty, once it is whole."""
    require_free_folder(target)
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        naming_full_disk(target),
        tempfile.TemporaryDirectory(PARTIAL_SUFFIX, f"{target.name}.", target.parent) as scratch,
    ):
        folder = Path(scratch) / target.name
        folder.mkdir()
        yield folder
        for file in filter(Path.is_file, folder.rglob("*")):  # safetensors writes its files for their owner alone.
            file.chmod(folder.stat().st_mode & 0o666)
        folder.replace(target)
