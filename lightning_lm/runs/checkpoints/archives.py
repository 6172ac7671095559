"""Files of `torch.save`. Each is a zip archive, with a checksum for every tensor."""

import pickle
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lightning_lm.errors import UserError
from lightning_lm.files import remove, sync, written_aside
from lightning_lm.runs.checkpoints.nested import tensors_in

_CHUNK_BYTES = 2**20


class DamagedCheckpointError(UserError):
    """A checkpoint that is cut short, corrupt, or holds more than tensors and plain values."""


def save_archive(content: Any, file: Path) -> None:
    with file.open("wb") as stream:
        torch.save(content, stream)
    sync(file)


def replace_archive(content: Any, file: Path) -> None:
    """Write the file in one step, so that it is whole at every moment."""
    with written_aside(file) as partial:
        remove(partial)  # It would be written through, if it were a link.
        save_archive(content, partial)


def load_archive(file: Path) -> Any:
    """Return the file's content. A tensor stays on disk until it is used."""
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise DamagedCheckpointError(f"{file} holds more than tensors and plain values, so it is not read.") from error
    except (OSError, RuntimeError, EOFError, ValueError, KeyError, IndexError) as error:
        raise DamagedCheckpointError(f"{file} is damaged or missing: {str(error).split('. ')[0]}.") from error


def verify_archive(file: Path, select: Callable[[Any], Any] | None = None) -> None:
    """Raise unless the file matches its checksums. With `select`, only the tensors in `select(content)` are read."""
    try:
        with zipfile.ZipFile(file) as archive:
            records = archive.infolist()
            for record in records:
                if select is None or Path(record.filename).parent.parts[1:] != ("data",):
                    with archive.open(record) as stream:
                        while stream.read(_CHUNK_BYTES):  # The last read compares the checksum.
                            pass
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise DamagedCheckpointError(f"{file} is damaged: {error}.") from error
    if select is None:
        return
    # torch does not say which record a tensor is from, so its bytes must have the length and checksum of one.
    known = {(record.file_size, record.CRC) for record in records}
    for storage in {tensor.untyped_storage() for tensor in tensors_in(select(load_archive(file)))}:
        content = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
        if (len(content), zlib.crc32(content.data)) not in known:
            raise DamagedCheckpointError(f"{file} is damaged: a tensor does not match its checksum.")
