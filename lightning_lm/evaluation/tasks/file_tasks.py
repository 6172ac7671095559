"""A user's own file as a task, with no YAML and no need of the harness."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lm.data.sources import resolve_source
from lightning_lm.errors import UserError
from lightning_lm.evaluation.tasks.measures import Measure, Part
from lightning_lm.evaluation.tasks.question_files import FileQuestion, read_questions
from lightning_lm.evaluation.tasks.requests import ChatTemplate, Generation, Likelihood, Request
from lightning_lm.evaluation.tasks.task import Judged, TaskSettings
from lightning_lm.metrics.answers import ANSWER_METRICS, answer_scores
from lightning_lm.models.completion import Completion

_SUFFIXES = re.compile(r"\.[a-z][a-z0-9]*(\.(gz|bz2|xz|zst|zip))?$", re.IGNORECASE)


class FileTask:
    """Choices are scored as the harness scores ARC. Other questions are answered greedily.

    The file's first `shots` rows are the solved examples, and are not asked.
    """

    def __init__(self, spec: str, settings: TaskSettings) -> None:
        self.name = re.sub(r"[^\w-]+", "_", _SUFFIXES.sub("", Path(spec).name))
        questions, self.notes = read_questions(resolve_source(spec, "tasks"))
        shots = settings.shots or 0
        if shots >= len(questions):
            raise UserError(f"shots={shots}: {spec} has only {len(questions)} rows, and one must be left to ask.")
        self._examples, self._questions = questions[:shots], questions[shots:][: settings.limit]
        if shots:
            self.notes.append(f"{self.name}: the examples are its first rows ({shots}), which are not asked.")
        self._answer_length = settings.answer_length
        references = [reference for question in questions for reference in question.references]
        # A base model has no end of turn, so it is stopped at the first kind of break that no reference has.
        self._until = next((stop for stop in ("\n", "\n\n") if not any(stop in one for one in references)), None)
        self._prompts: list[str] = []

    def requests(self, chat: ChatTemplate | None) -> list[Request]:
        self._prompts = [self._prompt(question, chat) for question in self._questions]
        until = (self._until,) if self._until and not chat else ()
        requests: list[Request] = []
        for question, prompt in zip(self._questions, self._prompts, strict=True):
            requests += [Likelihood(prompt, choice if chat else f" {choice}") for choice in question.choices]
            if not question.choices:
                requests.append(Generation(prompt, self._answer_length, until, skips_space=True))
        return requests

    def judge(self, answers: Sequence[Any]) -> Judged:
        remaining, rows = iter(answers), []
        for question, prompt in zip(self._questions, self._prompts, strict=True):
            if question.choices:
                judged = _judged_choices(question, [next(remaining)[0] for _ in question.choices])
            else:
                judged = judged_text(next(remaining), question.references)
            rows.append({"id": question.id, "prompt": prompt, **judged})
        names, chance = [*ANSWER_METRICS, "stopped"], None
        if self._questions[0].choices:
            names, chance = ["acc", "acc_norm"], float(np.mean([1 / len(one.choices) for one in self._questions]))
        return Judged(rows, {name: Measure([Part([row[name] for row in rows])], chance=chance) for name in names})

    def _prompt(self, question: FileQuestion, chat: ChatTemplate | None) -> str:
        solved = [(_asked(one), one.choices[one.right] if one.choices else one.references[0]) for one in self._examples]
        if chat is None:
            examples = "".join(f"{asked}{' ' * (not asked[-1].isspace())}{answer}\n\n" for asked, answer in solved)
            return examples + _asked(question).rstrip(" ")  # A space belongs to the word that follows it.
        turns = [turn for pair in solved for turn in zip(("user", "assistant"), pair, strict=True)]
        return chat([{"role": role, "content": text} for role, text in (*turns, ("user", _asked(question)))])


def judged_text(written: Completion, references: Sequence[str]) -> dict[str, Any]:
    """Return a written answer's row, with its scores and whether it `stopped` by itself."""
    answer = written.text.strip()
    scores = {**answer_scores(answer, references), "stopped": float(written.stopped)}
    return {"answer": answer, "reference": references[0] if len(references) == 1 else list(references), **scores}


def _asked(question: FileQuestion) -> str:
    return f"Question: {question.prompt.strip()}\nAnswer:" if question.choices else question.prompt


def _judged_choices(question: FileQuestion, log_p: list[float]) -> dict[str, Any]:
    choices, right = question.choices, question.choices[question.right]
    chosen = choices[int(np.argmax(log_p))]
    chosen_per_character = choices[int(np.argmax(np.divide(log_p, [len(choice) for choice in choices])))]
    scores = {"acc": float(chosen == right), "acc_norm": float(chosen_per_character == right)}
    return {"answer": chosen, "reference": right, "choices": list(choices), "loglikelihoods": log_p, **scores}
