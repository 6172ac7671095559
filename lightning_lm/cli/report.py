"""`lightning-lm report`."""

from pathlib import Path

from lightning_lm.cli.main import command_parser
from lightning_lm.cli.runs import workflow_class
from lightning_lm.runs.lookup import find_run


def main(command: str, arguments: list[str]) -> None:
    parser = command_parser(command)
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a run folder, a checkpoint, or a part of one run's name"
    )
    parser.add_argument("--output", type=Path, help="the page (default: the run's own, or comparison.html for several)")
    options = parser.parse_args(arguments)
    runs = [find_run(run) for run in options.runs]

    from lightning_lm.report import write_report

    workflows = [workflow_class(run.record().get("module", "").rpartition(".")[2]) for run in runs]
    sections = dict.fromkeys(section for kind in workflows for section in getattr(kind, "report_sections", ()))
    report = write_report(runs, options.output or (Path("comparison.html") if len(runs) > 1 else None), list(sections))
    print(report.finding, f"Report: {report.path}", sep="\n")
