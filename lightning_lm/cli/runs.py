"""From a run that a user names to its workflow's module."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import lightning_lm
from lightning_lm.errors import UserError


def workflow_class(name: str) -> Any:
    """One of this package's modules, by its class name. A stored name never leads to any other import."""
    return getattr(lightning_lm, name) if name in lightning_lm.__all__ and name.endswith("Module") else None


def require_method(name: str, method: str, what: str) -> None:
    """Refuse a command that has no meaning for a workflow, and say for which it has."""
    if not hasattr(workflow_class(name), method):
        able = [other for other in lightning_lm.__all__ if hasattr(workflow_class(other), method)]
        raise UserError(f"{what} is of {name}, and this command is for {' or '.join(able)}.")


def load_module(options: argparse.Namespace, method: str) -> Any:
    """The trained module of `options.run`, which must have `method`, on a GPU if there is one."""
    import torch

    from lightning_lm.training.checkpoint_files import read_outline
    from lightning_lm.training.checkpoint_format import CheckpointRecord
    from lightning_lm.training.run_lookup import find_checkpoint

    checkpoint = find_checkpoint(options.run)
    name = CheckpointRecord.read(read_outline(checkpoint)).module
    require_method(name, method, repr(options.run))
    quiet_libraries()
    module = workflow_class(name).from_run(checkpoint, options.ema, options.trust_remote_code)
    return module.cuda() if torch.cuda.is_available() else module


def require_output_file(output: Path | None, inputs: Iterable[Path] = ()) -> None:
    """Before the work, and not when its results are to be written."""
    if output is not None and output.exists() and (output.is_dir() or any(map(output.samefile, inputs))):
        raise UserError(f"--output {output} is {'a folder' if output.is_dir() else 'an input'}. Name a new file.")


def quiet_libraries() -> None:
    """Hide the notices that a user of these commands can do nothing about."""
    import logging
    import warnings

    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(
        lambda record: "Tip:" not in record.getMessage()
    )
    warnings.filterwarnings("ignore", r"(?s).*(instantiate_classes|JSONARGPARSE_DEPRECATION_WARNINGS)")
    warnings.filterwarnings("ignore", "You have overridden `on_before_batch_transfer`")
    for message in (
        ".*LeafSpec.* is deprecated",
        ".*smaller than the logging interval",
        ".*args parameter is intended",
    ):
        warnings.filterwarnings("ignore", message)
