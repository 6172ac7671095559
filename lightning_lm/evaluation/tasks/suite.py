"""The tasks that a user names: read and checked once, and then put to any number of models."""

import importlib.util
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_lm.data.cache import digest
from lightning_lm.errors import UserError
from lightning_lm.evaluation.scorer import Scorer
from lightning_lm.evaluation.tasks.file_tasks import FileTask
from lightning_lm.evaluation.tasks.requests import ChatTemplate, EncodedRequests, Request
from lightning_lm.evaluation.tasks.results import TaskResults
from lightning_lm.evaluation.tasks.task import Group, Task, TaskSettings

TaskNames = str | Path | Sequence[str | Path]


def task_names(tasks: TaskNames) -> list[str]:
    """Return the distinct names in a list, or in one text with commas."""
    if isinstance(tasks, str | Path):
        tasks = [tasks] if Path(tasks).exists() else str(tasks).split(",")
    names = list(dict.fromkeys(filter(None, (str(name).strip() for name in tasks))))
    if not names:
        raise UserError("tasks is empty: expected the harness's names or files of your own, such as 'arc_easy,my.csv'.")
    return names


class Suite:
    def __init__(self, tasks: TaskNames, settings: TaskSettings) -> None:
        self.settings = settings
        names = task_names(tasks)
        self.tasks: list[Task] = [FileTask(name, settings) for name in names if _is_data(name)]
        self.groups: list[Group] = []
        if of_harness := [name for name in names if not _is_data(name)]:
            harness_tasks, groups = require_harness(of_harness[0]).load_tasks(of_harness, settings)
            self.tasks += harness_tasks
            self.groups += groups
        self.names = [task.name for task in self.tasks] + [group.name for group in self.groups]
        [(name, count)] = Counter(self.names).most_common(1)
        if count > 1:
            raise UserError(f"{count} tasks are named {name!r}, so their metrics would be too. Rename a file.")
        self._requests: list[list[Request]] = []
        self._encoded: list[EncodedRequests] = []
        self._bounds = False
        self.context: int | None = None  # Set it to a shorter one than a model's own, to compare that with another.
        self.fingerprint = ""  # After `prepare`: equal for two suites whose answers can be compared one by one.
        if not settings.chat:  # Then faults in the questions show before any model is loaded.
            self._requests = [task.requests(None) for task in self.tasks]

    def prepare(self, scorer: Scorer) -> list[str]:
        """Put the requests into a model's template and tokens. Return notes for the user."""
        borrows = self.settings.chat and self._requests and not scorer.tokenizer.chat_template
        if self.settings.chat and not borrows:
            chat = ChatTemplate(scorer.tokenizer)
            self._requests = [task.requests(chat) for task in self.tasks]
        self._encoded = [
            EncodedRequests(requests, scorer, task.name, self.settings.seed, self.context)
            for task, requests in zip(self.tasks, self._requests, strict=True)
        ]
        self._bounds = scorer.gives_bounds
        asked = [digest(task.name, list(map(repr, own))) for task, own in zip(self.tasks, self._requests, strict=True)]
        self.fingerprint = digest(asked, scorer.max_length)
        notes = [note for task in self.tasks for note in task.notes]
        notes += [note for encoded in self._encoded for note in encoded.notes]
        if borrows:
            notes.append("The model has no chat template, so it gets the prompts in the other model's.")
        if scorer.tokenizer.chat_template and not self.settings.chat:
            notes.append("The model has a chat template, which is not used. To use it, pass --chat or chat=True.")
        return notes

    def answers(self, scorer: Scorer) -> list[list[Any]]:
        """Return each task's answers from the model that it was prepared for. With several ranks, all call together."""
        return [encoded.answers(scorer) for encoded in self._encoded]

    def judge(self, answers: Sequence[Sequence[Any]]) -> TaskResults:
        judged = {task.name: task.judge(own) for task, own in zip(self.tasks, answers, strict=True)}
        measures = {name: own.measures for name, own in judged.items()}
        return TaskResults(
            measures={group.name: group.measures(measures) for group in self.groups} | measures,
            rows=[{"task": name, **row} for name, own in judged.items() for row in own.rows],
            cut={encoded.name: encoded.cut for encoded in self._encoded},
            from_bounds=self._bounds,
        )


def require_harness(what: str) -> Any:
    """Return our module over the harness, which is an extra."""
    if importlib.util.find_spec("lm_eval") is None:
        raise UserError(
            f"{what!r} is no file, and the harness's tasks need an extra. In lightning_lm's folder, run "
            "pip install '.[evaluate]'."
        )
    return importlib.import_module("lightning_lm.evaluation.tasks.harness_tasks")


def _is_data(name: str) -> bool:
    """The harness's names have no slash, and a few have a point in a number."""
    path = Path(name)
    if path.suffix.lower() in (".yaml", ".yml"):
        return False
    return path.is_file() or "/" in name or name.startswith(("hf:", "builtin:")) or path.suffix[1:].isalpha()
