"""`lightning-lm report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_lm.capabilities import Reports
from lightning_lm.cli.imports import add_import_argument
from lightning_lm.cli.main import command_parser
from lightning_lm.runs import registry
from lightning_lm.runs.folder import RunFolder
from lightning_lm.runs.lookup import find_run


def main(command: str, arguments: list[str]) -> None:
    parser = command_parser(command)
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a run folder, a checkpoint, or a part of one run's name"
    )
    parser.add_argument("--output", type=Path, help="the page (default: the run's own, or comparison.html for several)")
    add_import_argument(parser)
    options = parser.parse_args(arguments)
    runs = [find_run(run) for run in options.runs]

    from lightning_lm.report import write_report

    sections = dict.fromkeys(section for run in runs for section in _own_sections(run))
    report = write_report(runs, options.output or (Path("comparison.html") if len(runs) > 1 else None), list(sections))
    print(report.finding, f"Report: {report.path}", sep="\n")


def _own_sections(run: RunFolder) -> Sequence[Any]:
    record = run.record()
    stored = record.get("module", "")
    if record.get("has_own_sections"):  # A page without them would have another finding.
        return registry.required_class(stored, run.path).report_sections
    kind = registry.known_class(stored)
    return kind.report_sections if isinstance(kind, Reports) else ()
