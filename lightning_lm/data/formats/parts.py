"""Parts of a file that can be read without what comes before them, and that together hold each of its rows once."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from lightning_lm.data.sources import SourceFile

_SEARCHED_BYTES = 2**16


@dataclass(frozen=True)
class FilePart(SourceFile):
    """One of `parts` about equal parts of an uncompressed file: whole lines, or row groups of Parquet."""

    part: int
    parts: int

    def __str__(self) -> str:
        # Lines and rows are counted from where the part begins.
        return f"{self.path} (in its part {self.part + 1} of {self.parts})"


def has_parts(file: SourceFile, documents: str) -> bool:
    """Return whether reading can begin in the middle of a file."""
    return not file.compression and (
        file.format in ("jsonl", "parquet") or (file.format == "txt" and documents == "lines")
    )


def groups_of_part(groups: int, part: int, parts: int) -> range:
    """Return a part's row groups. Where they are too few to share out, each part reads them all."""
    return range(groups) if groups < parts else range(groups * part // parts, groups * (part + 1) // parts)


def batches_of_part(batches: Iterable[Any], groups: int, part: int, parts: int) -> Iterator[Any]:
    """Yield a part's rows, given the Arrow batches of `groups_of_part`."""
    if groups >= parts:
        yield from batches
        return
    for number, batch in enumerate(batches):
        turn = (part + number) % parts  # So that the odd rows do not always go to the same parts.
        start, end = (len(batch) * edge // parts for edge in (turn, turn + 1))
        yield batch.slice(start, end - start)


class LinesOfPart(io.RawIOBase):
    """The bytes of the lines that begin in a part."""

    def __init__(self, stream: IO[bytes], file: FilePart) -> None:
        size = stream.seek(0, io.SEEK_END)
        start, end = (_next_line(stream, size * part // file.parts) for part in (file.part, file.part + 1))
        stream.seek(start)
        self._stream, self._left = stream, end - start

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._stream.read(min(len(buffer), self._left))
        buffer[: len(content)] = content
        self._left -= len(content)
        return len(content)


def _next_line(stream: IO[bytes], offset: int) -> int:
    """Return where the first line begins that does so at `offset` or later, or else the end of the file."""
    if offset == 0:
        return 0
    stream.seek(offset - 1)
    while (piece := stream.readline(_SEARCHED_BYTES)) and not piece.endswith(b"\n"):
        pass
    return stream.tell()
