"""The default folder of a run: named after its recipes and what was changed, and never one that is taken."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_lm.runs.folder import RunFolder
from lightning_lm.runs.lookup import RUNS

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


def name_without_texts(name: str, settings: Mapping[str, Any]) -> str:
    """Return a run's name for a logger. From the first option whose value is a text, a digest stands for the rest."""
    starts = [name.index(f"{key}=") + len(key) + 1 for key in _keys_of_texts(settings) if f"{key}=" in name]
    if not starts:
        return name
    # A part of a digest this short tells runs apart, and matches too many texts to give one away.
    return name[: min(starts)] + hashlib.sha256(name.encode()).hexdigest()[:4]


def _keys_of_texts(value: Any, key: str = "") -> Iterator[str]:
    """Yield the key of each text, and of each group of settings that has a text in it."""
    if isinstance(value, str):
        yield key
    elif isinstance(value, Mapping | list):
        children = value.items() if isinstance(value, Mapping) else [(key, item) for item in value]
        if inner := [found for name, child in children for found in _keys_of_texts(child, str(name))]:
            yield from filter(None, [key, *inner])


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
