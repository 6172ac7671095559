"""Reading and checking a checkpoint, or only the part of it that is needed.

A checkpoint is Lightning's dictionary, in one of two forms that read the same: one file from `torch.save`, or a folder
when the weights are sharded. Nothing is unpickled but tensors and plain values.
"""

import io
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lightning_lm.models.deferred import deferred_tensor
from lightning_lm.ranks import gathered, rank_and_size
from lightning_lm.runs.checkpoints.archives import DamagedCheckpointError, load_archive, verify_archive
from lightning_lm.runs.checkpoints.nested import Place, replaced
from lightning_lm.runs.checkpoints.record import with_one_set_of_weights, without_optimizer
from lightning_lm.runs.checkpoints.sharded import INDEX_FILE, FileCheck, Placeholder, is_placeholder, open_folder
from lightning_lm.runs.migrations import migrated_checkpoint

# What is read of a checkpoint. "ema_weights" are the training weights if there is no average.
Content = Literal["all", "all_but_optimizer", "ema_weights", "training_weights"]

_CHECKING_THREADS = 8
# A file's times are coarse, so they show a later change only once they are this old.
_SETTLED_SECONDS = 2
_passed: set[tuple[Any, ...]] = set()  # One command looks its checkpoint up several times.


def read_outline(path: Path, content: Content = "all") -> dict[str, Any]:
    """The checkpoint's dictionary, read at almost no cost: tensors stay on disk, or are a folder's placeholders."""
    checkpoint = open_folder(path).index["checkpoint"] if path.is_dir() else load_archive(path)
    return _selected(checkpoint, content, path)


def read_checkpoint(path: str | Path, mesh: DeviceMesh | None = None, content: Content = "all") -> dict[str, Any]:
    """The checkpoint on the CPU. Given a mesh, a folder's tensors come sharded for it, whatever wrote them."""
    path = Path(path)
    if not path.is_dir():
        return read_outline(path, content)
    folder = open_folder(path)
    outline = _selected(folder.index["checkpoint"], content, path)
    return replaced(outline, is_placeholder, lambda placeholder, _: folder.read(placeholder, mesh))


def read_lazily(path: Path, content: Content) -> dict[str, Any]:
    """The checkpoint with tensors that take no memory: each is read from the disk whenever its value is used."""
    if not path.is_dir():
        return read_outline(path, content)
    folder = open_folder(path)

    def defer(placeholder: Placeholder, _: Place) -> Tensor:
        return deferred_tensor(placeholder["shape"], folder.dtype(placeholder), partial(folder.read, placeholder))

    return replaced(_selected(folder.index["checkpoint"], content, path), is_placeholder, defer)


def verify(path: Path, content: Content = "all", together: bool = False) -> None:
    """Raise `DamagedCheckpointError` unless the files of `content` are there, and match their checksums.

    With `together`, all ranks make this call. Each checks its share of a folder's files, and all raise the same.
    """
    if not together:
        _verify_share(path, content, 0, 1)
        return
    problem = None
    try:
        _verify_share(path, content, *rank_and_size())
    except DamagedCheckpointError as error:
        problem = str(error)
    if problems := [text for text in gathered(problem) if text]:
        raise DamagedCheckpointError(problems[0])


def verify_lengths(folder: Path) -> None:
    """Raise unless a sharded checkpoint's index is intact, and all its files are there at their full length."""
    verify_archive(folder / INDEX_FILE, lambda index: ())
    open_folder(folder).require_complete()


@contextmanager
def checking_for_rank_zero() -> Iterator[Callable[[Path], None]]:
    """All ranks enter, and rank 0 alone may call the `verify` that this yields. The others check their shares of it."""

    def verify_with_help(path: Path) -> None:
        gathered(path)
        verify(path, together=True)

    if rank_and_size()[0] == 0:
        try:
            yield verify_with_help
        finally:
            gathered(None)
        return
    while asked := gathered(None)[0]:
        with suppress(DamagedCheckpointError):
            verify(asked, together=True)
    yield verify


def with_migrated_arguments(checkpoint: Any, key: str, weights_only: bool | None) -> Any:
    """Return what to give Lightning's `load_from_checkpoint`: the path, or a copy if its arguments at `key` are old."""
    if not isinstance(checkpoint, str | Path) or not Path(checkpoint).is_file():
        return checkpoint
    stored = torch.load(checkpoint, map_location="cpu", weights_only=weights_only is not False, mmap=True)
    migrated = migrated_checkpoint(stored)
    if migrated.get(key) == stored.get(key):
        return checkpoint
    copy = io.BytesIO()
    torch.save(without_optimizer(migrated), copy)
    copy.seek(0)
    return copy


def _selected(checkpoint: Any, content: Content, path: Path) -> dict[str, Any]:
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise DamagedCheckpointError(f"{path} is no Lightning checkpoint: it has no state_dict.")
    checkpoint = migrated_checkpoint(checkpoint)
    if content == "all":
        return checkpoint
    if content == "all_but_optimizer":
        return without_optimizer(checkpoint)
    return with_one_set_of_weights(without_optimizer(checkpoint), ema=content == "ema_weights")


def _verify_share(path: Path, content: Content, rank: int, ranks: int) -> None:
    def needed(stored: Any) -> dict[str, Any]:
        return _selected(open_folder(path, stored).index["checkpoint"] if path.is_dir() else stored, content, path)

    own = path / INDEX_FILE if path.is_dir() else path
    _run_once(FileCheck(own, rank, partial(verify_archive, own, None if content == "all" else needed)), content)
    if path.is_dir():
        folder = open_folder(path)
        checks = folder.checks(_selected(folder.index["checkpoint"], content, path))
        with ThreadPoolExecutor(_CHECKING_THREADS) as pool:
            list(pool.map(partial(_run_once, content=content), [c for c in checks if c.turn % ranks == rank]))


def _run_once(check: FileCheck, content: Content) -> None:
    """Run a check, unless the unchanged file has passed it in this process."""
    try:
        status = check.file.stat()
    except OSError as error:
        raise DamagedCheckpointError(f"{check.file} is missing.") from error
    state = (check.file.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if (*state, content) in _passed or (*state, "all") in _passed:
        return
    is_settled = time.time() - status.st_ctime > _SETTLED_SECONDS
    check.run()
    if is_settled:
        _passed.add((*state, content))
