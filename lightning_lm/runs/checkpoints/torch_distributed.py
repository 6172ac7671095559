"""Folders of `torch.distributed.checkpoint` (DCP) that hold only tensors, and are read without running a pickle.

DCP unpickles its `.metadata` freely, and every value that is no tensor. Here it is given tensors alone, and its
metadata may name only the classes below. Two of them are private, and the tests fail when torch renames one.
"""

import io
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_lm.errors import lack_of_room
from lightning_lm.runs.checkpoints.archives import DamagedCheckpointError

METADATA_FILE = ".metadata"

_ALLOWED = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


def write_tensors(tensors: dict[str, Tensor], folder: Path, group: ProcessGroup | None) -> None:
    """Write each rank's rows of sharded tensors. All ranks call this together, and all raise if one fails."""
    # Copying ahead takes the current CUDA stream, which in a new thread is that of the first card.
    writer = _Writer(folder, per_thread_copy_ahead=0)
    try:
        dcp.save(tensors, storage_writer=writer, planner=dcp.DefaultSavePlanner(False), process_group=group)
    except dcp.CheckpointException as error:  # It is no `Exception`.
        raise OSError(_first_cause(error)) from error


def files_of_rank(folder: Path, rank: int) -> list[Path]:
    """Return the files that a rank has written."""
    shards = sorted(folder.glob(f"__{rank}_*.distcp"))
    return [*shards, folder / METADATA_FILE] if rank == 0 else shards


class TensorReader(dcp.FileSystemReader):
    """Reads the tensors of one folder, with no communication between ranks."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        file = folder / METADATA_FILE
        try:
            self._metadata = _MetadataUnpickler(io.BytesIO(file.read_bytes())).load()
        except Exception as error:  # A broken pickle raises errors of many types.
            raise DamagedCheckpointError(f"{file} is damaged or missing: {error}.") from error

    def read_metadata(self, *arguments: Any, **options: Any) -> dcp.Metadata:
        return self._metadata

    def fill(self, name: str, tensor: Tensor) -> None:
        """Read a whole tensor, or this rank's rows of a sharded one."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            try:
                dcp.load({name: tensor}, storage_reader=self, planner=dcp.DefaultLoadPlanner(False), no_dist=True)
            except dcp.CheckpointException as error:
                raise DamagedCheckpointError(f"{self.path} cannot be read: {_first_cause(error)}.") from error


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """Record no path, which would be one more class to unpickle, and is wrong once the folder is renamed."""


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of a list of tensors")
        return super().find_class(module, name)


def _first_cause(error: dcp.CheckpointException) -> str:
    cause, _ = next(iter(error.failures.values()))
    return lack_of_room(cause) or str(cause)
