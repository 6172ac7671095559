"""`lightning_lm.edit`: change facts in a model, and measure the damage."""

import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from lightning_lm.api.evaluate import task_tables
from lightning_lm.api.models import Model, ModelSource
from lightning_lm.console import say
from lightning_lm.data.sources import resolve_source
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.evaluation.scorer import language_model_scorer
from lightning_lm.evaluation.tasks.results import metrics_of
from lightning_lm.evaluation.tasks.suite import Suite, TaskNames, task_names
from lightning_lm.evaluation.tasks.task import TaskSettings
from lightning_lm.files import folder_written_aside, require_free_folder
from lightning_lm.models.loading import DType
from lightning_lm.models.saving import require_savable, save_model
from lightning_lm.models.sharding import require_unsharded
from lightning_lm.ranks import rank_and_size
from lightning_lm.report import write_report
from lightning_lm.report.tasks import as_text, result_table
from lightning_lm.runs.folder import RunFolder
from lightning_lm.runs.registry import class_path
from lightning_lm.training.environment import package_versions
from lightning_lm.workflows.editing.cases import Encoder
from lightning_lm.workflows.editing.mass import conflicts
from lightning_lm.workflows.editing.mass.corpus import Corpus
from lightning_lm.workflows.editing.mass.edited_model import EditedModel
from lightning_lm.workflows.editing.mass.editing import Edited, Editing, require_not_wrecked
from lightning_lm.workflows.editing.mass.history import IN_FORCE, History
from lightning_lm.workflows.editing.mass.report import score_table
from lightning_lm.workflows.editing.mass.result import EditResult, outcome_lines
from lightning_lm.workflows.editing.methods import choice
from lightning_lm.workflows.editing.methods.interface import Method
from lightning_lm.workflows.editing.module import EditingModule
from lightning_lm.workflows.editing.records import Record, given_records, read_records

_UNEDITED = "the unedited model"


def edit(
    model: Model,
    edits: str | Path | Sequence[Any],
    method: str | Method | None = None,
    to: str | Path | None = None,
    *,
    settings: Mapping[str, float] | None = None,
    batch_size: int | None = None,
    layers: Sequence[int] | None = None,
    trace: str | Path | None = None,
    corpus: str | Path | None = None,
    column: str | None = None,
    max_loss_rise: float = 0.5,
    length: int = 12,
    seed: int = 0,
    tasks: TaskNames | None = None,
    include_path: str | Path | None = None,
    shots: int | None = None,
    limit: int | None = None,
    chat: bool = False,
    allow_code: bool = False,
    tokenizer: Any = None,
    dtype: DType | None = None,
    revision: str | None = None,
    ema: bool = True,
    trust_remote_code: bool = False,
    **changes: Any,
) -> EditResult:
    """Edit facts in a model, in place, and return the edited model with its scores.

    It prints what the edits achieved and damaged. In a `with` block, they are undone at its end.

    Args:
        model: A hub name; the path of a model, export or run; or a module or model that is in memory.
        edits: A file or other source, or a list of its rows, or of (prompt, target) or (prompt, target, subject).
        method: "memit", "alphaedit", "rome", "finetune", "mend", or an object with `check` and `prepare`. By default
            a trained editor's own, and otherwise "memit".
        to: A new or empty folder for the edited model and its scores.
        settings: The method's own settings, such as {"steps": 20}.
        batch_size: Make the edits in batches of this many, one after another. By default all at once.
        layers: The layers to edit, counted from 0. By default up to five that end a third of the way up.
        trace: Choose the layers by causal tracing, on the facts of this source that the model knows.
        corpus: Ordinary text, for the key statistics and for measuring the damage. By default the model writes it.
        column: The corpus's column of text.
        max_loss_rise: The edits are refused if they raise the loss on the corpus by more nats for each token.
        length: The tokens of each free continuation. There are more where the target needs them.
        seed: Chooses the prefixes, the order of fine-tuning and the noise of tracing.
        tasks: Compare the model before and after on these, as `evaluate` does with `against`.
        include_path: A folder of more tasks in lm-evaluation-harness's YAML.
        shots: How many solved examples come before a task's question. By default as the task says, or none.
        limit: Ask only so many of each task's first questions.
        chat: Put the tasks' prompts into the model's chat template.
        allow_code: Let a task run its own Python, or code that the model writes.
        tokenizer: A tokenizer or its name, for a model in memory that has none as `tokenizer`.
        dtype: The type of a Hugging Face `model`'s weights. By default float32.
        revision: The branch, tag or commit of `model`.
        ema: Take a checkpoint's averaged weights if it has them.
        trust_remote_code: Let a hub model run its own code.
        changes: Arguments that replace those of a run, such as `pretrained=FOLDER` for a model that has moved.
    """
    if to is not None:
        require_free_folder(Path(to))
    require_at_least(1, batch_size=batch_size, length=length)
    require_at_least(0, max_loss_rise=max_loss_rise)
    if layers is not None and trace is not None:
        raise UserError("layers and trace both choose the layers to edit. Leave one out.")
    choice.require_method(method, settings or {})
    records = _records(edits)
    conflicts.require_no_contradiction(records)
    facts = None if trace is None else read_records(resolve_source(trace, "trace"), Counter(), needs_target=False)
    asking = TaskSettings(str(include_path) if include_path else None, shots, limit, chat, allow_code=allow_code)
    if tasks is None and asking != TaskSettings():
        raise UserError("include_path, shots, limit, chat and allow_code are for tasks. Name some, or leave them out.")
    suite = None if tasks is None else Suite(tasks, asking)
    if suite and {"edit", "earlier"} & set(suite.names):
        raise UserError("A task is named edit or earlier, as the edits' own scores are. Rename its file.")

    loading: dict[str, Any] = {"dtype": dtype, "revision": revision, "ema": ema, "trust_remote_code": trust_remote_code}
    source = ModelSource(model, tokenizer, changes=changes, **loading)
    if "sequential" in changes:
        raise UserError("sequential is the command's name for batch_size=1. Pass that.")
    holder, identity = source.load()
    network, tokenizer = source.language_model(holder)
    require_unsharded(network, "be edited")
    scorer = language_model_scorer(network, tokenizer)
    chosen = choice.method_for(holder, source.name, method, settings or {})
    if to is not None:
        require_savable(network, source.name)
    history = History.of(network, _folder_of(model, network))
    encoder, earlier = Encoder.of(network.config, tokenizer), conflicts.not_replaced(history.records, records)
    text = Corpus(network, encoder, corpus, column, history.unedited, history.own_text)
    edited = EditedModel(
        network, encoder, text, earlier, seed, layers, wants_trace=trace is not None, edits=len(records)
    )
    if replaced := len(history.records) - len(earlier):
        edited.notes.append(f"{replaced:,} of the model's {len(history.records):,} earlier edits are replaced.")
    editing = Editing(edited, chosen, records, length)
    say(*suite.prepare(scorer) if suite else ())

    with ExitStack() as on_error:
        on_error.callback(edited.undo)
        tasks_before = suite.judge(suite.answers(scorer)) if suite else None
        found = editing.run(batch_size, facts)
        is_saved = to is not None and found.loss_rise + history.loss_rise <= max_loss_rise
        say(
            *outcome_lines(found.outcomes, is_saved),
            "",
            as_text(score_table(found.tables["scores"], found.metrics, text.name)),
        )
        require_not_wrecked(found.loss_rise, history.loss_rise, max_loss_rise, text.name)
        if suite:
            found.tables.update(task_tables(suite.judge(suite.answers(scorer)), tasks_before))
            found.metrics.update(metrics_of(found.tables["tasks"]))
            say("", as_text(result_table(found.tables["tasks"], _UNEDITED)))
        rise = history.loss_rise + found.loss_rise
        now = History([*earlier, *records], rise, text.cache.unedited, History.mark(network), text.own_text)
        if to is not None and rank_and_size()[0] == 0:
            config = {"model": source.name, "edits": str(edits) if isinstance(edits, str | Path) else None}
            config |= choice.described(chosen)
            own = {
                "batch_size": batch_size,
                "layers": None if layers is None else edited.layers(),
                "trace": trace and str(trace),
            }
            own |= {"corpus": text.name, "column": column, "seed": seed, "dtype": dtype}
            compared = {"tasks": task_names(tasks), "against": _UNEDITED, **vars(asking)} if tasks else {}
            _save(Path(to), edited, found, now, {**compared, **config, **own}, identity)
        on_error.pop_all()

    def undo() -> None:
        if IN_FORCE.get(network) is not now and edited.changed:
            raise UserError("Later edits lie on top of these. Undo those first.")
        if edited.changed:
            edited.undo()
            IN_FORCE[network] = history

    IN_FORCE[network] = now
    return EditResult(network, tokenizer, found.metrics, found.outcomes, undo)


def _records(edits: str | Path | Sequence[Any]) -> list[Record]:
    if isinstance(edits, str | Path):
        return list(read_records(resolve_source(edits, "edits"), Counter()))
    return given_records(edits)


def _folder_of(model: Model, network: Any) -> Path | None:
    """Return the folder that the weights were loaded from, which may be one that `edit` wrote."""
    name = getattr(network, "name_or_path", "") if model is network or not isinstance(model, nn.Module) else ""
    is_own = model is network or Path(name) == Path(str(model))  # A run may have trained them further.
    return Path(name) if name and is_own and Path(name).is_dir() else None


def _save(
    to: Path, edited: EditedModel, found: Edited, history: History, config: dict[str, Any], identity: dict[str, Any]
) -> None:
    with folder_written_aside(to) as path:
        save_model(edited.model, path)
        edited.encoder.tokenizer.save_pretrained(path)
        run = RunFolder(path)
        # The module's sections draw the page, here and in `report`.
        record = {"id": secrets.token_hex(6), "stage": "edit", "module": class_path(EditingModule), "finished": True}
        run.update_record(**record, models=identity, edited_layers=edited.changed, packages=package_versions())
        history.write(run, found.outcomes)
        run.write_config(config)
        run.write_summary(found.metrics)
        for name, rows in found.tables.items():
            run.write_table(name, rows)
        write_report([run], sections=EditingModule.report_sections)
    say("", f"Saved the edited model to {to}", f"Report: {RunFolder(to).report_file}")
