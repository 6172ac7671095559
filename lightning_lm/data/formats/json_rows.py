"""The objects of JSON Lines, or of one JSON array, streamed."""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any

from lightning_lm.data.formats.lines import read_pieces, read_stretches, require_row_size, utf8_size
from lightning_lm.data.sources import SourceFile
from lightning_lm.errors import UserError

_PIECE_LENGTH = 2**16
# A word or an escape that the end of a piece cuts short, such as -Infinity, is reported where it starts.
_LONGEST_WORD = 16
_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()


def json_objects(file: SourceFile, skipped: Counter[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    # Many corpora, C4 among them, call their JSON Lines files .json.
    is_array = file.format == "json" and _opens_an_array(file)
    for place, record in _Array(file).items() if is_array else _line_values(file, skipped):
        if not isinstance(record, dict):
            raise UserError(f'{place} is {reprlib.repr(record)}; expected an object such as {{"text": "..."}}.')
        yield place, record


def _opens_an_array(file: SourceFile) -> bool:
    opening = next((piece for _, piece in read_pieces(file) if not piece.isspace()), "")
    return opening.lstrip().startswith("[")


def _line_values(file: SourceFile, skipped: Counter[str]) -> Iterator[tuple[str, object]]:
    name = str(file)
    for blank_lines, first_line, text in read_stretches(file):
        if blank_lines:
            skipped["empty row"] += blank_lines
        for number, line in enumerate(text.split("\n") if text else (), start=first_line):
            try:
                yield f"{name}, line {number}", json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _invalid(f"{name}, line {number}", error) from error


# ijson 3.6 does not read what `json.dump` writes: it refuses NaN and Infinity, and its C parser silently turns half a
# surrogate pair into "?" or another character. That parser also took 12 times as long over an item of 16 MB.
class _Array:
    """The items of a JSON array, read with little more of the file in memory than the current item."""

    def __init__(self, file: SourceFile) -> None:
        self.name, self.pieces = str(file), read_pieces(file, _PIECE_LENGTH)
        self.text, self.at, self.first_line = "", 0, 1

    def items(self) -> Iterator[tuple[str, object]]:
        self._take("[")
        for number in count(1) if self._peek() != "]" else ():
            place = f"{self.name}, item {number}"
            yield place, self._value(place)
            if self._peek() == "]":
                break
            self._take(",")
        self._take("]")
        if self._peek():
            raise self._fault(json.JSONDecodeError("Extra data", self.text, self.at))

    def _value(self, place: str) -> object:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                if not error.msg.startswith("Unterminated") and len(self.text) - error.pos > _LONGEST_WORD:
                    raise self._fault(error) from error
                require_row_size(utf8_size(self.text[self.at :]), place)
                if not self._read_on():
                    raise self._fault(error) from error
            except (ValueError, RecursionError) as error:
                raise _invalid(place, error) from error
            else:
                require_row_size(utf8_size(self.text[self.at : end]), place)
                self.at = end
                return value

    def _take(self, sign: str) -> None:
        if self._peek() != sign:
            problem = f"Expecting {sign!r}" if self._peek() else "The array is cut short"
            raise self._fault(json.JSONDecodeError(problem, self.text, self.at))
        self.at += 1

    def _peek(self) -> str:
        """Go to the next character that is not a space, and give it. At the end of the file, give nothing."""
        while not (found := _NOT_SPACE.search(self.text, self.at)):
            self.at = len(self.text)
            if not self._read_on():
                return ""
        self.at = found.start()
        return found[0]

    def _read_on(self) -> bool:
        """At least double what is left to parse, so that a long item is parsed only a few times."""
        more, missing = [], max(len(self.text) - self.at, _PIECE_LENGTH)
        for _, piece in self.pieces:
            more.append(piece)
            missing -= len(piece)
            if missing <= 0:
                break
        if more:
            self.first_line += self.text.count("\n", 0, self.at)
            self.text, self.at = "".join([self.text[self.at :], *more]), 0
        return bool(more)

    def _fault(self, error: json.JSONDecodeError) -> UserError:
        return _invalid(f"{self.name}, line {self.first_line + error.lineno - 1}", error)


def _invalid(place: str, error: Exception) -> UserError:
    cause = str(error)
    if isinstance(error, json.JSONDecodeError):
        before, after = error.doc[max(error.pos - 30, 0) : error.pos], error.doc[error.pos : error.pos + 30]
        cause = f"{error.msg.removesuffix(' at')}, between {before!r} and {after!r}"
    return UserError(
        f"{place} is not valid JSON ({cause}). Expected one object a line, or a .json file with one array of objects. "
        "Fix this line."
    )
