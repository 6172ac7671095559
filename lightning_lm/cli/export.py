"""`lightning-lm export`."""

import inspect
from pathlib import Path

from lightning_lm.capabilities import Exports
from lightning_lm.cli.main import add_run_arguments, command_parser
from lightning_lm.cli.runs import add_moved_model_arguments, load_module
from lightning_lm.errors import UserError
from lightning_lm.files import require_free_folder


def main(command: str, arguments: list[str]) -> None:
    parser = command_parser(command)
    add_run_arguments(parser)
    add_moved_model_arguments(parser)
    parser.add_argument("--to", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--merge", action="store_true", help="instruction tuning: write a whole model, with the tuning in it"
    )
    options = parser.parse_args(arguments)
    require_free_folder(options.to)
    module = load_module(options, Exports, on_cpu=True)
    if options.merge and "merge" not in inspect.signature(module.export).parameters:
        raise UserError(f"--merge has no meaning for {type(module).__name__}, whose export is whole. Leave it out.")
    module.export(options.to, **({"merge": True} if options.merge else {}))
    print(f"Exported to {options.to}")
