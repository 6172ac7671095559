"""Reads a user's file of questions: each with choices and an answer, or with reference answers."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any

from lightning_lm.data.formats.cells import unpacked_list, unpacked_object
from lightning_lm.data.formats.files import Row
from lightning_lm.data.reader import read_rows, source_notes
from lightning_lm.data.sources import Source
from lightning_lm.errors import UserError

_PROMPT = ("question", "prompt")
_CHOICES = ("choices", "options")
_ANSWER = ("answer", "reference", "answers", "references", "answerkey")
_CHOICE_COLUMN = re.compile(r"(?:choice|option)[ _-]?(\d+|[a-z])|([a-z])")
# A question that was asked without one of these would be another question.
_PARTS_OF_QUESTION = ("context", "passage", "paragraph", "article", "input", "instruction", "system")
_EXPECTED = "expected the columns question, choices and answer, or prompt and reference"


@dataclass(frozen=True)
class FileQuestion:
    """`right` is the position of the right choice. Without choices, `references` are the right answers."""

    id: Any
    prompt: str
    choices: tuple[str, ...] = ()
    right: int = 0
    references: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Read:
    place: str
    id: Any
    prompt: str
    choices: tuple[str, ...]
    labels: tuple[str, ...]
    answer: Any
    unused: dict[str, Any]


def read_questions(source: Source) -> tuple[list[FileQuestion], list[str]]:
    """Return the questions, all of one kind, and notes on what was skipped."""
    skipped: Counter[str] = Counter()
    rows: list[_Read] = []
    for place, row in read_rows(source, _PROMPT, skipped):
        if all(map(_is_blank, row.values())):
            skipped["empty row"] += 1
            continue
        prompt, answer = _text(_cell(row, _PROMPT, place), place), _cell(row, _ANSWER, place)
        choices, labels = _choices(row, place)
        rows.append(
            _Read(place, row.get("id", len(rows)), prompt, choices, labels, answer, _unused(row, place, labels))
        )
        if bool(rows[-1].choices) != bool(rows[0].choices):
            lacking, having = (rows[0], rows[-1]) if rows[-1].choices else (rows[-1], rows[0])
            raise UserError(f"{lacking.place} has no choices, and {having.place} has. Put each kind in its own file.")
    if not rows:
        raise UserError(f"{source} has no questions: {_EXPECTED}.")
    if rows[0].choices:
        positions = _right_positions(rows)
        questions = [FileQuestion(r.id, r.prompt, r.choices, at) for r, at in zip(rows, positions, strict=True)]
    else:
        questions = [FileQuestion(row.id, row.prompt, references=_references(row)) for row in rows]
        _require_no_unread_choices(rows)
    notes = source_notes(source, skipped)
    if unused := list(dict.fromkeys(name for row in rows for name in row.unused)):
        notes.append(f"These columns of {source} are not used: {', '.join(unused)}.")
    return questions, notes


def _unused(row: Row, place: str, labels: Sequence[str]) -> dict[str, Any]:
    """Return the filled cells that are not read. One that belongs to the question is refused."""
    unused = {}
    for name, value in row.items():
        label = (match[1] or match[2]) if (match := _CHOICE_COLUMN.fullmatch(name)) else None
        if name in (*_PROMPT, *_CHOICES, *_ANSWER, "id", "") or label in labels or _is_blank(value):
            continue
        if name in _PARTS_OF_QUESTION:
            raise UserError(
                f"{place} has the column {name!r}, which the model would not be shown. Write it into the question, or "
                "rename the column if the question needs no such text."
            )
        if labels and label and (len(name) > 1 or name in "abcdefgh"):
            raise UserError(f"{place} has the choice {name!r} after a gap in the choices' columns. Name them in order.")
        unused[name] = value
    return unused


def _require_no_unread_choices(rows: Sequence[_Read]) -> None:
    """Refuse answers that are all letters or positions, beside cells that may well be their choices."""
    for row in rows:
        cells = [_as_list(value) for value in row.unused.values()]
        count = max([len(cells), *(len(cell) for cell in cells if isinstance(cell, list))])
        if count < 2 or str(row.answer).strip("(). ").casefold() not in (
            *ascii_lowercase[:count],
            *map(str, range(count + 1)),
        ):
            return
    raise UserError(
        f"{rows[0].place}: the answers, such as {rows[0].answer!r}, look like those of choices, but the columns "
        f"{', '.join(rows[0].unused)} are not read as such. Name them A, B and so on, or `choices` for a list. If the "
        "answers are to be written, remove those columns."
    )


def _cell(row: Row, names: Sequence[str], place: str) -> Any:
    filled = [name for name in names if not _is_blank(row.get(name))]
    if not filled:
        what = "an empty" if row.keys() & set(names) else "no column"
        raise UserError(f"{place} has {what} {' or '.join(names[:2])}: {_EXPECTED}. Fix this row, or remove it.")
    if len(filled) > 1:
        raise UserError(f"{place} has both {filled[0]} and {filled[1]}, and only one can be meant. Rename the other.")
    return row[filled[0]]


def _choices(row: Row, place: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the choices, and the labels that the file gives them: from one cell, or from a column for each."""
    labels: Sequence[Any] = ()
    if any(not _is_blank(row.get(name)) for name in _CHOICES):
        choices = _as_list(unpacked_object(_cell(row, _CHOICES, place)))
        if isinstance(choices, dict) and "text" in choices:  # As in ARC.
            choices, labels = choices["text"], choices.get("label", ())
        elif isinstance(choices, dict):
            choices, labels = list(choices.values()), list(choices)
    else:
        columns = {match[1] or match[2]: name for name in row if (match := _CHOICE_COLUMN.fullmatch(name))}
        labels = _unbroken_labels(columns)
        while labels and _is_blank(row[columns[labels[-1]]]):  # This question has fewer choices than others.
            labels = labels[:-1]
        if not (choices := [row[columns[label]] for label in labels]):
            return (), ()
    if not isinstance(choices, list) or len(choices) < 2 or any(map(_is_blank, choices)):
        raise UserError(
            f"{place} has the choices {choices!r:.80}: expected a list of two or more that are not empty, such as "
            '["red", "green"], or a column for each, named A, B and so on.'
        )
    return tuple(_text(choice, place).strip() for choice in choices), tuple(str(one).casefold() for one in labels)


def _unbroken_labels(columns: dict[str, str]) -> Sequence[str]:
    """A lone column named "x" or "n" is something else."""
    for series in (ascii_lowercase, *([str(n) for n in range(first, 100)] for first in (0, 1))):
        count = next((at for at, label in enumerate(series) if label not in columns), len(series))
        if count > 1:
            return list(series[:count])
    return []


def _right_positions(rows: Sequence[_Read]) -> list[int]:
    """One reading must fit the whole file, and any other that fits must agree with it."""
    readings: dict[str, Callable[[_Read], int | None]] = {
        "a choice's text": _by_text,
        "a choice's label": _by_label,
        "a position counted from 0": _by_position,
    }
    found = {name: [reading(row) for row in rows] for name, reading in readings.items()}
    fitting = {name: positions for name, positions in found.items() if None not in positions}
    if not fitting:
        row = rows[min(found.values(), key=lambda positions: positions.count(None)).index(None)]
        raise UserError(
            f"{row.place}: the answer {row.answer!r:.60} is not among the choices {list(row.choices)!r:.200}. Expected "
            "throughout the file the text of one choice, or its letter, or its position counted from 0."
        )
    if "a choice's label" in fitting and 0 not in fitting.get("a position counted from 0", [0]):
        del fitting["a position counted from 0"]  # The file itself counts its choices from 1.
    (name, positions), *others = fitting.items()
    rivals = [other for other, theirs in others if theirs != positions]
    if list(fitting) == ["a position counted from 0"] and 0 not in positions:
        rivals = ["one counted from 1, since none is 0"]
    if rivals:
        raise UserError(
            f"{rows[0].place}: the answers, such as {rows[0].answer!r}, can be read as {name} or as {rivals[0]}. "
            "Write them in a form that fits only one way, such as letters."
        )
    return [at for at in positions if at is not None]


def _by_text(row: _Read) -> int | None:
    answer = str(row.answer).strip()
    for spelling in (str, str.casefold):
        matches = [at for at, choice in enumerate(row.choices) if spelling(choice) == spelling(answer)]
        if matches:
            return matches[0] if len(matches) == 1 else None
    return None


def _by_label(row: _Read) -> int | None:
    answer = str(row.answer).strip().strip("().").casefold()
    labels = row.labels if answer in row.labels else tuple(ascii_lowercase[: len(row.choices)])
    return labels.index(answer) if answer in labels else None


def _by_position(row: _Read) -> int | None:
    match = re.fullmatch(r"([0-9]{1,6})(\.0)?", str(row.answer).strip())
    return int(match[1]) if match and int(match[1]) < len(row.choices) else None


def _references(row: _Read) -> tuple[str, ...]:
    answer = unpacked_list(row.answer)
    if isinstance(answer, dict) and "text" in answer:  # As in SQuAD.
        answer = answer["text"]
    references = answer if isinstance(answer, list) else [answer]
    if not references or any(map(_is_blank, references)):
        raise UserError(f"{row.place} has an empty reference. Fix this row, or remove it.")
    return tuple(_text(reference, row.place).strip() for reference in references)


def _as_list(value: Any) -> Any:
    with suppress(ValueError, TypeError):
        return json.loads(value)  # A list of numbers, too.
    return unpacked_list(value)


def _text(value: Any, place: str) -> str:
    if not isinstance(value, str | int | float):
        raise UserError(f"{place} has {value!r:.80} where a text is expected. Fix this row, or remove it.")
    return str(value)


def _is_blank(value: Any) -> bool:
    return value is None or value != value or value == [] or (isinstance(value, str) and not value.strip())
