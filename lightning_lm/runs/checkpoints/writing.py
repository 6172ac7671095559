"""Writing a checkpoint so that a kill or a full disk cannot leave it half done.

It is written under a name that ends in `.partial`, flushed, and renamed once every rank has finished.
"""

import copy
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor, Shard

from lightning_lm.errors import UserError, lack_of_room
from lightning_lm.files import partial_path, remove, sync
from lightning_lm.models.sharding import local
from lightning_lm.runs.checkpoints.archives import replace_archive, save_archive
from lightning_lm.runs.checkpoints.nested import Place, memory_of, replaced, tensors_in
from lightning_lm.runs.checkpoints.record import EMA_STATE_KEY
from lightning_lm.runs.checkpoints.sharded import (
    INDEX_FILE,
    SHARDED_FORMAT_VERSION,
    SHARDED_KEY,
    Placeholder,
    checksum,
    has_nan,
)

Result = TypeVar("Result")


class BackgroundSave:
    """As the `storage_options` of `Trainer.save_checkpoint`, it makes the call return once the state is copied.

    A thread then writes the copy. On a rank that has nothing to write, it is done from the start.
    """

    def __init__(self) -> None:
        self._outcome: Future[None] | None = None

    def start(self, write: Callable[[dict[str, Any]], None], checkpoint: dict[str, Any]) -> None:
        outcome: Future[None] = Future()

        def run(copied: dict[str, Any]) -> None:
            try:
                write(copied)
            except BaseException as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

        # A daemon, so that a second Ctrl-C need not wait for it.
        threading.Thread(target=run, args=(_copied_to_host(checkpoint),), name="checkpoint", daemon=True).start()
        self._outcome = outcome

    def is_done(self) -> bool:
        return self._outcome is None or self._outcome.done()

    def wait(self) -> BaseException | None:
        """Return once the write has ended, with its error if it failed."""
        return self._outcome.exception() if self._outcome else None


def write_file(checkpoint: dict[str, Any], path: Path) -> None:
    try:
        replace_archive(checkpoint, path)
    except (OSError, RuntimeError) as error:
        raise _not_saved(path, error) from error


def write_sharded(checkpoint: dict[str, Any], path: Path, group: ProcessGroup | None = None) -> None:
    """All ranks call this together, and all raise if one fails. In a thread, it needs a `group` of its own."""
    from lightning_lm.runs.checkpoints.torch_distributed import files_of_rank, write_tensors

    rank, partial = dist.get_rank(group), partial_path(path)
    outline, parts = _set_tensors_aside(checkpoint)

    def begin() -> None:
        if rank == 0:
            remove(partial)
            partial.mkdir(parents=True)

    def join() -> None:
        for part in parts:
            (partial / part).mkdir(exist_ok=True)  # It fails on a node that does not share rank 0's disk.

    def write() -> dict[str, Any]:
        for part, tensors in parts.items():
            write_tensors(tensors, partial / part, group)
        files = {}
        for part, tensors in parts.items():
            sync(partial / part)
            facts = {"rank": rank, "has_nan": any(has_nan(local(tensor)) for tensor in tensors.values())}
            for file in files_of_rank(partial / part, rank):
                files[f"{part}/{file.name}"] = {"bytes": file.stat().st_size, "xxh3_128": checksum(file), **facts}
        return files

    def finish(written: list[dict[str, Any]]) -> None:
        if rank == 0:
            files = {name: entry for own in written for name, entry in own.items()}
            index = {"format_version": SHARDED_FORMAT_VERSION, "ranks": len(written), "files": files}
            save_archive({**index, "checkpoint": outline}, partial / INDEX_FILE)
            _rename_folder(partial, path)

    try:
        _on_all_ranks(begin, group)
        _on_all_ranks(join, group)
        written = _on_all_ranks(write, group)
        _on_all_ranks(lambda: finish(written), group)
    except (OSError, RuntimeError) as error:
        if rank == 0 and partial.exists():
            remove(partial)
        raise _not_saved(path, error) from error


def _set_tensors_aside(checkpoint: dict[str, Any]) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]]:
    """Return the dictionary with placeholders, and its sharded tensors by part and name. Tied ones are there once."""
    parts: dict[str, dict[str, Tensor]] = {}
    names: dict[tuple[str, Hashable], str] = {}

    def set_aside(tensor: DTensor, place: Place) -> Placeholder:
        if tensor.placements != (Shard(0),):
            raise UserError(f"A tensor is placed as {tensor.placements}: only FSDP2's sharding by rows can be saved.")
        part, within = _part_of(place)
        tensors, key = parts.setdefault(part, {}), (part, memory_of(tensor))
        if key not in names:
            name = ".".join(map(str, within))
            names[key] = f"{name}#{len(tensors)}" if name in tensors else name
            tensors[names[key]] = tensor
        return {SHARDED_KEY: names[key], "part": part, "shape": list(tensor.shape), "dtype": tensor.dtype}

    return replaced(checkpoint, lambda value: isinstance(value, DTensor), set_aside), parts


def _part_of(place: Place) -> tuple[str, Place]:
    starts = {
        "weights": ("state_dict",),
        "average": ("callbacks", EMA_STATE_KEY, "average"),
        "optimizer": ("optimizer_states",),
    }
    for part, start in starts.items():
        if place[: len(start)] == start:
            return part, place[len(start) :]
    return "other", place


def _on_all_ranks(stage: Callable[[], Result], group: ProcessGroup | None) -> list[Result]:
    """Return every rank's result, or raise on all of them."""
    result, failure = None, None
    try:
        result = stage()
    except Exception as error:
        failure = error
    outcomes: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(
        outcomes, (result, failure and (lack_of_room(failure) or str(failure) or repr(failure))), group
    )
    if failure:
        raise failure
    if problems := [problem for _, problem in outcomes if problem]:
        raise OSError(problems[0])
    return [result for result, _ in outcomes]


def _rename_folder(partial: Path, path: Path) -> None:
    sync(partial)
    # A folder cannot replace another in one step. Meanwhile the old one keeps a checkpoint's name.
    previous = path.with_name(f"{path.stem}.previous{path.suffix}")
    if path.exists():
        remove(previous)
        path.rename(previous)
    partial.rename(path)
    sync(path.parent)
    remove(previous)


def _copied_to_host(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a copy that further training leaves alone. Tied tensors stay tied."""
    by_memory: dict[Hashable, Tensor] = {}
    by_id: dict[int, Any] = {}
    for tensor in tensors_in(checkpoint):
        key = memory_of(tensor)
        if key not in by_memory:
            by_memory[key] = tensor.detach().to("cpu", copy=True)
        by_id[id(tensor)] = by_memory[key]
    return copy.deepcopy(checkpoint, by_id)


def _not_saved(path: Path, cause: object) -> UserError:
    return UserError(
        f"The checkpoint {path} could not be written ({cause}). Earlier checkpoints are untouched: "
        "free some disk space or fix the folder's permissions, then resume."
    )
