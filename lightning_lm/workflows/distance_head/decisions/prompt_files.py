"""Reads a user's prompts, with any answers that were given to them and any that are right."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_lm.data.formats.cells import unpacked_list
from lightning_lm.data.reader import read_rows, read_texts, source_notes
from lightning_lm.data.sources import Source
from lightning_lm.errors import UserError

_PROMPT, _REFERENCE = ("prompt", "question"), ("reference", "references")
_VERDICTS = {
    **dict.fromkeys(["true", "yes", "1", "1.0"], True),
    **dict.fromkeys(["false", "no", "0", "0.0"], False),
}


@dataclass(frozen=True)
class Asked:
    """A prompt. `correct` is the user's own verdict on a given `answer`, in place of `references`."""

    prompt: str
    answer: str | None = None
    references: tuple[str, ...] = ()
    correct: bool | None = None
    place: str = "A prompt"

    @property
    def is_judged(self) -> bool:
        return bool(self.references) or self.correct is not None


def holds_answers(source: Source) -> bool:
    """Return whether a source is a table of prompts with answers or references, and not one of documents."""
    try:
        _, first = next(read_rows(source, _PROMPT, Counter()))
    except UserError:  # It is plain text, or has no such column.
        return False
    has_answers = "text" not in first and not first.keys().isdisjoint({"answer", "answers"})
    return has_answers or not first.keys().isdisjoint(_REFERENCE)


def read_prompts(source: Source) -> tuple[list[Asked], list[str]]:
    """Return the prompts, and notes on what was skipped. In a plain text file each line is one."""
    skipped: Counter[str] = Counter()
    if source.files and source.files[0].format == "txt":
        rows: Any = ((f"{source}, line {at}", {"prompt": text}) for at, text in enumerate(read_texts(source), start=1))
    else:
        rows = read_rows(source, _PROMPT, skipped)
    asked = []
    for place, row in rows:
        if all(map(_is_blank, row.values())):
            skipped["empty row"] += 1
            continue
        asked.append(_asked(place, row))
        kinds = [(one.answer is None, one.is_judged) for one in (asked[0], asked[-1])]
        if kinds[0] != kinds[1]:
            what = "an answer" if kinds[0][0] != kinds[1][0] else "a reference or a verdict"
            raise UserError(f"Only one of {asked[0].place} and {place} has {what}. Give one to every row, or to none.")
    if not asked:
        raise UserError(f"{source} has no prompts: expected the column prompt, and maybe answer and reference.")
    return asked, source_notes(source, skipped)


def _asked(place: str, row: Mapping[str, Any]) -> Asked:
    prompt, answer = _one_of(row, _PROMPT, place), _one_of(row, ("answer",), place)
    if prompt is None:
        raise UserError(f"{place} has an empty prompt. Fix this row, or remove it.")
    for name in ("context", "passage", "input", "instruction", "system", "choices", "options"):
        if not _is_blank(row.get(name)):
            raise UserError(
                f"{place} has the column {name!r}, which no model would be shown. Write it into the prompt."
            )
    for name in ("answers", "response", "completion", "output", "prediction"):
        if answer is None and not _is_blank(row.get(name)):
            raise UserError(
                f"{place} has the column {name!r}. Call it answer to score it, or reference if it is right."
            )
    listed = unpacked_list(_one_of(row, _REFERENCE, place))
    references = [] if listed is None else listed if isinstance(listed, list) else [listed]
    verdict = _one_of(row, ("correct",), place)
    correct = None if verdict is None else _VERDICTS.get(str(verdict).strip().casefold())
    if verdict is not None and (correct is None or answer is None):
        raise UserError(
            f"{place} has correct={verdict!r:.40}: expected true or false, beside the answer that it judges."
        )
    answer = None if answer is None else _text(answer, place)
    return Asked(_text(prompt, place), answer, tuple(_text(one, place).strip() for one in references), correct, place)


def _one_of(row: Mapping[str, Any], names: tuple[str, ...], place: str) -> Any:
    filled = [name for name in names if not _is_blank(row.get(name))]
    if len(filled) > 1:
        raise UserError(f"{place} has both {filled[0]} and {filled[1]}, and only one can be meant. Rename the other.")
    return row[filled[0]] if filled else None


def _text(value: Any, place: str) -> str:
    if not isinstance(value, str | int | float) or _is_blank(value):
        raise UserError(f"{place} has {value!r:.80} where a text is expected. Fix this row, or remove it.")
    return str(value)


def _is_blank(value: Any) -> bool:
    return value is None or value != value or value == [] or (isinstance(value, str) and not value.strip())
