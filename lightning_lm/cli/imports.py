"""`--import MODULE`, and the check that a run's stored recipe imports nothing by itself."""

import argparse
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_lm.errors import UserError
from lightning_lm.runs import registry

_OWN_DEPENDENCIES = ("lightning_lm", "lightning", "torch")


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or .py file that defines your own workflow or callback",
    )


def import_named(arguments: list[str]) -> list[str]:
    """Import what each `--import` names, and return the other arguments."""
    parser = argparse.ArgumentParser("lightning-lm", add_help=False, allow_abbrev=False)
    add_import_argument(parser)
    given, others = parser.parse_known_args(arguments)
    for name in given.imports:
        _import(name)
    return others


def require_imported(recipe: Any, run: Path) -> None:
    """Refuse a stored recipe that names a class whose import nobody has asked for."""
    trusted = {*_OWN_DEPENDENCIES, *(entry.module.partition(".")[0] for entry in registry.registered())}
    for path in _class_paths(recipe):
        module = path.rpartition(".")[0]
        if module and module not in sys.modules and module.partition(".")[0] not in trusted:
            raise registry.not_imported(path, run)


def _import(name: str) -> None:
    folder, module = (Path(name).parent, Path(name).stem) if name.endswith(".py") else (Path(), name)
    sys.path.insert(0, str(folder.resolve()))
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # The user's own code lacks something.
            raise
        raise UserError(
            f"--import {name}: there is no such module or file. Name one such as my_workflow.py."
        ) from error


def _class_paths(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if isinstance(value.get("class_path"), str):
            yield value["class_path"]
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _class_paths(item)
