"""The process in which `sweep` checks its points as `fit` would, and fills the cache with their data.

Its one argument is a JSON file of the points' command lines, which it replaces with what it finds.
"""

import io
import json
import logging
import os
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tqdm.auto import tqdm

from lightning_lm.cli.imports import import_named
from lightning_lm.cli.recipe_cli import PartsCLI, RecipeCLI
from lightning_lm.cli.trainer import as_config, find_recipes, split_recipes
from lightning_lm.errors import UserError
from lightning_lm.hub import keeping_commits
from lightning_lm.report.runs import flatten
from lightning_lm.runs.folder import RunFolder
from lightning_lm.runs.migrations import migrated_fingerprint
from lightning_lm.runs.sweep_folder import SweepFolder
from lightning_lm.settings import differences
from lightning_lm.training.strategy import FSDP2Strategy

_FREE_SHARE = 0.9  # Of a GPU's memory, for it to count as free.


def check(folder: SweepFolder, points: dict[str, list[str]], is_local: bool) -> dict[str, Any]:
    """Check all settings first, since data can take long. A login node neither prepares data nor builds a model."""
    found: dict[str, Any] = {}
    for name, arguments in points.items():
        settings = _naming(name, _settings, arguments)
        folder.require_same_settings(name, settings)
        if twin := next((other for other, own in found.items() if own["settings"] == settings), None):
            raise UserError(f"The points {twin} and {name} have the same settings. Leave one of their values out.")
        found[name] = {"settings": settings, "needs": _needs(settings)}
    if not is_local:
        return {"points": found, "free_gpus": []}
    for name, arguments in tqdm(points.items(), "Preparing", unit="point", delay=2, leave=False):
        found[name]["needs"] = _naming(name, _prepare, arguments, RunFolder(folder.path / name))
    on_gpus = any(own["needs"]["accelerator"] == "cuda" for own in found.values())
    return {"points": found, "free_gpus": _free_gpus() if on_gpus else []}


def _naming(point: str, step: Any, *arguments: Any) -> Any:
    try:
        with redirect_stdout(io.StringIO()):  # The run will say it all again, in its log.
            return step(*arguments)
    except (UserError, OSError, MisconfigurationException) as error:
        raise UserError(f"No point has started, since {point} cannot: {error}") from error


def _parsed(kind: type[RecipeCLI], arguments: list[str]) -> Any:
    given, options = split_recipes("sweep", import_named(arguments))
    recipes = [word for file in find_recipes(given.config) for word in ("--config", as_config(file))]
    parts = kind([*recipes, *options], run=False)
    if parts.datamodule is None:
        raise UserError("There is no data module. Start from a recipe, as in: -c memorization/quickstart")
    return parts


def _settings(arguments: list[str]) -> dict[str, Any]:
    """Return the settings by dotted key, without the loggers', which may hold credentials."""
    parts = _parsed(PartsCLI, arguments)
    config = yaml.safe_load(parts.parser.dump(parts.config, skip_unset=False, skip_validation=True))
    kept = {key: value for key, value in flatten(config) if not key.startswith(("trainer.logger", "config"))}
    return json.loads(json.dumps(kept, default=str))


def _needs(settings: dict[str, Any]) -> dict[str, Any]:
    devices = settings["trainer.devices"]
    count = len(devices) if isinstance(devices, list) else int(devices) if str(devices).isdigit() else 1
    return {"accelerator": settings["trainer.accelerator"], "devices": count, "nodes": settings["trainer.num_nodes"]}


def _prepare(arguments: list[str], run: RunFolder) -> dict[str, Any]:
    """Set up a point's data, build its model if it has not begun, and return the devices that it needs here."""
    parts = _parsed(RecipeCLI, arguments)
    trainer, module, data, record = parts.trainer, parts.model, parts.datamodule, run.record_so_far()
    if trainer.num_nodes > 1:
        raise UserError(f"num_nodes={trainer.num_nodes} needs a cluster. Add --slurm, or set it to 1.")
    trainer.strategy.connect(module)
    data.trainer = trainer
    module.commits.update(record.get("commits", {}))
    with keeping_commits(module.commits):
        data.prepare_data()
        data.setup("fit")
        if not record and not isinstance(trainer.strategy, FSDP2Strategy):  # No process can hold a sharded one.
            module.build_for(data)
            module.configure_model()
    changes = differences("", migrated_fingerprint(record.get("data", {})), data.fingerprint())
    if changes:
        raise UserError(f"Its data has changed since it was trained: {changes[0]}. Name a new folder.")
    devices = parts.config["trainer"]["devices"]
    names_devices = isinstance(devices, list) or "," in str(devices)
    return {
        "accelerator": trainer.strategy.root_device.type,
        "devices": 0 if names_devices else trainer.num_devices,
        "nodes": 1,
    }


def _free_gpus() -> list[str]:
    """Return the GPUs that nobody uses, as `CUDA_VISIBLE_DEVICES` names them."""
    torch.cuda.empty_cache()
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else list(map(str, range(count)))
    memory = map(torch.cuda.mem_get_info, range(count))
    return [name for name, (free, total) in zip(names, memory, strict=False) if free >= _FREE_SHARE * total]


def main(file: Path) -> None:
    request = json.loads(file.read_bytes())
    for name in ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.seed"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "The `srun` command is available")
    try:
        found = check(SweepFolder(Path(request["folder"])), request["points"], request["is_local"])
    except UserError as error:
        found = {"error": str(error)}
    file.write_text(json.dumps(found), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
