"""A source as pieces that are read apart from each other, so that ranks share them and a resume opens only a few."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from lightning_lm.data.corpus import TextReader
from lightning_lm.data.formats.files import Cell, arrow_rows, find_column, read_column
from lightning_lm.data.formats.parts import FilePart, batches_of_part, groups_of_part, has_parts
from lightning_lm.data.reader import builtin_cells
from lightning_lm.data.sources import HubSplit, Source, SourceFile, open_data_set
from lightning_lm.errors import UserError

if TYPE_CHECKING:
    from datasets import IterableDataset

# These decide the order of every stream, so a change to them needs a new `STREAM_VERSION`.
PIECE_BYTES = 4 * 2**20
HUB_PIECE_BYTES = 32 * 2**20  # Each piece costs some requests.
MOST_PIECES = 2**16  # Beyond it the pieces grow, so that their list does not.
_HUB_BATCH_ROWS = 256


class Piece(Protocol):
    """Some neighbouring rows of a source."""

    @property
    def size(self) -> int:
        """The bytes in which it is stored."""

    def cells(self, reader: TextReader) -> Iterator[Cell]:
        """Yield the value of each row, from the first."""


def pieces_of(source: Source, reader: TextReader) -> list[Piece]:
    """Return the pieces, which hold each row once. No row is read."""
    if source.hub:
        return _hub_pieces(source, source.hub, reader)
    if source.builtin:
        return [_BuiltinPiece(source, sum(len(str(cell.value)) for cell in builtin_cells(source, reader.column)))]
    sizes = [file.path.stat().st_size for file in source.files]
    piece_bytes = max(PIECE_BYTES, sum(sizes) // MOST_PIECES)
    pieces: list[Piece] = []
    for file, size in zip(source.files, sizes, strict=True):
        parts = math.ceil(size / piece_bytes) if has_parts(file, reader.documents) else 1
        if parts <= 1:
            pieces.append(_FilePiece(file, size, size))
        else:
            pieces += [
                _FilePiece(FilePart(**vars(file), part=part, parts=parts), size // parts, size) for part in range(parts)
            ]
    return pieces


@dataclass(frozen=True)
class _BuiltinPiece:
    source: Source
    size: int

    def cells(self, reader: TextReader) -> Iterator[Cell]:
        return builtin_cells(self.source, reader.column)


@dataclass(frozen=True)
class _FilePiece:
    file: SourceFile
    size: int
    file_size: int

    def cells(self, reader: TextReader) -> Iterator[Cell]:
        self._require_unchanged()
        yield from read_column(self.file, reader.column, reader.documents, Counter())
        self._require_unchanged()

    def _require_unchanged(self) -> None:
        if not self.file.path.is_file() or self.file.path.stat().st_size != self.file_size:
            raise UserError(
                f"{self.file.path} has changed or gone since the run began to stream it: expected {self.file_size:,} "
                "bytes. Put it back, and resume from the last checkpoint."
            )


@dataclass(frozen=True)
class _HubPiece:
    origin: str
    dataset: IterableDataset
    shard: int
    part: int
    parts: int
    size: int

    def cells(self, reader: TextReader) -> Iterator[Cell]:
        place = f"{self.origin}, file {self.shard + 1}"
        if self.parts > 1:
            place += f" (in its part {self.part + 1} of {self.parts})"
        try:
            tables = (table.select([find_column(table.column_names, reader.column, place)]) for table in self._tables())
            for row_place, row in arrow_rows(tables, place):
                yield Cell(row_place, *row.popitem())
        except UserError:
            raise
        except Exception as error:  # The hub's client, its HTTP library and datasets share no narrower base class.
            raise _unreadable(place, error) from error

    def _tables(self) -> Iterator:
        file = self.dataset.shard(self.dataset.num_shards, self.shard).with_format("arrow")
        if self.parts == 1:
            return file.iter(_HUB_BATCH_ROWS)
        file = file.reshard()
        groups = groups_of_part(file.num_shards, self.part, self.parts)
        tables = (table for group in groups for table in file.shard(file.num_shards, group).iter(_HUB_BATCH_ROWS))
        return batches_of_part(tables, file.num_shards, self.part, self.parts)


def _hub_pieces(source: Source, hub: HubSplit, reader: TextReader) -> list[Piece]:
    if "[" in hub.split:
        raise UserError(
            f"{source} is a slice, whose rows cannot be found without reading the split. With streaming=True, name a "
            "whole split, and hold out with val_share."
        )
    if hub.declared_columns:
        find_column(hub.declared_columns, reader.column, str(source))
    try:
        files = list(_hub_files(hub, str(source)))
    except UserError:
        raise
    except Exception as error:
        raise _unreadable(str(source), error) from error
    piece_bytes = max(HUB_PIECE_BYTES, sum(size for *_, size in files) // MOST_PIECES)
    pieces: list[Piece] = []
    for dataset, shard, name, size in files:
        parts = max(1, math.ceil(size / piece_bytes)) if name.endswith(".parquet") else 1
        pieces += [_HubPiece(str(source), dataset, shard, part, parts, size // parts) for part in range(parts)]
    return pieces


def _hub_files(hub: HubSplit, label: str) -> Iterator[tuple[IterableDataset, int, str, int]]:
    """Yield each file's split, its number in that, its name and its size, all at the source's commit."""
    import datasets
    from datasets.utils.file_utils import xgetsize

    builder = open_data_set(hub.name, hub.config, hub.revision, label)
    download_config = datasets.DownloadConfig(token=builder.token, storage_options=builder.storage_options)
    for split in hub.split.split("+"):
        dataset = builder.as_streaming_dataset(split)
        names = builder.config.data_files[split]
        if len(names) != dataset.num_shards:
            raise ValueError(f"its {len(names)} files are read as {dataset.num_shards} shards")
        for shard, name in enumerate(names):
            yield dataset, shard, name, xgetsize(name, download_config)


def _unreadable(place: str, error: Exception) -> UserError:
    return UserError(
        f"{place} cannot be streamed ({error.__cause__ or error}). Check your connection and resume from the last "
        "checkpoint, or download the data set's files and give their path."
    )
