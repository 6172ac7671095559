"""The rows of one file, or the values of one of its columns, streamed, each with the place it came from."""

import csv
import io
import reprlib
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice
from typing import Any, NamedTuple

from lightning_lm.data import lines
from lightning_lm.data.json_rows import json_objects
from lightning_lm.data.lines import damaged, opened, read_lines, require_row_size, utf8_size
from lightning_lm.data.sources import SourceFile
from lightning_lm.errors import UserError, suggest

DEFAULT_COLUMNS = ("text", "input_ids")
# How far down a table the header is looked for.
_HEADER_ROWS = 20


Row = dict[str, Any]
# A column's name, any of several names, or None for the usual or only one.
Wanted = str | tuple[str, ...] | None


class Cell(NamedTuple):
    place: str
    column: str
    value: object


class _QuotingError(UserError):
    """Unlike a fault in a line, it may come from trying the wrong separator."""


def read_column(file: SourceFile, column: str | None, documents: str, skipped: Counter[str]) -> Iterator[Cell]:
    """Every row's value, unchecked and perhaps empty. Lines that are no row are counted in `skipped`, by kind."""
    if file.format == "txt":
        find_column(["text"], column, f"{file} is plain text, which")
        return _text_cells(file, documents)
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
    for number, row in _table_rows(file, delimiter, any(_is_spaced(row[:width]) for row in wide[delimiter][:1])):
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
    raise UserError(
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


def _text_cells(file: SourceFile, documents: str) -> Iterator[Cell]:
    name, numbered = str(file), enumerate(read_lines(file), start=1)
    if documents == "lines":
        for number, line in numbered:
            yield Cell(f"{name}, line {number}", "text", line.removesuffix("\n"))
    elif documents == "file":
        yield Cell(name, "text", _joined((line for _, line in numbered), f"{name}, read as one document,"))
    else:
        for is_blank, run in groupby(numbered, key=lambda item: item[1].isspace()):
            if not is_blank:
                number, first = next(run)
                place = f"{name}, the paragraph at line {number}"
                yield Cell(place, "text", (first + _joined((line for _, line in run), place)).removesuffix("\n"))


def _joined(parts: Iterable[str], place: str) -> str:
    joined, size = io.StringIO(), 0
    for line in parts:
        size += joined.write(line)
        require_row_size(size, place)
    return joined.getvalue()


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
    for number, row in _table_rows(file, delimiter, _is_spaced(header[:named])):
        place = f"{file}, line {number}"
        # pandas writes an empty text as "", and later rows keep their numbers only if it counts.
        is_empty_text = row == [""] and len(header) == 1 and number > header_line and not isinstance(column, tuple)
        if not _filled(row) and not is_empty_text:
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
    return sum(bool(cell.strip()) for cell in row)


def _plain(row: list[str]) -> list[str]:
    """Files that were joined have their byte-order marks inside."""
    return [cell.strip("\ufeff").strip().strip('"').casefold() for cell in row]


def _is_spaced(row: list[str]) -> bool:
    """In a table typed as "id, text", the space belongs to the separator."""
    return not row[0].startswith(" ") and all(cell.startswith(" ") for cell in row[1:] or row)


def _opening(file: SourceFile, delimiter: str, most: int = _HEADER_ROWS) -> list[tuple[int, list[str]]]:
    """The first rows that are not empty."""
    rows: list[tuple[int, list[str]]] = []
    with suppress(_QuotingError):  # A true one is reported when the rows are read.
        rows.extend(islice((item for item in _table_rows(file, delimiter) if _filled(item[1])), most))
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
        for _ in _table_rows(file, delimiter):  # The file is empty, or this raises the fault in its first row.
            pass
        return delimiter, 0, []
    for number, row in rows:
        if _matching(row, column):
            raise _two_headers(file, column, rows[0], (number, row))
    number, header = next((item for item in rows if _filled(item[1]) > 1), rows[0])
    if column is None and _filled(header) == 1 and not "".join(header).strip().isidentifier():
        raise UserError(
            f"{file}, line {number}, {reprlib.repr(header)}, could be a header, a title or a document. "
            "Start the file with the header 'text', or set column to this name."
        )
    return delimiter, number, header


def _two_headers(file: SourceFile, column: Wanted, *rows: tuple[int, list[str]]) -> UserError:
    first, second = (f"line {number}, {reprlib.repr(row)}" for number, row in rows)
    way_out = "" if isinstance(column, tuple) else ", or set column to a name in the first"
    return UserError(
        f"{file}: the header could be {first}, or {second}. Delete any title rows above the header{way_out}."
    )


def _table_rows(file: SourceFile, delimiter: str, is_spaced: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line that it starts on."""
    way_out = 'Close the quote, or write a cell that holds one as "a ""quoted"" word".'
    number, size = 1, 0

    def measured() -> Iterator[str]:
        """A row with quotes can run over any number of lines."""
        nonlocal size
        for line in read_lines(file):
            size += utf8_size(line)
            if size > lines.MAX_ROW_BYTES + 1:
                raise _QuotingError(f"{lines.over_limit(f'{file}, line {number}')} Split it up, or close its quote.")
            yield line

    csv.field_size_limit(lines.MAX_ROW_BYTES + 1)
    rows = csv.reader(measured(), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    try:
        for row in rows:
            # Many TSV files do not quote at all, so that two stray quotes can pair up across rows.
            if delimiter == "\t" and rows.line_num > number and len(row) > 1:
                parts = "\t".join(row).split("\n")
                if all(line.count("\t") == len(row) - 1 for line in parts):
                    raise _QuotingError(f"{file}, line {number} opens a quote that swallows the next rows. {way_out}")
            yield number, row
            number, size = rows.line_num + 1, 0
    except csv.Error as error:
        raise _QuotingError(f"{file}, line {number} has a stray or unclosed quote ({error}). {way_out}") from error


def _parquet_cells(file: SourceFile, column: str | None) -> Iterator[Cell]:
    for place, row in _parquet_rows(file, lambda names: [find_column(names, column, str(file))]):
        yield Cell(place, *row.popitem())


def _parquet_rows(file: SourceFile, choose: Callable[[list[str]], list[str]]) -> Iterator[tuple[str, Row]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with opened(file) as stream, tempfile.TemporaryFile() as unpacked:
        # Parquet is read from its end, and an archive cannot seek.
        if file.compression:
            shutil.copyfileobj(stream, unpacked)
        try:
            table = pq.ParquetFile(unpacked if file.compression else stream, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(batch_size=256, columns=choose(table.schema_arrow.names), use_threads=False)
            yield from arrow_rows(batches, str(file))
        except (pa.ArrowException, UnicodeDecodeError) as error:
            raise damaged(file, "parquet", error) from error
