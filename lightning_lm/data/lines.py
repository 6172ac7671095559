"""A file's bytes or lines, streamed out of any archive, and the limit on one row."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from lightning_lm.data.sources import SourceFile
from lightning_lm.errors import UserError

# Room for text8, which is one line of 100 MB.
MAX_ROW_BYTES = 128 * 2**20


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
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise damaged(file, file.compression or file.format, error) from error


def _open_zstd(path: object, mode: str) -> IO[bytes]:
    import pyarrow as pa

    return pa.CompressedInputStream(pa.OSFile(str(path), mode), "zstd")


def damaged(file: SourceFile, kind: str, error: Exception) -> UserError:
    return UserError(f"{file} is damaged, cut short or not a {kind} file ({error}). Fetch it again, or rename it.")


def read_lines(file: SourceFile, piece_length: int | None = None) -> Iterator[str]:
    """With every kind of line ending as a newline. A line comes whole and within the limit, or else in pieces."""
    way_out = "Save it as UTF-8 (in Excel, as 'CSV UTF-8'). If it is compressed, give it the archive's extension."
    number = 1
    with opened(file) as stream, io.TextIOWrapper(stream, encoding="utf-8-sig") as text:
        try:
            while line := text.readline(piece_length or MAX_ROW_BYTES + 2):
                has_ended = line[-1] == "\n"
                if not piece_length and 4 * len(line) > MAX_ROW_BYTES:  # A character takes up to four bytes.
                    require_row_size(utf8_size(line) - has_ended, f"{file}, line {number}")
                # English in UTF-16 with no byte-order mark is valid UTF-8 in which every other byte is zero.
                if number <= 2 and "\0" in line:
                    raise UserError(f"{file}, line {number} has zero bytes, as UTF-16 and binary files do. {way_out}")
                number += has_ended
                yield line
        except UnicodeDecodeError as error:
            number += error.object.count(b"\n", 0, error.start)
            raise UserError(
                f"{file}, line {number} is not UTF-8 text (byte 0x{error.object[error.start]:02x}). {way_out}"
            ) from error
