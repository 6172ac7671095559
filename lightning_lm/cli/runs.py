"""From a run that a user names to its workflow's module."""

import argparse
from typing import Any

from lightning_lm.errors import UserError
from lightning_lm.runs import registry

_MOVABLE = {
    "pretrained": "the base model",
    "small_model": "a distance head's small model",
    "large_model": "a distance head's large model",
    "third_model": "a distance head's third model",
}


def require_capability(kind: type, capability: type, what: str) -> None:
    """Refuse a command that has no meaning for a workflow, and say for which it has."""
    if issubclass(kind, capability):
        return
    able = sorted(other.__name__ for other in registry.registered_classes() if issubclass(other, capability))
    raise UserError(
        f"{what} is of {kind.__name__}, and this command is for {' or '.join(able)}. A module of your own needs the "
        f"methods of lightning_lm.capabilities.{capability.__name__}."
    )


def add_hub_model_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for a model that is no run")
    group.add_argument("--revision")
    group.add_argument("--dtype", choices=["float32", "bfloat16", "float16"])
    group.add_argument("--quantization", choices=["8bit", "4bit"])


def add_moved_model_arguments(parser: argparse.ArgumentParser) -> None:
    """For a command that calls `load_module`."""
    group = parser.add_argument_group("if a local model of the run has moved")
    for name, what in _MOVABLE.items():
        group.add_argument(f"--{name.replace('_', '-')}", metavar="DIR", help=f"the new folder of {what}")


def moved_models(options: argparse.Namespace) -> dict[str, str]:
    return {argument: folder for argument, folder in vars(options).items() if argument in _MOVABLE and folder}


def load_module(options: argparse.Namespace, capability: type, on_cpu: bool = False) -> Any:
    """Return the trained module of `options.run`, which must have the capability: by default on a GPU, if any."""
    import torch

    from lightning_lm.api.load import load
    from lightning_lm.runs.lookup import may_be_export

    moved = moved_models(options)
    quiet_libraries()
    if may_be_export(options.run):
        module = load(options.run, options.ema, options.trust_remote_code, **moved)
        require_capability(type(module), capability, repr(options.run))
    else:
        module = _load_run(options, capability, moved)
    return module.cuda() if torch.cuda.is_available() and not on_cpu else module


def _load_run(options: argparse.Namespace, capability: type, moved: dict[str, str]) -> Any:
    """Return a run's module. Its class and arguments are checked first, since its weights may take long to load."""
    from lightning_lm.runs.checkpoints.files import read_outline
    from lightning_lm.runs.checkpoints.record import CheckpointRecord
    from lightning_lm.runs.lookup import find_checkpoint

    checkpoint = find_checkpoint(options.run, options.ema)
    outline = read_outline(checkpoint)
    record = CheckpointRecord.read(outline)
    kind = registry.required_class(record.module, repr(options.run))
    require_capability(kind, capability, repr(options.run))
    for argument, folder in moved.items():
        if not outline["hyper_parameters"].get(argument) and not record.data.get(argument):
            raise UserError(f"--{argument.replace('_', '-')} {folder}: the run has no {argument}. Leave it out.")
    return kind.from_run(checkpoint, options.ema, options.trust_remote_code, **moved)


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
