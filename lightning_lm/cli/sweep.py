"""`lightning-lm sweep`."""

import sys
from pathlib import Path

from lightning_lm.cli.main import command_parser
from lightning_lm.cli.report import add_metric_argument
from lightning_lm.cli.trainer import find_recipes
from lightning_lm.errors import UserError


def main(command: str, arguments: list[str]) -> None:
    parser = command_parser(command)
    parser.epilog = "Any other option is one of fit's, such as --data.train my.txt, and holds for every point."
    parser.add_argument("-c", "--config", action="append", required=True, metavar="RECIPE", help="a recipe or overlay")
    parser.add_argument(
        "--grid", action="append", default=[], metavar="KEY=A,B", help="an option of fit, and its values"
    )
    parser.add_argument("--to", type=Path, required=True, metavar="DIR", help="a new folder, or the same sweep's")
    parser.add_argument("--jobs", type=int, metavar="N", help="the most points at once (default: one a core or GPU)")
    parser.add_argument(
        "--slurm", nargs="+", action="extend", metavar="KEY=VALUE", help="submit with these options of sbatch"
    )
    add_metric_argument(parser)
    given, options = parser.parse_known_args(arguments)
    find_recipes(given.config)
    grid = _grid(given.grid)
    slurm = given.slurm and {key: value or True for key, _, value in (word.partition("=") for word in given.slurm)}

    from lightning_lm.api.sweep import sweep

    try:
        outcome = sweep(given.config, grid, given.to, options, given.jobs, slurm, given.metrics)
    except KeyboardInterrupt:
        print("The sweep is stopped. The same command goes on with it.", file=sys.stderr)
        sys.exit(130)
    if outcome.report:
        print("", outcome.report.finding, f"Report: {outcome.report.path}", sep="\n")
    if failed := outcome.failed:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in failed.items())
        total = len(failed) + len(outcome.runs)
        raise UserError(f"{len(failed)} of {total} points failed. The same command tries them again.{reasons}")


def _grid(words: list[str]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for word in words:
        key, _, text = word.partition("=")
        key, values = key.strip().lstrip("-"), _values(text)
        if not key or not all(values):
            raise UserError(f"--grid {word!r} has an empty name or value: expected one such as model.width=32,64.")
        if key in grid:
            raise UserError(f"--grid has {key} twice. Give all its values at once, as in {key}=A,B.")
        grid[key] = values
    return grid


def _values(text: str) -> list[str]:
    """Split at the commas outside brackets, so that a value may be a list."""
    values, depth = [""], 0
    for character in text:
        depth += (character in "[{") - (character in "]}")
        if character == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += character
    return [value.strip() for value in values]
