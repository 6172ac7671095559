"""Builds the sections, and writes the page and its plots."""

import base64
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2

from lightning_lm.errors import UserError
from lightning_lm.files import write_text
from lightning_lm.report.audit import audit_sections
from lightning_lm.report.blocks import Plot, Section, SectionBuilder
from lightning_lm.report.comparison import comparison_section
from lightning_lm.report.conditions import repeated_runs
from lightning_lm.report.extraction import examples_section, membership_section, recitation_section
from lightning_lm.report.mmlu import mmlu_section, mmlu_subjects_section
from lightning_lm.report.pictures import pictures_section
from lightning_lm.report.runs import LoadedRun, load_runs
from lightning_lm.report.samples import samples_section
from lightning_lm.report.sections import (
    canary_section,
    capacity_section,
    loss_section,
    numbers_section,
    settings_section,
)
from lightning_lm.report.style import render_svg
from lightning_lm.report.tasks import tasks_section
from lightning_lm.report.wording import counted, printable, visible_whitespace
from lightning_lm.runs.folder import RunFolder
from lightning_lm.runs.ownership import is_page, is_plot_of, may_write, require_own_output, signed

_BUILT_IN_SECTIONS: tuple[SectionBuilder, ...] = (
    comparison_section,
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
_LONGEST_PLOT_NAME = 80


@dataclass(frozen=True)
class Report:
    path: Path
    finding: str


@dataclass(frozen=True)
class _SavedPlot:
    file: str  # from the page's folder
    data_url: str


def write_report(
    runs: Sequence[RunFolder], output: Path | None = None, sections: Sequence[SectionBuilder] = ()
) -> Report:
    """Write one self-contained page on `runs`, and its plots as SVG files in a folder beside it.

    `sections` come before the built-in ones, so the first of them that has a finding gives the page's.
    """
    loaded = load_runs(runs)
    output = _output_file(loaded, output)
    own, built_in = ([build(loaded) for build in builders] for builders in (sections, _BUILT_IN_SECTIONS))
    built = [section for section in (*own, *audit_sections(loaded), *built_in) if section is not None]
    if len(loaded) == 1 and loaded[0].not_finite:
        built = [replace(section, finding=None) for section in built]
    finding = printable(_finding(loaded, built))
    # The page's own finding is not repeated under a title, which can leave a section with nothing to show.
    shown = [section for section in built if any(section.blocks) or section.finding not in (None, finding)]
    plots = _save_plots(shown, output)
    page = _template().render(
        title=loaded[0].name if len(loaded) == 1 else f"Comparison of {len(loaded)} runs",
        facts=list(_facts(loaded[0])) if len(loaded) == 1 else [],
        finding=finding,
        notices=list(_notices(loaded)),
        sections=shown,
        saved=lambda plot: plots[id(plot)],
    )
    write_text(output, signed(printable(page)))
    return Report(output, finding)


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


def _save_plots(sections: Sequence[Section], page: Path) -> dict[int, _SavedPlot]:
    """Write the plots beside the page. One whose name is taken by a file of the user's gets the next free name."""
    folder = page.with_name("plots" if page.name == "report.html" else f"{page.stem}_plots")
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, and the page's plots need a folder of that name. Move it away.")
    saved = {}
    taken: set[str] = set()
    for plot in (block for section in sections for block in section.blocks if isinstance(block, Plot)):
        # A name can hold a user's group name, with slashes in it, or differ from another only in case.
        stem = name = re.sub(r"[^a-z0-9_-]+", "-", plot.name.lower())[:_LONGEST_PLOT_NAME] or "plot"
        copies = 1
        while name in taken or not may_write(folder / f"{name}.svg", is_plot_of(page)):
            copies += 1
            name = f"{stem}-{copies}"
        taken.add(name)
        svg = signed(render_svg(plot))
        write_text(folder / f"{name}.svg", svg)
        # As an image, each SVG keeps its ids and styles to itself.
        data_url = "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
        saved[id(plot)] = _SavedPlot(f"{folder.name}/{name}.svg", data_url)
    return saved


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
