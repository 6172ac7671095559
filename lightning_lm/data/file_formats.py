"""The rows of one file, or the values of one of its columns, streamed, each with the place it came from."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import reprlib
import shutil
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby, islice
from typing import IO, Any, NamedTuple

from lightning_lm.data.sources import SourceFile
from lightning_lm.errors import UserError, suggest

# Room for text8, which is one line of 100 MB.
MAX_ROW_BYTES = 128 * 2**20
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
    return _json_objects(file, skipped)


def headerless_rows(file: SourceFile, width: int) -> Iterator[tuple[str, list[str]]]:
    """The rows of a table that has `width` columns, with their places. Empty rows and titles above it are left out."""

    def fitting(delimiter: str) -> int:
        rows: list[list[str]] = []
        with suppress(UserError):
            rows.extend(row for _, row in islice(_table_rows(file, delimiter), _HEADER_ROWS))
        return sum(len(row) >= width for row in rows)

    delimiter, has_begun = max(",;\t|", key=fitting), False
    for number, row in _table_rows(file, delimiter):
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


def require_row_size(size: int, place: str) -> None:
    if size > MAX_ROW_BYTES:
        raise UserError(f"{place} is over the limit of {MAX_ROW_BYTES / 2**20:g} MiB for one row. Split it up.")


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


@contextmanager
def _opened(file: SourceFile) -> Iterator[IO[bytes]]:
    openers: dict[str, Any] = {"": open, ".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zstd}
    try:
        with openers[file.compression](file.path, "rb") as stream:
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise _damaged(file, file.compression or file.format, error) from error


def _open_zstd(path: object, mode: str) -> IO[bytes]:
    import pyarrow as pa

    return pa.CompressedInputStream(pa.OSFile(str(path), mode), "zstd")


def _damaged(file: SourceFile, kind: str, error: Exception) -> UserError:
    return UserError(f"{file} is damaged, cut short or not a {kind} file ({error}). Fetch it again, or rename it.")


def _lines(file: SourceFile, *, limited: bool = True) -> Iterator[str]:
    """The file's lines, with every kind of line ending turned into a newline."""
    way_out = "Save it as UTF-8 (in Excel, as 'CSV UTF-8'). If it is compressed, give it the archive's extension."
    number = 0
    with _opened(file) as stream, io.TextIOWrapper(stream, encoding="utf-8-sig") as text:
        try:
            while line := text.readline(MAX_ROW_BYTES + 2 if limited else -1):
                number += 1
                if limited and len(line) > MAX_ROW_BYTES:
                    require_row_size(len(line) - line.endswith("\n"), f"{file}, line {number}")
                # English in UTF-16 with no byte-order mark is valid UTF-8 in which every other byte is zero.
                if number <= 2 and "\0" in line:
                    raise UserError(f"{file}, line {number} has zero bytes, as UTF-16 and binary files do. {way_out}")
                yield line
        except UnicodeDecodeError as error:
            number += 1 + error.object.count(b"\n", 0, error.start)
            raise UserError(
                f"{file}, line {number} is not UTF-8 text (byte 0x{error.object[error.start]:02x}). {way_out}"
            ) from error


def _text_cells(file: SourceFile, documents: str) -> Iterator[Cell]:
    name, numbered = str(file), enumerate(_lines(file), start=1)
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


def _joined(lines: Iterable[str], place: str) -> str:
    joined, size = io.StringIO(), 0
    for line in lines:
        size += joined.write(line)
        require_row_size(size, place)
    return joined.getvalue()


def _json_cells(file: SourceFile, column: str | None, skipped: Counter[str]) -> Iterator[Cell]:
    name = ""
    keys: Iterable[str] | None = None
    for place, record in _json_objects(file, skipped):
        if record.keys() != keys:
            if name:
                find_column(record, name, place)
            # Chosen afresh, since the first row's only key may be the one that is left when the text is missing.
            name, keys = find_column(record, column, place), record.keys()
        yield Cell(place, name, record[name])


def _json_objects(file: SourceFile, skipped: Counter[str]) -> Iterator[tuple[str, Row]]:
    for place, record in _json_values(file, skipped):
        if not isinstance(record, dict):
            raise UserError(f'{place} is {reprlib.repr(record)}; expected an object such as {{"text": "..."}}.')
        yield place, record


def _json_values(file: SourceFile, skipped: Counter[str]) -> Iterator[tuple[str, object]]:
    name = str(file)
    # Many corpora, C4 among them, call their JSON Lines files .json.
    if file.format == "json" and _opens_an_array(file):
        records = _parse_json("".join(_lines(file, limited=False)), name, first_line=1)
        yield from ((f"{name}, item {number}", record) for number, record in enumerate(records, start=1))
        return
    for number, line in enumerate(_lines(file), start=1):
        if line.isspace():
            skipped["empty row"] += 1
        else:
            yield f"{name}, line {number}", _parse_json(line.removesuffix("\n"), name, first_line=number)


def _opens_an_array(file: SourceFile) -> bool:
    with _opened(file) as stream:
        return stream.read(4096).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")


def _parse_json(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        excerpt = text[max(error.pos - 30, 0) : error.pos + 30]
        raise UserError(
            f"{name}, line {first_line + error.lineno - 1} is not valid JSON ({error.msg}: character {error.colno}, "
            f"near {excerpt!r}). Expected one object a line, or a .json file with one array of objects. Mend the line."
        ) from error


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
    # In a table typed as "id, text", the space belongs to the separator.
    is_spaced = not header[0].startswith(" ") and all(cell.startswith(" ") for cell in header[1:] or header)
    for number, row in _table_rows(file, delimiter, is_spaced):
        place = f"{file}, line {number}"
        if not _filled(row):
            skipped["empty row"] += 1
        elif number < header_line:
            skipped["title row"] += 1
        elif number > header_line:
            if not named <= len(row) <= len(header) or _filled(row[named:]):
                raise UserError(
                    f"{place} has the cells {reprlib.repr(row)}; expected {named}, as in the header. Put text "
                    f"that holds {delimiter!r} or a line break in double quotes, and write out empty cells too."
                )
            if named > 1 and [cell.strip() for cell in row] == [cell.strip() for cell in header]:
                raise UserError(f"{place} repeats the header. Delete it, or give joined tables as separate files.")
            yield place, dict(zip(header[:named], row, strict=False))


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _find_header(file: SourceFile, column: Wanted) -> tuple[str, int, list[str]]:
    """The separator under which the wanted column appears, and the line and cells of the row that it appears in."""

    def opening(delimiter: str) -> Iterator[tuple[int, list[str]]]:
        return islice(((number, row) for number, row in _table_rows(file, delimiter) if _filled(row)), _HEADER_ROWS)

    openings: dict[str, list[tuple[int, list[str]]]] = {}
    for delimiter in ",;\t|" if file.format == "csv" else "\t,;|":
        rows = openings[delimiter] = []
        # A fault may come from the wrong separator. A true one is reported when the rows are read.
        with suppress(UserError):
            for number, row in opening(delimiter):
                # A title has one cell, so it can be told from a header only where the header has more.
                is_under_titles = _filled(row) > 1 and all(_filled(above) == 1 for _, above in rows)
                if _matching(row, column) and (not rows or is_under_titles):
                    return delimiter, number, row
                rows.append((number, row))

    # The name is not where a header can be. Take the separator that splits the latest rows, to say what is there.
    delimiter = max(openings, key=lambda key: min((len(row) for _, row in openings[key][-2:]), default=0))
    rows = openings[delimiter] or list(opening(delimiter))
    if not rows:
        return delimiter, 0, []
    for number, row in rows:
        if _matching(row, column):
            raise UserError(
                f"{file}: the header could be line {rows[0][0]}, {reprlib.repr(rows[0][1])}, or line {number}, "
                f"{reprlib.repr(row)}. Delete any title rows above the header, or set column to a name in the first."
            )
    number, header = next((item for item in rows if _filled(item[1]) > 1), rows[0])
    if column is None and _filled(header) == 1 and not "".join(header).strip().isidentifier():
        raise UserError(
            f"{file}, line {number}, {reprlib.repr(header)}, could be a header, a title or a document. "
            "Start the file with the header 'text', or set column to this name."
        )
    return delimiter, number, header


def _table_rows(file: SourceFile, delimiter: str, is_spaced: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line that it starts on."""
    csv.field_size_limit(MAX_ROW_BYTES)
    rows = csv.reader(_lines(file), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    way_out = 'Close the quote, or write a cell that holds one as "a ""quoted"" word".'
    number = 1
    try:
        for row in rows:
            # Many TSV files do not quote at all, so that two stray quotes can pair up across rows.
            if delimiter == "\t" and rows.line_num > number and len(row) > 1:
                lines = "\t".join(row).split("\n")
                if all(line.count("\t") == len(row) - 1 for line in lines):
                    raise UserError(f"{file}, line {number} opens a quote that swallows the next rows. {way_out}")
            yield number, row
            number = rows.line_num + 1
    except csv.Error as error:
        raise UserError(f"{file}, line {number} has a stray or unclosed quote ({error}). {way_out}") from error


def _parquet_cells(file: SourceFile, column: str | None) -> Iterator[Cell]:
    for place, row in _parquet_rows(file, lambda names: [find_column(names, column, str(file))]):
        yield Cell(place, *row.popitem())


def _parquet_rows(file: SourceFile, choose: Callable[[list[str]], list[str]]) -> Iterator[tuple[str, Row]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with _opened(file) as stream, tempfile.TemporaryFile() as unpacked:
        # Parquet is read from its end, and an archive cannot seek.
        if file.compression:
            shutil.copyfileobj(stream, unpacked)
        try:
            table = pq.ParquetFile(unpacked if file.compression else stream, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(batch_size=256, columns=choose(table.schema_arrow.names), use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                yield f"{file}, row {number}", row
        except (pa.ArrowException, UnicodeDecodeError) as error:
            raise _damaged(file, "parquet", error) from error
