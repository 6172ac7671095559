"""From the class name that a run has stored to the class. A stored name never causes an import by itself."""

import sys
from collections.abc import Iterator
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from typing import Any

from lightning_lm.errors import UserError

ENTRY_POINT = "lightning_lm.workflows"
_PACKAGE = "lightning_lm."


def class_path(kind: type) -> str:
    """Return the name under which a run stores a class. A script's class is named as when the script is imported."""
    module = kind.__module__
    script = sys.modules["__main__"]
    if module in ("__main__", "__mp_main__") and hasattr(script, "__file__"):
        module = script.__spec__.name if script.__spec__ else Path(str(script.__file__)).stem
    return f"{module}.{kind.__qualname__}"


def _comparable(path: str) -> str:
    """Return a stored name as it is compared. Ours go by their public names, which no move of a file changes."""
    package, _, name = path.rpartition(".")
    is_ours = path.startswith(_PACKAGE) or not package  # A checkpoint of 0.1.0 has the bare name.
    return _PACKAGE + name if is_ours else path


def is_or_extends(kind: type, stored: str) -> bool:
    return _comparable(stored) in (_comparable(class_path(base)) for base in kind.__mro__)


def registered() -> EntryPoints:
    return entry_points(group=ENTRY_POINT)


def registered_classes() -> list[Any]:
    return [entry.load() for entry in registered()]


def imported_classes() -> list[Any]:
    """Return each LightningModule class that exists now. One that was defined again comes before its earlier self."""
    lightning = sys.modules.get("lightning.pytorch")
    return list(_subclasses(lightning.LightningModule))[::-1] if lightning else []


def known_class(stored: str) -> Any:
    """Return the class of that name if it is registered or already imported, and otherwise None."""
    wanted = _comparable(stored)
    for entry in registered():
        if entry.attr == wanted.rpartition(".")[2]:
            entry.load()
    return next((kind for kind in imported_classes() if _comparable(class_path(kind)) == wanted), None)


def required_class(stored: str, run: object) -> Any:
    if (kind := known_class(stored)) is None:
        raise not_imported(stored, run)
    return kind


def not_imported(stored: str, run: object) -> UserError:
    module = stored.partition(".<locals>")[0].rpartition(".")[0]
    return UserError(
        f"{run} was made with {stored}, which is not imported. If you trust that code, import it first: on the "
        f"command line, with --import {module}. A package can register it under the entry point {ENTRY_POINT}."
    )


def require_same_workflow(run: Path, stored: str, kind: type) -> None:
    """Refuse to continue a run with a module that is not of the `stored` class."""
    if not is_or_extends(kind, stored):
        raise UserError(
            f"{run} is of a run of {stored.rpartition('.')[2]}, which {kind.__name__} cannot continue. "
            "Resume it with its own recipe, or start this run in another folder."
        )


def _subclasses(kind: Any) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)
