"""The default folder of a run: named after its recipes and what was changed, and never one that is taken."""

import hashlib
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from lightning_lm.training.run_folder import RunFolder
from lightning_lm.training.run_lookup import RUNS

# Options that do not make another experiment. A run's length is one, so that `--ckpt_path last` can extend it.
_UNNAMED = re.compile(
    r"-c$|--config$|--ckpt_path$|--checkpoints\.|--trainer\.(logger|default_root_dir|max_(steps|epochs|time)|enable_)"
)
_LONGEST_NAME = 120


def default_name(command: str, recipes: Sequence[str], arguments: Sequence[str]) -> str:
    parts = [_recipe_name(recipe) for recipe in recipes if not recipe.startswith(("logger/", "method/"))]
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for option, value in itertools.pairwise(words):
        if option.startswith("--") and not _UNNAMED.match(option):
            key = option.rpartition(".")[2].strip("-+").replace("seed_everything", "seed")
            parts.append(f"{key}={Path(value).stem if os.path.lexists(value) else value}")
    return _as_folder_name("-".join(parts + [command] * (command != "fit")))


def extended_name(name: str, addition: str) -> str:
    """With what a workflow says of its settings. A run that is made from another's config does not say it twice."""
    return name if addition in name else _as_folder_name(f"{name}-{addition}")


def _as_folder_name(text: str) -> str:
    name = re.sub(r"[^\w.=+-]+", "_", text).strip("._-") or "run"
    if len(name.encode()) > _LONGEST_NAME:
        start = name.encode()[: _LONGEST_NAME - 9].decode(errors="ignore")
        return f"{start}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return name


def _recipe_name(recipe: str) -> str:
    path = Path(recipe)
    if not path.is_file():
        return recipe.removesuffix(".yaml").removeprefix("trainer/").removeprefix("callbacks/").replace("/", "-")
    return RunFolder(path.parent).name if path.name == "config.yaml" else path.stem


def claim_folder(name: str) -> RunFolder:
    """A new, empty folder. Making it is the claim, so runs that start together get one each."""
    for number in itertools.count(1):
        path = RUNS / (name if number == 1 else f"{name}-{number}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        return RunFolder(path)
    raise AssertionError


def earlier_folders(name: str) -> list[RunFolder]:
    """The folders that `claim_folder` has given for this name, the newest first."""
    matches = [(path, re.fullmatch(rf"{re.escape(name)}(?:-(\d+))?", path.name)) for path in RUNS.glob("*")]
    numbered = sorted((int(match[1] or 1), path) for path, match in matches if match and path.is_dir())
    return [RunFolder(path) for _, path in reversed(numbered)]
