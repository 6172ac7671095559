"""A file's bytes or lines, streamed out of any archive, and the limits on one row and on empty ones."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from lightning_lm.data.formats.parts import FilePart, LinesOfPart
from lightning_lm.data.sources import SourceFile
from lightning_lm.errors import UserError

# Room for text8, which is one line of 100 MB.
MAX_ROW_BYTES = 128 * 2**20
# Room for a spreadsheet that was saved with all its 1,048,576 rows.
MAX_EMPTY_ROWS = 1_100_000

_PIECE_BYTES = 2**16
_BLANK_LINES = re.compile(r"(\n\s*\n)")
_TABLE_SIGNS = ',;|" \t\n'


class EmptyRun:
    """Counts the empty rows since the last that held something, and refuses too many. Its reader sets `rows` to 0."""

    def __init__(self) -> None:
        self.rows, self._size = 0, 0

    def add(self, place: str, size: int = 0) -> None:
        self._size = self._size + size if self.rows else size
        self.rows += 1
        if self.rows > MAX_EMPTY_ROWS or self._size > MAX_ROW_BYTES:
            raise UserError(
                f"{place} is over the limit of {MAX_EMPTY_ROWS:,} empty rows one after another, or "
                f"{MAX_ROW_BYTES / 2**20:g} MiB of them. Remove the empty rows."
            )


def over_limit(place: str) -> str:
    return f"{place} is over the limit of {MAX_ROW_BYTES / 2**20:g} MiB for one row."


def require_row_size(size: int, place: str, way_out: str = "Split it up.") -> None:
    if size > MAX_ROW_BYTES:
        raise UserError(f"{over_limit(place)} {way_out}")


def require_text(text: str, place: str) -> None:
    """Within the limit, and fit for a tokenizer: JSON's escapes can spell what is not Unicode."""
    try:
        require_row_size(utf8_size(text), place)
    except UnicodeEncodeError as error:
        raise UserError(
            f"{place} has {text[error.start]!r}, half of a surrogate pair; expected Unicode text. Delete it."
        ) from error


def utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


@contextmanager
def opened(file: SourceFile) -> Iterator[IO[bytes]]:
    openers: dict[str, Any] = {"": open, ".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zstd}
    try:
        with openers[file.compression](file.path, "rb") as stream:
            is_lines = isinstance(file, FilePart) and file.format != "parquet"
            yield io.BufferedReader(LinesOfPart(stream, file)) if is_lines else stream  # type: ignore[arg-type]
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise damaged(file, file.compression or file.format, error) from error


def _open_zstd(path: object, mode: str) -> IO[bytes]:
    import pyarrow as pa

    return pa.CompressedInputStream(pa.OSFile(str(path), mode), "zstd")


def damaged(file: SourceFile, kind: str, error: Exception) -> UserError:
    return UserError(f"{file} is damaged, cut short or not a {kind} file ({error}). Fetch it again, or rename it.")


def read_pieces(file: SourceFile, piece_bytes: int = _PIECE_BYTES) -> Iterator[tuple[int, str]]:
    """The text in pieces, each with the line that it starts in. Every kind of line ending is a newline."""
    way_out = "Save it as UTF-8 (in Excel, as 'CSV UTF-8'). If it is compressed, give it the archive's extension."
    opens_file = not isinstance(file, FilePart) or file.part == 0
    encoding = "utf-8-sig" if opens_file else "utf-8"
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    number, blank_size, has_ended = 1, 0, False
    with opened(file) as stream:
        while not has_ended:
            content = stream.read(piece_bytes)
            has_ended = not content
            try:
                piece = decoder.decode(content, final=has_ended)
            except UnicodeDecodeError as error:
                number += error.object.count(b"\n", 0, error.start)
                raise UserError(
                    f"{file}, line {number} is not UTF-8 text (byte 0x{error.object[error.start]:02x}). {way_out}"
                ) from error
            # English in UTF-16 with no byte-order mark is valid UTF-8 in which every other byte is zero.
            has_zeros = opens_file and number <= 2 and "\0" in piece
            if has_zeros and (line := number + piece.count("\n", 0, piece.index("\0"))) <= 2:
                raise UserError(f"{file}, line {line} has zero bytes, as UTF-16 and binary files do. {way_out}")
            newlines = piece.count("\n")
            if _is_blank(piece, newlines, file):
                blank_size += len(content)
                if blank_size > MAX_ROW_BYTES:
                    raise UserError(
                        f"{file}, line {number} is over the limit of {MAX_ROW_BYTES / 2**20:g} MiB for a file's long "
                        "runs of white space and empty cells. Remove them."
                    )
            if piece:
                yield number, piece
            number += newlines


def read_blocks(file: SourceFile) -> Iterator[tuple[int, str]]:
    """Blocks of whole lines, each with its first line's number. Every line is within the limit and ends in a newline.

    Python takes as long over an empty line as over a full one, so what can be done for a whole block is.
    """
    unfinished: list[str] = []
    number, size = 1, 0
    for number, piece in read_pieces(file, min(_PIECE_BYTES, MAX_ROW_BYTES)):
        size += utf8_size(piece.partition("\n")[0])
        require_row_size(size, f"{file}, line {number}")
        finished, newline, rest = piece.rpartition("\n")
        if newline:
            yield number, "".join([*unfinished, finished, newline])
            unfinished, size = [], utf8_size(rest)
            number += finished.count("\n") + 1
        unfinished.append(rest)
    if size:
        yield number, "".join([*unfinished, "\n"])


def read_stretches(file: SourceFile) -> Iterator[tuple[int, int, str]]:
    """Runs of lines that are not blank: the blank lines before each, its first line's number, and its text.

    A long run comes in several, with no blank line between. Blank lines at the file's end come with an empty text.
    """
    blank_lines, number = 0, 1
    for _, block in read_blocks(file):
        if block.isspace():
            blank_lines += block.count("\n")
            continue
        # With one more blank line at either end, every text lies between two gaps. Those two are not counted.
        parts = _BLANK_LINES.split(f"\n\n{block}\n")
        blank_lines -= 1
        for gap, text in zip(parts[1::2], parts[2::2], strict=True):
            blank_lines += gap.count("\n") - 1
            if text:
                number += blank_lines
                yield blank_lines, number, text
                number += text.count("\n") + 1
                blank_lines = 0
        blank_lines -= 1
    if blank_lines:
        yield blank_lines, number + blank_lines, ""


def _is_blank(piece: str, newlines: int, file: SourceFile) -> bool:
    """Return whether a piece holds next to nothing. A letter among thousands of empty lines does not make them data."""
    if piece.isspace() or newlines > 0.99 * len(piece):
        return True
    return file.format in ("csv", "tsv") and not piece.lstrip(_TABLE_SIGNS)
