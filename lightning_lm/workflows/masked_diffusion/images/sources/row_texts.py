"""The captions and questions of a source's rows."""

import re
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_lm.data.formats.cells import unpacked_list
from lightning_lm.data.formats.lines import require_text
from lightning_lm.data.images import IMAGE_MARK
from lightning_lm.errors import UserError
from lightning_lm.workflows.masked_diffusion.images.sources.columns import Columns

# pandas writes 3 as 3.0 in a column that has gaps.
_CLASS_NUMBER = re.compile(r"\s*(\d{1,9})(\.0+)?\s*")

# In order: a text, the number of an image, or a "question" with its "answer". A pair has its image first.
Sample = tuple[str | int | dict[str, str], ...]


class RowTexts:
    """Makes the samples of one source's rows, and counts in `skipped` the texts that it leaves unread."""

    def __init__(self, columns: Columns, skipped: Counter[str]) -> None:
        self.columns, self.skipped = columns, skipped
        self._read_from: dict[str, str] = {}  # The first place at which each column gave the caption.
        self._has_rivals = False

    def samples(self, place: str, row: Mapping[str, Any], images: list[int]) -> list[Sample]:
        questions: list[Sample] = [(*images, question) for question in self._questions(place, row)]
        captioned = self._captioned(place, row, images)
        is_bare = captioned == [tuple(images)]
        return questions if questions and is_bare else captioned + questions

    def _questions(self, place: str, row: Mapping[str, Any]) -> list[dict[str, str]]:
        if not any(name in row for name in self.columns.questions):
            if _filled(row, self.columns.answers):
                self.skipped["answer with no question (question_column names the questions)"] += 1
            return []
        asked, answered = (
            [*_filled(row, names), names[0]][0] for names in (self.columns.questions, self.columns.answers)
        )
        questions, answers = (_words_of(row.get(name), f"{place}, column {name!r},") for name in (asked, answered))
        if not any(questions) and not any(answers):
            return []
        if list(map(bool, questions)) != list(map(bool, answers)):
            raise UserError(
                f"{place} has {reprlib.repr(questions)} under {asked!r} and {reprlib.repr(answers)} under "
                f"{answered!r}: expected one answer for each question. Fix this row, or set answer_column. "
                "question_column=None reads no questions."
            )
        return [{"question": one, "answer": answer} for one, answer in zip(questions, answers, strict=True) if one]

    def _caption_cell(self, place: str, row: Mapping[str, Any]) -> Any:
        if not (filled := _filled(row, self.columns.texts)):
            return []
        self._read_from.setdefault(filled[0], place)
        for other in (name for name in filled if row[name] != row[filled[0]]):
            self.skipped[f"{other!r} beside a {filled[0]!r} (column chooses between them)"] += 1
            self._has_rivals = True
        if self._has_rivals and len(self._read_from) > 1:
            first, second = sorted(self._read_from, key=self.columns.texts.index)[:2]
            raise UserError(
                f"{self._read_from[second]} has {second!r} and no {first!r}, and other rows have both. Set column to "
                "the one that holds the captions."
            )
        return row[filled[0]]

    def _captioned(self, place: str, row: Mapping[str, Any], images: list[int]) -> list[Sample]:
        cell = self._caption_cell(place, row)
        values = unpacked_list(cell)
        if not isinstance(values, list) or any(isinstance(one, dict) for one in values):  # A caption may be JSON.
            values = [cell]
        texts = [text for one in values if (text := self._text(place, one))]
        if len(images) < 2 and not (images and any(IMAGE_MARK in text for text in texts)):
            return [(*images, text) for text in texts] or ([tuple(images)] if images else [])
        if len(texts) > 1 or (texts and texts[0].count(IMAGE_MARK) not in (0, len(images))):
            raise UserError(f"{place} has {len(images)} images: expected one text, with an {IMAGE_MARK} for each.")
        pieces = texts[0].split(IMAGE_MARK) if texts else [""]
        pieces = [""] * (len(images) + 1 - len(pieces)) + pieces
        parts = [part for piece, image in zip(pieces, [*images, ""], strict=True) for part in (piece.strip(), image)]
        return [tuple(part for part in parts if part != "")]  # type: ignore[misc]

    def _text(self, place: str, value: Any) -> str:
        names = self.columns.class_names
        if names and (number := _CLASS_NUMBER.fullmatch(str(value))) and int(number[1]) < len(names):
            return names[int(number[1])]
        if names or not isinstance(value, str | None):
            expected = f"a class from 0 to {len(names) - 1}" if names else "text, or class_names for numbers"
            raise UserError(f"{place} has {reprlib.repr(value)} as its caption: expected {expected}.")
        require_text(value or "", place)
        return (value or "").strip()


def _filled(row: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    return [name for name in names if row.get(name) not in (None, "", [])]


def _words_of(cell: Any, place: str) -> list[str]:
    """Return the texts of a cell of questions or answers, with "" for a blank. An answer may be a number."""
    values = unpacked_list(cell)
    texts = []
    for value in values if isinstance(values, list) else [values]:
        if not isinstance(value, str | int | float | None):
            raise UserError(f"{place} has {reprlib.repr(value)}: expected a text, or a list of texts.")
        is_blank = value is None or value != value  # NaN is an empty cell.
        is_count = isinstance(value, float) and value.is_integer()
        texts.append("" if is_blank else f"{value:.0f}" if is_count else str(value).strip())
        require_text(texts[-1], place)
    return texts
