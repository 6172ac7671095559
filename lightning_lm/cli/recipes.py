"""The shipped recipes by name, and `lightning-lm recipes`."""

from pathlib import Path

from lightning_lm import configs
from lightning_lm.cli.main import command_parser
from lightning_lm.errors import UserError, suggest

OVERLAY_FOLDERS = ("trainer", "logger", "callbacks", "method")


def shipped() -> dict[str, Path]:
    """Name → file: the workflows' recipes, then the overlays."""
    files = sorted(Path(configs.__file__).parent.glob("*/*.yaml"))
    files.sort(key=lambda file: (file.parent.name in OVERLAY_FOLDERS, file.parent.name, file.stem != "quickstart"))
    return {f"{file.parent.name}/{file.stem}": file for file in files}


def find_recipe(name: str) -> Path:
    """A file of that name if there is one, and otherwise the shipped recipe."""
    if Path(name).is_file():
        return Path(name)
    recipes = shipped()
    if file := recipes.get(name.removesuffix(".yaml")):
        return file
    same_ending = [known for known in recipes if known.endswith(f"/{name}")]
    hint = f" Did you mean {' or '.join(map(repr, same_ending))}?" if same_ending else suggest(name, recipes)
    raise UserError(f"-c {name!r}: expected a YAML file or a shipped recipe.{hint} `lightning-lm recipes` lists them.")


def main(command: str, arguments: list[str]) -> None:
    command_parser(command).parse_args(arguments)
    recipes = shipped()
    for name, file in recipes.items():
        # A recipe's first line is a comment that says what it does.
        summary = file.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        print(f"{name:<{max(map(len, recipes))}}  {summary}")
