"""Finds every workflow, callback and recipe. A workflow brings `tests/workflows/<name>/tiny.py`, and nothing else.

That file has `shrink(config, tiny)`, which puts tiny random models and built-in data in place of a recipe's own,
`DROPOUT`, the module's argument for its dropout rate (or None), and `SGD_RATE`, at which SGD moves its weights.
`NO_FSDP = True` says that it refuses FSDP2. `distinct_rows(tiny, recipe)` gives 40 rows of which no two overlap, and
`KEEPS_COPIES_TOGETHER` names the recipes whose split puts all copies of a row on one side.
"""

import importlib
import pkgutil

import yaml

import lightning_lm.callbacks
import lightning_lm.workflows
from lightning_lm.cli.recipes import OVERLAY_FOLDERS, shipped

WORKFLOWS = [module.name for module in pkgutil.iter_modules(lightning_lm.workflows.__path__)]
# A workflow's name stands for its quickstart. The recipe beside them has a data module of its own.
TRAINED = [*WORKFLOWS, "masked_diffusion/digits"]
CALLBACKS = lightning_lm.callbacks.__all__
RECIPES = [name for name in shipped() if name.split("/")[0] not in OVERLAY_FOLDERS]
OVERLAYS = [name for name in shipped() if name not in RECIPES]


def tiny_of(workflow):
    return importlib.import_module(f"tests.workflows.{workflow.partition('/')[0]}.tiny")


def tiny_config(recipe, tiny, dropout=None, **trainer):
    """A recipe (or a workflow's quickstart) that runs in a second or two on a CPU."""
    recipe = recipe if "/" in recipe else f"{recipe}/quickstart"
    config = yaml.safe_load(shipped()[recipe].read_text())
    for part in ("model", "data"):
        config[part].setdefault("init_args", {})
    config["model"]["init_args"].update(compile=False, warmup_steps=0)
    config["data"]["init_args"].update(batch_size=4, eval_batch_size=3, num_workers=0)
    config["trainer"] = {
        "callbacks": config["trainer"].get("callbacks", []),
        "gradient_clip_val": config["trainer"].get("gradient_clip_val"),
        "accelerator": "cpu",
        "devices": 1,
        "max_steps": 4,
        "log_every_n_steps": 1,
        "enable_progress_bar": False,
        **trainer,
    }
    config["checkpoints"] = {**config.get("checkpoints", {}), "count": None, "every_n_epochs": None, "every_n_steps": 2}
    workflow = tiny_of(recipe.split("/")[0])
    workflow.shrink(config, tiny)
    if dropout is not None and workflow.DROPOUT:
        config["model"]["init_args"][workflow.DROPOUT] = dropout
    return config


def instance(settings, **changes):
    module, _, name = settings["class_path"].rpartition(".")
    return getattr(importlib.import_module(module), name)(**{**settings.get("init_args", {}), **changes})
