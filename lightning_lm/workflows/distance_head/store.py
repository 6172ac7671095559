"""What the models said about each token of one source, on disk.

`store.json` says what it was made from. Each shard is one `.npy` file of records for each part:

- `states`: the small model's, a field for each layer.
- `third`: a third model's final states, if asked for.
- `top`: the large model's most likely tokens, if asked for.
- `scores`: the fields of `SCORES`. It is written last, so it marks its shard as done.

Each file has its checksum beside it. A damaged file is made again in the cache, and is an error anywhere else.
"""

import itertools
import json
import mmap
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock

from lightning_lm.data.cache import announce_rebuild, cache_root, checksums_file, find_damage, write_checksums
from lightning_lm.errors import UserError, require_known_format
from lightning_lm.files import reserve_space, written_aside
from lightning_lm.settings import differences

STORE_FORMAT_VERSION = 1
MANIFEST = "store.json"
UNKNOWN_TOKEN = -1
# Mapping a file costs about as much as reading so many rows one by one.
_ROWS_WORTH_A_MAP = 16

SCORES = np.dtype(
    [(name, "<f4") for name in ("small_entropy", "large_entropy", "jsd", "small_nll", "large_nll")]
    # `token` was read last, `next_token` is at `position`, and `context` counts the window's rows up to this one.
    + [(name, "<i4") for name in ("small_top", "large_top", "token", "next_token", "document", "position", "context")]
)


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._found_whole: set[Path] = set()
        try:
            self.manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
            version = int(self.manifest["format_version"])
        except (ValueError, KeyError, TypeError) as error:
            raise _damaged(folder / MANIFEST, error) from error
        require_known_format(folder, version, STORE_FORMAT_VERSION)
        if checksums_file(folder / MANIFEST).exists() and (damage := find_damage(folder / MANIFEST)):
            raise _damaged(folder / MANIFEST, damage)

    @classmethod
    def create(cls, folder: Path, **manifest: Any) -> Self:
        """Return a store with no shards yet, or the one in `folder` if that was made from the same inputs."""
        folder.mkdir(parents=True, exist_ok=True)
        damages = []
        with FileLock(folder / "store.lock"):
            holds_files = any(not file.name.startswith("store.") for file in folder.iterdir())
            if _is_in_cache(folder):
                if damage := find_damage(folder / MANIFEST):
                    if holds_files:
                        damages.append(damage)
                    cls.write_manifest(folder, **manifest)
            elif not (folder / MANIFEST).exists():
                if holds_files:
                    raise UserError(f"{folder} holds other files: expected a store, or a new or empty folder.")
                cls.write_manifest(folder, **manifest)
        store = cls(folder)
        store.require_made_from(manifest["identity"])
        if _is_in_cache(folder):
            damages += store._remove_damaged_files()
        else:
            store.verify(is_finished=False)
        if damages:
            announce_rebuild(folder, damages[0])
        return store

    @staticmethod
    def write_manifest(folder: Path, **manifest: Any) -> None:
        """Write the manifest.

        It has `identity`, `models` (pinned, by role), `widths` (by column), `top_k`, `block_size` and `shard_rows`.
        """
        content = {"format_version": STORE_FORMAT_VERSION, **manifest}
        with _written_with_checksum(folder / MANIFEST) as partial:
            partial.write_text(json.dumps(content, indent=2) + "\n")

    @staticmethod
    def file_name(part: str, shard: int) -> str:
        return f"{part}-{shard:05d}.npy"

    def require_made_from(self, identity: Mapping[str, Any]) -> None:
        if changed := differences("", {name: self.manifest["identity"].get(name) for name in identity}, identity):
            raise UserError(
                f"The store {self.folder} was made for other models or data: {'; '.join(changed)}. "
                "Undo the change, or name another folder as the store."
            )

    def require_columns(self, columns: Sequence[str]) -> None:
        held = {name for kind in self.parts.values() for name in kind.names or ()}
        if lacking := [column for column in columns if column not in held]:
            raise UserError(
                f"The probe reads {lacking[0]}, and the store {self.folder} holds only "
                f"{', '.join(self.manifest['widths'])}. Store the probe's layers, and use imported logits only "
                "beside other imported logits."
            )

    def __len__(self) -> int:
        return sum(self.shard_rows)

    @property
    def shard_rows(self) -> list[int]:
        return self.manifest["shard_rows"]

    @cached_property
    def parts(self) -> dict[str, np.dtype]:
        return record_types(self.manifest["widths"], self.manifest["top_k"])

    def file(self, part: str, shard: int) -> Path:
        return self.folder / self.file_name(part, shard)

    def shard_lock(self, shard: int, timeout: float = -1) -> FileLock:
        """Return the lock that a process holds while it writes or removes a shard's files."""
        return FileLock(self.folder / f"shard-{shard:05d}.lock", timeout)

    def missing(self, part: str) -> list[int]:
        return [shard for shard in range(len(self.shard_rows)) if not self.file(part, shard).exists()]

    def bytes_to_write(self) -> int:
        return sum(
            self.shard_rows[at] * kind.itemsize for part, kind in self.parts.items() for at in self.missing(part)
        )

    def verify(self, is_finished: bool = True) -> None:
        """Refuse a file that is damaged, or that a finished store lacks."""
        for part, shard in self._parts_and_shards():
            if (is_finished or self.file(part, shard).exists()) and (damage := self._damage(part, shard)):
                raise _damaged(self.file(part, shard), damage)

    def _remove_damaged_files(self) -> list[str]:
        """Remove damaged files, so that the pass writes them again, and return what was wrong with each."""
        damages = []
        for part, shard in self._parts_and_shards():
            file = self.file(part, shard)
            if not self._was_written(file) or not self._damage(part, shard):
                continue
            with self.shard_lock(shard):  # Another process may be replacing it.
                if self._was_written(file) and (damage := self._damage(part, shard)):
                    damages.append(damage)
                    file.unlink(missing_ok=True)
                    checksums_file(file).unlink(missing_ok=True)
        return damages

    def _parts_and_shards(self) -> Iterator[tuple[str, int]]:
        return itertools.product(self.parts, range(len(self.shard_rows)))

    @staticmethod
    def _was_written(file: Path) -> bool:
        return file.exists() or checksums_file(file).exists()

    def _damage(self, part: str, shard: int) -> str | None:
        """Return what is wrong with a file, or None. One that is whole is read only once, since stores are large."""
        file = self.file(part, shard)
        if file in self._found_whole:
            return None
        if damage := _changed_bytes(file):
            return damage
        try:
            records = np.load(file, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            return str(error)
        if (records.dtype, records.shape) != (self.parts[part], (self.shard_rows[shard],)):
            return f"{file.name} has other rows"
        self._found_whole.add(file)
        return None

    def read(self, part: str, shard: int) -> np.ndarray:
        """Return a shard's records. They are mapped anew each time, so that neither pages nor open files pile up."""
        kind, rows = self.parts[part], self.shard_rows[shard]
        with self.file(part, shard).open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(mapped, kind, rows, len(mapped) - rows * kind.itemsize)

    def gather(self, part: str, shard: int, rows: np.ndarray, columns: Sequence[str]) -> dict[str, np.ndarray]:
        """Return columns of some of a shard's rows.

        A few rows are read directly: a shuffled batch has a row or two in each of many shards, and mapping all is slow.
        """
        if len(rows) >= _ROWS_WORTH_A_MAP:
            records = self.read(part, shard)
            return {column: records[column][rows] for column in columns}
        kind, pieces = self.parts[part], []
        with self.file(part, shard).open("rb", buffering=0) as file:
            for row in rows.tolist():
                file.seek((row - self.shard_rows[shard]) * kind.itemsize, os.SEEK_END)
                pieces.append(file.read(kind.itemsize))
        records = np.frombuffer(b"".join(pieces), kind)
        return {column: records[column] for column in columns}


def record_types(widths: Mapping[str, int], top_k: int | None) -> dict[str, np.dtype]:
    parts = {"states": np.dtype([(name, "<f4", (width,)) for name, width in widths.items() if name != "third"])}
    if "third" in widths:
        parts["third"] = np.dtype([("third", "<f4", (widths["third"],))])
    if top_k:
        parts["top"] = np.dtype([("top_tokens", "<i4", (top_k,)), ("top_log_p", "<f4", (top_k,))])
    return {**parts, "scores": SCORES}


@contextmanager
def written_records(file: Path, kind: np.dtype, rows: int) -> Iterator[np.ndarray]:
    """Yield records to fill, which get the file's name once they are whole."""
    with _written_with_checksum(file) as partial:
        records = np.lib.format.open_memmap(partial, "w+", kind, (rows,))
        with partial.open("r+b") as stream:
            reserve_space(stream, partial.stat().st_size)
        yield records
        records.flush()


@contextmanager
def _written_with_checksum(file: Path) -> Iterator[Path]:
    with written_aside(file) as partial:
        yield partial
        write_checksums(file, partial)


def _is_in_cache(folder: Path) -> bool:
    return folder.parent == cache_root() / "distance_head"


def _changed_bytes(file: Path) -> str | None:
    """Return how a file differs from its checksums, or None.

    Release 0.1.0 wrote no checksums, and a user's store that lacks them is taken as it is.
    """
    if checksums_file(file).exists() or _is_in_cache(file.parent):
        return find_damage(file)
    return None


def _damaged(file: Path, damage: object) -> UserError:
    what = "the store" if file.name == MANIFEST else "it"
    return UserError(
        f"{file} is missing or damaged ({damage}). Delete {what}, and run the command that made the store again."
    )


def require_room(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(next(path for path in (folder, *folder.resolve().parents) if path.exists())).free
    if needed > free:
        raise UserError(
            f"Too little disk: the store needs {needed / 1e6:,.0f} MB more in {folder}, and {free / 1e6:,.0f} MB are "
            "free. Lower max_tokens, keep fewer layers, or set store to a folder on a larger disk."
        )


class TokenTable:
    """The rows of one or more stores, numbered through."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self.stores = list(stores)
        self._shards = [(store, shard) for store in stores for shard in range(len(store.shard_rows))]
        self._offsets = np.cumsum([0, *(store.shard_rows[shard] for store, shard in self._shards)])

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def rows_of(self, index: int) -> np.ndarray:
        first = sum(map(len, self.stores[:index]))
        return np.arange(first, first + len(self.stores[index]))

    def take(self, rows: np.ndarray, *columns: str) -> dict[str, np.ndarray]:
        shard_of = np.searchsorted(self._offsets, rows, side="right") - 1
        order = np.argsort(shard_of, kind="stable")
        shards, starts = np.unique(shard_of[order], return_index=True)
        taken: dict[str, np.ndarray] = {}
        for part, kind in self.stores[0].parts.items():
            wanted = [column for column in columns if column in (kind.names or ())]
            taken |= {column: np.empty(len(rows), kind[column]) for column in wanted}
            for at, places in zip(shards if wanted else (), np.split(order, starts[1:]), strict=False):
                store, shard = self._shards[at]
                for column, values in store.gather(part, shard, rows[places] - self._offsets[at], wanted).items():
                    taken[column][places] = values
        return taken
