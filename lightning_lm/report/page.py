"""Builds the sections, and writes the page and its plots."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2

from lightning_lm.errors import UserError
from lightning_lm.files import write_text
from lightning_lm.report.audit import audit_sections
from lightning_lm.report.blocks import Plot, Section, SectionBuilder
from lightning_lm.report.comparison import comparison_section, main_metrics
from lightning_lm.report.conditions import group_conditions, metric_names, repeated_runs
from lightning_lm.report.extraction import examples_section, membership_section, recitation_section
from lightning_lm.report.mmlu import mmlu_section, mmlu_subjects_section
from lightning_lm.report.pictures import pictures_section
from lightning_lm.report.plot_files import save_plots
from lightning_lm.report.runs import LoadedRun, load_runs
from lightning_lm.report.samples import samples_section
from lightning_lm.report.sections import (
    canary_section,
    capacity_section,
    loss_section,
    numbers_section,
    settings_section,
)
from lightning_lm.report.table_files import write_table_file
from lightning_lm.report.tasks import tasks_section
from lightning_lm.report.wording import counted, printable, visible_whitespace
from lightning_lm.runs.folder import RunFolder, framed_page
from lightning_lm.runs.ownership import is_page, require_own_output, signed

_BUILT_IN_SECTIONS: tuple[SectionBuilder, ...] = (
    canary_section,  # A run with canaries is about them, so they give its finding.
    recitation_section,
    capacity_section,
    membership_section,
    examples_section,
    tasks_section,
    mmlu_section,
    pictures_section,
    loss_section,
    samples_section,
    mmlu_subjects_section,
    numbers_section,
    settings_section,
)


@dataclass(frozen=True)
class Report:
    """A page or table that has been written, and its finding. A page shows itself in a notebook."""

    path: Path
    finding: str

    def _repr_html_(self) -> str | None:
        return framed_page(self.path)


def write_report(
    runs: Sequence[RunFolder],
    output: Path | None = None,
    sections: Sequence[SectionBuilder] = (),
    metrics: Sequence[str] = (),
    notices: Sequence[str] = (),
) -> Report:
    """Write one self-contained page on `runs`, and its plots as files in a folder beside it.

    `sections` come before the built-in ones, so the first of them that has a finding gives the page's.
    `metrics` are those to plot against the settings that differ, and `notices` stand under the finding.
    """
    loaded = load_runs(runs)
    output = _output_file(loaded, output)
    built = _sections(loaded, sections, metrics)
    finding = printable(_finding(loaded, built))
    # The page's own finding is not repeated under a title, which can leave a section with nothing to show.
    shown = [section for section in built if any(section.blocks) or section.finding not in (None, finding)]
    plots = save_plots([block for section in shown for block in section.blocks if isinstance(block, Plot)], output)
    page = _template().render(
        title=loaded[0].name if len(loaded) == 1 else f"Comparison of {len(loaded)} runs",
        facts=list(_facts(loaded[0])) if len(loaded) == 1 else [],
        finding=finding,
        notices=[*notices, *_notices(loaded)],
        sections=shown,
        saved=lambda plot: plots[id(plot)],
    )
    write_text(output, signed(printable(page)))
    return Report(output, finding)


def write_table(
    runs: Sequence[RunFolder], output: Path, sections: Sequence[SectionBuilder] = (), metrics: Sequence[str] = ()
) -> Report:
    """Write a table with a row for each condition. By default CSV has every metric but the times."""
    loaded = load_runs(runs)
    built = _sections(loaded, sections, metrics)
    chosen = main_metrics(loaded, built, metrics)
    if not metrics and (not chosen or output.suffix.lower() == ".csv"):
        chosen = list(dict.fromkeys(chosen + [name for name in metric_names(loaded) if not name.startswith("perf/")]))
    write_table_file(output, group_conditions(loaded), chosen)
    return Report(output, printable(_finding(loaded, built)))


def _sections(runs: Sequence[LoadedRun], builders: Sequence[SectionBuilder], metrics: Sequence[str]) -> list[Section]:
    own = [section for section in (*(build(runs) for build in builders), *audit_sections(runs)) if section]
    built_in = [section for build in _BUILT_IN_SECTIONS if (section := build(runs))]
    comparison = comparison_section(runs, main_metrics(runs, own + built_in, metrics))
    built = [*own, *filter(None, [comparison]), *built_in]
    if len(runs) == 1 and runs[0].not_finite:
        return [replace(section, finding=None) for section in built]
    return built


def _output_file(runs: Sequence[LoadedRun], output: Path | None) -> Path:
    if not runs:
        raise UserError("runs=[]: expected at least one run folder to report on.")
    if output is None and len(runs) > 1:
        raise UserError(f"output=None: a page on {len(runs)} runs needs a file of its own, such as comparison.html.")
    output = runs[0].folder.report_file if output is None else Path(output)
    if output.is_dir():
        raise UserError(f"output={output} is a folder: expected a file, such as {output / 'comparison.html'}.")
    if output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"output={output}: a report is a page, so expected a name that ends in .html or .htm.")
    require_own_output(output, is_page, "a page")
    return output


def _finding(runs: Sequence[LoadedRun], sections: Sequence[Section]) -> str:
    if len(runs) == 1 and runs[0].not_finite:
        return f"This run has no result: its last evaluation gave no finite {', '.join(runs[0].not_finite)}."
    return next((section.finding for section in sections if section.finding), _no_finding(runs))


def _no_finding(runs: Sequence[LoadedRun]) -> str:
    subject = "This run has" if len(runs) == 1 else "These runs have"
    if any(run.final for run in runs):
        return f"{subject} no loss or other headline result; the page lists the numbers that were logged."
    return f"{subject} logged no numbers."


def _facts(run: LoadedRun) -> Iterator[str]:
    if module := run.record.get("module"):
        yield module.rpartition(".")[2]
    if run.parameters:
        yield counted(run.parameters, "parameter")
    if run.only_measures:
        yield f"{run.stage}, with no training"
    elif run.steps is not None:
        yield counted(run.steps, "step")


def _notices(runs: Sequence[LoadedRun]) -> Iterator[str]:
    for run in runs:
        if left_out := {split: count for split, count in run.record.get("left_out", {}).items() if count}:
            counts = " and ".join(f"{counted(count, 'row')} of {split}" for split, count in left_out.items())
            yield f"The held-out figures of {run.name} leave out {counts}, for overlap with the training set."
        if run.not_finite:
            yield f"{run.name} is broken: its last evaluation gave no finite {', '.join(run.not_finite)}."
        elif not run.finished:
            reached = (
                "" if run.steps is None else f" Its numbers are the last that it logged, up to step {run.steps:,}."
            )
            apart = " It is averaged with no other run." if len(runs) > 1 else ""
            yield f"{run.name} is unfinished: it is still running, or it was stopped.{reached}{apart}"
    if len({run.record.get("module") for run in runs} - {None}) > 1:
        yield "These runs are of different modules, so their losses may measure different things."
    for original, repeat in repeated_runs(runs):
        yield (
            f"{original.name} and {repeat.name} have the same settings and the same seed. "
            "They are not independent replicates, and are shown apart."
        )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lightning_lm.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["visible_whitespace"] = visible_whitespace
    environment.filters["kind"] = lambda block: type(block).__name__
    return environment.get_template("page.html.jinja")
