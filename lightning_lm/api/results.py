"""`results` and `report`: the numbers of some runs as a DataFrame, a page or a table."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_lm.capabilities import Reports
from lightning_lm.errors import UserError
from lightning_lm.report import Report, write_report
from lightning_lm.report.page import write_table
from lightning_lm.report.runs import load_runs
from lightning_lm.report.table_files import TABLE_SUFFIXES
from lightning_lm.runs import registry
from lightning_lm.runs.folder import RunFolder
from lightning_lm.runs.lookup import Runs, find_runs
from lightning_lm.runs.sweep_folder import SweepFolder

if TYPE_CHECKING:
    import pandas as pd


def results(runs: Runs) -> pd.DataFrame:
    """Return a DataFrame with a row for each run, and a column for each setting and each metric's final value.

    The index is the run's name. Settings are named as on the command line (`model.width`), and metrics as in
    `summary.json` (`val/loss`). The columns `finished`, `step` and `parameters` come first. A run that is not finished
    has the last values that it logged.

    Args:
        runs: A run, a sweep's folder, a folder of runs or a glob, or a list of these.
    """
    import pandas as pd

    loaded = load_runs(find_runs(runs))
    index = pd.Index([run.name for run in loaded], name="run")
    facts = [{"finished": run.finished, "step": run.steps, "parameters": run.parameters} for run in loaded]
    parts = facts, [dict(run.settings) for run in loaded], [dict(run.final) for run in loaded]
    frame = pd.concat([pd.DataFrame(rows, index) for rows in parts], axis="columns")
    return frame.loc[:, ~frame.columns.duplicated()]


def report(runs: Runs, output: str | Path | None = None, metrics: Sequence[str] = ()) -> Report:
    """Write a page on one run or several, or a table of their results, with seeds as a mean and its 95% interval.

    Args:
        runs: A run, a sweep's folder, a folder of runs or a glob, or a list of these.
        output: A file that ends in `.html`, `.csv`, `.md` or `.tex`. By default it is a run's own page, or
            `comparison.html` for several.
        metrics: The metrics in a table, or those that a page plots against the settings. A `*` stands for any text.
            By default they are the workflow's main ones, and in CSV all but the times.
    """
    folders = find_runs(runs)
    if output is None and len(folders) > 1:
        output = "comparison.html"
    output = None if output is None else Path(output)
    if output and not output.is_dir() and output.suffix.lower() not in (".html", ".htm", *TABLE_SUFFIXES):
        raise UserError(
            f"output={output}: expected a name that ends in .html for a page, or .csv, .md or .tex for a table."
        )
    metrics = [metrics] if isinstance(metrics, str) else metrics
    sections = list(dict.fromkeys(section for run in folders for section in _own_sections(run)))
    notices = _missing_points(folders)
    for notice in notices:
        print(notice, file=sys.stderr)
    if output and output.suffix.lower() in TABLE_SUFFIXES:
        return write_table(folders, output, sections, metrics)
    return write_report(folders, output, sections, metrics, notices)


def _missing_points(runs: Sequence[RunFolder]) -> list[str]:
    """Return a notice for each sweep that is reported on as a whole, and has points with no run."""
    sweeps = [SweepFolder(parent) for parent in dict.fromkeys(run.path.parent for run in runs)]
    whole = [sweep for sweep in sweeps if sweep.holds_sweep() and set(sweep.runs()) <= set(runs)]
    return [
        f"These points of {sweep.path.name} failed before their first step, or have not begun: {', '.join(missing)}."
        for sweep in whole
        if (missing := sweep.missing())
    ]


def _own_sections(run: RunFolder) -> Sequence[Any]:
    record = run.record()
    stored = record.get("module", "")
    if record.get("has_own_sections"):  # A page without them would have another finding.
        return registry.required_class(stored, run.path).report_sections
    kind = registry.known_class(stored)
    return kind.report_sections if isinstance(kind, Reports) else ()
