"""`lightning-lm fit|validate|test|predict`: finds the recipes, then hands over to LightningCLI."""

import argparse
import traceback
from pathlib import Path

import yaml

from lightning_lm.cli.imports import require_imported
from lightning_lm.cli.recipes import find_recipe
from lightning_lm.cli.run_names import default_name
from lightning_lm.errors import UserError
from lightning_lm.runs.lookup import find_run
from lightning_lm.runs.migrations import is_old_audit, migrated_config


def main(command: str, arguments: list[str]) -> None:
    # Read ahead of LightningCLI, whose import takes seconds, so that a mistyped recipe is reported at once.
    given, options = split_recipes(command, arguments)
    recipes = given.config
    if (
        not recipes
        and given.ckpt_path not in (None, "last")
        and not any(o.startswith("--model=") or o == "--model" for o in options)
    ):
        run = find_run(given.ckpt_path)
        recipes = [str(run.path / "config.yaml")]
        require_imported(yaml.safe_load(find_recipes(recipes)[0].read_bytes()), run.path)
    if not recipes and not options:
        raise UserError(f"`{command}` needs a recipe, as in: lightning-lm {command} -c memorization/quickstart")
    _run(command, find_recipes(recipes), options, given.ckpt_path, default_name(command, recipes, options))


def _run(command: str, files: list[Path], options: list[str], ckpt_path: str | None, name: str) -> None:
    from lightning_lm.cli.lightning_cli import LanguageModelCLI, RecipeMoved

    # Recipes come first, so that an option beats them wherever it stands.
    resolved = [word for file in files for word in ("--config", as_config(file))] + options
    resolved += ["--ckpt_path", ckpt_path] if ckpt_path else []
    try:
        LanguageModelCLI(command, resolved, name, files)
    except RecipeMoved as moved:
        _run(command, moved.recipes, options, ckpt_path, name)
    except RuntimeError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        raised_in = frame.f_globals["__name__"]
        if raised_in == "lightning.fabric.plugins.environments.slurm":  # Tasks that are not counted by node.
            raise UserError(str(error)) from error
        if raised_in == "lightning.pytorch.trainer.connectors.callback_connector":
            problem = str(error).partition(". ")[0]
            raise UserError(f"{problem}. If the recipe has it already, leave out the overlay that adds it.") from error
        raise


def split_recipes(command: str, arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return the recipes (`config`) and `ckpt_path`, and the other options."""
    parser = argparse.ArgumentParser(f"lightning-lm {command}", add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    parser.add_argument("--ckpt_path")
    return parser.parse_known_args(arguments)


def find_recipes(names: list[str]) -> list[Path]:
    return [_readable(find_recipe(name)) for name in names]


def as_config(file: Path) -> str:
    """Return the value of `--config` for a recipe: its path, or the migrated text of an earlier release's run."""
    stored = yaml.safe_load(file.read_bytes())
    if is_old_audit(stored):
        raise UserError(
            f"{file} has data.audit, which is now a command: lightning-lm audit MODEL --data FILE --to DIR."
        )
    if file.name != "config.yaml" or migrated_config(stored) == stored:
        return str(file)
    return yaml.safe_dump(migrated_config(stored), sort_keys=False)


def _readable(file: Path) -> Path:
    try:
        text = file.read_text(encoding="utf-8-sig")
        content = yaml.safe_load(text)
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise UserError(f"{file} is no recipe: expected YAML with keys such as model, data and trainer.")
    _refuse_repeated_keys(yaml.compose(text, yaml.SafeLoader), file)
    return file


def _refuse_repeated_keys(node: yaml.Node | None, file: Path) -> None:
    """YAML's loaders keep the last, so that a second `trainer:` would silently drop all of the first."""
    children = node.value if isinstance(node, yaml.SequenceNode) else []
    if isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, value in node.value:
            if key.value in lines:
                raise UserError(
                    f"{file} has the key {key.value!r} on line {lines[key.value]} and again on line "
                    f"{key.start_mark.line + 1}. Join the two."
                )
            lines[key.value] = key.start_mark.line + 1
            children.append(value)
    for child in children:
        _refuse_repeated_keys(child, file)
