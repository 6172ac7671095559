"""Turns any source into one checked column of documents, kept on disk and cached by content."""

import json
import reprlib
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from lightning_lm.data.builtin.catalog import BUILTINS, TABLES
from lightning_lm.data.cache import cached_folder
from lightning_lm.data.formats.files import Cell, Row, arrow_rows, find_column, read_column, read_records
from lightning_lm.data.formats.lines import EmptyRun, require_row_size, require_text
from lightning_lm.data.sources import HubSplit, Source, SourceFile, hash_file
from lightning_lm.errors import UserError, require_at_least, require_choice

if TYPE_CHECKING:
    import datasets

DocumentUnit = Literal["lines", "paragraphs", "file"]
Document = str | list[int]

_MAX_TOKEN_ID = 2**31 - 1
# Documents are written whenever this many characters or tokens, or this many rows, have gathered.
_BATCH_LENGTH = 2**21
_BATCH_ROWS = 10_000
# Several shards a process even out files of unequal size.
_SHARDS_PER_PROCESS = 4


@dataclass(frozen=True)
class Documents:
    """`dataset` has one column, `input_ids` if `tokenized` and otherwise `text`. `notes` count what was dropped."""

    dataset: "datasets.Dataset"
    tokenized: bool
    notes: list[str]


@dataclass
class _Tally:
    """What reading has found so far."""

    skipped: Counter[str] = field(default_factory=Counter)
    # The first document's place, under its column's name and whether it is tokenized. All documents must agree.
    kinds: dict[tuple[str, bool], str] = field(default_factory=dict)

    def add_kind(self, kind: tuple[str, bool], place: str) -> None:
        self.kinds.setdefault(kind, place)
        if len(self.kinds) > 1:
            first, second = (
                f"{where} has {'token ids' if tokenized else 'text'} in column {column!r}"
                for (column, tokenized), where in self.kinds.items()
            )
            raise UserError(f"{first}, but {second}. Expected the same throughout: set column, or fix the data.")


def read_documents(
    source: Source, *, column: str | None = None, documents: DocumentUnit = "lines", num_workers: int = 1
) -> Documents:
    """The documents of `source`, in order, without the empty ones.

    Args:
        source: What `resolve_source` returned.
        column: The column that holds them. By default `text`, else `input_ids`, else the only one.
        documents: What one document of a plain text file is.
        num_workers: Processes to share several files between. It does not change the result.
    """
    require_choice("documents", documents, get_args(DocumentUnit))
    require_at_least(1, num_workers=num_workers)

    def build(folder: Path) -> None:
        if source.files:
            tally = _write_files(source.files, folder, column, documents, num_workers)
        else:
            tally = _Tally()
            cells = _hub_cells(source, source.hub, column, folder) if source.hub else builtin_cells(source, column)
            _write_shard(_checked(cells, str(source), tally), _shard_path(folder, 0))
        (folder / "skipped.json").write_text(json.dumps(tally.skipped))

    folder = cached_folder("documents", (source.fingerprint, column, documents), build)

    import datasets

    shards = [datasets.Dataset.from_file(str(path)) for path in sorted(folder.glob("shard-*.arrow"))]
    dataset = shards[0] if len(shards) == 1 else datasets.concatenate_datasets(shards)
    skipped = json.loads((folder / "skipped.json").read_text())
    return Documents(dataset, tokenized=dataset.column_names == ["input_ids"], notes=source_notes(source, skipped))


def read_texts(source: Source, column: str | None = None, documents: DocumentUnit = "lines") -> Iterator[str]:
    """Every row's text, streamed. An empty row gives "", so that results can be numbered like the rows."""
    require_choice("documents", documents, get_args(DocumentUnit))
    with tempfile.TemporaryDirectory() as scratch:
        cells: Iterable[Cell] = (
            cell for file in source.files for cell in read_column(file, column, documents, Counter())
        )
        if not source.files:
            cells = (
                _hub_cells(source, source.hub, column, Path(scratch)) if source.hub else builtin_cells(source, column)
            )
        empty_run = EmptyRun()
        for place, name, value, blank_lines in cells:
            yield from repeat("", blank_lines)
            text = as_document(value, name.strip().casefold(), place)
            if not text:
                empty_run.add(place, _text_length(value))
                yield ""
            elif isinstance(text, str):
                empty_run.rows = 0
                yield text
            else:
                raise UserError(f"{place} has token ids in column {name!r}; expected text. Set column to another one.")


def read_rows(source: Source, leading: Sequence[str], skipped: Counter[str]) -> Iterator[tuple[str, Row]]:
    """Each row's place and its unchecked values, streamed, by names in lower case. Each has one of `leading`."""
    return ((place, folded) for place, _, folded in read_spelled_rows(source, leading, skipped))


def read_spelled_rows(source: Source, leading: Sequence[str], skipped: Counter[str]) -> Iterator[tuple[str, Row, Row]]:
    """Yield each row's place, its values by the source's own names, and the same as `read_rows` gives them."""
    if source.builtin in BUILTINS:
        raise UserError(f"{source} is plain text: expected a table with the column {' or '.join(map(repr, leading))}.")
    with tempfile.TemporaryDirectory() as scratch:
        rows: Iterable[tuple[str, Row]] = (row for file in source.files for row in _file_rows(file, leading, skipped))
        if source.hub:
            rows = _hub_rows(source, source.hub, Path(scratch))
        elif source.builtin:
            rows = ((f"{source}, row {number}", row) for number, row in enumerate(TABLES[source.builtin](), start=1))
        keys: Iterable[str] = ()
        leads = [name.strip().casefold() for name in leading]
        empty_run = EmptyRun()
        for place, row in rows:
            folded = {name.strip().casefold(): value for name, value in row.items()}
            if row.keys() != keys or not row:
                keys = row.keys()
                find_column(row, tuple(leading), place)
                if len(folded.keys() - {""}) < len([name for name in row if name.strip()]):
                    raise UserError(f"{place} has two columns of one name, in {list(row)}. Rename one.")
            is_empty = True
            for value in map(folded.get, leads):
                is_empty = is_empty and _is_empty(value)
                if isinstance(value, str):
                    require_text(value, place)
            if is_empty:
                empty_run.add(place, sum(map(_text_length, row.values())))
            else:
                empty_run.rows = 0
            yield place, row, folded


def streamed_documents(cells: Iterable[Cell], tokenized: bool | None = None) -> Iterator[tuple[Document | None, int]]:
    """Yield each cell's checked document, or None for an empty one, with the number of empty rows that it adds.

    If `tokenized` is given, it says whether the source's first document was token ids, and all must agree with it.
    """
    empty_run = EmptyRun()
    for place, name, value, blank_lines in cells:
        if not (document := as_document(value, name.strip().casefold(), place)):
            empty_run.add(place, _text_length(value))
            yield None, blank_lines + 1
            continue
        empty_run.rows = 0
        if tokenized is not None and isinstance(document, list) != tokenized:
            found, expected = ("text", "token ids") if tokenized else ("token ids", "text")
            raise UserError(f"{place} has {found}; expected {expected}, as in the first row. Set column, or fix it.")
        yield document, blank_lines


def _file_rows(file: SourceFile, leading: Sequence[str], skipped: Counter[str]) -> Iterator[tuple[str, Row]]:
    rows = read_records(file, leading, skipped)
    if (first := next(rows, None)) is None:
        raise UserError(f"{file} is empty, or has only a header; expected a row. Fill it, or leave it out.")
    return chain([first], rows)


def source_notes(source: Source, skipped: dict[str, int]) -> list[str]:
    notes = [f"Skipped {count:,} {kind}{'s' * (count > 1)} of {source}." for kind, count in sorted(skipped.items())]
    if count := len(source.left_out):
        names = ", ".join(path.name for path in source.left_out[:5]) + ", ..." * (count > 5)
        notes.append(f"Left out {count:,} file{'s' * (count > 1)} of {source} as not data ({names}).")
    return notes


def _shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:06d}.arrow"


def _write_files(
    files: Sequence[SourceFile], folder: Path, column: str | None, documents: str, num_workers: int
) -> _Tally:
    write = partial(_write_file_group, column=column, documents=documents)
    if num_workers == 1 or len(files) == 1:
        return write(files, _shard_path(folder, 0))
    count = min(len(files), num_workers * _SHARDS_PER_PROCESS)
    groups = [files[len(files) * index // count : len(files) * (index + 1) // count] for index in range(count)]
    total = _Tally()
    with ProcessPoolExecutor(min(num_workers, count)) as pool:
        for tally in pool.map(write, groups, [_shard_path(folder, index) for index in range(count)]):
            total.skipped += tally.skipped
            for kind, place in tally.kinds.items():
                total.add_kind(kind, place)
    return total


def _write_file_group(files: Sequence[SourceFile], shard: Path, column: str | None, documents: str) -> _Tally:
    tally = _Tally()

    def read(file: SourceFile) -> Iterator[Document]:
        yield from _checked(read_column(file, column, documents, tally.skipped), str(file), tally)
        # Otherwise the new content would be cached under the old content's fingerprint.
        if hash_file(file.path) != file.content_hash:
            raise UserError(f"{file} changed while it was being read. Run again once it is complete.")

    _write_shard(chain.from_iterable(map(read, files)), shard)
    return tally


def builtin_cells(source: Source, column: str | None) -> Iterator[Cell]:
    if source.builtin in TABLES:
        rows = TABLES[source.builtin]()
        name = find_column(rows[0], column, str(source))
        return (Cell(str(source), name, row[name]) for row in rows)
    name = find_column(["text"], column, str(source))
    return (Cell(str(source), name, text) for text in BUILTINS[str(source.builtin)]())


def _hub_cells(source: Source, hub: HubSplit, column: str | None, folder: Path) -> Iterator[Cell]:
    if hub.declared_columns:
        find_column(hub.declared_columns, column, str(source))  # Before the download, which may take hours.
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        dataset = _load_hub(source, hub, scratch)
        name = find_column(dataset.column_names, column, str(source))
        values = chain.from_iterable(batch[name] for batch in dataset.select_columns([name]).iter(batch_size=256))
        for number, value in enumerate(values, start=1):
            yield Cell(f"{source}, row {number}", name, value)


def _hub_rows(source: Source, hub: HubSplit, folder: Path) -> Iterator[tuple[str, Row]]:
    """Yield the rows as they are stored: an image stays its bytes."""
    return arrow_rows(_load_hub(source, hub, str(folder)).with_format("arrow").iter(batch_size=256), str(source))


def _load_hub(source: Source, hub: HubSplit, scratch: str) -> "datasets.Dataset":
    import datasets

    # The cache of datasets knows local files by their times only, so it can be stale for them.
    options = {"revision": hub.revision} if hub.revision else {"cache_dir": scratch}
    try:
        return datasets.load_dataset(hub.name, hub.config, split=hub.split, **options)
    except Exception as error:  # As when it was resolved, there is no narrower base class.
        raise UserError(
            f"{source} cannot be loaded ({error.__cause__ or error}). Check the split, your connection and the "
            "free disk space, or download its files and give their path."
        ) from error


def _checked(cells: Iterable[Cell], origin: str, tally: _Tally) -> Iterator[Document]:
    """The documents in the cells of one file or data set, of which there must be some."""
    is_empty, empty_run = True, EmptyRun()
    for place, name, value, blank_lines in cells:
        if blank_lines:
            tally.skipped["empty row"] += blank_lines
        column = name.strip().casefold()
        document = as_document(value, column, place)
        if not document:
            empty_run.add(place, _text_length(value))
            tally.skipped["empty row"] += 1
            continue
        empty_run.rows = 0
        tally.add_kind((column, isinstance(document, list)), place)
        is_empty = False
        yield document
    if is_empty:
        raise UserError(f"{origin} is empty, or has only empty rows; expected a document. Fill it, or leave it out.")


def _is_empty(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == []


def _text_length(value: object) -> int:
    return len(value) if isinstance(value, str) else 0


def as_document(value: object, column: str, place: str) -> Document | None:
    """Return a cell's checked text or token ids, or None if it is empty."""
    if _is_empty(value):
        return None
    if isinstance(value, str) and column != "input_ids":
        require_text(value, place)
        return value
    if isinstance(value, str):
        # A table holds token ids as "[1, 2, 3]".
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if column != "text" and isinstance(value, list) and _are_token_ids(value):
        require_row_size(4 * len(value), place)
        return value
    text, ids = "text (in JSON, within quotes)", f"a list of token ids from 0 to {_MAX_TOKEN_ID}, such as [5, 17]"
    expected = {"text": text, "input_ids": ids}.get(column, f"{text} or {ids}")
    raise UserError(
        f"{place} has {reprlib.repr(value)} in column {column!r}; expected {expected}. "
        "Fix this row, or set column to another one."
    )


def _are_token_ids(values: list) -> bool:
    return not values or (set(map(type, values)) == {int} and min(values) >= 0 and max(values) <= _MAX_TOKEN_ID)


def _write_shard(documents: Iterator[Document], path: Path) -> None:
    """Write the Arrow stream that `datasets.Dataset.from_file` maps into memory."""
    import pyarrow as pa

    first = next(documents)
    schema = pa.schema({"text": pa.string()} if isinstance(first, str) else {"input_ids": pa.list_(pa.int32())})
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
        for batch in _batches(chain([first], documents)):
            writer.write_batch(pa.record_batch([batch], schema=schema))


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch: list[Document] = []
    length = 0
    for document in documents:
        batch.append(document)
        length += len(document)
        if length >= _BATCH_LENGTH or len(batch) == _BATCH_ROWS:
            yield batch
            batch, length = [], 0
    if batch:
        yield batch
