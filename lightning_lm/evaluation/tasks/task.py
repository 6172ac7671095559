"""What every kind of task has in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from lightning_lm.errors import require_at_least
from lightning_lm.evaluation.tasks.measures import Measure
from lightning_lm.evaluation.tasks.requests import ChatTemplate, Request


@dataclass(frozen=True)
class TaskSettings:
    """The arguments of `evaluate` and `Evaluate` of the same names."""

    include_path: str | None = None
    shots: int | None = None
    limit: int | None = None
    chat: bool = False
    answer_length: int | None = None
    allow_code: bool = False
    seed: int = 1234

    def __post_init__(self) -> None:
        require_at_least(0, shots=self.shots)
        require_at_least(1, limit=self.limit, answer_length=self.answer_length)


class Judged(NamedTuple):
    """A row for each question, with its prompt, the model's `answer` and its scores; and the metrics by name."""

    rows: list[dict[str, Any]]
    measures: dict[str, Measure]


class Task(Protocol):
    name: str
    notes: list[str]

    def requests(self, chat: ChatTemplate | None) -> list[Request]:
        """Return what to ask. The questions and their examples are the same at each call."""

    def judge(self, answers: Sequence[Any]) -> Judged:
        """Judge the answers to the latest `requests`."""


class Group(Protocol):
    """Tasks whose metrics are also averaged, as MMLU's subjects are."""

    name: str

    def measures(self, of_tasks: dict[str, dict[str, Measure]]) -> dict[str, Measure]: ...
