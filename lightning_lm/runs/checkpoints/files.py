"""How a checkpoint lies on disk, and writes that a kill or a full disk cannot leave half done.

A checkpoint is Lightning's dictionary, in one of two forms that read the same:

- one file, from `torch.save`;
- a folder, when the weights are sharded: `shard-<rank>.pt` has that rank's rows of each sharded tensor, and
  `index.pt` has the dictionary with a `{SHARDED_KEY: number, "shape": ...}` in each such tensor's place.

Either is written as `<name>.partial`, flushed, and then renamed. Everything is read with `weights_only=True`.
"""

import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import CheckpointIO
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from lightning_lm.errors import UserError, require_known_format
from lightning_lm.files import partial_path, remove, sync, written_aside
from lightning_lm.models.sharding import from_rows, local, row_range
from lightning_lm.ranks import gathered, rank_and_size
from lightning_lm.runs.migrations import migrated_checkpoint

SHARDED_FORMAT_VERSION = 1
SHARDED_KEY = "lightning_lm_shard"
INDEX_FILE = "index.pt"


class DamagedCheckpointError(UserError):
    """A checkpoint that is cut short, corrupt, or holds more than tensors and plain values."""


def shard_file(folder: Path, rank: int) -> Path:
    return folder / f"shard-{rank:05d}.pt"


def write_file(checkpoint: dict[str, Any], path: Path) -> None:
    try:
        with written_aside(path) as partial:
            _save(checkpoint, partial)
    except (OSError, RuntimeError) as error:
        raise _not_saved(path, error) from error


def write_sharded(checkpoint: dict[str, Any], path: Path) -> None:
    """All ranks call this together, and all raise if one fails."""
    rank, ranks = rank_and_size()
    partial = partial_path(path)
    shards: list[Tensor] = []

    def set_aside(tensor: DTensor) -> dict[str, Any]:
        if tensor.placements != (Shard(0),):
            raise UserError(f"A tensor is placed as {tensor.placements}: only FSDP2's sharding by rows can be saved.")
        shards.append(local(tensor).cpu())
        return {SHARDED_KEY: len(shards) - 1, "shape": list(tensor.shape)}

    index = _replaced(checkpoint, lambda value: isinstance(value, DTensor), set_aside)

    def begin() -> None:
        remove(partial)
        partial.mkdir(parents=True)

    def finish() -> None:
        _save({"format_version": SHARDED_FORMAT_VERSION, "ranks": ranks, "checkpoint": index}, partial / INDEX_FILE)
        sync(partial)
        # A folder cannot replace another in one step. Meanwhile the old one keeps a checkpoint's name.
        previous = path.with_name(f"{path.stem}.previous{path.suffix}")
        if path.exists():
            remove(previous)
            path.rename(previous)
        partial.rename(path)
        sync(path.parent)
        remove(previous)

    stages = [(rank == 0, begin), (True, lambda: _save(shards, shard_file(partial, rank))), (rank == 0, finish)]
    for mine, stage in stages:
        problem = None
        try:
            if mine:
                stage()
        except (OSError, RuntimeError) as error:
            problem = str(error)
        if problems := [text for text in gathered(problem) if text]:
            if rank == 0:
                remove(partial)
            raise _not_saved(path, problems[0])


def read_outline(path: Path) -> dict[str, Any]:
    """The checkpoint's dictionary, read at almost no cost: tensors stay on disk, or are a folder's placeholders."""
    checkpoint = _read_index(path)["checkpoint"] if path.is_dir() else _load(path)
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise DamagedCheckpointError(f"{path} is no Lightning checkpoint: it has no state_dict.")
    return migrated_checkpoint(checkpoint)


def read_checkpoint(path: str | Path, mesh: DeviceMesh | None = None) -> dict[str, Any]:
    """The whole checkpoint on the CPU. Given a mesh, a folder's tensors come sharded for it, whatever wrote them."""
    path = Path(path)
    checkpoint = read_outline(path)
    if not path.is_dir():
        return checkpoint
    shards = [_load(file) for file in _files(path)[1:]]

    def assemble(placeholder: dict[str, Any]) -> Tensor:
        shape = placeholder["shape"]
        wanted = row_range(shape[0], mesh) if mesh else range(shape[0])
        parts, first = [], 0
        for shard in shards:
            rows = shard[placeholder[SHARDED_KEY]]
            parts.append(rows[max(wanted.start - first, 0) : max(wanted.stop - first, 0)])
            first += len(rows)
        return from_rows(torch.cat(parts), shape, mesh) if mesh else torch.cat(parts)

    return _replaced(checkpoint, lambda value: isinstance(value, dict) and SHARDED_KEY in value, assemble)


def verify(path: Path) -> None:
    """Raise `DamagedCheckpointError` unless every file is there and every byte matches its checksum."""
    for file in _files(path):
        try:
            with zipfile.ZipFile(file) as archive:
                corrupt = archive.testzip()
        except (OSError, EOFError, ValueError, NotImplementedError, RuntimeError, zipfile.BadZipFile) as error:
            raise DamagedCheckpointError(f"{file} is damaged: {error}.") from error
        if corrupt:
            raise DamagedCheckpointError(f"{file} is damaged: {corrupt} does not match its checksum.")


class SafeCheckpointIO(CheckpointIO):
    """Lightning's plugin for these files. Its own can leave a file of 0 bytes, and hides a refused write."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_file(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        verify(Path(path))
        return read_checkpoint(path)

    def remove_checkpoint(self, path: Any) -> None:
        remove(Path(path))


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [path / INDEX_FILE, *(shard_file(path, rank) for rank in range(_read_index(path)["ranks"]))]


def _read_index(folder: Path) -> dict[str, Any]:
    index = _load(folder / INDEX_FILE)
    if not isinstance(index, dict) or "format_version" not in index:
        raise DamagedCheckpointError(f"{folder / INDEX_FILE} is no index of a sharded checkpoint.")
    require_known_format(folder, index["format_version"], SHARDED_FORMAT_VERSION)
    return index


def _save(content: Any, file: Path) -> None:
    with file.open("wb") as stream:
        torch.save(content, stream)
    sync(file)


def _load(file: Path) -> Any:
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise DamagedCheckpointError(f"{file} holds more than tensors and plain values, so it is not read.") from error
    except (OSError, RuntimeError, EOFError, ValueError, KeyError, IndexError) as error:
        raise DamagedCheckpointError(f"{file} is damaged or missing: {str(error).split('. ')[0]}.") from error


def _not_saved(path: Path, cause: object) -> UserError:
    return UserError(
        f"The checkpoint {path} could not be written ({cause}). Earlier checkpoints are untouched: "
        "free some disk space or fix the folder's permissions, then resume."
    )


def _replaced(tree: Any, matches: Callable[[Any], bool], replace: Callable[[Any], Any]) -> Any:
    if matches(tree):
        return replace(tree)
    if isinstance(tree, dict):
        return {key: _replaced(value, matches, replace) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(_replaced(value, matches, replace) for value in tree)
    return tree
