"""`lightning_lm.load`: any run, checkpoint or export as its module."""

from pathlib import Path
from typing import Any

from lightning_lm.arguments import is_ours
from lightning_lm.capabilities import OpensExports
from lightning_lm.errors import UserError
from lightning_lm.runs import registry
from lightning_lm.runs.exported_class import recorded_class
from lightning_lm.runs.lookup import may_be_export
from lightning_lm.training.module import BaseModule


def load(path: str | Path, ema: bool = True, trust_remote_code: bool = False, **changes: Any) -> Any:
    """Return the module of a run, a checkpoint or an export: on the CPU, ready to evaluate.

    Args:
        path: The folder or file to open, or a part of the name of one run under `runs/`.
        ema: Take a checkpoint's averaged weights if it has them. An export has one set of weights.
        trust_remote_code: Let a hub model run its own code.
        changes: Arguments that replace the stored ones, such as `pretrained=FOLDER` for a model that has moved.
    """
    if not may_be_export(path):
        return BaseModule.from_run(path, ema, trust_remote_code, **changes)
    kind, arguments = recorded_class(Path(path)) or (class_of_export(path), {})
    if kind is None:
        raise UserError(
            f"{str(path)!r} is neither a run nor an export that a known workflow opens. Name a folder that `fit` or "
            "`export` wrote, and import the workflow first if it is your own."
        )
    if not issubclass(kind, OpensExports):
        raise UserError(
            f"{path} is an export of {kind.__name__}, which has no is_export and from_export. Load its run, or load "
            "the folder with transformers."
        )
    return kind.from_export(path, trust_remote_code=trust_remote_code, **{**arguments, **changes})


def class_of_export(folder: str | Path) -> Any:
    """Return the class that opens a folder, or None. The user's own classes are asked before ours."""
    registry.registered_classes()
    # A subclass that merely inherits `is_export` would claim its parent's folders.
    asked = [
        kind
        for kind in registry.imported_classes()
        if issubclass(kind, OpensExports) and ("is_export" in vars(kind) or is_ours(kind))
    ]
    # Memorization opens any causal model, and so is asked last.
    asked.sort(key=lambda kind: (is_ours(kind), kind.__name__ == "MemorizationModule"))
    return next((kind for kind in asked if kind.is_export(folder)), None)
