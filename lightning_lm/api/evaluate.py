"""`lightning_lm.evaluate`: any model on any task."""

import gc
import secrets
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning_lm.api.models import Model, ModelSource
from lightning_lm.console import say
from lightning_lm.evaluation.scorer import Scorer
from lightning_lm.evaluation.tasks.results import TaskResults, metrics_of
from lightning_lm.evaluation.tasks.suite import Suite, TaskNames, require_harness, task_names
from lightning_lm.evaluation.tasks.task import TaskSettings
from lightning_lm.files import folder_written_aside, require_free_folder
from lightning_lm.models.loading import DType, Quantization
from lightning_lm.ranks import rank_and_size
from lightning_lm.report import write_report
from lightning_lm.report.tasks import as_text, result_table
from lightning_lm.runs.folder import RunFolder
from lightning_lm.training.environment import package_versions


def evaluate(
    model: Model,
    tasks: TaskNames,
    to: str | Path | None = None,
    *,
    against: Model | None = None,
    include_path: str | Path | None = None,
    shots: int | None = None,
    limit: int | None = None,
    chat: bool = False,
    answer_length: int | None = None,
    max_length: int | None = None,
    allow_code: bool = False,
    seed: int = 1234,
    tokenizer: Any = None,
    dtype: DType | None = None,
    revision: str | None = None,
    quantization: Quantization | None = None,
    ema: bool = True,
    trust_remote_code: bool = False,
    **changes: Any,
) -> dict[str, float]:
    """Measure a model on tasks, and return the results as `<task>/<metric>`, each with its `_low` and `_high`.

    It also prints them as a table.

    Args:
        model: A hub name; the path of a model, export, run or checkpoint; or a module or model that is in memory.
        tasks: Names of lm-evaluation-harness's tasks, its YAML files, or files of your own questions.
        to: A new or empty folder, which becomes a run folder with each question's answer.
        against: Another model to put the same questions to. Each metric then has its paired `_change` from that one.
        include_path: A folder of more tasks in the harness's YAML.
        shots: How many solved examples come before a question. By default as the task says, or none.
        limit: Ask only so many of each task's first questions.
        chat: Put the prompts into the model's chat template.
        answer_length: The most tokens of a written answer. By default as the task says, or 256.
        max_length: The most tokens that the model reads. By default its own limit.
        allow_code: Let a task run its own Python, or code that the model writes.
        seed: Chooses the examples, and the tokens of a task that samples. The default is the harness's.
        tokenizer: A tokenizer or its name, for a model in memory that has none as `tokenizer`.
        dtype: The type of a Hugging Face `model`'s weights. By default float32.
        revision: The branch, tag or commit of `model`.
        quantization: Load `model` in "8bit" or "4bit".
        ema: Take a checkpoint's averaged weights if it has them.
        trust_remote_code: Let a hub model run its own code.
        changes: Arguments that replace those of a run, such as `pretrained=FOLDER` for a model that has moved.
    """
    if to is not None:
        require_free_folder(Path(to))
    folder = None if include_path is None else str(include_path)
    settings = TaskSettings(folder, shots, limit, chat, answer_length, allow_code, seed)
    suite = Suite(tasks, settings)
    source = ModelSource(model, tokenizer, max_length, dtype, revision, quantization, ema, trust_remote_code, changes)
    other = None
    if against is not None:
        other = source.beside(against)
        _check_early(suite, other.open()[0])

    identities: dict[str, Any] = {}
    results = _results(suite, source, identities)
    before = _results(suite, other, identities, f"For {other.name}: ") if other else None
    tables = task_tables(results, before)
    say(as_text(result_table(tables["tasks"], other.name if other else "")))
    if to is not None and rank_and_size()[0] == 0:
        config = {"model": source.name, "against": other and other.name, "tasks": task_names(tasks), **asdict(settings)}
        config |= {"max_length": max_length, "dtype": dtype, "quantization": quantization, "ema": ema}
        say(*_write_run(Path(to), config, identities, tables))
    return metrics_of(tables["tasks"])


def harness_model(model: Model, tokenizer: Any = None, **options: Any) -> Any:
    """Return a model for lm-evaluation-harness's own `simple_evaluate`.

    Args:
        model: A hub name; the path of a model, export, run or checkpoint; or a module or model that is in memory.
        tokenizer: A tokenizer or its name, for a model in memory that has none as `tokenizer`.
        options: `max_length`, `dtype`, `revision`, `quantization`, `ema` and `trust_remote_code`, as in `evaluate`.
    """
    require_harness("harness_model")
    from lightning_lm.evaluation.tasks.harness_model import HarnessModel

    return HarnessModel(ModelSource(model, tokenizer, **options).open()[0])


def task_tables(results: TaskResults, before: TaskResults | None) -> dict[str, list[dict[str, Any]]]:
    """Return the tables that a run folder has of some tasks, by name."""
    tables = {"tasks": results.table(before), "answers": results.rows}
    if before is not None:
        tables |= {"answers_before": before.rows, "changed": list(results.changed(before))}
    return tables


def _check_early(suite: Suite, other: Scorer) -> None:
    """Whatever is wrong with the other model shows now, and not after the first one's work."""
    suite.context = other.max_length
    if other.tokenizer.chat_template or not suite.settings.chat:  # Otherwise its prompts come from the first.
        suite.prepare(other)


def _results(suite: Suite, source: ModelSource, identities: dict[str, Any], whose: str = "") -> TaskResults:
    gc.collect()  # Only one model is in memory at a time, and a module is in reference cycles.
    scorer, identity = source.open()
    identities |= identity
    suite.context = min(scorer.max_length, suite.context or scorer.max_length)
    say(*(whose + note for note in suite.prepare(scorer)))
    return suite.judge(suite.answers(scorer))


def _write_run(
    to: Path,
    config: dict[str, Any],
    identities: dict[str, Any],
    tables: dict[str, list[dict[str, Any]]],
) -> list[str]:
    """Write the run folder, and return what to tell the user."""
    with folder_written_aside(to) as path:
        run = RunFolder(path)
        record = {"id": secrets.token_hex(6), "stage": "evaluate", "finished": True}
        run.update_record(**record, models=identities, packages=package_versions())
        run.write_config(config)
        run.write_summary(metrics_of(tables["tasks"]))
        for name, rows in tables.items():
            run.write_table(name, rows)
        finding = write_report([run]).finding
    return ["", finding, f"Report: {RunFolder(to).report_file}"]
