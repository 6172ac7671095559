"""Any task during training, for any module that holds a language model."""

import json
from pathlib import Path
from typing import Any

import lightning as L

from lightning_lm.callbacks.host import language_model, required_tokenizer
from lightning_lm.callbacks.scheduled import ScheduledEvaluation
from lightning_lm.capabilities import AnswersTasks
from lightning_lm.console import say
from lightning_lm.errors import UserError, require_known_format
from lightning_lm.evaluation.scorer import Scorer, language_model_scorer
from lightning_lm.evaluation.tasks.results import TaskResults, metrics_of
from lightning_lm.evaluation.tasks.suite import Suite, task_names
from lightning_lm.evaluation.tasks.task import TaskSettings
from lightning_lm.models.completion import Completion
from lightning_lm.training.metrics_log import log_table

STATE_FORMAT_VERSION = 1


class Evaluate(ScheduledEvaluation):
    """A callback that measures the model on any tasks as it trains.

    It logs `<task>/<metric>` with its interval, and its paired change from the starting model.
    It runs at each validation, at the end of `fit` unless it just has, and in `validate` and `test`.

    Args:
        tasks: Names of lm-evaluation-harness's tasks, its YAML files, or files of your own questions.
        include_path: A folder of more tasks in the harness's YAML.
        shots: How many solved examples come before a question. By default as the task says, or none.
        limit: Ask only so many of each task's first questions.
        chat: Put the prompts into the tokenizer's chat template.
        answer_length: The most tokens of a written answer. By default as the task says, or 256.
        max_length: The most tokens that the model reads. By default its own limit.
        allow_code: Let a task run its own Python, or code that the model writes.
        before_training: Also measure the starting model.
        every_n_steps: Measure at every multiple of this many optimizer steps, and at a validation only if a
            metric is monitored.
        float32: Measure in float32 whatever the training precision, which is slow on a GPU.
        model_attr: The module's attribute that holds the model: a Hugging Face one, or any that returns logits.
        tokenizer: A tokenizer or its name, if neither the module nor the data module has one as `tokenizer`.
        seed: Chooses the examples, and the tokens of a task that samples. The default is the harness's.
    """

    def __init__(
        self,
        tasks: list[str] | str,
        include_path: str | Path | None = None,
        shots: int | None = None,
        limit: int | None = None,
        chat: bool = False,
        answer_length: int | None = None,
        max_length: int | None = None,
        allow_code: bool = False,
        before_training: bool = True,
        every_n_steps: int | None = None,
        float32: bool = False,
        model_attr: str = "model",
        tokenizer: Any = None,
        seed: int = 1234,
    ) -> None:
        super().__init__(before_training, every_n_steps, float32)
        self.tasks = task_names(tasks)
        folder = None if include_path is None else str(include_path)
        self.settings = TaskSettings(folder, shots, limit, chat, answer_length, allow_code, seed)
        self.max_length = max_length
        self.model_attr = model_attr
        self.tokenizer = tokenizer
        self._suite: Suite | None = None
        self._scorer: Scorer | None = None
        self._judged_before: tuple[str, TaskResults] | None = None  # With the stored answers that were judged.

    @property
    def suite(self) -> Suite:
        self._suite = self._suite or Suite(self.tasks, self.settings)
        return self._suite

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if sum(isinstance(callback, Evaluate) for callback in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise UserError("Two Evaluate callbacks would replace each other's tables. Give one of them all the tasks.")
        if stage != "predict":
            _ = self.suite  # A mistake in the questions is reported before the model is loaded.

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._scorer, self._prepared = None, False

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": STATE_FORMAT_VERSION, "before": self._before}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require_known_format("The checkpoint's Evaluate state", state_dict["format_version"], STATE_FORMAT_VERSION)
        self._before = state_dict["before"]

    def prepare(self, trainer: L.Trainer) -> None:
        module = trainer.lightning_module
        if isinstance(module, AnswersTasks):
            self._scorer = module.task_scorer(self.max_length)
        else:
            tokenizer = required_tokenizer(trainer, self.tokenizer, "Evaluate")
            self._scorer = language_model_scorer(language_model(module, self.model_attr), tokenizer, self.max_length)
        say(*self.suite.prepare(self._scorer))

    def metric_groups(self) -> list[str]:
        return self.suite.names

    def measure(self, trainer: L.Trainer, is_start: bool) -> dict[str, float]:
        assert self._scorer is not None
        with self.arithmetic(trainer, self._scorer.model):
            answers = self.suite.answers(self._scorer)
        results = self.suite.judge(answers)
        if is_start:
            self._before = {"suite": self.suite.fingerprint, "answers": json.dumps(answers)}
            log_table(trainer, "answers_before", results.rows, large=True)
        before = self._results_before()
        table = results.table(before)
        log_table(trainer, "tasks", table, large=True)
        log_table(trainer, "answers", results.rows, large=True)
        if before is not None:
            log_table(trainer, "changed", list(results.changed(before)), large=True, even_if_empty=True)
        return metrics_of(table)

    def _results_before(self) -> TaskResults | None:
        """A checkpoint holds the starting model's answers, which are judged again if the questions are the same."""
        if self._before.get("suite") != self.suite.fingerprint:
            return None
        if self._judged_before is None or self._judged_before[0] != self._before["answers"]:
            answers = [[_restored(answer) for answer in own] for own in json.loads(self._before["answers"])]
            self._judged_before = self._before["answers"], self.suite.judge(answers)
        return self._judged_before[1]


def _restored(answer: Any) -> Any:
    if not isinstance(answer, list):
        return answer
    return Completion(*answer) if isinstance(answer[0], str) else tuple(answer)
