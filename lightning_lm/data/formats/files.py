"""The rows of one file, or the values of one of its columns, streamed, each with the place it came from."""

import re
import reprlib
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import IO, Any, NamedTuple

from lightning_lm.data.formats import lines
from lightning_lm.data.formats.json_rows import json_objects
from lightning_lm.data.formats.lines import damaged, opened, read_pieces, read_stretches, require_row_size
from lightning_lm.data.formats.parts import FilePart, batches_of_part, groups_of_part
from lightning_lm.data.formats.table_rows import QuotingError, table_rows
from lightning_lm.data.sources import SourceFile
from lightning_lm.errors import UserError, suggest

DEFAULT_COLUMNS = ("text", "input_ids")
# How far down a table the header is looked for.
_HEADER_ROWS = 20
# Alone on the first line of a table, any other word could as well be its first document.
_HEADER_WORD = re.compile(r"(\w+_)?(text|sentence|paragraph|document|content|prompt|caption)s?", re.IGNORECASE)
_PARQUET_BATCH_ROWS = 256
# Text shrinks about fourfold, so what shrinks by more than this is one thing over and over.
_MOST_SHRINKAGE = 100


Row = dict[str, Any]
# A column's name, any of several names, or None for the usual or only one.
Wanted = str | tuple[str, ...] | None


class MissingColumnError(UserError):
    """A row or a header lacks the column that was asked for."""


class Cell(NamedTuple):
    place: str
    column: str
    value: object
    blank_lines: int = 0  # How many come just before it in a text file. They are rows too, but get no cell.


def read_column(file: SourceFile, column: str | None, documents: str, skipped: Counter[str]) -> Iterator[Cell]:
    """Every row's value, unchecked and perhaps empty. Lines that are no row are counted in `skipped`, by kind."""
    if file.format == "txt":
        find_column(["text"], column, f"{file} is plain text, which")
        return {"lines": _line_cells, "paragraphs": _paragraph_cells, "file": _file_cells}[documents](file)
    if file.format == "parquet":
        return _parquet_cells(file, column)
    if file.format in ("csv", "tsv"):
        return _table_cells(file, column, skipped)
    return _json_cells(file, column, skipped)


def read_records(file: SourceFile, leading: Sequence[str], skipped: Counter[str]) -> Iterator[tuple[str, Row]]:
    """Every row with its place. A table's header is the row with one of the `leading` names."""
    if file.format == "txt":
        raise UserError(f"{file} is plain text: expected a table or JSON Lines, with the column {_either(leading)}.")
    if file.format == "parquet":
        return _parquet_rows(file, list)
    if file.format in ("csv", "tsv"):
        return _table_records(file, tuple(leading), skipped)
    return json_objects(file, skipped)


def headerless_rows(file: SourceFile, width: int) -> Iterator[tuple[str, list[str]]]:
    """The rows of a table that has `width` columns, with their places. Empty rows and titles above it are left out."""

    def fit(delimiter: str) -> tuple[int, int]:
        return sum(not _filled(row[width:]) for row in wide[delimiter]), len(wide[delimiter])

    wide = {key: [row for _, row in _opening(file, key) if len(row) >= width] for key in ",;\t|"}
    delimiter, has_begun = max(wide, key=fit), False
    for number, row in table_rows(file, delimiter, any(_is_spaced(row[:width]) for row in wide[delimiter][:1])):
        has_begun = has_begun or _filled(row) > 1
        if has_begun and _filled(row):
            if len(row) < width or _filled(row[width:]):
                raise UserError(
                    f"{file}, line {number} has the cells {reprlib.repr(row)}; expected {width}. Add the missing cell, "
                    f"or put text that holds {delimiter!r} in double quotes."
                )
            yield f"{file}, line {number}", row[:width]


def find_column(names: Iterable[str], column: Wanted, place: str) -> str:
    """The name that `column` means, whatever its case and the spaces round it. None means the usual or only one."""
    names = [name for name in names if name.strip()]
    matches = _matching(names, column)
    if len(matches) > 1:
        raise UserError(f"{place} has several columns named {matches[0]!r}; expected one. Rename the others.")
    if matches or (column is None and len(names) == 1):
        return (matches or names)[0]
    way_out = "Rename one." if isinstance(column, tuple) else "Set column to the one that holds the documents."
    raise MissingColumnError(
        f"{place} has no column {_either(_alternatives(column))}. Its columns are "
        f"{', '.join(map(reprlib.repr, names)) or 'none'}.{suggest(_alternatives(column)[0], names)} {way_out}"
    )


def arrow_rows(batches: Iterable[Any], origin: str) -> Iterator[tuple[str, Row]]:
    """The rows of Arrow batches or tables. They are measured first, since Python's objects take much more room."""
    first = 1
    for batch in batches:
        for at in range(len(batch)) if batch.nbytes > lines.MAX_ROW_BYTES else ():
            require_row_size(batch.slice(at, 1).nbytes, f"{origin}, row {first + at}")
        for number, row in enumerate(batch.to_pylist(), start=first):
            yield f"{origin}, row {number}", row
        first += len(batch)


def _alternatives(column: Wanted) -> tuple[str, ...]:
    return (column,) if isinstance(column, str) else column or DEFAULT_COLUMNS


def _either(names: Sequence[str]) -> str:
    return " or ".join(map(repr, names))


def _matching(names: list[str], column: Wanted) -> list[str]:
    for wanted in _alternatives(column):
        alike = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
        if alike:
            return [name for name in alike if name == wanted] or alike
    return []


def _line_cells(file: SourceFile) -> Iterator[Cell]:
    name = str(file)
    for blank_lines, first_line, text in read_stretches(file):
        # At the file's end no text follows, and the last of the blank lines is the row.
        if not text:
            yield Cell(f"{name}, line {first_line - 1}", "text", "", blank_lines - 1)
            break
        for number, line in enumerate(text.split("\n"), start=first_line):
            yield Cell(f"{name}, line {number}", "text", line, blank_lines)
            blank_lines = 0


def _paragraph_cells(file: SourceFile) -> Iterator[Cell]:
    name, place, size = str(file), "", 0
    parts: list[str] = []
    for blank_lines, first_line, text in read_stretches(file):
        if parts and blank_lines:
            yield Cell(place, "text", "\n".join(parts))
            parts = []
        if parts:
            size += len(text)
            require_row_size(size, place)
            parts.append(text)
        elif text:
            place, size, parts = f"{name}, the paragraph at line {first_line}", len(text), [text]
    if parts:
        yield Cell(place, "text", "\n".join(parts))


def _file_cells(file: SourceFile) -> Iterator[Cell]:
    pieces, size = [], 0
    for _, piece in read_pieces(file):
        pieces.append(piece)
        size += len(piece)
        require_row_size(size, f"{file}, read as one document,")
    yield Cell(str(file), "text", "".join(pieces))


def _json_cells(file: SourceFile, column: str | None, skipped: Counter[str]) -> Iterator[Cell]:
    name = ""
    keys: Iterable[str] | None = None
    for place, record in json_objects(file, skipped):
        if record.keys() != keys:
            if name:
                find_column(record, name, place)
            # Chosen afresh, since the first row's only key may be the one that is left when the text is missing.
            name, keys = find_column(record, column, place), record.keys()
        yield Cell(place, name, record[name])


def _table_cells(file: SourceFile, column: str | None, skipped: Counter[str]) -> Iterator[Cell]:
    name = None
    for place, row in _table_records(file, column, skipped):
        name = find_column(row, column, place) if name is None else name
        yield Cell(place, name, row[name])


def _table_records(file: SourceFile, column: Wanted, skipped: Counter[str]) -> Iterator[tuple[str, Row]]:
    delimiter, header_line, header = _find_header(file, column)
    if not header:
        return
    find_column(header, column, f"{file}, line {header_line} (the header)")
    for name in header if isinstance(column, tuple) else ():  # Any of them may be read, so none may be there twice.
        if name.strip():
            find_column(header, name, f"{file}, line {header_line} (the header)")
    named = max(position for position, cell in enumerate(header, start=1) if cell.strip())
    names = _plain(header[:named])
    for number, row in table_rows(file, delimiter, _is_spaced(header[:named]), skipped):
        place = f"{file}, line {number}"
        # pandas writes an empty text as "", and later rows keep their numbers only if it counts.
        if row == [""] and (len(header) > 1 or number < header_line or isinstance(column, tuple)):
            skipped["empty row"] += 1
        elif number < header_line:
            skipped["title row"] += 1
        elif number > header_line:
            if not named <= len(row) <= len(header) or _filled(row[named:]):
                raise UserError(
                    f"{place} has the cells {reprlib.repr(row)}; expected {named}, as in the header. Put text "
                    f"that holds {delimiter!r} or a line break in double quotes, and write out empty cells too."
                )
            if named > 1 and _plain(row[:named]) == names:
                raise UserError(f"{place} repeats the header. Delete it, or give joined tables as separate files.")
            yield place, dict(zip(header[:named], row, strict=False))


def _filled(row: list[str]) -> int:
    return len([cell for cell in row if cell.strip()])


def _plain(row: list[str]) -> list[str]:
    """Files that were joined have their byte-order marks inside."""
    return [cell.strip("\ufeff").strip().strip('"').casefold() for cell in row]


def _is_spaced(row: list[str]) -> bool:
    """In a table typed as "id, text", the space belongs to the separator."""
    return not row[0].startswith(" ") and all(cell.startswith(" ") for cell in row[1:] or row)


def _opening(file: SourceFile, delimiter: str, most: int = _HEADER_ROWS) -> list[tuple[int, list[str]]]:
    """The first rows that are not empty."""
    rows: list[tuple[int, list[str]]] = []
    with suppress(QuotingError):  # A true one is reported when the rows are read.
        rows.extend(islice((item for item in table_rows(file, delimiter) if _filled(item[1])), most))
    return rows


def _find_header(file: SourceFile, column: Wanted) -> tuple[str, int, list[str]]:
    """The separator under which the wanted column appears first, and the line and cells of that row."""
    delimiters = ",;\t|" if file.format == "csv" else "\t,;|"
    for delimiter in delimiters:
        for number, row in _opening(file, delimiter, 1):
            if _matching(row, column):
                # One word, such as "Captions", may also be the title of a table with any separator.
                for other in delimiters if _filled(row) == 1 else ():
                    for below in _opening(file, other, 2)[1:]:
                        if _filled(below[1]) > 1 and _matching(below[1], column):
                            raise _two_headers(file, column, (number, row), below)
                return delimiter, number, row

    # A title has one cell, so it can be told from a header only where the header has more.
    openings = {delimiter: _opening(file, delimiter) for delimiter in delimiters}
    under_titles = [
        (delimiter, number, row)
        for delimiter, rows in openings.items()
        for number, row in islice((item for item in rows if _filled(item[1]) > 1), 1)
        if _matching(row, column)
    ]
    if under_titles:
        return min(under_titles, key=lambda found: found[1])

    # The name is not where a header can be. Take the separator that splits the latest rows, to say what is there.
    delimiter = max(openings, key=lambda key: min((len(row) for _, row in openings[key][-2:]), default=0))
    if not (rows := openings[delimiter]):
        for _ in table_rows(file, delimiter):  # The file is empty, or this raises the fault in its first row.
            pass
        return delimiter, 0, []
    for number, row in rows:
        if _matching(row, column):
            raise _two_headers(file, column, rows[0], (number, row))
    number, header = next((item for item in rows if _filled(item[1]) > 1), rows[0])
    if column is None and _filled(header) == 1 and not _HEADER_WORD.fullmatch("".join(header).strip()):
        raise UserError(
            f"{file}, line {number}, {reprlib.repr(header)}, could be a header, a title or a document. "
            f"If it is the header, set column to {reprlib.repr(''.join(header).strip())}. "
            "Otherwise start the file with the header 'text'."
        )
    return delimiter, number, header


def _two_headers(file: SourceFile, column: Wanted, *rows: tuple[int, list[str]]) -> UserError:
    first, second = (f"line {number}, {reprlib.repr(row)}" for number, row in rows)
    way_out = "" if isinstance(column, tuple) else ", or set column to a name in the first"
    return UserError(
        f"{file}: the header could be {first}, or {second}. Delete any title rows above the header{way_out}."
    )


def _parquet_cells(file: SourceFile, column: str | None) -> Iterator[Cell]:
    for place, row in _parquet_rows(file, lambda names: [find_column(names, column, str(file))]):
        yield Cell(place, *row.popitem())


def _parquet_rows(file: SourceFile, choose: Callable[[list[str]], list[str]]) -> Iterator[tuple[str, Row]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with opened(file) as stream, tempfile.TemporaryFile() as unpacked:
        # Parquet is read from its end, and an archive cannot seek.
        if file.compression:
            _unpack_parquet(file, stream, unpacked)
        try:
            table = pq.ParquetFile(unpacked if file.compression else stream, buffer_size=2**20, pre_buffer=False)
            columns = choose(table.schema_arrow.names)
            batch_rows = _parquet_batch_rows(file, table.metadata, columns)
            share = (table.num_row_groups, file.part, file.parts) if isinstance(file, FilePart) else None
            groups = list(groups_of_part(*share)) if share else None
            batches = table.iter_batches(batch_rows, groups, columns, use_threads=False)
            yield from arrow_rows(batches_of_part(batches, *share) if share else batches, str(file))
        except (pa.ArrowException, UnicodeDecodeError) as error:
            raise damaged(file, "parquet", error) from error


def _unpack_parquet(file: SourceFile, stream: IO[bytes], unpacked: IO[bytes]) -> None:
    limit = max(lines.MAX_ROW_BYTES, _MOST_SHRINKAGE * file.path.stat().st_size)
    # What does not begin as Parquet is left for the parser to refuse, with no more of it unpacked.
    if (opening := stream.read(4)) != b"PAR1":
        unpacked.write(opening)
        return
    size = unpacked.write(opening)
    while piece := stream.read(2**20):
        size += unpacked.write(piece)
        if size > limit:
            raise UserError(
                f"{file} is over the limit for an archive of Parquet: {_MOST_SHRINKAGE} times its own size, or "
                f"{lines.MAX_ROW_BYTES / 2**20:g} MiB if that is more. Unpack it first."
            )


def _parquet_batch_rows(file: SourceFile, metadata: Any, columns: list[str]) -> int:
    """Return how many rows to decode at once. Rows that the file's own sizes show to be too large are never decoded."""
    batch_rows, first = _PARQUET_BATCH_ROWS, 1
    nested = tuple(f"{name}." for name in columns)
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            if not f"{chunk.path_in_schema}.".startswith(nested):
                continue
            size = chunk.total_uncompressed_size
            mean_size = size // max(1, group.num_rows) // 2  # Halved, since the size includes Parquet's own headers.
            require_row_size(mean_size, f"{file}, row {first} or one of the {group.num_rows:,} in its group,")
            # One long value can be stored once and stand for every row.
            if size > _MOST_SHRINKAGE * chunk.total_compressed_size:
                batch_rows = max(1, min(batch_rows, lines.MAX_ROW_BYTES // size))
        first += group.num_rows
    return batch_rows
