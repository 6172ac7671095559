"""`lightning-lm report`."""

import argparse
from pathlib import Path

from lightning_lm.cli.imports import add_import_argument
from lightning_lm.cli.main import command_parser
from lightning_lm.runs.lookup import find_runs


def main(command: str, arguments: list[str]) -> None:
    parser = command_parser(command)
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        help="a run folder, a checkpoint, a part of one run's name, or a sweep's folder",
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="a page (.html) or a table (.csv, .md, .tex) (default: the run's page, or comparison.html for several)",
    )
    add_metric_argument(parser)
    add_import_argument(parser)
    options = parser.parse_args(arguments)
    runs = find_runs(options.runs)

    from lightning_lm.api.results import report

    written = report(runs, options.output, options.metrics)
    print(written.finding, f"Report: {written.path}", sep="\n")


def add_metric_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--metric",
        dest="metrics",
        action="append",
        default=[],
        metavar="NAME",
        help="a metric to compare, where * stands for any text; may be repeated (default: the workflow's main ones)",
    )
