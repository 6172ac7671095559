"""MMLU's questions (Hendrycks et al. 2021), from the original folder of CSV files or from the hub's layout."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lightning_lm.data.formats.files import headerless_rows
from lightning_lm.data.reader import read_rows
from lightning_lm.data.sources import resolve_source
from lightning_lm.errors import UserError, suggest

Split = Literal["test", "val"]

HUB_SOURCE = "hf:cais/mmlu"
LETTERS = ("A", "B", "C", "D")


@dataclass(frozen=True)
class Question:
    subject: str
    index: int  # Within its subject, from 0.
    text: str
    choices: tuple[str, ...]
    answer: int

    def __str__(self) -> str:
        options = "".join(f"\n{letter}. {choice}" for letter, choice in zip(LETTERS, self.choices, strict=True))
        return f"{self.text.strip()}{options}\nAnswer:"


def few_shot_prompt(question: Question, examples: Sequence[Question]) -> str:
    topic = question.subject.replace("_", " ")
    solved = "".join(f"{example} {LETTERS[example.answer]}\n\n" for example in examples)
    return f"The following are multiple choice questions (with answers) about {topic}.\n\n{solved}{question}"


def read_questions(source: str | Path, split: str, subjects: Sequence[str] | None = None) -> dict[str, list[Question]]:
    """Return the questions by subject, in alphabetical order. `split` is "dev", "val" or "test"."""
    if subjects is not None and not subjects:
        raise UserError("subjects=[]: expected at least one, such as ['anatomy']. For all of them, leave it out.")
    source = HUB_SOURCE if source == "cais/mmlu" and not Path(source).exists() else str(source)
    found = _from_hub(source, split) if source.startswith("hf:") else _files(Path(source), split)
    wanted = ["_".join(subject.lower().split()) for subject in subjects] if subjects else found
    if unknown := [subject for subject in wanted if subject not in found]:
        raise UserError(
            f"There is no subject {unknown[0]!r} in the {split} questions of {source}."
            f"{suggest(unknown[0], found) or ' Its subjects are ' + ', '.join(sorted(found)) + '.'}"
        )
    chosen: dict[str, Any] = {subject: found[subject] for subject in sorted(wanted)}
    return {name: _from_file(own, name) if isinstance(own, Path) else own for name, own in chosen.items()}


def _files(root: Path, split: str) -> dict[str, Any]:
    folders = [path for path in (*root.glob("*"), *root.glob("data/*")) if path.name.lower() == split]
    files = {file.name.lower(): file for folder in folders[:1] for file in folder.glob("*")}
    ending = f"_{split}.csv"
    found = {
        name.removesuffix(ending): file for name, file in files.items() if name.endswith(ending) and name[0] != "."
    }
    if not found:
        raise UserError(
            f"The MMLU data {str(root)!r} has no {split}/<subject>{ending}: expected the original folder with dev, "
            f"val and test in it, or {HUB_SOURCE}."
        )
    return found


def _from_file(file: Path, subject: str) -> list[Question]:
    questions: list[Question] = []
    for place, cells in headerless_rows(resolve_source(file, "data").files[0], 6):
        if not questions and [cell.strip().lower() for cell in (cells[0], cells[-1])] == ["question", "answer"]:
            continue
        questions.append(_question(place, subject, len(questions), cells[0], cells[1:-1], cells[-1].strip().upper()))
    if not questions:
        raise UserError(f"{file} has no questions. Fill it, or remove it.")
    return questions


def _from_hub(source: str, split: str) -> dict[str, Any]:
    name, _, configuration = source.removeprefix("hf:").partition(":")
    spec = f"hf:{name}:{configuration or 'all'}:{'validation' if split == 'val' else split}"
    found: dict[str, list[Question]] = defaultdict(list)
    for place, row in _hub_rows(spec):
        subject, answer = str(row.get("subject")), row.get("answer")
        letter = LETTERS[answer] if type(answer) is int and 0 <= answer < len(LETTERS) else answer
        found[subject].append(
            _question(place, subject, len(found[subject]), row["question"], row.get("choices"), letter)
        )
    return dict(found)


def _hub_rows(spec: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for place, row in read_rows(resolve_source(spec, "data"), ["question"], Counter()):
        if not row.get("subject"):
            raise UserError(f"{place} has no subject: expected question, subject, choices and answer.")
        yield place, row


def _question(place: str, subject: str, index: int, text: Any, choices: Any, answer: Any) -> Question:
    cells = [text, *choices] if isinstance(choices, list) else [text]
    if len(cells) != 5 or not all(isinstance(cell, str) and cell.strip() for cell in cells):
        raise UserError(f"{place} has a missing or empty cell: expected a question, four options and the answer.")
    if answer not in LETTERS:
        raise UserError(f"{place} has the answer {answer!r}: expected A, B, C or D (on the hub, 0 to 3).")
    return Question(subject, index, text, tuple(choices), LETTERS.index(answer))
