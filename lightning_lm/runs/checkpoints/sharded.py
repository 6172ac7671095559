"""Reading a sharded checkpoint, which is a folder.

`index.pt` has Lightning's dictionary, with a placeholder for each sharded tensor, and the list of the other files with
their sizes and checksums. The tensors are in a folder of `torch.distributed.checkpoint` for each part: `weights`,
`average`, `optimizer` and `other`. So one part is read, checked or deleted without the rest.

In format 1, `shard-<rank>.pt` has a list of that rank's rows of all the tensors.
"""

import hashlib
import re
import zipfile
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import xxhash
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lightning_lm.errors import require_known_format
from lightning_lm.files import remove
from lightning_lm.models.sharding import from_rows, row_range
from lightning_lm.runs.checkpoints.archives import DamagedCheckpointError, load_archive, replace_archive, verify_archive
from lightning_lm.runs.checkpoints.nested import found_in

if TYPE_CHECKING:
    from lightning_lm.runs.checkpoints.torch_distributed import TensorReader

SHARDED_FORMAT_VERSION = 2
SHARDED_KEY = "lightning_lm_shard"
INDEX_FILE = "index.pt"
PARTS = ("weights", "average", "optimizer", "other")

_OWN_FILE = re.compile(r"index\.pt|shard-[0-9]+\.pt")
_FILE_OF_PART = re.compile(r"__[0-9]+_[0-9]+\.distcp|\.metadata(\.tmp)?")

# {SHARDED_KEY: its name in its part, "part": ..., "shape": ..., "dtype": ...}. Format 1 has a number and the shape.
Placeholder = dict[str, Any]


class FileCheck(NamedTuple):
    file: Path
    turn: int  # Modulo the number of ranks, the one that checks it. On as many ranks as wrote, that is its writer.
    run: Callable[[], None]


class ShardedFolder:
    """A sharded checkpoint of today's format."""

    def __init__(self, path: Path, index: dict[str, Any]) -> None:
        self.path = path
        self.index = index
        self._readers: dict[str, TensorReader] = {}

    def require_complete(self) -> None:
        """Raise unless every file is there at its full length. Nothing is read."""
        for name in self.index["files"]:
            self._require_length(name)

    def checks(self, needed: Any) -> list[FileCheck]:
        """Return a check for each file that holds some of the placeholders in `needed`."""
        parts = sorted({placeholder["part"] for placeholder in placeholders_in(needed)})
        return [
            FileCheck(self.path / name, number * self.index["ranks"] + entry["rank"], partial(self._verify, name))
            for number, part in enumerate(parts)
            for name, entry in self._files_of(part).items()
        ]

    def holds_nan(self) -> bool:
        return any(entry["has_nan"] for entry in self.index["files"].values())

    def dtype(self, placeholder: Placeholder) -> torch.dtype:
        return placeholder["dtype"]

    def read(self, placeholder: Placeholder, mesh: DeviceMesh | None = None) -> Tensor:
        """Return the whole tensor or, given a mesh, the sharded one. Then only this rank's rows are read."""
        from lightning_lm.runs.checkpoints.torch_distributed import TensorReader

        part, shape = placeholder["part"], placeholder["shape"]
        if part not in self._readers:
            self._readers[part] = TensorReader(self.path / part)
        if mesh is None:
            tensor = torch.empty(shape, dtype=placeholder["dtype"], device="cpu")
        else:
            rows = torch.empty(len(row_range(shape[0], mesh)), *shape[1:], dtype=placeholder["dtype"], device="cpu")
            tensor = from_rows(rows, shape, mesh)
        self._readers[part].fill(placeholder[SHARDED_KEY], tensor)
        return tensor

    def keep_only(self, checkpoint: dict[str, Any]) -> None:
        """Make this the folder's dictionary, and free the tensors that it does not name. It loads at every moment."""
        parts = {placeholder["part"] for placeholder in placeholders_in(checkpoint)}
        if checkpoint.keys() != self.index["checkpoint"].keys():
            files = {name: entry for part in sorted(parts) for name, entry in self._files_of(part).items()}
            replace_archive({**self.index, "checkpoint": checkpoint, "files": files}, self.path / INDEX_FILE)
        for part in set(PARTS) - parts:
            remove(self.path / part)

    def _files_of(self, part: str) -> dict[str, Any]:
        return {name: entry for name, entry in self.index["files"].items() if name.startswith(f"{part}/")}

    def _require_length(self, name: str) -> None:
        file, expected = self.path / name, self.index["files"][name]["bytes"]
        if not file.is_file():
            raise DamagedCheckpointError(f"{file} is missing.")
        if (size := file.stat().st_size) != expected:
            raise DamagedCheckpointError(f"{file} is damaged: it has {size:,} bytes of {expected:,}.")

    def _verify(self, name: str) -> None:
        file = self.path / name
        try:
            self._require_length(name)
            found = checksum(file)
        except OSError as error:
            raise DamagedCheckpointError(f"{file} cannot be read: {error}.") from error
        if found != self.index["files"][name]["xxh3_128"]:
            raise DamagedCheckpointError(f"{file} is damaged: it does not match its checksum.")


class FirstFormatFolder(ShardedFolder):
    """A sharded checkpoint of release 0.1.0."""

    @cached_property
    def _files(self) -> list[Path]:
        return [shard_file(self.path, rank) for rank in range(self.index["ranks"])]

    @cached_property
    def _shards(self) -> list[list[Tensor]]:
        return [load_archive(file) for file in self._files]

    def require_complete(self) -> None:
        for file in self._files:
            if not zipfile.is_zipfile(file):
                raise DamagedCheckpointError(f"{file} is damaged or missing.")

    def checks(self, needed: Any) -> list[FileCheck]:
        numbers = [placeholder[SHARDED_KEY] for placeholder in placeholders_in(needed)]
        return [
            FileCheck(file, rank, partial(verify_archive, file, lambda shard: [shard[number] for number in numbers]))
            for rank, file in enumerate(self._files)
        ]

    def holds_nan(self) -> bool:
        return any(has_nan(rows) for shard in self._shards for rows in shard)

    def dtype(self, placeholder: Placeholder) -> torch.dtype:
        return self._shards[0][placeholder[SHARDED_KEY]].dtype

    def read(self, placeholder: Placeholder, mesh: DeviceMesh | None = None) -> Tensor:
        shape = placeholder["shape"]
        wanted = row_range(shape[0], mesh) if mesh else range(shape[0])
        parts, first = [], 0
        for shard in self._shards:
            rows = shard[placeholder[SHARDED_KEY]]
            parts.append(rows[max(wanted.start - first, 0) : max(wanted.stop - first, 0)])
            first += len(rows)
        return from_rows(torch.cat(parts), shape, mesh) if mesh else torch.cat(parts)

    def keep_only(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint.keys() != self.index["checkpoint"].keys():
            replace_archive({**self.index, "checkpoint": checkpoint}, self.path / INDEX_FILE)
        # The others are emptied in place, so that no tensor is renumbered.
        needed = {placeholder[SHARDED_KEY] for placeholder in placeholders_in(checkpoint)}
        for file, shard in zip(self._files, self._shards, strict=True):
            if any(rows.numel() for number, rows in enumerate(shard) if number not in needed):
                replace_archive(
                    [rows if number in needed else torch.empty(0) for number, rows in enumerate(shard)], file
                )


def open_folder(path: Path, index: Any = None) -> ShardedFolder:
    """Return the reader of a sharded checkpoint. `index` is the content of its `index.pt`, if that has been read."""
    index = load_archive(path / INDEX_FILE) if index is None else index
    if not isinstance(index, dict) or not isinstance(index.get("format_version"), int):
        raise DamagedCheckpointError(f"{path / INDEX_FILE} is no index of a sharded checkpoint.")
    require_known_format(path, index["format_version"], SHARDED_FORMAT_VERSION)
    is_first_format = index["format_version"] == 1
    if not {"ranks", "checkpoint"} <= index.keys() or not (is_first_format or "files" in index):
        raise DamagedCheckpointError(f"{path / INDEX_FILE} is no index of a sharded checkpoint.")
    return FirstFormatFolder(path, index) if is_first_format else ShardedFolder(path, index)


def shard_file(folder: Path, rank: int) -> Path:
    """Return a rank's file in format 1."""
    return folder / f"shard-{rank:05d}.pt"


def is_own_entry(entry: Path) -> bool:
    """Return whether a file or folder is one that a sharded checkpoint holds, finished or not."""
    if entry.name in PARTS and entry.is_dir():
        return all(_FILE_OF_PART.fullmatch(file.name) for file in entry.iterdir())
    return bool(_OWN_FILE.fullmatch(entry.name))


def is_placeholder(value: Any) -> bool:
    return isinstance(value, dict) and SHARDED_KEY in value


def placeholders_in(tree: Any) -> list[Placeholder]:
    return list(found_in(tree, is_placeholder))


def checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def has_nan(value: Any) -> bool:
    """Return whether a value is a tensor with a NaN. Infinity does not count, since masks hold it."""
    kinds = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    return isinstance(value, Tensor) and value.dtype in kinds and bool(value.isnan().any())
