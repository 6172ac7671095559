"""The rows of a CSV or TSV file under one separator, within the limits on a row and on empty ones."""

import csv
from collections import Counter
from collections.abc import Iterator

from lightning_lm.data.formats import lines
from lightning_lm.data.formats.lines import EmptyRun, read_blocks, utf8_size
from lightning_lm.data.sources import SourceFile
from lightning_lm.errors import UserError


class QuotingError(UserError):
    """A fault in a table's quotes. Unlike a fault in a line, it may come from trying the wrong separator."""


def table_rows(
    file: SourceFile, delimiter: str, is_spaced: bool = False, skipped: Counter[str] | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line that it starts on. Empty rows are counted and left out, but for a lone `""`."""
    way_out = 'Close the quote, or write a cell that holds one as "a ""quoted"" word".'
    skipped = Counter() if skipped is None else skipped
    name, feed, empty_run = str(file), _Feed(file, skipped), EmptyRun()
    csv.field_size_limit(lines.MAX_ROW_BYTES + 1)
    try:
        for row in csv.reader(feed, delimiter=delimiter, skipinitialspace=is_spaced, strict=True):
            number, size, feed.row_size = feed.row_line, feed.row_size, 0
            content = "".join(row)
            # Many TSV files do not quote at all, so that two stray quotes can pair up across rows.
            if delimiter == "\t" and len(row) > 1 and "\n" in content:
                parts = "\t".join(row).split("\n")
                if all(line.count("\t") == len(row) - 1 for line in parts):
                    raise QuotingError(f"{file}, line {number} opens a quote that swallows the next rows. {way_out}")
            if content.strip():
                empty_run.rows = 0
            else:
                empty_run.add(f"{name}, line {number}", size)
                if row != [""]:
                    skipped["empty row"] += 1
                    continue
            yield number, row
    except csv.Error as error:
        raise QuotingError(
            f"{file}, line {feed.row_line} has a stray or unclosed quote ({error}). {way_out}"
        ) from error


class _Feed:
    """The lines for `csv.reader`, without the blank ones between rows.

    `row_size` is set to 0 after each row. The reader asks for more before that only from inside a quoted cell.
    """

    def __init__(self, file: SourceFile, skipped: Counter[str]) -> None:
        self.file, self.skipped = file, skipped
        self.row_line, self.row_size = 1, 0

    def __iter__(self) -> Iterator[str]:
        quoted: list[str] = []  # Held back until the cell may end, so that one over the limit is never parsed.
        for first_line, block in read_blocks(self.file):
            if self.row_size and '"' not in block.replace('""', ""):
                self._add_to_row(block)
                quoted.append(block)
            elif not self.row_size and block.isspace():
                self.skipped["empty row"] += block.count("\n")
            else:
                yield from quoted
                quoted = []
                yield from self._lines(first_line, block)

    def _lines(self, first_line: int, block: str) -> Iterator[str]:
        blank_lines = 0
        for number, line in enumerate(block.split("\n")[:-1], start=first_line):
            if not self.row_size:
                if not line or line.isspace():
                    blank_lines += 1
                    continue
                self.row_line = number
            line += "\n"
            self._add_to_row(line)
            yield line
        if blank_lines:
            self.skipped["empty row"] += blank_lines

    def _add_to_row(self, text: str) -> None:
        self.row_size += utf8_size(text)
        if self.row_size > lines.MAX_ROW_BYTES + 1:
            place = f"{self.file}, line {self.row_line}"
            raise QuotingError(f"{lines.over_limit(place)} Split it up, or close its quote.")
