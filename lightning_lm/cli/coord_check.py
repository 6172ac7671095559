"""`lightning-lm coord-check`."""

import sys
from pathlib import Path

from lightning_lm.capabilities import ChecksCoordinates
from lightning_lm.cli.main import command_parser
from lightning_lm.cli.run_names import claim_folder, default_name
from lightning_lm.cli.runs import require_capability
from lightning_lm.cli.trainer import as_config, find_recipes
from lightning_lm.files import folder_written_aside, require_free_folder


def main(command: str, arguments: list[str]) -> None:
    parser = command_parser(command)
    parser.add_argument("-c", "--config", action="append", required=True, metavar="RECIPE")
    parser.add_argument("--output", type=Path, metavar="DIR", help="a new or empty folder (default: one under runs/)")
    given, options = parser.parse_known_args(arguments)
    if given.output:
        require_free_folder(given.output)
    recipes = [word for file in find_recipes(given.config) for word in ("--config", as_config(file))]

    from lightning_lm.cli.recipe_cli import PartsCLI

    parts = PartsCLI([*recipes, *options], run=False)
    require_capability(type(parts.model), ChecksCoordinates, "The recipe")
    check = parts.model.check_coordinates(parts.datamodule)
    output = given.output or claim_folder(default_name(command, given.config, options)).path
    with folder_written_aside(output) as folder:
        check.write(folder)
    print(check.finding(), f"Plot: {output / 'coord_check.svg'}", f"Table: {output / 'coord_check.csv'}", sep="\n")
    if not check.passed:
        sys.exit(1)
