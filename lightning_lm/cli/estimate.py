"""`lightning-lm estimate`."""

from typing import Any

from lightning_lm.cli.imports import add_import_argument
from lightning_lm.cli.main import command_parser
from lightning_lm.cli.trainer import as_config, find_recipes
from lightning_lm.errors import UserError


def main(command: str, arguments: list[str]) -> None:
    parser = command_parser(command)
    parser.epilog = "Any other option is one of fit's, such as --data.batch_size 2."
    parser.add_argument("-c", "--config", action="append", required=True, metavar="RECIPE", help="a recipe or overlay")
    parser.add_argument("--devices", type=int, metavar="N", help="GPUs on each node (default: the recipe's number)")
    add_import_argument(parser)
    given, options = parser.parse_known_args(arguments)
    recipes = [word for file in find_recipes(given.config) for word in ("--config", as_config(file))]

    from lightning_lm.api.estimate import estimate
    from lightning_lm.cli.recipe_cli import PartsCLI

    parts = PartsCLI([*recipes, *options], run=False)
    if parts.datamodule is None:
        raise UserError("There is no data module. Start from a recipe, as in: -c memorization/gpu")
    trainer = {**parts.config_init["trainer"]}
    trainer["devices"] = _count(trainer["devices"]) if given.devices is None else given.devices
    print(estimate(parts.model, parts.datamodule, **trainer))


def _count(devices: Any) -> int:
    if isinstance(devices, list):
        return len(devices)
    if not str(devices).isdigit():
        raise UserError(f"The recipe has devices={devices!r}, which depends on the machine. Give --devices N.")
    return int(devices)
